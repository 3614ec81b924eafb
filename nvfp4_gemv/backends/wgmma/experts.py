"""Experts on wgmma."""

from __future__ import annotations

import math

from ...core.formats import ceil_div
from ...core.operands import Layer
from ...core.problems import Experts, Fp8Experts
from .. import expert_load
from ..cost import Step, start_terms
from ..native import ExpertsKernel, RoutedKernel, launch_layer
from ..target import Target
from .dense import fp8_operands_step
from .tiles import (
    NARROW_TILES,
    STAGE_K,
    TILE_ROWS,
    WIDE_TILES,
    Narrow,
    WgmmaConfig,
    Wide,
    stage_terms,
    tile_for,
)


def _tile_count(problem: Experts, tile_tokens: int) -> float:
    return expert_load.pieces(problem, tile_tokens) * ceil_div(problem.n, TILE_ROWS)


def _step(model: str, problem: Experts, tile: int, target: Target) -> Step:
    count, depth = _tile_count(problem, tile), ceil_div(problem.k, STAGE_K)
    tiles = expert_load.rounds_of(count, target.sm_count, problem)
    filled = problem.tokens / (tile * expert_load.pieces(problem, tile))
    streaming = stage_terms(problem, tiles * depth, count * depth / target.sm_count, filled)
    streaming["stage_of_first_tile"] = depth
    streaming["tile"] = tiles
    if tile in NARROW_TILES:  # two CTAs share an SM, and each waits for its own loads
        turns = expert_load.rounds_of(count, 2 * target.sm_count, problem)
        streaming |= {"stage_of_cta": turns * depth, "tile_of_cta": turns}
    serial = {**start_terms(count, target), "tile_end": tiles}
    return Step(model, expert_load.expert_bytes(problem), streaming, serial)


def _wide_step(model: str, problem: Experts, target: Target) -> Step:
    """The device picks the tile. It is likely to hold an expert, unless that leaves SMs idle."""
    largest = tile_for(math.ceil(expert_load.usual_tokens(problem)), WIDE_TILES[-1])
    tile = next(x for x in WIDE_TILES if x == largest or _tile_count(problem, x) <= target.sm_count)
    step = _step(model, problem, tile, target)
    step.streaming["token_of_stage"] = step.streaming["stage"] * tile
    step.serial["token_of_tile_end"] = step.serial["tile_end"] * tile
    return step


class WideExperts(Wide, ExpertsKernel[WgmmaConfig]):
    def configs(self, problem: Experts, target: Target) -> list[WgmmaConfig]:
        return [WgmmaConfig(min(ceil_div(8, ceil_div(problem.k, 256)), max(1, int(_tile_count(problem, 256) / 132 / 4))), 96, 6, 0, 0)]

    def steps(self, problem: Experts, config: WgmmaConfig, target: Target) -> list[Step]:
        return [_wide_step("wgmma.experts", problem, target)]


class Fp8WideExperts(WideExperts):
    op = Fp8Experts.op

    def steps(self, problem: Experts, config: WgmmaConfig, target: Target) -> list[Step]:
        values = problem.experts * problem.n * problem.k
        rounding = fp8_operands_step(problem.tokens, problem.k, values)
        return [rounding, _wide_step("wgmma.fp8.experts", problem, target)]

    def launch(self, operands: Layer, config: WgmmaConfig) -> None:
        launch_layer("wgmma_fp8", operands, config)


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
