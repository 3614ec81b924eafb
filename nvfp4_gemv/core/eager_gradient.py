"""An operator's gradient outside a compiler, for less host time than `torch.library` takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def with_gradient(
    run: Callable[..., torch.Tensor], setup_context: Callable[..., None], backward: Any
) -> Callable[..., torch.Tensor]:
    """The last two are as for `register_autograd`."""

    # A `setup_context` of the class's own would have torch bind the arguments by name at each call.
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        output = run(*inputs)
        setup_context(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type("PackedLinear", (torch.autograd.Function,), methods)
    return function.apply  # type: ignore[no-any-return]
