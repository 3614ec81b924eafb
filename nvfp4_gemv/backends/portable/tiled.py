"""Tiles of tokens by rows, on mma.sync (csrc/sm80/tiled)."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...core.formats import ceil_div
from ...core.operands import Layer, Product
from ...core.problems import Experts, GroupedGemm, Linear
from .. import expert_load
from ..cost import Step, layer_bytes, microseconds, start_terms
from ..dequantizing import dequantize_groups, dequantizing_step
from ..native import ExpertsKernel, launch_groups, launch_layer
from ..target import Target, target_of
from . import slices
from .base import Portable


class TileConfig(NamedTuple):
    tile_tokens: int
    tile_rows: int
    ctas: int
    stream_k: bool


class Tile(NamedTuple):
    """One of csrc/sm80/tiled/shapes.cuh."""

    tokens: int
    rows: int
    stage_k: int
    ctas_per_sm: int = 1

    def tiles_of(self, problem: Linear) -> int:
        token_tiles = ceil_div(problem.tokens, self.tokens)
        return problem.batches * token_tiles * ceil_div(problem.n, self.rows)


TILES = {
    (tile.tokens, tile.rows): tile
    for tile in (
        Tile(8, 32, 512),
        Tile(8, 64, 512),
        Tile(16, 32, 512),
        Tile(16, 128, 256),
        Tile(32, 64, 256),
        Tile(32, 128, 256),
        Tile(64, 128, 128),
        Tile(128, 128, 64, ctas_per_sm=2),
    )
}
GROUP_TILES = [TILES[size] for size in ((16, 128), (64, 128), (128, 128))]
EXPERT_TILES = [TILES[8, 64], TILES[16, 128], *(Tile(x, 256, 128) for x in (16, 32, 64))]
_BY_SIZE = TILES | {tile[:2]: tile for tile in EXPERT_TILES}
MAX_STREAM_K_ROUNDS = 8  # of experts' tiles; past this, little is left to even out


def _grids(tile: Tile, problems: Sequence[Linear], target: Target) -> Iterator[TileConfig]:
    count, most = sum(map(tile.tiles_of, problems)), tile.ctas_per_sm * target.sm_count
    yield TileConfig(tile.tokens, tile.rows, most, False)
    depths = {ceil_div(problem.k, tile.stage_k) for problem in problems}
    if len(depths) > 1 or count % most == 0:
        return
    # With a whole number of CTAs for each tile, none has parts of two.
    ways = [x for x in (2, 3, 4, 6, 8, 12, 16) if x <= max(depths) and x * count < most]
    for ctas in (most, *(x * count for x in ways[-2:])):
        yield TileConfig(tile.tokens, tile.rows, ctas, True)


def _dense_configs(problem: Linear, target: Target) -> list[TileConfig]:
    """Of the tiles that are neither mostly empty nor needlessly many."""

    def is_useful(tile: Tile) -> bool:
        is_large = 2 * tile.tokens > min(problem.tokens, 128) and tile.rows >= 64
        is_few = tile.tiles_of(problem) <= 4 * target.sm_count
        return tile.tokens < max(2 * problem.tokens, 17) and (is_large or is_few or problem.n <= 64)

    return [
        x for tile in filter(is_useful, TILES.values()) for x in _grids(tile, [problem], target)
    ]


def _step(
    model: str,
    config: TileConfig,
    count: float,
    rounds: float,
    layer: Linear | Experts,
    size: float,
    target: Target,
) -> Step:
    """Of `count` tiles in so many `rounds`, with the K and the scale layout of `layer`."""
    tile = _BY_SIZE[config[:2]]
    depth, share = ceil_div(layer.k, tile.stage_k), count / config.ctas
    tiles, stages, senders = rounds, rounds * depth, 0.0
    is_even = config.stream_k and config.ctas % max(1, round(count)) == 0
    if config.stream_k:
        run = max(1, share * depth)
        stages, tiles = math.ceil(run), 1 if is_even else (run - 1) / depth + 1
        senders = min(math.ceil(depth / int(run)) - is_even, depth - 1)
    filled = min(1, layer.tokens / tile.tokens)
    streaming = {
        "stage": stages,
        "later_tile": tiles - 1,
        "stage_of_mean_sm": count * depth / target.sm_count,
        "stage_full_of_tokens": stages * filled,
        "stage_of_stream_k": stages * config.stream_k,
        "stage_in_step_with_others": stages * is_even,
        "stage_full_of_rows": stages * min(1, layer.n / tile.rows),
        "stage_with_odd_scales": stages * (layer.k % 64 > 0),
        "stage_with_narrow_scales": stages * (layer.k % 256 > 0),
        "stage_with_odd_codes": stages * (layer.k % 32 > 0),
        "stage_with_blocked_scales": stages * layer.blocked,
    }
    serial = {
        **start_terms(min(config.ctas, count * depth) if config.stream_k else count, target),
        "first_stage": min(1, layer.k / tile.stage_k) * min(1, count / target.sm_count),
        "tile_end": tiles,
        "tile_end_full_of_tokens": tiles * filled,
        "tile_end_of_stream_k": tiles * config.stream_k,
        "tile_end_with_one_stage": tiles * (depth == 1),
        "hand_off": senders > 0,
        "hand_off_beside_idle_ctas": senders > 0 and config.ctas > count * depth,
        "second_tile": config.stream_k and tiles > 1,
        "sender": senders,
        "sender_full_of_tokens": senders * filled,
    }
    return Step(f"{model}.{tile.tokens}x{tile.rows}", size, streaming, serial)


def _dense_step(model: str, config: TileConfig, problems: Sequence[Linear], target: Target) -> Step:
    tile = TILES[config.tile_tokens, config.tile_rows]
    size = sum(layer_bytes(x.batches * x.tokens, x.n, x.k, x.batches) for x in problems)
    longest = max(problems, key=lambda problem: problem.k)
    count = sum(map(tile.tiles_of, problems))
    return _step(model, config, count, ceil_div(count, config.ctas), longest, size, target)


@functools.lru_cache(maxsize=256)
def _best_tiles(problem: Linear, target: Target) -> TileConfig:
    return min(
        _dense_configs(problem, target),
        key=lambda x: microseconds([_dense_step("portable", x, [problem], target)], target),
    )


LinearConfig = TileConfig | slices.SlicesConfig


class PortableLinear(Portable):
    op = Linear.op

    def configs(self, problem: Linear, target: Target) -> list[LinearConfig]:
        # On a B200 only torch's product reaches the full rate of the tensor cores.
        has_many_tokens = problem.tokens >= (256 if target.runs_folder("sm100") else 1024)
        sliced = slices.configs(problem) if has_many_tokens else []
        return [*_dense_configs(problem, target), *sliced]

    def steps(self, problem: Linear, config: LinearConfig, target: Target) -> list[Step]:
        if isinstance(config, slices.SlicesConfig):
            return [slices.step("portable.slices", problem, config, target)]
        return [_dense_step("portable", config, [problem], target)]

    def launch(self, operands: Layer, config: LinearConfig) -> None:
        if isinstance(config, slices.SlicesConfig):
            if slices.takes(operands):
                return slices.launch(operands, config)
            x, weight = operands.x, operands.weight.info
            config = _best_tiles(Linear(len(x), weight.rows, weight.k), target_of(x.device))
        launch_layer(self.name, operands, config)


class PortableExperts(Portable, ExpertsKernel[TileConfig]):
    def configs(self, problem: Experts, target: Target) -> list[TileConfig]:
        """In `moe`, whose routing is random, only tiles that are near an expert's tokens."""
        usual, configs = min(expert_load.usual_tokens(problem), 64), []
        for tile in EXPERT_TILES:
            if not problem.top_k or usual / 3 <= tile.tokens <= max(16, 4 * usual):
                pieces = expert_load.pieces(problem, tile.tokens).mean
                count = pieces * ceil_div(problem.n, tile.rows)
                has_few = not problem.top_k or count <= MAX_STREAM_K_ROUNDS * target.sm_count
                schedules = (False, True) if has_few else (False,)
                configs += [TileConfig(*tile[:2], target.sm_count, x) for x in schedules]
        return configs

    def steps(self, problem: Experts, config: TileConfig, target: Target) -> list[Step]:
        pieces = expert_load.pieces(problem, config.tile_tokens)
        row_tiles, size = ceil_div(problem.n, config.tile_rows), expert_load.expert_bytes(problem)
        count, rounds = pieces.mean * row_tiles, pieces.rounds(row_tiles, config.ctas)
        tokens = round(problem.tokens / pieces.mean)
        piece = Linear(tokens, problem.n, problem.k, 1, problem.blocked)
        step = _step("portable.experts", config, count, rounds, piece, size, target)
        step.serial.update(expert_load.table_terms(problem))
        # A tile skips the quarters that its piece lacks, and the first octet dequantises faster.
        step.streaming["stage_with_many_tokens"] = step.streaming["stage"] * min(
            piece.tokens / 16, 1
        )
        return [step]


class PortableGroups(Portable):
    op = GroupedGemm.op

    def configs(self, problem: GroupedGemm, target: Target) -> list[TileConfig]:
        layers = [group.as_linear() for group in problem.groups]
        return [config for tile in GROUP_TILES for config in _grids(tile, layers, target)]

    def steps(self, problem: GroupedGemm, config: TileConfig, target: Target) -> list[Step]:
        layers = [group.as_linear() for group in problem.groups]
        return [dequantizing_step(layers), _dense_step("portable.groups", config, layers, target)]

    def launch(self, operands: Sequence[Product], config: TileConfig) -> None:
        launch_groups(self.name, dequantize_groups(operands), config)
