"""The shape of the TMA ring (csrc/common/ring.cuh) for a given problem."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..core.formats import ceil_div
from .target import Target

WARP_K = 128
MAX_WARPS = 16
PANEL_OCTETS = 8
SPLIT_COST = 2.5


class RingConfig(NamedTuple):
    warps: int
    stages: int
    splits: int
    workers: int


def max_warps(target: Target) -> int:
    """Compute capability 12.x has less than half the shared memory."""
    return MAX_WARPS // 2 if target.major == 12 else MAX_WARPS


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


def split_ring_config(
    rows: int, k: int, batches: int, target: Target, slab_cost: float, max_splits: int = 8
) -> RingConfig:
    """The ring that finishes first, splitting K where rows are too few to fill the SMs.

    Costs count the time of one octet of a full slab. `slab_cost` is that of the other operand.
    """
    whole = ring_config(k, target.sm_count, 1, max_warps(target))
    if rows * batches == 0:
        return whole

    def cost(config: RingConfig) -> float:
        octets = ceil_div(ceil_div(rows, 8), max(1, config.workers // batches))
        if config.splits > 1 and (octets > PANEL_OCTETS or batches > config.workers):
            return math.inf
        slabs = ceil_div(k, config.splits * config.warps * WARP_K)
        work = slabs * config.warps / MAX_WARPS * (max(octets, 2) + slab_cost)
        return work * ceil_div(batches, config.workers) + SPLIT_COST * (config.splits > 1)

    capacities = enumerate(target.cluster_capacity[1:max_splits], start=2)
    split = (
        ring_config(k, capacity, splits, max_warps(target))
        for splits, capacity in capacities
        if capacity
    )
    return min((whole, *(config for config in split if config.splits > 1)), key=cost)
