"""Tells a gap in one tensor from zeros by design.

Padding and pruning follow rows and columns. A download's gap is one run of a file's bytes, which
begins and ends anywhere.
"""

from __future__ import annotations

import torch

from ..core.formats import BLOCK, as_bytes

_GRAIN = 32  # runs are sought in pieces of this many bytes
_MOST_RUNS = 16  # a sparse tensor has too many to judge, so only the longest are
_SECTOR, _PAGE = 512, 4096  # a gap in dense values fills a row and a sector, or else a page
_LEAST_PACKED_GAP = 64
_NEARBY_ROWS = 8
_RAREST_ZEROS = 1e-3
_IMPLAUSIBLE = 1e-8
# Producers give a block of zeros a fixed scale, or one that has underflowed.
_SCALES_OF_ZERO_BLOCKS = 3


def _leading_zeros(data: torch.Tensor) -> int:
    return int((data.cumsum(0) == 0).sum())


def _runs(matrix: torch.Tensor, least: int, ends_file: bool) -> list[tuple[int, int]]:
    """The bounds, in elements, of runs of `least` zero bytes, or of fewer that end the file."""
    data, size = as_bytes(matrix).flatten(), matrix.element_size()
    least = min(least, len(data))
    # Most tensors have no such run, which a sample shows.
    words = data[: len(data) // 8 * 8].view(torch.int64)
    if words[:: max(1, least // 16)].all() and data[-_GRAIN:].any():
        return []
    grains = words[: len(words) // 4 * 4].view(-1, 4)
    blank = torch.cat([~part.any(1) for part in grains.split(1 << 18)])
    edges = torch.nn.functional.pad(blank, (1, 1)).diff().nonzero().view(-1, 2) * _GRAIN
    longest = (edges[:, 1] - edges[:, 0]).argsort(descending=True)[:_MOST_RUNS]
    runs = []
    for start, stop in edges[longest].tolist():
        start -= _leading_zeros(data[max(0, start - _GRAIN) : start].flip(0))
        stop += _leading_zeros(data[stop : stop + _GRAIN])
        if stop - start >= least or (ends_file and stop == len(data)):
            runs.append((-(-start // size), stop // size))
    return runs


def _is_tear(row: torch.Tensor, columns: slice, nearby: torch.Tensor) -> bool:
    """Whether the zeros in these columns are implausible, beside the row's rest and its peers."""
    rest = torch.cat([row[: columns.start], row[columns.stop :]]).float()
    if not rest.numel() or rest.abs().max() < torch.finfo(row.dtype).tiny:  # it has underflowed
        return False
    after = row[columns.stop :][:2].float()
    if after.tolist() == [1, 1] and (nearby != 1).any():  # the cosines after position 0's sines
        return False
    shares = [(rest == 0).float().mean(), *(nearby[:, columns] == 0).float().mean(1)]
    chance_of_zero = max(_RAREST_ZEROS, *map(float, shares))
    return bool(chance_of_zero ** (columns.stop - columns.start) < _IMPLAUSIBLE)


def has_torn_row(tensor: torch.Tensor, ends_file: bool) -> bool:
    """Whether a long run of zeros begins or ends in the middle of a row of dense values."""
    rows, width = tensor.flatten(0, -2), tensor.shape[-1]
    for start, stop in _runs(rows, min(max(_SECTOR, rows[0].nbytes), _PAGE), ends_file):
        first, last = start // width, (stop - 1) // width
        sides = (rows[:first][-_NEARBY_ROWS:], rows[last + 1 :][:_NEARBY_ROWS])
        nearby = torch.cat([side.float() for side in sides])
        for row in {first, last}:
            columns = slice(max(0, start - row * width), min(width, stop - row * width))
            if _is_tear(rows[row], columns, nearby[nearby.any(1)]):
                return True
    return False


def has_lost_codes(codes: torch.Tensor, scales: torch.Tensor, ends_file: bool) -> bool:
    """Whether a run of zero blocks has the varied scales of real values."""
    for start, stop in _runs(codes, _LEAST_PACKED_GAP, ends_file):
        # GPTQ clears the columns that no sample reached, after it has chosen their scales.
        is_column = stop - start < codes.shape[1] and not codes[:, start % codes.shape[1]].any()
        own = as_bytes(scales).flatten()[-(-2 * start // BLOCK) : 2 * stop // BLOCK]
        if len(own.unique()) > _SCALES_OF_ZERO_BLOCKS and not is_column:
            return True
    return False


def has_lost_scales(codes: torch.Tensor, scales: torch.Tensor) -> bool:
    """Whether a run of blocks that hold values has zeros for scales."""
    for start, stop in _runs(scales, _LEAST_PACKED_GAP, ends_file=False):
        # A scale that underflows leaves its codes at zero, or at 6.
        magnitudes = codes.view(-1, BLOCK // 2)[start:stop] & 0x07
        if ((magnitudes != 0) & (magnitudes != 7)).any():
            return True
    return False
