"""The shape of the TMA ring (csrc/common/ring.cuh) for a given K."""

from __future__ import annotations

from typing import NamedTuple

from ..formats import ceil_div

WARP_K = 128
MAX_WARPS = 16


class RingConfig(NamedTuple):
    warps: int
    stages: int
    ctas_per_sm: int


def ring_config(k: int, max_warps: int = MAX_WARPS) -> RingConfig:
    """Equal slabs, as wide as allowed, and about 60 KB of codes in flight."""
    k = max(k, 1)
    slabs = ceil_div(k, max_warps * WARP_K)
    warps = ceil_div(k, slabs * WARP_K)
    if k % (2 * WARP_K) == 0:
        warps += warps % 2  # so that scales can be copied 16 at a time
    return RingConfig(warps, min(8, round(60 / warps)), 1)
