"""Finds the zeros that an unfinished download leaves in a file of the right size.

Weights may be zero by design, so each test looks for zeros that no producer would write.
"""

from __future__ import annotations

import warnings
from pathlib import Path

import torch

from ..core.formats import as_bytes
from ..core.tensor import NVFP4Tensor
from .files import TensorFiles

# Producers give a block of zeros a fixed scale, or one that has underflowed.
_SCALES_OF_ZERO_BLOCKS = 3
_TORN_BYTES = 16


def _lost_codes(codes: torch.Tensor, scales: torch.Tensor) -> bool:
    """Whether blocks of zeros have the varied scales of real values."""
    empty = codes.view(torch.int64) == 0
    return len(scales[empty].unique()) > _SCALES_OF_ZERO_BLOCKS


def _lost_scales(codes: torch.Tensor, scales: torch.Tensor) -> bool:
    """Whether a row that holds values has only zeros for scales."""
    rows = codes[scales.any(1) == 0]
    # A scale that underflows leaves its codes at zero, or at 6.
    magnitudes = rows & 0x07
    return bool(((magnitudes != 0) & (magnitudes != 7)).any())


def _has_torn_row(matrix: torch.Tensor) -> bool:
    """Whether rows of zeros begin in the middle of a row. Padding begins at the start of one."""
    rows = as_bytes(matrix.flatten(0, -2))
    ends_in_zeros = rows[:, -_TORN_BYTES:].any(1) == 0
    first_of_a_run = ends_in_zeros.clone()
    first_of_a_run[1:] &= ~ends_in_zeros[:-1]
    starts = first_of_a_run[:-1].nonzero().flatten().tolist()
    return any(rows[row].any() and not rows[row + 1].any() for row in starts)


class GapWatch:
    """Is shown the tensors as they are read, and warns once for each file."""

    def __init__(self, files: TensorFiles) -> None:
        self._files = files
        self._warned: set[Path] = set()
        self._blank: set[str] = set()
        matrices: dict[Path, list[str]] = {}
        for name, file in files.paths.items():
            if len(files.describe(name)[1]) > 1:
                matrices.setdefault(file, []).append(name)
        # One blank matrix may be by design, but hardly the last two of a file.
        self._endings = {file: set(x[-2:]) for file, x in matrices.items() if len(x) > 1}

    def see_dense(self, name: str, tensor: torch.Tensor) -> None:
        if tensor.dim() < 2 or tensor.numel() == 0 or not tensor.is_floating_point():
            return
        ending = self._endings.get(self._files.paths[name], set())
        if name in ending and not as_bytes(tensor).any():
            self._blank.add(name)
        if (name in ending and ending <= self._blank) or _has_torn_row(tensor):
            self._warn(name)

    def see_nvfp4(self, codes_name: str, scales_name: str, weight: NVFP4Tensor) -> None:
        if weight.data.numel() == 0:
            return
        if _lost_codes(weight.data, as_bytes(weight.scales)):
            self._warn(codes_name)
        elif _lost_scales(weight.data, as_bytes(weight.scales)):
            self._warn(scales_name)

    def _warn(self, name: str) -> None:
        if (file := self._files.paths[name]) not in self._warned:
            self._warned.add(file)
            warnings.warn(
                f"{name} in {file} has zeros where values belong, as after an unfinished "
                "download; fetch the file again",
                stacklevel=2,
            )
