"""`activations="nvfp4"` on the 16-bit kernels: the tokens are rounded, and stay 16 bits wide."""

from __future__ import annotations

from typing import Any

from ..core.operands import Layer
from ..core.problems import ROUNDED_KINDS
from ..core.token_rounding import rounded_tokens
from .kernel import Config, Delegate, Kernel


class Rounding(Delegate[Any, Layer, Config]):
    def __init__(self, inner: Kernel[Any, Layer, Config]) -> None:
        super().__init__(inner)
        self.op = ROUNDED_KINDS[inner.op, "nvfp4"].op

    def launch(self, operands: Layer, config: Config) -> None:
        x, epilogue = rounded_tokens(operands)
        self.inner.launch(operands._replace(x=x, epilogue=epilogue), config)


def with_rounding(kernels: list[Kernel[Any, Any, Any]]) -> list[Kernel[Any, Any, Any]]:
    return [*kernels, *(Rounding(x) for x in kernels if (x.op, "nvfp4") in ROUNDED_KINDS)]
