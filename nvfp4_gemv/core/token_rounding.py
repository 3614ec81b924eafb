"""Rounds tokens [T, K] to NVFP4 for a product, with `quantize`'s arithmetic.

The layer's token scales are the global scale to round under: one, or [1, 1, E] with one for each
expert. Where it has none, each token gets the scale that fits it alone, so that no token can spoil
another. Both functions return the epilogue for the rounded tokens.
"""

from __future__ import annotations

import torch

from .._native import has_kernels, ops
from .conversions import quantize_op, scale_that_fits
from .epilogue import Epilogue
from .formats import BLOCK, ceil_div, dequantize_blocks
from .layouts import BAND_ROWS, blocked_strides
from .operands import Layer


def _scales_for_kernel(layer: Layer) -> tuple[torch.Tensor, bool]:
    """And whether the kernel has to fit them."""
    if (given := layer.epilogue.token_scales) is not None:
        return given, False
    return layer.x.new_empty(len(layer.x), dtype=torch.float32), True


def _scale_of_each_token(layer: Layer) -> torch.Tensor:
    """[T, 1] or [], in plain torch."""
    x, _, epilogue, _, offsets = layer
    if (given := epilogue.token_scales) is None:
        return scale_that_fits(x.detach().abs().amax(1, keepdim=True))
    if offsets is None or given.numel() == 1:
        return given.view(())
    ends, tokens = offsets.cummax(0).values, torch.arange(len(x), dtype=torch.int32)
    experts = torch.searchsorted(ends, tokens, right=True).clamp(max=len(ends) - 1)
    return given.view(-1, 1)[experts]


def rounded_tokens(layer: Layer) -> tuple[torch.Tensor, Epilogue]:
    """Codes times block scales, which is exact in the dtype of the tokens."""
    x, _, epilogue, _, offsets = layer
    if not has_kernels(x):
        scales = _scale_of_each_token(layer)
        values = dequantize_blocks(*quantize_op(x.detach(), scales)).to(x.dtype)
        return values, epilogue._replace(token_scales=scales)
    (scales, fit), row_scales = _scales_for_kernel(layer), epilogue.row_scales
    values = x.new_empty(x.shape)
    if fit:
        ops.round_tokens.default(x, scales, True, None, values, None, None)
        return values, epilogue._replace(token_scales=scales)
    # A given scale joins the rows', which spares the epilogue a pass.
    if row_scales is None or offsets is not None:
        factors = scales if row_scales is None else scales * row_scales
        ops.round_tokens.default(x, scales, False, offsets, values, None, None)
    else:
        factors = row_scales.new_empty(row_scales.numel())
        ops.round_tokens.default(x, scales, False, None, values, row_scales, factors)
    return values, epilogue._replace(row_scales=factors, token_scales=None)


def packed_tokens(layer: Layer) -> tuple[torch.Tensor, torch.Tensor, Epilogue]:
    """Codes and blocked scales. Expert e's scales start at band `first token // 128 + e`."""
    x, _, epilogue, _, offsets = layer
    (tokens, k), (scales, fit) = x.shape, _scales_for_kernel(layer)
    bands = ceil_div(tokens, BAND_ROWS) + (0 if offsets is None else len(offsets))
    codes = x.new_empty((tokens, k // 2), dtype=torch.uint8)
    blocked = codes.new_empty(bands * blocked_strides(BAND_ROWS, k // BLOCK)[-1])
    ops.pack_tokens.default(x, scales, fit, offsets, codes, blocked)
    return codes, blocked, epilogue._replace(token_scales=scales)
