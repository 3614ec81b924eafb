"""Finds the zeros that an unfinished download leaves in a file of the right size.

Weights may be zero by design, so each test looks for zeros that no producer would write. This
module judges runs that span tensors, and `zero_runs` those inside one.
"""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from ..core.formats import as_bytes
from ..core.tensor import NVFP4Tensor
from .files import TensorFiles
from .zero_runs import has_lost_codes, has_lost_scales, has_torn_row

_EDGE_BYTES = 8
_BY_DESIGN = "zeros_by_design"  # in a file's metadata
_NORM = re.compile(r"(norm\w*|\bln_\w+)\.weight$", re.IGNORECASE)


class _Zeros(NamedTuple):
    """Where a tensor has them."""

    at_start: bool = False
    at_end: bool = False
    throughout: bool = False

    @property
    def at_an_edge(self) -> bool:
        return (self.at_start or self.at_end) and not self.throughout


def _zeros_of(tensor: torch.Tensor) -> _Zeros:
    data = as_bytes(tensor.flatten())
    at_start, at_end = not data[:_EDGE_BYTES].any(), not data[-_EDGE_BYTES:].any()
    return _Zeros(at_start, at_end, at_start and at_end and not data.max())


def note_of_zeros(tensors: Mapping[str, torch.Tensor]) -> dict[str, str]:
    """Metadata for a file of these tensors, so that those which are all zeros pass for no gap."""
    blank = [name for name, x in tensors.items() if x.numel() and _zeros_of(x).throughout]
    return {_BY_DESIGN: " ".join(blank)} if blank else {}


def _kind(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)


def _owners(name: str) -> list[str]:
    """The modules that hold a tensor, from the outermost in."""
    return [name[: dot.start()] for dot in re.finditer(r"\.", name)]


class GapWatch:
    """Is shown the tensors as they are read. Some gaps show only in `finish`."""

    def __init__(self, files: TensorFiles) -> None:
        self._files = files
        self._last_of_files = set({file: name for name, file in files.paths.items()}.values())
        notes = (own.get(_BY_DESIGN, "") for own in files.metadata.values())
        self._by_design = {name for note in notes for name in note.split()}
        self._zeros: dict[str, _Zeros] = {}
        self._matrices: set[str] = set()
        self._norms: set[str] = set()
        self._multiplying_norms: set[str] = set()

    def error(self, name: str) -> ValueError:
        problem = "has zeros where values belong, as after an unfinished download"
        return self._files.error(name, f"{problem}; fetch the file again")

    def see_dense(self, name: str, tensor: torch.Tensor) -> None:
        if not tensor.numel() or name in self._by_design:
            return
        self._zeros[name] = _zeros_of(tensor)
        if tensor.dim() == 1 and _NORM.search(name):
            self._norms.add(name)
            if (tensor > 0).sum() > 0.9 * len(tensor):
                self._multiplying_norms.add(name)
        elif tensor.dim() > 1 and tensor.is_floating_point():
            self._matrices.add(name)
            if has_torn_row(tensor, name in self._last_of_files):
                raise self.error(name)

    def see_nvfp4(self, codes: str, scales: str, weight: NVFP4Tensor) -> None:
        if not weight.data.numel() or codes in self._by_design:
            return
        rows = weight.data.flatten(0, -2), weight.scales.flatten(0, -2)
        if has_lost_codes(*rows, codes in self._last_of_files):
            raise self.error(codes)
        if has_lost_scales(*rows):
            raise self.error(scales)
        # Codes of zero are by design if they kept the scales that a producer gives them.
        is_blank = _zeros_of(weight.scales).throughout and _zeros_of(weight.data).throughout
        self._zeros[codes] = _Zeros(is_blank, is_blank, is_blank)
        self._matrices.add(codes)

    def see_fp8_scales(
        self, name: str, codes: torch.Tensor, scales: torch.Tensor, block: tuple[int, int]
    ) -> None:
        """Only a block of zeros has a scale of zero."""
        rows, columns = block
        is_zero = as_bytes(scales) == 0 if scales.element_size() == 1 else scales == 0
        for row in is_zero.any(1).nonzero().flatten().tolist():
            own = is_zero[row].repeat_interleave(columns)[: codes.shape[1]]
            if (as_bytes(codes)[row * rows : (row + 1) * rows, own] & 0x7F).any():
                raise self.error(name)

    def finish(self) -> None:
        by_file: dict[Path, list[str]] = {}
        for name, file in self._files.paths.items():
            by_file.setdefault(file, []).append(name)
        for names in by_file.values():
            seen = [name for name in names if name in self._zeros]
            matrices = [name for name in seen if name in self._matrices]
            is_all_seen = all(x in self._zeros or x in self._by_design for x in names)
            is_blank = is_all_seen and all(self._zeros[x].throughout for x in seen)
            if is_blank and matrices and len(by_file) > 1:
                raise self.error(matrices[0])
            for run in self._runs(seen):
                ends_file = run[-1] == seen[-1] and self._zeros[run[-1]].at_end
                if lost := self._lost(run, ends_file):
                    raise self.error(lost)

    def _runs(self, names: list[str]) -> Iterator[list[str]]:
        """The tensors that each run of zeros touches, from the end of the first one on."""
        run: list[str] = []
        for name in names:
            zeros = self._zeros[name]
            if run and zeros.at_start:
                run.append(name)
                if zeros.throughout:
                    continue
            if run:
                yield run
            run = [name] if zeros.at_end else []
        if run:
            yield run

    def _lost(self, run: list[str], ends_file: bool) -> str | None:
        """One blank matrix or norm may be by design, but hardly a stretch of unrelated ones."""
        if len(run) == 1 and not ends_file:
            return None
        norms = [x for x in run if x in self._norms and self._is_odd_norm(x)]
        if not (norms or ends_file):
            return None
        matrices = [x for x in run if x in self._matrices and not self._is_pruned(x)]
        is_lost = (
            (ends_file and (norms or len(matrices) > 1))
            or any(self._zeros[x].at_an_edge for x in norms)
            or (norms and any(self._zeros[x].throughout for x in matrices))
        )
        return (norms or matrices)[-1] if is_lost else None

    def _is_odd_norm(self, name: str) -> bool:
        """Whether its zeros set it apart from the other norms of its part of the model."""
        part = re.sub(r"\d+\..*|[^.]+\.weight$", "", name)
        peers = [x for x in self._norms if x != name and x.startswith(part)]
        if self._zeros[name].at_an_edge:
            return 2 * sum(self._zeros[x].at_an_edge for x in peers) < len(peers)
        # Gemma's norms add 1, and so begin as zeros.
        multiplying = self._multiplying_norms.intersection(peers)
        return 2 * len(multiplying) >= len(peers) > 0 and not self._is_pruned(name)

    def _is_pruned(self, name: str) -> bool:
        """Whether its expert or block is wholly blank, while another of that kind is not."""
        return _kind(name) in self._live_kinds and not self._blank_modules.isdisjoint(_owners(name))

    @functools.cached_property
    def _live_kinds(self) -> set[str]:
        return {_kind(name) for name, zeros in self._zeros.items() if not zeros.throughout}

    @functools.cached_property
    def _blank_modules(self) -> set[str]:
        blank = [name for name in self._matrices if self._zeros[name].throughout]
        counts = Counter(owner for name in blank for owner in _owners(name))
        live = {x for name in self._matrices.difference(blank) for x in _owners(name)}
        return {owner for owner, count in counts.items() if count > 1} - live
