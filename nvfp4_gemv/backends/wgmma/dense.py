"""`linear` and `gemm` on wgmma: in whole tiles, by split-K or by stream-K."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...core.formats import ceil_div
from ...core.operands import Layer, Product
from ...core.problems import Fp8Linear, Gemm, Linear
from ..cost import CACHED_BYTES, WEIGHT_BYTES, Step, layer_bytes, start_terms
from ..dequantizing import DequantizingGemm, dequantize_groups
from ..native import LinearKernel, launch_layer
from ..target import Target
from .tiles import (
    NARROW_TILES,
    SHUFFLED_ALREADY,
    SHUFFLED_BY_COPY,
    SHUFFLED_RUN,
    STAGE_K,
    TILE_ROWS,
    WIDE_TILES,
    Narrow,
    WgmmaConfig,
    Wide,
    stage_terms,
    tile_count,
    tile_for,
)

LARGEST_SHUFFLED_TILE = 128  # kLargestTile in csrc/sm90a/wide/shuffled.cu
MAX_SPLITS = 8
WEIGHT_STAGE_BYTES = 19_456
# Past this, little is left to even out, and CTAs that move in step share more through L2.
MAX_STREAM_K_ROUNDS = 8
# Shared memory for the slots of x and for the sums that other CTAs of a split send.
SPARE_BYTES = 173_056


def has_room(tile_tokens: int, splits: int) -> bool:
    inbox = (splits - 1) * ceil_div(tile_tokens // 8, splits) * 4096
    return inbox + 3 * tile_tokens * (256 if tile_tokens <= 128 else 128) <= SPARE_BYTES


def _schedules(problem: Linear, tile: int, target: Target) -> list[WgmmaConfig]:
    """Whole tiles, the largest splits whose clusters all fit, and stream-K."""
    count, stages = tile_count(problem, tile), ceil_div(problem.k, STAGE_K)
    fitting = (
        splits
        for splits in range(2, min(MAX_SPLITS, stages) + 1)
        if count <= target.clusters_of(splits) * (3 if splits == 2 else 1)
        and ceil_div(stages, splits) < ceil_div(stages, splits - 1)
        and has_room(tile, splits)
    )
    configs = [WgmmaConfig(tile, splits) for splits in (1, *list(fitting)[-3:])]
    if count <= MAX_STREAM_K_ROUNDS * target.sm_count:
        configs.append(WgmmaConfig(tile, stream_k=True))
    return configs


def wide_configs(
    problem: Linear, target: Target, sizes: Sequence[int] = WIDE_TILES
) -> list[WgmmaConfig]:
    """A small tile serves only to reach more SMs."""
    tiles = sorted({tile_for(problem.tokens, largest, sizes) for largest in sizes})
    useful = (
        tile
        for tile in tiles
        if 2 * tile >= tiles[-1] or tile_count(problem, tile) <= 2 * target.sm_count
    )
    return [config for tile in useful for config in _schedules(problem, tile, target)]


def _pattern(problem: Linear, tile: int, target: Target) -> tuple[float, float]:
    """Stream-K's tiles for each CTA, and the share of CTAs that read their tokens from memory.

    As `pattern_for` in csrc/sm90a/schedule/dense.cuh, for tokens that L2 cannot keep.
    """
    count, sms = tile_count(problem, tile), target.sm_count
    token_tiles = count // ceil_div(problem.n, TILE_ROWS)
    stage = max(0.78 + 0.0058 * tile, 0.45 + 0.0081 * tile)  # csrc/sm90a/schedule/step_times.h

    def time(pattern: tuple[float, float]) -> float:
        memory = sms * (pattern[1] * 2 * STAGE_K * tile + WEIGHT_STAGE_BYTES) / 3e6
        return pattern[0] ** 4 * (stage**4 + memory**4)

    sizes = (*range(1, ceil_div(sms, token_tiles)), sms)  # the others share nothing either
    return min(
        ((ceil_div(count * x, sms) / x, min(1, x * token_tiles / sms)) for x in sizes), key=time
    )


def layer_step(family: str, problem: Linear, config: WgmmaConfig, target: Target) -> Step:
    tile, splits, stream_k, order, ctas_per_sm = config
    count, depth = tile_count(problem, tile), ceil_div(problem.k, STAGE_K)
    tokens, mean = problem.batches * problem.tokens, count / target.sm_count
    is_uncached = 2 * tokens * problem.k > CACHED_BYTES
    share, unshared = _pattern(problem, tile, target) if stream_k and is_uncached else (mean, 0.0)
    tiles: float = ceil_div(count, target.clusters_of(splits))
    stages, senders = tiles * ceil_div(depth, splits), splits - 1.0
    # Stream-K's plan keeps the tiles whole unless cutting them saves more than a hand-off costs.
    saved = stream_k * (stages - share * depth)
    hands_off = saved > (1 if tile in NARROW_TILES else 2)
    if hands_off:
        tiles, senders, stages = share + 1, min(1 / share, depth), math.ceil(share * depth)
    ctas = count * (depth if hands_off else splits)
    filled = problem.tokens / (tile * ceil_div(problem.tokens, tile))
    streaming = stage_terms(problem, stages, mean * depth, filled)
    streaming["stage_in_natural_order"] = 0 if order else stages
    streaming["stage_alone_on_its_sm"] = stages * (ctas_per_sm == 1)
    # Two CTAs share an SM, but each waits for its own loads.
    streaming["stage_of_paired_cta"] = (
        (ctas_per_sm - 1) * ceil_div(ctas, 2 * target.sm_count) * ceil_div(depth, splits)
    )
    # CTAs that span two tiles save less than their share over equal cuts of each.
    equal_cuts = hands_off * (target.sm_count // count)
    streaming["stage_saved_by_spanning"] = equal_cuts and max(0, 1 / equal_cuts - share) * depth
    streaming["stage_shuffled_already"] = stages * (order == SHUFFLED_ALREADY)
    streaming["stage_with_uncached_tokens"] = stages * is_uncached
    if stream_k:
        streaming["stage_with_unshared_tokens"] = stages * unshared**2
        # Each tile of tokens meets the weight at another time.
        uncached = min(1, problem.n * problem.k / (4 * CACHED_BYTES)) * (problem.tokens > tile)
        streaming["stage_with_unshared_weight"] = stages * hands_off * uncached
    size = layer_bytes(tokens, problem.n, problem.k, problem.batches)
    serial = {
        **start_terms(ctas, target),
        "first_stages": min(stages, 3) * min(1, ctas / target.sm_count),
        "tile_end": tiles,
        "tile_end_full_of_tokens": tiles * filled / splits,
        "tile_end_with_missing_k": tiles * (-problem.k % STAGE_K) / STAGE_K,
        "hand_off": splits > 1 or hands_off,
        "stage_that_may_be_handed_off": saved * (depth > 1 and not hands_off),
        "later_round_of_clusters": (splits > 1) * (tiles - 1),
        "microsecond_of_memory": size / target.memory_rate,
        "clusters_just_fit": splits > 2 and 2 * count > target.clusters_of(splits),
        "sender": senders,
        "sender_of_mean_sm": senders * min(1, ctas / target.sm_count),
        "share_of_sms_after_dequantizing": (order == SHUFFLED_ALREADY)
        * min(1, ctas / target.sm_count),
        "most_sms": 8 * ctas > 7 * target.sm_count,
        "shuffled_copy": order == SHUFFLED_BY_COPY,
        "megabyte_of_tokens": 2e-6 * tokens * problem.k,
        "megabyte_copied": 2e-6 * tokens * problem.k * (order == SHUFFLED_BY_COPY),
    }
    return Step(f"{family}.{tile}{'.stream_k' * stream_k}", size, streaming, serial)


class WideLinear(Wide, LinearKernel[WgmmaConfig]):
    def configs(self, problem: Linear, target: Target) -> list[WgmmaConfig]:
        configs = wide_configs(problem, target)
        if problem.tokens <= LARGEST_SHUFFLED_TILE:
            configs += [x._replace(token_order=SHUFFLED_BY_COPY) for x in configs if x.stream_k]
        return configs

    def steps(self, problem: Linear, config: WgmmaConfig, target: Target) -> list[Step]:
        return [layer_step("wgmma", problem, config, target)]


class WideGemm(DequantizingGemm[WgmmaConfig]):
    """Dequantising the smaller operand shuffles it for nothing."""

    def configs(self, problem: Gemm, target: Target) -> list[WgmmaConfig]:
        return [
            config._replace(token_order=SHUFFLED_ALREADY)
            if config.tile_tokens <= LARGEST_SHUFFLED_TILE and problem.k % SHUFFLED_RUN == 0
            else config
            for config in wide_configs(problem.as_linear(), target)
        ]

    def launch(self, operands: Product, config: WgmmaConfig) -> None:
        if config.token_order == SHUFFLED_ALREADY:
            self.inner.launch(dequantize_groups([operands], shuffled=True)[0], config)
        else:
            super().launch(operands, config)


def fp8_operands_step(tokens: int, k: int, weight_values: int) -> Step:
    """The launch that rounds the tokens, and reads every block scale for the rows' factors."""
    scale_bytes = (WEIGHT_BYTES - 1 / 2) * weight_values
    return Step("fp8_operands", 3 * tokens * k + scale_bytes, {"k": k}, {"launch": 1})


class Fp8WideLinear(Wide):
    op = Fp8Linear.op

    def configs(self, problem: Linear, target: Target) -> list[WgmmaConfig]:
        return [config for config in wide_configs(problem, target) if not config.stream_k]

    def steps(self, problem: Linear, config: WgmmaConfig, target: Target) -> list[Step]:
        rounding = fp8_operands_step(problem.tokens, problem.k, problem.n * problem.k)
        return [rounding, layer_step("wgmma.fp8", problem, config, target)]

    def launch(self, operands: Layer, config: WgmmaConfig) -> None:
        launch_layer("wgmma_fp8", operands, config)


class NarrowLinear(Narrow, LinearKernel[WgmmaConfig]):
    def configs(self, problem: Linear, target: Target) -> list[WgmmaConfig]:
        tile = NARROW_TILES[problem.tokens > NARROW_TILES[0]]
        count = tile_count(problem, tile)
        return [
            x if x.stream_k else x._replace(ctas_per_sm=1 + (count * x.splits > target.sm_count))
            for x in _schedules(problem, tile, target)
        ]

    def steps(self, problem: Linear, config: WgmmaConfig, target: Target) -> list[Step]:
        return [layer_step("wgmma", problem, config, target)]
