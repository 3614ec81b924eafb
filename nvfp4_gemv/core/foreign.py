"""Other libraries' NVFP4 tensors, as the fields of ours. No such library is imported."""

from __future__ import annotations

import math
from typing import Any

import torch

from .arguments import require_dtype, require_tensor
from .formats import BLOCK, SCALE_DTYPES
from .layout_choice import ScaleLayout
from .layouts import BAND_ROWS, from_blocked, padded_shapes

_TORCHAO_FIELDS = ("qdata", "scale", "per_tensor_scale", "is_swizzled_scales")


def _splits_bands(codes: torch.Tensor) -> bool:
    """Whether blocking all the rows together differs from blocking each matrix."""
    return math.prod(codes.shape[:-2]) > 1 and codes.shape[-2] % BAND_ROWS != 0


def torchao_scales(tensor: Any) -> tuple[torch.Tensor, ScaleLayout]:
    if not all(hasattr(tensor, name) for name in _TORCHAO_FIELDS):
        kind = type(tensor)
        raise TypeError(
            f"tensor must be torchao's NVFP4Tensor, got {kind.__module__}.{kind.__name__}"
        )
    *rows, k = tensor.shape
    if k != 2 * tensor.qdata.shape[-1]:
        raise ValueError(
            f"tensor is a transposed view, of shape {list(tensor.shape)}; expected its blocks to "
            "lie along the last dimension. Transpose it back."
        )
    scales = tensor.scale.reshape(-1)
    if not tensor.is_swizzled_scales:
        return scales, "linear"
    if _splits_bands(tensor.qdata):  # torchao blocks all the rows together
        return from_blocked(scales, math.prod(rows), k // BLOCK), "linear"
    return scales, "blocked"


def vllm_scales(codes: torch.Tensor, scales: torch.Tensor, layout: ScaleLayout) -> torch.Tensor:
    require_tensor("codes", codes)
    require_tensor("scales", scales)
    require_dtype("scales", scales.dtype, (*SCALE_DTYPES, torch.int32))
    if layout == "blocked" and _splits_bands(codes) and scales.dim() != codes.dim():
        *leading, rows, row_bytes = codes.shape
        each = padded_shapes(rows, 2 * row_bytes // BLOCK, leading)[-1]
        raise ValueError(
            f"scales has shape {list(scales.shape)}, which does not show whether the matrices of "
            f"codes {list(codes.shape)} were swizzled singly or together. Pass the scales as "
            f"{list(each)} if singly, or the codes as [rows, K/2] if together"
        )
    if scales.dtype == torch.int32:  # four to a word
        return scales.contiguous().view(torch.float8_e4m3fn)
    return scales
