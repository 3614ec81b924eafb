"""Refuses a tensor with a NaN, an infinity, or a value that its new dtype cannot hold."""

from __future__ import annotations

import torch

from ..core.formats import BLOCK, CHUNK_VALUES, E2M1_MAX, E4M3_MAX, as_bytes, dequantize_blocks
from ..core.tensor import NVFP4Tensor
from ..packed.fp8 import FP8Weight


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
    bound = E2M1_MAX * scales.max().view(torch.float8_e4m3fn).double() * multiplier.max()
    if _overflow(bound, dtype) is None:
        return None
    rows = max(1, CHUNK_VALUES // (BLOCK * scales.shape[-1]))
    parts = zip(*(x.flatten(0, -2).split(rows) for x in (weight.data, scales)), strict=True)
    peaks = torch.cat([dequantize_blocks(*part).abs().amax(1) for part in parts])
    return _overflow((peaks.view(*scales.shape[:-1], 1) * multiplier).max(), dtype)


def fp8_problem(weight: FP8Weight) -> str | None:
    if not weight.numel():
        return None
    if any((part & 0x7F).max() == 0x7F for part in as_bytes(weight.codes).flatten().split(1 << 24)):
        return "has a NaN"
    if _overflow(E4M3_MAX * weight.scales.double().max(), weight.dtype) is None:
        return None
    rows = max(1, CHUNK_VALUES // weight.shape[1])
    parts = (
        weight.dequantize(torch.float32, slice(i, i + rows)) for i in range(0, len(weight), rows)
    )
    return _overflow(torch.stack([part.abs().max() for part in parts]).max(), weight.dtype)
