"""Chooses the wgmma kernel's tile and cluster (csrc/sm90a/kernel.cuh) by estimating their time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..core.formats import ceil_div
from .target import LinearProblem, Target

TILE_ROWS = 128
STAGE_K = 256
TILE_TOKENS = (32, 64, 96, 128, 160, 192, 256)
MAX_SPLITS = 8
SPREAD_FLAG_BYTES = 5120  # kSpreadFlagBytes in csrc/sm90a/linear_wgmma.h
# Microseconds: to send a tile's sums, and to clear the flags.
SPREAD_COST = 1.5
FLAGS_COST = 0.9
SPREAD_SLOWDOWN = 1.04  # CTAs at different k share no loads of the tokens
# Past this, little is left to even out, and CTAs that move in step share more through L2.
MAX_SPREAD_ROUNDS = 8
# Shared memory for the slots of x and for the sums that other CTAs of a split send.
SPARE_BYTES = 176_128


class WgmmaConfig(NamedTuple):
    tile_tokens: int
    splits: int

    def evened(self, tokens: int) -> WgmmaConfig:
        """The smallest tile that cuts `tokens` into as few pieces as this one."""
        piece = ceil_div(tokens, max(1, ceil_div(tokens, self.tile_tokens)))
        return self._replace(tile_tokens=next(tile for tile in TILE_TOKENS if tile >= piece))

    def fits(self) -> bool:
        inbox = (self.splits - 1) * ceil_div(self.tile_tokens // 8, self.splits) * 4096
        slot = self.tile_tokens * (256 if self.tile_tokens <= 128 else 128)
        return inbox + 3 * slot <= SPARE_BYTES

    def works(self, problem: LinearProblem) -> int:
        token_tiles = ceil_div(problem.tokens, self.tile_tokens)
        return problem.batches * token_tiles * ceil_div(problem.n, TILE_ROWS)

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


def _dense_time(config: WgmmaConfig, problem: LinearProblem, target: Target) -> float:
    capacity = target.cluster_capacity[config.splits - 1]
    rounds = ceil_div(config.works(problem), capacity) if capacity else math.inf
    return rounds * config.work_time(problem.k)


def wgmma_config(problem: LinearProblem, target: Target) -> WgmmaConfig:
    return min(candidates(problem.k), key=lambda config: _dense_time(config, problem, target))


class Estimate(NamedTuple):
    time: float
    tile_tokens: int  # the largest that a group takes


def _grouped_estimate(
    largest: int, problems: Sequence[LinearProblem], sms: int, spread: bool
) -> Estimate:
    tiles = [(WgmmaConfig(largest, 1).evened(problem.tokens), problem) for problem in problems]
    works = sum(tile.works(problem) for tile, problem in tiles)
    if works == 0:
        return Estimate(0, largest)
    largest = max(tile.tile_tokens for tile, _ in tiles)
    mean = sum(tile.works(p) * tile.work_time(p.k) for tile, p in tiles) / works
    if not spread:
        # Works go from the largest tile down, so the first CTA has the longest of every round.
        time, dealt = 0.0, 0
        for tile, problem in sorted(tiles, key=lambda pair: (pair[0], pair[1].k), reverse=True):
            rounds = ceil_div(dealt + tile.works(problem), sms) - ceil_div(dealt, sms)
            time, dealt = time + rounds * tile.work_time(problem.k), dealt + tile.works(problem)
        return Estimate(max(time, *(tile.work_time(p.k) for tile, p in tiles)), largest)
    if works > MAX_SPREAD_ROUNDS * sms:
        return Estimate(math.inf, largest)
    collect = 0.2 + 0.006 * largest
    ways = min(sms / works, math.sqrt(mean / collect))
    return Estimate(SPREAD_SLOWDOWN * mean / ways + max(ways, 1) * collect + SPREAD_COST, largest)


def grouped_estimate(problems: Sequence[LinearProblem], target: Target, spread: bool) -> Estimate:
    """The best of the grouped kernel's tiles, with whole works or spread (csrc/sm90a/spread.h)."""
    estimates = (_grouped_estimate(x, problems, target.sm_count, spread) for x in TILE_TOKENS)
    return min(estimates, key=lambda estimate: (estimate.time, -estimate.tile_tokens))


def spreading_pays(problem: LinearProblem, target: Target) -> bool:
    whole = _dense_time(wgmma_config(problem, target), problem, target)
    spread = grouped_estimate([problem], target, True)
    # More tensor cores at work lower the clock, and more so with larger tiles.
    slowdown = 1 + min(0.09, spread.tile_tokens / 1600)
    return slowdown * spread.time + FLAGS_COST < whole


def workspace_bytes(tile_tokens: int, target: Target) -> int:
    return SPREAD_FLAG_BYTES + target.sm_count * tile_tokens * TILE_ROWS * 4
