"""Quantising and dequantising compact tensors: kernels where they are built, else torch.

docs/formats.md states the arithmetic, which is NVIDIA ModelOpt's but for the search. Both paths
give the same bytes.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch

from .._native import INSTRUCTION_SETS, has_kernels, launches_directly, ops
from .formats import (
    BLOCK,
    CHUNK_VALUES,
    E2M1_MAGNITUDES,
    E2M1_MAX,
    E4M3_MAX,
    E4M3_MIN,
    dequantize_blocks,
)
from .scale_search import SEARCH_CHUNK_VALUES, SEARCH_TOP_SCALE, best_scales


def _row_chunks(rows: int, k: int, values: int = CHUNK_VALUES) -> Iterator[slice]:
    step = max(1, values // k)
    return (slice(first, first + step) for first in range(0, rows, step))


def _scale_per_row(global_scale: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A global scale as [rows, 1], for `like` flattened to rows. A single one is not copied."""
    return global_scale.expand(*like.shape[:-1], 1).reshape(-1, 1)


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def scale_that_fits(largest: torch.Tensor, top: float = E2M1_MAX * E4M3_MAX) -> torch.Tensor:
    # A tensor as the divisor: on a GPU, torch multiplies by a number's reciprocal instead.
    scale = largest.float() / torch.full_like(largest, top, dtype=torch.float32)
    return torch.where(scale == 0, 1.0, scale)


def fitted_global_scale(x: torch.Tensor, search: bool = False) -> torch.Tensor:
    """The one that puts the largest magnitude at the top of the range."""
    if x.numel() == 0:
        return x.new_ones((), dtype=torch.float32)
    top = E2M1_MAX * (SEARCH_TOP_SCALE if search else E4M3_MAX)
    if launches_directly(x) and x.numel() % BLOCK == 0:
        scale: torch.Tensor = ops.fit_global_scale.default(_compact(x.detach()), top)
        return scale
    lowest, highest = torch.aminmax(x.detach())
    return scale_that_fits(torch.maximum(-lowest, highest), top)


def _empty_packed(
    x: torch.Tensor, global_scale: torch.Tensor, search: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    *rows, k = x.shape
    return (
        x.new_empty((*rows, k // 2), dtype=torch.uint8),
        x.new_empty((*rows, k // BLOCK), dtype=torch.uint8),
    )


def quantize_rows(
    x: torch.Tensor, global_scale: torch.Tensor, search: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    codes, scales = _empty_packed(x, global_scale)
    if x.numel() == 0:
        return codes, scales
    k = x.shape[-1]
    rows, factors = x.reshape(-1, k), _scale_per_row(global_scale, x)
    if has_kernels(x):
        ops.quantize_rows.default(_compact(rows), factors, codes, scales, search)
        return codes, scales
    if x.is_cpu and INSTRUCTION_SETS:
        ops.cpu_quantize_rows.default(0, rows.contiguous(), factors, codes, scales, search)
        return codes, scales
    for chunk in _row_chunks(len(rows), k, SEARCH_CHUNK_VALUES if search else CHUNK_VALUES):
        packed = _quantize_in_torch(rows[chunk], factors[chunk], search)
        codes.view(-1, k // 2)[chunk], scales.view(-1, k // BLOCK)[chunk] = packed
    return codes, scales


def _quantize_in_torch(
    rows: torch.Tensor, factors: torch.Tensor, search: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = rows.float().unflatten(-1, (-1, BLOCK))
    amax = blocks.abs().amax(-1)
    ideal = amax / (E2M1_MAX * factors)
    ideal = torch.where((ideal == 0) | (amax == 0), 1.0, ideal).clamp(E4M3_MIN, E4M3_MAX)
    scale_bytes = ideal.to(torch.float8_e4m3fn).view(torch.uint8) & 0x7F  # a NaN may be negative
    if search:
        scale_bytes = best_scales(blocks, factors, scale_bytes)

    steps = scale_bytes.view(torch.float8_e4m3fn).float() * factors
    scaled = (blocks / steps.unsqueeze(-1)).flatten(-2)
    magnitudes = scaled.abs()
    codes = (scaled < 0).to(torch.uint8) * 8
    for code, (below, above) in enumerate(itertools.pairwise(E2M1_MAGNITUDES)):
        midpoint = (below + above) / 2
        codes += magnitudes >= midpoint if code % 2 else magnitudes > midpoint  # ties to even
    return codes[:, 0::2] | codes[:, 1::2] << 4, scale_bytes


def _empty_values(
    codes: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    return codes.new_empty((*codes.shape[:-1], 2 * codes.shape[-1]), dtype=dtype)


def dequantize_rows(
    codes: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    values = _empty_values(codes, scales, global_scale, dtype)
    if values.numel() == 0:
        return values
    k = values.shape[-1]
    factors = None if global_scale is None else _scale_per_row(global_scale, codes)
    rows, codes, scales = (
        values.view(-1, k),
        codes.reshape(-1, k // 2),
        scales.reshape(-1, k // BLOCK),
    )
    if (has_kernels(codes) or (codes.is_cpu and INSTRUCTION_SETS)) and dtype != torch.float64:
        launch = ops.cpu_dequantize_rows if codes.is_cpu else ops.dequantize_rows
        is_aligned = codes.stride(1) == 1 and (codes.data_ptr() | codes.stride(0)) % 16 == 0
        launch.default(codes if is_aligned else _compact(codes), _compact(scales), factors, values)
        return values
    for chunk in _row_chunks(len(rows), k):
        part = dequantize_blocks(codes[chunk], scales[chunk])
        rows[chunk] = part if factors is None else part * factors[chunk]
    return values


# As operators, a compiler neither has to trace these nor can it reorder their arithmetic.
quantize_op = torch.library.custom_op("nvfp4_gemv::quantize", quantize_rows, mutates_args=())
quantize_op.register_fake(_empty_packed)
dequantize_op = torch.library.custom_op("nvfp4_gemv::dequantize", dequantize_rows, mutates_args=())
dequantize_op.register_fake(_empty_values)
