"""Experts on `wgmma_narrow`, which needs no launch ahead of it."""

from __future__ import annotations

from ...core.formats import ceil_div
from ...core.problems import Experts
from .. import expert_load
from ..cost import Step, idle_share, start_terms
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

FAST_RATE_OF_AN_SM = 27e3  # kRateOfAnSm in csrc/sm90a/mainloop/depth.cuh


def _step(model: str, problem: Experts, config: WgmmaConfig, target: Target) -> Step:
    tile, sms, is_paired = config.tile_tokens, target.sm_count, config.ctas_per_sm > 1
    pieces, row_tiles = expert_load.pieces(problem, tile), ceil_div(problem.n, TILE_ROWS)
    count, depth = pieces.mean * row_tiles, ceil_div(problem.k, STAGE_K)
    # Two CTAs may share an SM, even beside an idle one, and each waits for its own loads.
    tiles, turns = (pieces.rounds(row_tiles, ctas) for ctas in (sms, config.ctas_per_sm * sms))
    tiles = max(tiles, config.ctas_per_sm)
    filled = problem.tokens / (tile * pieces.mean)
    streaming = stage_terms(problem, tiles * depth, count * depth / sms, filled) | {
        "stage_of_first_tile": depth,
        "stage_of_paired_cta": turns * depth * is_paired,
        "tile": tiles,
        "tile_of_cta": turns,
    }
    is_shallow = is_paired and tile == 8 and target.memory_rate <= FAST_RATE_OF_AN_SM * sms
    serial = {
        **start_terms(count, target),
        **expert_load.table_terms(problem),
        "stage_beside_idle_ctas": depth * idle_share(turns, count / (config.ctas_per_sm * sms)),
        "stage_of_shallow_queue": turns * depth * is_shallow,
    }
    return Step(model, expert_load.expert_bytes(problem), streaming, serial)


def _narrow_config(problem: Experts, tile: int, target: Target) -> WgmmaConfig:
    count = expert_load.pieces(problem, tile).mean * ceil_div(problem.n, TILE_ROWS)
    return WgmmaConfig(tile, ctas_per_sm=1 + (count > target.sm_count))


class NarrowExperts(Narrow, ExpertsKernel[WgmmaConfig]):
    def configs(self, problem: Experts, target: Target) -> list[WgmmaConfig]:
        return [_narrow_config(problem, tile, target) for tile in NARROW_TILES]

    def steps(self, problem: Experts, config: WgmmaConfig, target: Target) -> list[Step]:
        return [_step(f"wgmma.experts.{config.tile_tokens}", problem, config, target)]


class NarrowRouted(Narrow, RoutedKernel[WgmmaConfig]):
    def configs(self, problem: Experts, target: Target) -> list[WgmmaConfig]:
        return [_narrow_config(problem, NARROW_TILES[0], target)]

    def steps(self, problem: Experts, config: WgmmaConfig, target: Target) -> list[Step]:
        return [_step("wgmma.routed", problem, config, target)]
