"""The products in plain torch, a bounded chunk at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ..core.formats import BLOCK, CHUNK_VALUES, as_bytes, ceil_div, decode
from ..core.layouts import BAND_ROWS, blocked_tiles, tiles_to_rows
from .operands import Operand, Product, batch_first


def _parts(matrix: Operand, row_values: int) -> Iterator[tuple[slice, slice]]:
    """Batches and rows to take at a time, if each row needs `row_values` floats."""
    row_step = max(1, CHUNK_VALUES // (row_values * BAND_ROWS)) * BAND_ROWS
    batch_step = max(1, row_step // matrix.rows)
    for batch in range(0, matrix.batches, batch_step):
        for row in range(0, matrix.rows, row_step):
            yield slice(batch, batch + batch_step), slice(row, row + row_step)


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


def decode_into(
    values: torch.Tensor, operand: Operand, codes: torch.Tensor, scales: torch.Tensor
) -> None:
    for batches, rows in _parts(operand, operand.k):
        values[batches, rows] = decode_part(operand, codes, scales, batches, rows)


def _row_values(values: torch.Tensor, rows: int, batches: int) -> torch.Tensor:
    """One value, or [rows], [rows, 1] or [rows, 1, batches], as float32 [batches, rows]."""
    column = values.detach().float().view(*values.shape, *(1,) * (3 - values.dim()))
    return column.expand(rows, 1, batches)[:, 0].T


def _exact_matmul_dtype() -> torch.dtype:
    """float32, unless torch has been told that it may narrow float32 products."""
    backend: Any = torch.backends.mkldnn
    return torch.float32 if backend.matmul.fp32_precision in ("none", "ieee") else torch.float64


def silu_mul(values: torch.Tensor) -> torch.Tensor:
    """What a gated epilogue makes of columns that alternate between a gate and its value."""
    return torch.nn.functional.silu(values[..., 0::2].float()) * values[..., 1::2]


def linear(
    weight: Operand,
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    out: torch.Tensor,
    row_scales: torch.Tensor | None,
    token_scales: torch.Tensor | None,
    bias: torch.Tensor | None,
    alpha: float,
    beta: float,
    static_weight: bool,
    gated: bool,
) -> None:
    """Takes the arguments of the CUDA operators."""
    x, out = batch_first(x.detach()), batch_first(out.detach())
    tokens = x.shape[1]
    token_step = max(1, CHUNK_VALUES // max(weight.k, 4096))
    dtype = _exact_matmul_dtype()
    with torch.autocast("cpu", enabled=False):
        for batches, rows in _parts(weight, max(weight.k, min(tokens, token_step))):
            decoded = decode_part(weight, codes, scales, batches, rows).to(dtype)
            for first in range(0, tokens, token_step):
                some = slice(first, first + token_step)
                values = x[batches, some].to(dtype) @ decoded.mT
                if token_scales is not None:
                    values *= _row_values(token_scales, tokens, weight.batches)[batches, some, None]
                if row_scales is not None:
                    values *= _row_values(row_scales, weight.rows, weight.batches)[
                        batches, None, rows
                    ]
                values *= alpha
                if bias is not None:
                    values += _row_values(bias, weight.rows, weight.batches)[batches, None, rows]
                if beta != 0:
                    values += beta * out[batches, some, rows].float()
                if gated:
                    out[batches, some, rows.start // 2 : rows.stop // 2] = silu_mul(values)
                else:
                    out[batches, some, rows] = values


def experts(
    weight: Operand,
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    out: torch.Tensor,
    row_scales: torch.Tensor | None,
    offsets: torch.Tensor,
    gated: bool,
) -> None:
    begin, single = 0, weight._replace(batches=1)
    factors = None if row_scales is None else _row_values(row_scales, weight.rows, weight.batches)
    for expert, offset in enumerate(offsets.clamp(max=len(x)).tolist()):
        if offset > begin:
            rows, own = slice(begin, offset), None if factors is None else factors[expert]
            tensors = (x[rows], codes[:, :, expert], scales[:, :, expert], out[rows], own)
            linear(single, *tensors, None, None, 1.0, 0.0, False, gated)
            begin = offset
    out[begin:] = 0


def gemv(product: Product) -> None:
    factor = product.alpha if product.alpha_tensor is None else product.alpha_tensor.view(())
    result = batch_first(product.out).detach()
    for batches, rows in _parts(product.a.info, product.a.info.k):
        vectors = decode_part(*product.b, batches, slice(0, 1))
        terms = decode_part(*product.a, batches, rows).mul_(vectors)
        result[batches, rows] = terms.sum(-1, keepdim=True) * factor
