"""A gradient through packed experts, for adapters on the layers before them."""

from __future__ import annotations

from typing import Any

import torch

from ...ops.linear import linear
from .fusion import rows_of


def _one_by_one(experts: Any, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Any:
    """The experts' result from `linear`, which has a gradient. It syncs with the host."""
    ups, downs = (x.packed.to_layout("linear") for x in (experts.up_proj, experts.down_proj))
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in ids[(ids >= 0) & (ids < experts.num_experts)].unique().tolist():
        tokens, choices = torch.where(ids == expert)
        inner = experts.activate(linear(x[tokens], rows_of(ups, expert)))
        share = weights[tokens, choices, None].float()
        total.index_add_(0, tokens, linear(inner, rows_of(downs, expert)) * share)
    return total


class WithGradient(torch.autograd.Function):
    """The forward pass is the usual one, and keeps only its inputs.

    The backward one repeats it with 16-bit activations.
    """

    @staticmethod
    def forward(
        ctx: Any, experts: Any, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
    ) -> Any:
        ctx.experts = experts
        ctx.save_for_backward(x, ids, weights)
        return experts.mix(x, ids, weights)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, ids, weights = (tensor.detach() for tensor in ctx.saved_tensors)
        with torch.enable_grad():
            total = _one_by_one(ctx.experts, x.requires_grad_(), ids, weights.requires_grad_())
        if not total.requires_grad:  # no token had an expert
            return None, torch.zeros_like(x), None, torch.zeros_like(weights)
        grad_x, grad_weights = torch.autograd.grad(total, (x, weights), grad.float())
        return None, grad_x, None, grad_weights
