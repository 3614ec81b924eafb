"""The float64 gradient of a layer's input, and its accuracy bound."""

from __future__ import annotations

import itertools

import torch

from ..core.tensor import NVFP4Tensor
from .reference import Expected, exact_values


def exact_weights(weight: NVFP4Tensor) -> torch.Tensor:
    """In float64, from linear scales."""
    return exact_values(weight.data, weight.scales) * weight.scale_or_one().double()


def _transposed(
    grad: torch.Tensor, values: torch.Tensor, row_scales: torch.Tensor, by_torch: bool = False
) -> Expected:
    """Where the rows differ in global scale, the weights may round twice.

    torch's product is given rounded weights, and may round its partial sums.
    """
    info, sizes = torch.finfo(grad.dtype), values.abs()
    if by_torch or len(row_scales.unique()) > 1:
        sizes += 2.0**18 * info.eps * sizes.clamp(min=128 * info.tiny * row_scales.abs().max())
    return Expected(grad.double() @ values, grad.double().abs() @ sizes)


def exact_transposed(grad: torch.Tensor, weight: NVFP4Tensor, by_torch: bool = False) -> Expected:
    """[T, K], for a dense layer."""
    return _transposed(grad, exact_weights(weight), weight.scale_or_one(), by_torch)


def exact_input_gradient(
    grad: torch.Tensor, weight: NVFP4Tensor, offsets: torch.Tensor
) -> Expected:
    """[T, K], for experts."""
    factors = weight.scale_or_one().expand(*weight.shape[:2], 1)
    expected = Expected(*grad.new_zeros((2, len(grad), weight.shape[2]), dtype=torch.float64))
    bounds = itertools.pairwise([0, *offsets.tolist()])
    for (begin, end), values, own in zip(bounds, exact_weights(weight), factors, strict=True):
        part = _transposed(grad[begin:end], values, own)
        expected.values[begin:end], expected.magnitudes[begin:end] = part.values, part.magnitudes
    return expected
