"""Chooses the wgmma kernel's tile and cluster (csrc/sm90a/kernel.cuh) by estimating their time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..formats import ceil_div
from .target import LinearProblem, Target

TILE_ROWS = 128
STAGE_K = 256
TILE_TOKENS = (32, 64, 96, 128, 160, 192, 256)
MAX_SPLITS = 8
CLUSTER_START = 2.0  # microseconds
# Shared memory for the slots of x and for the sums that other CTAs of a split send.
SPARE_BYTES = 176_128


class WgmmaConfig(NamedTuple):
    tile_tokens: int
    splits: int

    def slot_bytes(self) -> int:
        return self.tile_tokens * (256 if self.tile_tokens <= 128 else 128)

    def evened(self, tokens: int) -> WgmmaConfig:
        """The smallest tile that cuts `tokens` into as few pieces as this one."""
        piece = ceil_div(tokens, max(1, ceil_div(tokens, self.tile_tokens)))
        return self._replace(tile_tokens=next(tile for tile in TILE_TOKENS if tile >= piece))

    def fits(self, slot_bytes: int = 0) -> bool:
        inbox = (self.splits - 1) * ceil_div(self.tile_tokens // 8, self.splits) * 4096
        return inbox + 3 * max(slot_bytes, self.slot_bytes()) <= SPARE_BYTES

    def works(self, tokens: int, n: int) -> int:
        return ceil_div(tokens, self.tile_tokens) * ceil_div(n, TILE_ROWS)

    def work_time(self, k: int) -> float:
        """Microseconds for one tile, fitted to an H100. Only the ratios matter."""
        tokens = self.tile_tokens
        stage = max(0.78 + 0.0058 * tokens, 0.45 + 0.0081 * tokens)
        exchange = math.pow(self.splits - 1, 0.8) * (0.6 + 0.004 * tokens)
        return ceil_div(ceil_div(k, STAGE_K), self.splits) * stage + 0.5 + 0.004 * tokens + exchange


def candidates(k: int) -> list[WgmmaConfig]:
    splits = range(1, min(MAX_SPLITS, ceil_div(max(k, 1), STAGE_K)) + 1)
    configs = (WgmmaConfig(*pair) for pair in itertools.product(TILE_TOKENS, splits))
    return [config for config in configs if config.fits()]


def wgmma_config(problem: LinearProblem, target: Target) -> WgmmaConfig:
    def time(config: WgmmaConfig) -> float:
        works = problem.batches * config.works(problem.tokens, problem.n)
        capacity = target.cluster_capacity[config.splits - 1]
        return ceil_div(works, capacity) * config.work_time(problem.k) if capacity else math.inf

    return min(candidates(problem.k), key=time)


def grouped_wgmma_config(problems: Sequence[LinearProblem], target: Target) -> WgmmaConfig:
    """The largest tile that a group may take. csrc/sm90a/grouped_wgmma.cu deals out the works."""

    def time(config: WgmmaConfig) -> float:
        capacity = target.cluster_capacity[config.splits - 1]
        tiles = [config.evened(problem.tokens) for problem in problems]
        slots = max((tile.slot_bytes() for tile in tiles), default=0)
        if capacity == 0 or not config.fits(slots):
            return math.inf
        parts = [
            (tile, tile.work_time(p.k), p.batches * tile.works(p.tokens, p.n))
            for tile, p in zip(tiles, problems, strict=True)
        ]
        count = sum(count for *_, count in parts)
        # A cluster takes only one work, so each later one pays for a launch.
        launch = CLUSTER_START * (config.splits > 1 and count > capacity)
        if count > 32 * capacity:
            return sum((each + launch) * count for _, each, count in parts) / capacity
        works = [
            each + launch for _, each, count in sorted(parts, reverse=True) for _ in range(count)
        ]
        # Rounds alternate in direction.
        loads = (
            sum(works[cta :: 2 * capacity]) + sum(works[2 * capacity - 1 - cta :: 2 * capacity])
            for cta in range(capacity)
        )
        return max(loads)

    return min(candidates(min((problem.k for problem in problems), default=0)), key=time)
