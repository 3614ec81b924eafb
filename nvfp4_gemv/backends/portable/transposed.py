"""The gradient of a dense layer's input by torch's product, on slices of the weight's values."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from ...core.formats import ceil_div
from ...core.operands import Layer
from ...core.problems import Linear, TransposedLinear
from ...core.tensor import NVFP4Tensor
from ..cost import WEIGHT_BYTES, Step, pass_over
from ..kernel import NoConfig
from ..target import Target
from .base import Portable
from .slices import multiply

SLICE_VALUES = 1 << 26


def dequantized_columns(
    codes: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor | None, dtype: torch.dtype
) -> Iterator[torch.Tensor]:
    """The weight's values, from left to right."""
    weight = NVFP4Tensor.unchecked(
        codes, scales, global_scale, scale_layout="linear" if scales.dim() == 2 else "blocked"
    )
    n, k = weight.shape
    if n * k <= SLICE_VALUES:
        yield weight.dequantize(dtype)
        return
    # Equal slices, which start where the kernel can read them in place.
    step = ceil_div(k, 32 * ceil_div(n * k, SLICE_VALUES)) * 32
    weight = weight.to_layout("linear")
    yield from (weight.columns(i, i + step).dequantize(dtype) for i in range(0, k, step))


class SlicedTransposed(Portable):
    op = TransposedLinear.op
    k_multiple = 1

    def configs(self, problem: Linear, target: Target) -> list[NoConfig]:
        return [NoConfig()]

    def steps(self, problem: Linear, config: NoConfig, target: Target) -> list[Step]:
        tokens, n, k = problem.tokens, problem.n, problem.k
        slices = ceil_div(n * k, SLICE_VALUES)
        products = {"billion_products": 1e-9 * tokens * n * k / target.sm_count}
        serial = {
            "slice": slices,
            "thousand_k_of_product": slices * k / 1000,
            "megabyte_of_outputs": 2e-6 * tokens * n,
            "thousand_k_beside_idle_sms": k
            / 1000
            * max(0, 1 - tokens * n / 2**14 / target.sm_count),
        }
        return [
            pass_over("portable.transposed.dequantize", (2 + WEIGHT_BYTES) * n * k),
            Step("portable.transposed", 2 * (n * k + slices * tokens * k), products, serial),
        ]

    def launch(self, operands: Layer, config: NoConfig) -> None:
        x, (_, codes, scales), epilogue, _, _ = operands
        (global_scale,), first = epilogue.only("row_scales"), 0
        for values in dequantized_columns(codes, scales, global_scale, x.dtype):
            multiply(x, values, epilogue.out[:, first : first + values.shape[1]])
            first += values.shape[1]
            del values  # ahead of the next
