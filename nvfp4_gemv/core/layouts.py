"""Conversions between linear and blocked scales. docs/formats.md describes both."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from .._native import launches_directly, ops
from .arguments import require_dtype, require_tensor
from .formats import SCALE_DTYPES, as_bytes, ceil_div

BAND_ROWS = 128
QUAD_COLUMNS = 4


def batch_first(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a batch-last tensor of rank 1, 2 or 3 as [batches, rows, columns]."""
    return tensor.permute(2, 0, 1) if tensor.dim() == 3 else tensor[(None,) * (3 - tensor.dim())]


def blocked_shape(rows: int, cols: int, batches: int) -> tuple[int, ...]:
    """The shape of the 6-D view."""
    return (32, 4, ceil_div(rows, BAND_ROWS), 4, ceil_div(cols, QUAD_COLUMNS), batches)


def blocked_strides(rows: int, cols: int) -> tuple[int, ...]:
    band = 512 * ceil_div(cols, QUAD_COLUMNS)
    return (16, 4, band, 1, 512, band * ceil_div(rows, BAND_ROWS))


def padded_shapes(rows: int, cols: int, leading: Sequence[int]) -> list[tuple[int, ...]]:
    """The shapes that hold blocked scales in their flat order: flat itself, and vLLM's."""
    height = ceil_div(rows, BAND_ROWS) * BAND_ROWS
    width = ceil_div(cols, QUAD_COLUMNS) * QUAD_COLUMNS
    stacked = math.prod(leading) * height
    shapes = [(stacked * width,), (stacked, width)]
    return [*shapes, (*leading, height, width)] if leading else shapes


def blocked_tiles(blocked: torch.Tensor, rows: int, cols: int, batches: int) -> torch.Tensor:
    """Blocked scales of any form as bytes [batch, band, quad, 32, 4, 4]: their order in memory."""
    if blocked.dim() == 6:
        return as_bytes(blocked).permute(5, 2, 4, 0, 1, 3)
    _, _, bands, _, quads, _ = blocked_shape(rows, cols, batches)
    return as_bytes(blocked).reshape(batches, bands, quads, 32, 4, 4)


def six_d_view(blocked: torch.Tensor, rows: int, cols: int, batches: int) -> torch.Tensor:
    return blocked_tiles(blocked, rows, cols, batches).permute(3, 4, 1, 5, 2, 0)


def tiles_to_rows(tiles: torch.Tensor) -> torch.Tensor:
    """The linear form [batch, row, column] of `blocked_tiles`, padding included."""
    batches, bands, quads = tiles.shape[:3]
    return tiles.permute(0, 1, 4, 3, 2, 5).reshape(batches, bands * BAND_ROWS, quads * QUAD_COLUMNS)


def to_blocked(scales: torch.Tensor) -> torch.Tensor:
    """Linear scales [R, C] or [R, C, L] as flat blocked ones, batch after batch, zero-padded.

    Example:
        >>> import torch, nvfp4_gemv as nv
        >>> scales = nv.quantize(torch.randn(200, 96)).scales
        >>> scales.shape, nv.to_blocked(scales).shape  # padded to 256 x 8
        (torch.Size([200, 6]), torch.Size([2048]))
    """
    require_tensor("scales", scales)
    require_dtype("scales", scales.dtype, SCALE_DTYPES)
    if scales.dim() not in (2, 3):
        raise ValueError(f"scales has shape {list(scales.shape)}; expected [R, C] or [R, C, L]")
    linear = as_bytes(scales)
    linear = linear.permute(2, 0, 1) if scales.dim() == 3 else linear.unsqueeze(0)
    return _block(linear).view(scales.dtype)


def from_blocked(
    blocked: torch.Tensor, rows: int, cols: int, batches: int | None = None
) -> torch.Tensor:
    """Blocked scales as [rows, cols], or [rows, cols, batches] if that is given.

    They may be flat, 6-D, or in vLLM's form: [padded rows, padded cols], with any batches first.

    Example:
        >>> import torch, nvfp4_gemv as nv
        >>> scales = nv.quantize(torch.randn(200, 96)).scales
        >>> torch.equal(nv.from_blocked(nv.to_blocked(scales), 200, 6).float(), scales.float())
        True
    """
    require_tensor("blocked", blocked)
    require_dtype("blocked", blocked.dtype, SCALE_DTYPES)
    count = 1 if batches is None else batches
    for name, size in (("rows", rows), ("cols", cols), ("batches", count)):
        if not isinstance(size, int | torch.SymInt):
            raise TypeError(f"{name} must be an int, got {type(size).__name__}")
        if size < 0:
            raise ValueError(f"{name} is {size}; expected 0 or more")
    padded = padded_shapes(rows, cols, () if batches is None else (batches,))
    allowed = [*padded, blocked_shape(rows, cols, count)]
    if tuple(blocked.shape) not in allowed:
        raise ValueError(
            f"blocked has shape {list(blocked.shape)}; expected "
            f"{' or '.join(str(list(x)) for x in allowed)}, the blocked form of "
            f"{count} x {rows} rows x {cols} scales"
        )
    linear = _unblock(blocked_tiles(blocked, rows, cols, count), rows, cols)
    return (linear[0] if batches is None else linear.permute(1, 2, 0)).view(blocked.dtype)


def _block(linear: torch.Tensor) -> torch.Tensor:
    batches, rows, cols = linear.shape
    _, _, bands, _, quads, _ = blocked_shape(rows, cols, batches)
    if launches_directly(linear):
        blocked = linear.new_empty(batches * bands * quads * 512)
        ops.block_scales.default(linear.permute(1, 2, 0), blocked)
        return blocked
    padded = linear.new_zeros(batches, bands * BAND_ROWS, quads * QUAD_COLUMNS)
    padded[:, :rows, :cols] = linear
    return padded.view(batches, bands, 4, 32, quads, 4).permute(0, 1, 4, 3, 2, 5).flatten()


def _unblock(tiles: torch.Tensor, rows: int, cols: int) -> torch.Tensor:
    if launches_directly(tiles) and tiles.is_contiguous() and tiles.data_ptr() % 4 == 0:
        linear = tiles.new_empty(len(tiles), rows, cols)
        ops.unblock_scales.default(tiles, linear.permute(1, 2, 0))
        return linear
    return tiles_to_rows(tiles)[:, :rows, :cols].clone(memory_format=torch.contiguous_format)
