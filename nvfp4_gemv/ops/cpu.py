"""The products in plain torch, a bounded chunk at a time."""

from __future__ import annotations

import torch

from ..formats import BLOCK, CHUNK_VALUES, as_bytes, ceil_div, decode
from ..layouts import BAND_ROWS, blocked_tiles, tiles_to_rows
from .operands import Operand, batch_first


def decode_part(
    operand: Operand, codes: torch.Tensor, scales: torch.Tensor, batches: slice, rows: slice
) -> torch.Tensor:
    """Some rows of some batches, as float32 [batch, row, K]. `rows` starts a band."""
    part = batch_first(as_bytes(codes))[batches, rows]
    if not operand.blocked:
        return decode(part, batch_first(scales)[batches, rows])
    cols = operand.k // BLOCK
    bands = slice(rows.start // BAND_ROWS, ceil_div(rows.stop, BAND_ROWS))
    tiles = blocked_tiles(scales, operand.rows, cols, operand.batches)[batches, bands]
    return decode(part, tiles_to_rows(tiles)[:, : part.shape[1], :cols])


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
) -> None:
    factor = alpha if alpha_tensor is None else alpha_tensor.view(())
    result = batch_first(out.unsqueeze(1) if out.dim() == 1 else out).detach()
    row_step = max(1, CHUNK_VALUES // (left.k * BAND_ROWS)) * BAND_ROWS
    batch_step = max(1, row_step // left.rows)
    for first_batch in range(0, left.batches, batch_step):
        batches = slice(first_batch, first_batch + batch_step)
        vectors = decode_part(right, b, sfb, batches, slice(0, 1))
        for first_row in range(0, left.rows, row_step):
            rows = slice(first_row, first_row + row_step)
            # Not a matmul, whose precision autocast and torch's global settings can lower.
            products = decode_part(left, a, sfa, batches, rows).mul_(vectors)
            result[batches, rows] = products.sum(-1, keepdim=True) * factor
