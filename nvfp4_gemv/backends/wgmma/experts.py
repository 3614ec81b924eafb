"""Experts in pieces of any size (csrc/sm90a/experts): one product, or a whole MoE layer."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from ...core.formats import ceil_div
from ...core.operands import Layer, LayerInMoe, MoeOperands
from ...core.problems import Experts, Fp8Experts, Fp8Moe, Moe
from .. import expert_load
from ..cost import CACHED_BYTES, Step, idle_share, start_terms
from ..expert_load import Pieces
from ..native import ExpertsKernel, MoeKernel, launch_layer, launch_moe
from ..target import Target
from .dense import fp8_operands_step
from .tiles import STAGE_K, TILE_ROWS, Wide, stage_terms

# As in csrc/sm90a/experts/pieces.h.
LIMITS = range(32, 257, 32)
LIGHT_LIMIT = 48
UNIT_STAGES = 8  # for an SM; past this a longer run saves little, and evens out less well
LEAST_TURNS = 6
FEW_TURNS = 3  # kFewTurns in csrc/sm90a/experts/kernel.cuh
RUN_LENGTHS = 4
MANY_ROUNDS = 4  # with more, cutting changes little
STAGE_TOKENS = 56  # take as long as a stage with none (csrc/sm90a/schedule/step_times.h)
HIDDEN_TOKENS = 64  # dequantising takes longer than multiplying so many


class ExpertsConfig(NamedTuple):
    run: int  # tiles of rows that a CTA takes with the same tokens


class MoeConfig(NamedTuple):
    first_run: int
    second_run: int
    light: bool = False


@functools.lru_cache(maxsize=16)
def _pieces(problem: Experts, light: bool, target: Target) -> Pieces:
    """The device cuts the experts further only where that saves time, by this reckoning."""
    if light:
        return expert_load.pieces(problem, LIGHT_LIMIT)
    row_tiles, most = ceil_div(problem.n, TILE_ROWS), expert_load.usual_tokens(problem)
    fewest = expert_load.pieces(problem, LIMITS[-1])
    if fewest.mean * row_tiles > MANY_ROUNDS * target.sm_count:
        return fewest

    def time_and_pieces(limit: int) -> tuple[float, Pieces]:
        pieces = expert_load.pieces(problem, limit) if limit < most else fewest
        rounds = math.ceil(pieces.mean * row_tiles / target.sm_count)
        tokens = min(most, limit) + (rounds - 1) * problem.tokens / pieces.mean
        return rounds * STAGE_TOKENS + tokens, pieces

    return min(map(time_and_pieces, LIMITS))[1]


def _run(problem: Experts, light: bool, target: Target) -> int:
    row_tiles, ctas = ceil_div(problem.n, TILE_ROWS), target.sm_count << light
    spare = int(_pieces(problem, light, target).mean * row_tiles / (LEAST_TURNS * ctas))
    longest = max(1, min((UNIT_STAGES >> light) // ceil_div(problem.k, STAGE_K), spare))
    return ceil_div(row_tiles, ceil_div(row_tiles, longest))


def _run_for_pieces(problem: Experts, longest: int, pieces: Pieces, target: Target) -> int:
    """As `best_runs` in csrc/sm90a/experts/job.cuh."""
    tiles_of_a_cta = {}
    for run in (ceil_div(longest, 1 << halvings) for halvings in range(RUN_LENGTHS)):
        turns = pieces.mean * ceil_div(problem.n, run * TILE_ROWS) / target.sm_count
        tiles_of_a_cta[run] = run * math.ceil(turns)
        if turns >= FEW_TURNS:
            break
    return min(tiles_of_a_cta, key=tiles_of_a_cta.__getitem__)


def _step(
    model: str, problem: Experts, run: int, pieces: Pieces, light: bool, target: Target
) -> Step:
    row_tiles, depth = ceil_div(problem.n, TILE_ROWS), ceil_div(problem.k, STAGE_K)
    runs, tokens = ceil_div(row_tiles, run), problem.tokens / pieces.mean
    units, turns = (pieces.rounds(runs, x) for x in (target.sm_count, target.sm_count << light))
    tiles, mean_stages = units * row_tiles / runs, pieces.mean * row_tiles * depth / target.sm_count
    streaming = stage_terms(problem, tiles * depth, mean_stages, tokens / LIMITS[-1]) | {
        "token_of_stage_of_mean_sm": mean_stages * tokens,
        "unhidden_token_of_stage": tiles * depth * max(0, tokens - HIDDEN_TOKENS),
        "stage_with_uncached_tokens": tiles
        * depth
        * tokens
        * (2 * problem.tokens * problem.k > CACHED_BYTES)
        / LIMITS[-1],
        "stage_of_cta": turns * row_tiles / runs * depth,
        "light_stage_alone_on_its_sm": tiles
        * depth
        * (light and pieces.mean * runs <= target.sm_count),
        "stage_of_first_tile": depth,
        "tile": tiles,
        "token_of_tile": tiles * tokens,
        "unit": turns,
    }
    idle = idle_share(turns, pieces.mean * runs / (target.sm_count << light))
    serial = {
        **start_terms(pieces.mean * runs, target),
        "token_of_last_tile": tokens,
        "stage_beside_idle_ctas": idle * run * depth,
    }
    return Step(model, expert_load.expert_bytes(problem), streaming, serial)


def _rounding_step(problem: Experts, tokens: int) -> Step:
    step = fp8_operands_step(tokens, problem.k, problem.experts * problem.n * problem.k)
    rows = {"thousand_rows": problem.experts * problem.n / 1e3, "thousand_tokens": tokens / 1e3}
    return step._replace(model="fp8_operands.experts", streaming=step.streaming | rows)


class WideExperts(Wide, ExpertsKernel[ExpertsConfig]):
    model = "wgmma.pieces"

    def configs(self, problem: Experts, target: Target) -> list[ExpertsConfig]:
        return [ExpertsConfig(_run(problem, False, target))]

    def steps(self, problem: Experts, config: ExpertsConfig, target: Target) -> list[Step]:
        pieces = _pieces(problem, False, target)
        run = _run_for_pieces(problem, config.run, pieces, target)
        return [_step(self.model, problem, run, pieces, False, target)]

    def launch(self, operands: Layer, config: ExpertsConfig) -> None:
        launch_layer(
            "wgmma_in_moe" if isinstance(operands, LayerInMoe) else self.name, operands, config
        )


class Fp8WideExperts(WideExperts):
    op = Fp8Experts.op
    model = "wgmma.fp8.pieces"

    def steps(self, problem: Experts, config: ExpertsConfig, target: Target) -> list[Step]:
        return [_rounding_step(problem, problem.tokens), *super().steps(problem, config, target)]

    def launch(self, operands: Layer, config: ExpertsConfig) -> None:
        launch_layer("wgmma_fp8", operands, config)


def _layer_config(problem: Moe, light: bool, target: Target) -> MoeConfig:
    return MoeConfig(_run(problem.first, light, target), _run(problem.second, light, target), light)


def _passes_step(problem: Moe) -> Step:
    """The launches that shuffle the tokens and add up the rows, as one."""
    tokens, rows = (2 * count * problem.k for count in (problem.tokens, problem.first.tokens))
    serial = {"launch": 1, "megabyte_of_tokens": tokens / 1e6, "megabyte_of_rows": rows / 1e6}
    return Step("wgmma.moe.passes", max(0, rows - CACHED_BYTES), {}, serial)


class WideMoe(Wide, MoeKernel[MoeConfig]):
    def configs(self, problem: Moe, target: Target) -> list[MoeConfig]:
        return [_layer_config(problem, light, target) for light in (False, True)]

    def steps(self, problem: Moe, config: MoeConfig, target: Target) -> list[Step]:
        (first_run, second_run, light), first, second = config, problem.first, problem.second
        model, pieces = f"wgmma.moe{'.light' * light}", _pieces(first, light, target)
        return [
            _step(model, first, first_run, pieces, light, target),
            _step(model, second, second_run, pieces, light, target),
            _passes_step(problem),
        ]


class Fp8WideMoe(WideMoe):
    """Only the first product is in FP8: its tokens are rounded once, and not for each id."""

    op = Fp8Moe.op

    def configs(self, problem: Moe, target: Target) -> list[MoeConfig]:
        return [_layer_config(problem, False, target)]

    def steps(self, problem: Moe, config: MoeConfig, target: Target) -> list[Step]:
        first, *others = super().steps(problem, config, target)
        rounding = _rounding_step(problem.first, problem.tokens)
        return [rounding, first._replace(model="wgmma.fp8.moe"), *others]

    def launch(self, operands: MoeOperands, config: MoeConfig) -> None:
        launch_moe("wgmma_fp8", operands, config)
