"""Kernel choice: pure functions of the problem, the GPU and what was compiled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .experts import EXPERT_KERNELS
from .gemm import GEMM_KERNELS, GROUPED_GEMM_KERNELS
from .gemv import GEMV_KERNELS
from .linear import LINEAR_KERNELS
from .target import Choice, Kernel, Target, names_for, target_of

__all__ = ["OPERATIONS", "Choice", "Target", "all_kernels", "kernels", "takes", "target_of"]

_TABLES: dict[str, Sequence[Kernel[Any]]] = {
    "gemv": GEMV_KERNELS,
    "gemm": GEMM_KERNELS,
    "grouped_gemm": GROUPED_GEMM_KERNELS,
    "linear": LINEAR_KERNELS,
    "grouped_linear": EXPERT_KERNELS,
}
OPERATIONS = tuple(_TABLES)


def kernels(op: str, device: torch.device | str | int) -> list[str]:
    """The names that `kernel=` accepts for `op` on `device`, "auto" first."""
    if op not in _TABLES:
        raise ValueError(f"op is {op!r}; expected one of {', '.join(_TABLES)}")
    return names_for(_TABLES[op], target_of(torch.device(device)))


def takes(op: str, kernel: str, k: int, tokens: int = 1) -> bool:
    """Whether `kernel` accepts a problem of this size."""
    return not any(row.refusal(k, tokens) for row in _TABLES[op] if row.name == kernel)


def all_kernels(op: str) -> list[str]:
    """Every kernel of `op`, whatever the device."""
    return [row.name for row in _TABLES[op]]
