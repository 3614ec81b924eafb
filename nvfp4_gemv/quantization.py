"""Quantising to NVFP4, with the arithmetic of NVIDIA ModelOpt (docs/formats.md)."""

from __future__ import annotations

import itertools

import torch

from .checks import require_dtype, require_tensor, require_whole_blocks
from .formats import BLOCK, E2M1_MAGNITUDES, E2M1_MAX, E4M3_MAX, E4M3_MIN, FLOAT_DTYPES
from .tensor import NVFP4Tensor, checked_global_scale, row_chunks, scale_per_row


def quantize(x: torch.Tensor, global_scale: torch.Tensor | float | None = None) -> NVFP4Tensor:
    """Quantises `x` [..., K] along its last dimension.

    `global_scale` defaults to the one that puts the largest magnitude at the top of the range.
    Values beyond a given one's range saturate.
    """
    require_tensor("x", x)
    require_dtype("x", x.dtype, FLOAT_DTYPES)
    if x.dim() == 0:
        raise ValueError("x has shape []; expected [..., K]")
    k = x.shape[-1]
    require_whole_blocks("x", k)
    x = x.detach()
    if global_scale is None:
        global_scale = _fitted_global_scale(x)
    global_scale = checked_global_scale(global_scale, "x", x).detach()

    data = x.new_empty((*x.shape[:-1], k // 2), dtype=torch.uint8)
    scales = x.new_empty((*x.shape[:-1], k // BLOCK), dtype=torch.uint8)
    if x.numel():
        rows, factors = x.reshape(-1, k), scale_per_row(global_scale, x)
        for chunk in row_chunks(len(rows), k):
            codes, block_scales = _quantize_rows(rows[chunk], factors[chunk])
            data.view(-1, k // 2)[chunk] = codes
            scales.view(-1, k // BLOCK)[chunk] = block_scales
    return NVFP4Tensor(data, scales.view(torch.float8_e4m3fn), global_scale)


def _fitted_global_scale(x: torch.Tensor) -> torch.Tensor:
    if x.numel() == 0:
        return x.new_ones((), dtype=torch.float32)
    lowest, highest = torch.aminmax(x)
    amax = torch.maximum(-lowest, highest).float()
    # A tensor as the divisor: on a GPU, torch multiplies by a number's reciprocal instead.
    scale = amax / torch.full_like(amax, E2M1_MAX * E4M3_MAX)
    return torch.where(scale == 0, 1.0, scale)


def _quantize_rows(rows: torch.Tensor, factors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    blocks = rows.float().unflatten(-1, (-1, BLOCK))
    amax = blocks.abs().amax(-1)
    ideal = amax / (E2M1_MAX * factors)
    ideal = torch.where((ideal == 0) | (amax == 0), 1.0, ideal).clamp(E4M3_MIN, E4M3_MAX)
    scale_bytes = ideal.to(torch.float8_e4m3fn).view(torch.uint8) & 0x7F  # a NaN may be negative

    steps = scale_bytes.view(torch.float8_e4m3fn).float() * factors
    scaled = (blocks / steps.unsqueeze(-1)).flatten(-2)
    magnitudes = scaled.abs()
    codes = (scaled < 0).to(torch.uint8) * 8
    for code, (below, above) in enumerate(itertools.pairwise(E2M1_MAGNITUDES)):
        midpoint = (below + above) / 2
        codes += magnitudes >= midpoint if code % 2 else magnitudes > midpoint  # ties to even
    return codes[:, 0::2] | codes[:, 1::2] << 4, scale_bytes
