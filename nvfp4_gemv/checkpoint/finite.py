"""Refuses a tensor with a NaN, an infinity, or a value that its new dtype cannot hold."""

from __future__ import annotations

import torch

from ..core.formats import BLOCK, CHUNK_VALUES, E2M1_MAX, as_bytes, dequantize_blocks
from ..core.tensor import NVFP4Tensor


def _is_mask_or_bound(name: str, tensor: torch.Tensor) -> bool:
    """These hold infinities by design, as do the limits of Gemma 4's clipped layers."""
    last = name.rpartition(".")[2]
    if "mask" in last:
        return True
    return last != "weight" and tensor.dim() != 1 and not tensor[tensor.isfinite()].any()


def _overflow(peak: torch.Tensor, dtype: torch.dtype) -> str | None:
    if peak.to(dtype).isfinite():
        return None
    remedy = "; load it as bfloat16" if peak.bfloat16().isfinite() else ""
    return f"has a value of magnitude {float(peak):.4g}, which overflows {dtype}{remedy}"


def dense_problem(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> str | None:
    if not (tensor.numel() and tensor.is_floating_point()):
        return None
    peak = torch.stack(torch.aminmax(tensor)).abs().max()
    if peak.isnan():
        return "has a NaN"
    if (problem := _overflow(peak, dtype)) is None or _is_mask_or_bound(name, tensor.to(dtype)):
        return None
    return "has an infinity" if peak.isinf() else problem


def nvfp4_problem(weight: NVFP4Tensor, dtype: torch.dtype) -> str | None:
    """Its scales are linear, and checked."""
    if not weight.data.numel():
        return None
    scales, multiplier = as_bytes(weight.scales), weight.scale_or_one().double()
    bound = E2M1_MAX * scales.max().view(torch.float8_e4m3fn).double() * multiplier
    if _overflow(bound, dtype) is None:
        return None
    rows = max(1, CHUNK_VALUES // (BLOCK * scales.shape[1]))
    parts = zip(weight.data.split(rows), scales.split(rows), strict=True)
    peak = torch.stack([dequantize_blocks(*part).abs().max() for part in parts]).max()
    return _overflow(peak * multiplier, dtype)
