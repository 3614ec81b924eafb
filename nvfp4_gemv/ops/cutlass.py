"""The wrapper around the SM100 kernels: pad B to N = 128, run a variant, and slice column 0."""

from __future__ import annotations

import torch

from .._native import ops
from ..formats import BLOCK, as_bytes
from ..layouts import from_blocked, to_blocked
from .operands import Operand, batch_first

PADDED_N = 128


def mma_scales(operand: Operand, scales: torch.Tensor) -> torch.Tensor:
    """Blocked scales that the MMA may read to their padded end."""
    if not operand.blocked:
        return to_blocked(scales.unsqueeze(0) if scales.dim() == 1 else scales)
    if operand.k % 64 == 0:
        return scales
    # A padding column meets zero codes, but a NaN there would still spoil the sum.
    return to_blocked(from_blocked(scales, operand.rows, operand.k // BLOCK, operand.batches))


def gemv(
    left: Operand,
    right: Operand,
    a: torch.Tensor,
    b: torch.Tensor,
    sfa: torch.Tensor,
    sfb: torch.Tensor,
    out: torch.Tensor,
    alpha_tensor: torch.Tensor | None,
    alpha: float,
    sm_count: int,
) -> None:
    if right.rows != PADDED_N:
        padded = b.new_zeros((right.batches, PADDED_N, right.k // 2), dtype=torch.uint8)
        padded[:, :1] = batch_first(as_bytes(b))
        b = padded.permute(1, 2, 0)
    # Blocked scales have 128 rows already. Whatever rows 1 to 127 hold stays in their own columns.
    sfa, sfb = mma_scales(left, sfa), mma_scales(right, sfb)
    wide = out.new_empty((left.batches, left.rows, PADDED_N)).permute(1, 2, 0)
    ops.cutlass_gemm.default(a, b, sfa, sfb, wide, alpha_tensor, alpha, 0.0, sm_count)
    out.detach().copy_(wide[:, 0].view(out.shape))
