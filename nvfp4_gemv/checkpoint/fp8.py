"""Gives a dequantised FP8 weight its codes back. 16 bits are enough to tell them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from ..core.formats import CHUNK_VALUES, ceil_div

USUAL_BLOCK = [128, 128]
_LARGEST = torch.finfo(torch.float8_e4m3fn).max


class FP8Weight(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor  # a matrix
    strategy: str  # whether a scale serves the "tensor", a "channel" or a "block"


def block_of(label: Mapping[str, Any]) -> list[int]:
    return label.get("weight_block_size") or USUAL_BLOCK


def encoded(weight: torch.Tensor, scales: torch.Tensor, block: list[int]) -> FP8Weight | None:
    """None unless the result dequantises to `weight` exactly, as it does if that is unchanged."""
    n, k = weight.shape
    scales = scales.reshape(len(scales) if scales.dim() else 1, -1)
    for strategy, (rows, columns) in {"tensor": (n, k), "channel": (1, k), "block": block}.items():
        if scales.shape == (ceil_div(n, rows), ceil_div(k, columns)):
            codes = _codes(weight, scales.float(), rows, columns)
            return None if codes is None else FP8Weight(codes, scales, strategy)
    return None


def _codes(
    weight: torch.Tensor, scales: torch.Tensor, rows: int, columns: int
) -> torch.Tensor | None:
    n, k = weight.shape
    codes, step = torch.empty(n, k, dtype=torch.float8_e4m3fn), max(1, CHUNK_VALUES // k)
    parts = (x.split(step) for x in (codes, weight.detach(), torch.arange(n) // rows))
    for out, part, places in zip(*parts, strict=True):
        values, own = part.cpu(), scales[places][:, torch.arange(k) // columns]
        out.copy_((values / own).nan_to_num_().clamp_(-_LARGEST, _LARGEST))
        if not torch.equal((out.float() * own).to(values.dtype), values):
            return None
    return codes
