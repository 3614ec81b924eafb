"""The float64 gradient of experts' input, and its accuracy bound."""

from __future__ import annotations

import itertools

import torch

from ..core.tensor import NVFP4Tensor
from .reference import Expected, exact_values


def exact_weights(weight: NVFP4Tensor) -> torch.Tensor:
    """In float64, from linear scales."""
    return exact_values(weight.data, weight.scales) * weight.scale_or_one().double()


def exact_input_gradient(
    grad: torch.Tensor, weight: NVFP4Tensor, offsets: torch.Tensor
) -> Expected:
    """[T, K]. Where an expert's rows differ in global scale, its weights may round twice."""
    info, factors = torch.finfo(grad.dtype), weight.scale_or_one().expand(*weight.shape[:2], 1)
    expected = Expected(*grad.new_zeros((2, len(grad), weight.shape[2]), dtype=torch.float64))
    bounds = itertools.pairwise([0, *offsets.tolist()])
    for (begin, end), values, own in zip(bounds, exact_weights(weight), factors, strict=True):
        rows, sizes = grad[begin:end].double(), values.abs()
        if len(own.unique()) > 1:
            sizes += 2.0**18 * info.eps * sizes.clamp(min=128 * info.tiny * own.abs().max())
        expected.values[begin:end] = rows @ values
        expected.magnitudes[begin:end] = rows.abs() @ sizes
    return expected
