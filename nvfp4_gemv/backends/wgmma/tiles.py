"""Estimates the wgmma kernel's time (csrc/sm90a/kernel.cuh) for each tile and cluster."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..core.formats import ceil_div
from ..core.problems import Linear
from .target import Target

_COSTS = {
    name: (float(fixed), float(per_token))
    for name, fixed, per_token in re.findall(
        r"Cost k(\w+)\{(.+)f, (.+)f\}", Path(__file__).with_suffix(".h").read_text()
    )
}
TILE_ROWS = 128
STAGE_K = 256
TILE_TOKENS = (32, 64, 96, 128, 160, 192, 256)
LARGEST_SHUFFLED_TILE = 128  # kLargestTile in csrc/sm90a/shuffled_wgmma.cu
MAX_SPLITS = 8
# Microseconds: to send a tile's sums; for a lone layer to wait for them; to shuffle the tokens.
SPREAD_COST = 1.5
WAIT_COST = 0.9
SHUFFLE_COST = 3.0
SPREAD_SLOWDOWN = 1.04  # CTAs at different k share no loads of the tokens
# Past this, little is left to even out, and CTAs that move in step share more through L2.
MAX_SPREAD_ROUNDS = 8
# Shared memory for the slots of x and for the sums that other CTAs of a split send.
SPARE_BYTES = 173_056


def _cost(step: str, tile_tokens: int) -> float:
    fixed, per_token = _COSTS[step]
    return fixed + per_token * tile_tokens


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

    def works(self, problem: Linear) -> int:
        token_tiles = ceil_div(problem.tokens, self.tile_tokens)
        return problem.batches * token_tiles * ceil_div(problem.n, TILE_ROWS)

    def work_time(self, k: int) -> float:
        """Microseconds for one tile, fitted to an H100. Only the ratios matter."""
        tokens = self.tile_tokens
        stage = max(_cost("DecodingStage", tokens), _cost("MultiplyingStage", tokens))
        exchange = math.pow(self.splits - 1, 0.8) * _cost("Exchange", tokens)
        stages = ceil_div(ceil_div(k, STAGE_K), self.splits)
        return stages * stage + _cost("Store", tokens) + exchange


def candidates(k: int) -> list[WgmmaConfig]:
    splits = range(1, min(MAX_SPLITS, ceil_div(max(k, 1), STAGE_K)) + 1)
    configs = (WgmmaConfig(*pair) for pair in itertools.product(TILE_TOKENS, splits))
    return [config for config in configs if config.fits()]


def _dense_time(config: WgmmaConfig, problem: Linear, target: Target) -> float:
    capacity = target.cluster_capacity[config.splits - 1]
    rounds = ceil_div(config.works(problem), capacity) if capacity else math.inf
    return rounds * config.work_time(problem.k)


def ranked_configs(problem: Linear, target: Target) -> list[WgmmaConfig]:
    return sorted(candidates(problem.k), key=lambda config: _dense_time(config, problem, target))


class Estimate(NamedTuple):
    time: float
    tile_tokens: int  # the largest that a group takes


def _grouped_estimate(largest: int, problems: Sequence[Linear], sms: int, spread: bool) -> Estimate:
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
    collect = _cost("Collect", largest)
    ways = min(sms / works, math.sqrt(mean / collect))
    return Estimate(SPREAD_SLOWDOWN * mean / ways + max(ways, 1) * collect + SPREAD_COST, largest)


def grouped_estimates(problems: Sequence[Linear], target: Target, spread: bool) -> list[Estimate]:
    """The grouped kernel's tiles, best first, with whole works or spread (csrc/sm90a/spread.h)."""
    estimates = {_grouped_estimate(x, problems, target.sm_count, spread) for x in TILE_TOKENS}
    return sorted(estimates, key=lambda estimate: (estimate.time, -estimate.tile_tokens))


def _spread_time(problem: Linear, target: Target) -> Estimate:
    time, tile_tokens = grouped_estimates([problem], target, True)[0]
    # More tensor cores at work lower the clock: more so with larger tiles, and over a longer time.
    slowdown = min(0.09, tile_tokens / 1600) * min(1, time / 60)
    return Estimate(time * (1 + slowdown) + WAIT_COST, tile_tokens)


def _whole_time(problem: Linear, target: Target) -> float:
    return _dense_time(ranked_configs(problem, target)[0], problem, target)


def spreading_pays(problem: Linear, target: Target) -> bool:
    return _spread_time(problem, target).time < _whole_time(problem, target)


def shuffling_pays(problem: Linear, target: Target) -> bool:
    """Whether a launch that shuffles the tokens, and then spreading, is the fastest way."""
    if not 0 < problem.tokens <= LARGEST_SHUFFLED_TILE or problem.n * problem.batches == 0:
        return False
    (spread, tile_tokens), whole = _spread_time(problem, target), _whole_time(problem, target)
    # Tiles that all but fill the SMs are cut alike, as clusters would cut them.
    idle = target.sm_count % WgmmaConfig(tile_tokens, 1).works(problem)
    time = min(spread, whole + WAIT_COST) if idle <= target.sm_count // 32 else spread
    saved_share = 0.15 - tile_tokens / 2000
    return time * (1 - saved_share) + SHUFFLE_COST < min(spread, whole)
