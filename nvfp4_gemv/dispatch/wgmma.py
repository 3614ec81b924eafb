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
# Shared memory for the slots of x and for the sums that other CTAs of a split send.
SPARE_BYTES = 176_128


class WgmmaConfig(NamedTuple):
    tile_tokens: int
    splits: int

    def fits(self) -> bool:
        inbox = (self.splits - 1) * ceil_div(self.tile_tokens // 8, self.splits) * 4096
        slot = self.tile_tokens * (256 if self.tile_tokens <= 128 else 128)
        return inbox + 3 * slot <= SPARE_BYTES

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


def wgmma_config(problems: Sequence[LinearProblem], target: Target) -> WgmmaConfig:
    """One configuration for all the problems of a launch."""

    def time(config: WgmmaConfig) -> float:
        capacity = target.cluster_capacity[config.splits - 1]
        parts = [(p.batches * config.works(p.tokens, p.n), config.work_time(p.k)) for p in problems]
        works = sum(count for count, _ in parts)
        if works == 0 or capacity == 0:
            return math.inf
        mean = sum(count * each for count, each in parts) / works
        return max(ceil_div(works, capacity) * mean, *(each for _, each in parts))

    return min(candidates(min((problem.k for problem in problems), default=0)), key=time)
