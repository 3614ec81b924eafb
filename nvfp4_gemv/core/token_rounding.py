"""Rounds tokens [T, K] to NVFP4 for a product, with `quantize`'s arithmetic.

`scales` is one global scale, or [1, 1, E] with one for each expert that `offsets` marks out.
"""

from __future__ import annotations

import torch

from .._native import has_kernels, ops
from .conversions import quantize_op
from .formats import BLOCK, ceil_div, decode
from .layouts import BAND_ROWS, blocked_strides


def rounded_tokens(
    x: torch.Tensor,
    scales: torch.Tensor,
    offsets: torch.Tensor | None,
    row_scales: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes times block scales, which is exact in the dtype of `x`; and `scales * row_scales`."""
    if not has_kernels(x):
        factors = scales if row_scales is None else scales * row_scales
        if offsets is not None and scales.numel() > 1:
            ends, tokens = offsets.cummax(0).values, torch.arange(len(x), dtype=torch.int32)
            experts = torch.searchsorted(ends, tokens, right=True).clamp(max=len(ends) - 1)
            scales = scales.view(-1, 1)[experts]
        return decode(*quantize_op(x.detach(), scales)).to(x.dtype), factors
    values = x.new_empty(x.shape)
    if row_scales is None or offsets is not None:
        factors = scales if row_scales is None else scales * row_scales
        ops.round_tokens.default(x, scales, offsets, values, None, None)
    else:
        factors = row_scales.new_empty(row_scales.numel())
        ops.round_tokens.default(x, scales, None, values, row_scales, factors)
    return values, factors


def packed_tokens(
    x: torch.Tensor, scales: torch.Tensor, offsets: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and blocked scales. Expert e's scales start at band `first token // 128 + e`."""
    tokens, k = x.shape
    bands = ceil_div(tokens, BAND_ROWS) + (0 if offsets is None else len(offsets))
    codes = x.new_empty((tokens, k // 2), dtype=torch.uint8)
    blocked = codes.new_empty(bands * blocked_strides(BAND_ROWS, k // BLOCK)[-1])
    ops.pack_tokens.default(x, scales, offsets, codes, blocked)
    return codes, blocked
