"""The shape of the TMA ring (csrc/common/ring.cuh) for a given K."""

from __future__ import annotations

from typing import NamedTuple

from ..formats import ceil_div

WARP_K = 128
MAX_WARPS = 16


class RingConfig(NamedTuple):
    warps: int
    stages: int
    splits: int
    workers: int


def ring_config(k: int, workers: int, splits: int = 1, max_warps: int = MAX_WARPS) -> RingConfig:
    """Equal slabs, as wide as allowed, and about 60 KB of codes in flight."""
    k = max(k, 1)
    slabs = splits * ceil_div(k, splits * max_warps * WARP_K)
    warps = ceil_div(k, slabs * WARP_K)
    if k % (2 * WARP_K) == 0:
        warps += warps % 2  # so that scales can be copied 16 at a time
    # Wider slabs may leave the last splits with nothing.
    slabs = ceil_div(k, warps * WARP_K)
    splits = ceil_div(slabs, ceil_div(slabs, splits))
    return RingConfig(warps, min(8, round(60 / warps)), splits, workers)
