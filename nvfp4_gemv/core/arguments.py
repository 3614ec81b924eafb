"""Argument checks that every public function shares."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .formats import BLOCK


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}")


def require_dtype(name: str, dtype: object, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, got {dtype}")


def require_device(name: str, device: torch.device, other: str, expected: torch.device) -> None:
    if device != expected:
        raise ValueError(f"{name} is on {device}; expected {expected}, the device of {other}")


def require_whole_blocks(name: str, k: int) -> None:
    if k % BLOCK:
        raise ValueError(
            f"{name} has K = {k}; expected a multiple of {BLOCK}, the values that share a scale"
        )
