"""Kernel choice: pure functions of the problem, the GPU and what was compiled."""

from __future__ import annotations

import torch

from ..formats import BLOCK
from .gemv import GEMV_KERNELS
from .target import Choice, Target, names_for, target_of

__all__ = ["OPERATIONS", "Choice", "Target", "all_kernels", "k_multiple", "kernels", "target_of"]

_TABLES = {"gemv": GEMV_KERNELS}
OPERATIONS = tuple(_TABLES)


def kernels(op: str, device: torch.device | str | int) -> list[str]:
    """The names that `kernel=` accepts for `op` on `device`, "auto" first."""
    if op not in _TABLES:
        raise ValueError(f"op is {op!r}; expected one of {', '.join(_TABLES)}")
    return names_for(_TABLES[op], target_of(torch.device(device)))


def k_multiple(op: str, kernel: str) -> int:
    """What K must be a multiple of for `kernel`."""
    return next((row.k_multiple for row in _TABLES[op] if row.name == kernel), BLOCK)


def all_kernels(op: str) -> list[str]:
    """Every kernel of `op`, whatever the device."""
    return [row.name for row in _TABLES[op]]
