"""Refuses forward-mode derivatives, which a kernel would drop.

A public operation calls `refuse_tangents(locals())` first, but only if `forward_ad._current_level`
shows an open dual level. Testing that in place saves the host time of a call.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_leaves


class _Probe(torch.autograd.Function):
    """`unpack_dual` would miss the tangent of an outer `torch.func` transform."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: torch.Tensor, name: str) -> torch.Tensor:
        return tensor.new_empty(0, dtype=torch.float32)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
        ctx.argument = inputs[1]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> None:
        raise ValueError(
            f"{ctx.argument} has a tangent; expected none, since only backward gradients are given"
        )


def refuse_tangents(arguments: dict[str, Any]) -> None:
    """It looks into lists and NVFP4Tensors too."""
    for name, argument in arguments.items():
        for tensor in tree_leaves(argument):
            if isinstance(tensor, torch.Tensor) and tensor.is_floating_point():
                _Probe.apply(tensor, name)  # type: ignore[no-untyped-call]
