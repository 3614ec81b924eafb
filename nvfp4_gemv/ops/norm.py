"""The RMS norm of a decoding step."""

from __future__ import annotations

import torch

from .._native import has_kernels, ops
from ..core.formats import HALF_DTYPES


def _is_readable(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % 16 == 0


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    """`torch.rms_norm` over the weight's dimensions, with no gradient where the kernel runs."""
    suits_kernel = (
        has_kernels(x)
        and x.dtype in HALF_DTYPES
        and (weight.dtype, weight.device, weight.shape) == (x.dtype, x.device, x.shape[-1:])
        and x.numel() > 0
        and weight.numel() % 8 == 0
        and _is_readable(x)
        and _is_readable(weight)
    )
    if not suits_kernel:
        return torch.rms_norm(x, weight.shape, weight, eps)
    out = torch.empty_like(x)
    ops.rms_norm.default(x, weight, eps, out)
    return out
