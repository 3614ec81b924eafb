"""Experts on `wgmma_narrow`, which needs no launch ahead of it."""

from __future__ import annotations

from ...core.formats import ceil_div
from ...core.problems import Experts
from .. import expert_load
from ..cost import Step, start_terms
from ..native import ExpertsKernel, RoutedKernel
from ..target import Target
from .tiles import (
    NARROW_TILES,
    STAGE_K,
    TILE_ROWS,
    Narrow,
    WgmmaConfig,
    stage_terms,
)


def _tile_count(problem: Experts, tile_tokens: int) -> float:
    return expert_load.pieces(problem, tile_tokens) * ceil_div(problem.n, TILE_ROWS)


def _step(model: str, problem: Experts, tile: int, target: Target) -> Step:
    count, depth = _tile_count(problem, tile), ceil_div(problem.k, STAGE_K)
    tiles = expert_load.rounds_of(count, target.sm_count, problem)
    filled = problem.tokens / (tile * expert_load.pieces(problem, tile))
    streaming = stage_terms(problem, tiles * depth, count * depth / target.sm_count, filled)
    # Two CTAs share an SM, and each waits for its own loads.
    turns = expert_load.rounds_of(count, 2 * target.sm_count, problem)
    streaming |= {"stage_of_first_tile": depth, "tile": tiles}
    streaming |= {"stage_of_cta": turns * depth, "tile_of_cta": turns}
    serial = {**start_terms(count, target), "tile_end": tiles}
    return Step(model, expert_load.expert_bytes(problem), streaming, serial)


def _narrow_config(problem: Experts, tile: int, target: Target) -> WgmmaConfig:
    return WgmmaConfig(tile, ctas_per_sm=1 + (_tile_count(problem, tile) > target.sm_count))


class NarrowExperts(Narrow, ExpertsKernel[WgmmaConfig]):
    def configs(self, problem: Experts, target: Target) -> list[WgmmaConfig]:
        return [_narrow_config(problem, tile, target) for tile in NARROW_TILES]

    def steps(self, problem: Experts, config: WgmmaConfig, target: Target) -> list[Step]:
        return [_step(f"wgmma.experts.{config.tile_tokens}", problem, config.tile_tokens, target)]


class NarrowRouted(Narrow, RoutedKernel[WgmmaConfig]):
    def configs(self, problem: Experts, target: Target) -> list[WgmmaConfig]:
        return [_narrow_config(problem, NARROW_TILES[0], target)]

    def steps(self, problem: Experts, config: WgmmaConfig, target: Target) -> list[Step]:
        step = _step("wgmma.routed", problem, config.tile_tokens, target)
        step.serial["sorted_id"] = problem.tokens
        return [step]
