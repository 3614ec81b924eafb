"""Kernel choice: pure functions of the problem, the GPU and what was compiled."""

from __future__ import annotations

import torch

from .gemv import GEMV_KERNELS
from .target import Choice, Target, names_for, target_of

__all__ = ["Choice", "Target", "kernels", "target_of"]

_TABLES = {"gemv": GEMV_KERNELS}


def kernels(op: str, device: torch.device | str | int) -> list[str]:
    """The names that `kernel=` accepts for `op` on `device`, "auto" first."""
    if op not in _TABLES:
        raise ValueError(f"op is {op!r}; expected one of {', '.join(_TABLES)}")
    return names_for(_TABLES[op], target_of(torch.device(device)))
