"""Hopper's kernel for many rows and few tokens (csrc/sm90a/narrow_kernel.cuh)."""

from __future__ import annotations

from typing import NamedTuple

from ..core.formats import ceil_div
from ..core.operands import Layer
from ..core.problems import Experts, Linear
from . import wgmma
from .decoding import DecodingGemm
from .native import ExpertsKernel, LinearKernel, RoutedKernel, launch_layer
from .portable_tiles import is_tiny
from .ring import MAX_WARPS, PANEL_OCTETS, STAGE_ROWS, WARP_K, RingLinear
from .ring_experts import keeps_up_when_crowded, ranked_tiles
from .target import Target
from .wgmma import TileConfig, Wgmma
from .wgmma_costs import STAGE_K, TILE_ROWS

SHORT_K = 1536  # up to here, the ring spends much of its time on the ends of panels
MAX_TOKENS = 16
MAX_UNROUTED_TOKENS = 64  # of all the experts, where nothing says how they are shared out


class NarrowConfig(NamedTuple):
    tile_tokens: int
    splits: int
    ctas_per_sm: int


class Narrow(Wgmma):
    name = "wgmma_narrow"


def _tiles(pieces: float, n: int) -> int:
    """A piece is a batch's or an expert's tokens, up to a tile of them."""
    return round(pieces * ceil_div(n, TILE_ROWS))


def _config(tile_tokens: int, tiles: int, target: Target, splits: int = 1) -> NarrowConfig:
    return NarrowConfig(tile_tokens, splits, 1 + (tiles * splits > target.sm_count))


def _fills_the_sms(pieces: float, n: int, target: Target) -> bool:
    """An SM streams a quarter faster than on the ring, which deals out rows more finely."""
    rounds = max(1, ceil_div(_tiles(pieces, n), target.sm_count))
    return pieces * n >= 0.8 * rounds * target.sm_count * TILE_ROWS


def _stages(problem: Linear) -> int:
    return max(1, ceil_div(problem.k, STAGE_K))


def _layer_tiles(problem: Linear, tile_tokens: int) -> int:
    return _tiles(problem.batches * ceil_div(problem.tokens, tile_tokens), problem.n)


def _stages_on_an_sm(problem: Linear, config: NarrowConfig, target: Target) -> int:
    rounds = ceil_div(_layer_tiles(problem, config.tile_tokens), target.sm_count)
    return rounds * ceil_div(_stages(problem), config.splits)


def _ring_stages(problem: Linear, target: Target) -> int:
    """They are as large, and cost the same when part empty."""
    slabs = ceil_div(problem.k, MAX_WARPS * WARP_K)
    return slabs * ceil_div(problem.batches * problem.n, STAGE_ROWS * target.sm_count)


def _tiles_well(problem: Linear) -> bool:
    if problem.k % 32 and problem.n % 2:  # TMA cannot copy such rows
        return False
    # Or the tiles are too few to reach the SMs.
    return problem.n >= 2 * TILE_ROWS and problem.batches * problem.n * problem.k >= 700_000


def _layer_tile(problem: Linear) -> int:
    return 8 if problem.tokens <= 8 else MAX_TOKENS


class NarrowLinear(Narrow, LinearKernel[NarrowConfig]):
    def suits(self, problem: Linear, target: Target) -> bool:
        """The ring shares the stages out evenly, but each of its SMs reads all the tokens."""
        if not _tiles_well(problem):
            return False
        tokens, rows, k = problem.tokens, problem.batches * problem.n, problem.k
        stages = _stages_on_an_sm(problem, self.configs(problem, target)[0], target)
        even_share = rows * k / (TILE_ROWS * STAGE_K * target.sm_count)
        if tokens > MAX_TOKENS:  # a larger tile would leave most SMs idle
            return tokens <= 64 and stages <= 2 and rows <= 4 * TILE_ROWS
        if rows < 3 * TILE_ROWS:
            return False
        if tokens > 8:
            return stages <= 1.13 * even_share + 4
        ring = RingLinear()
        if tokens == 1 and ring.suits(problem, target) and not ring.refusal(problem, target):
            return False  # the ring has a lighter way for one token
        if k <= SHORT_K:
            return stages <= 1.4 * even_share + 2.2 and (tokens > 1 or not is_tiny(problem, target))
        # With very few rows, the ring splits K over more SMs.
        ring_stages = _ring_stages(problem, target)
        return tokens > 1 and stages <= min(0.85 * ring_stages + 2.5, 2 * even_share + 1.5)

    def configs(self, problem: Linear, target: Target) -> list[NarrowConfig]:
        tile = _layer_tile(problem)
        tiles = _layer_tiles(problem, tile)
        capacities = enumerate(target.cluster_capacity[1 : _stages(problem)], start=2)
        splits = [1, *(count for count, capacity in capacities if tiles <= capacity)]
        configs = [_config(tile, tiles, target, count) for count in splits]
        return sorted(configs, key=lambda config: _stages_on_an_sm(problem, config, target))[:3]


class SpreadNarrow(Wgmma, LinearKernel[TileConfig]):
    name = "wgmma_narrow_spread"

    def suits(self, problem: Linear, target: Target) -> bool:
        """Against the kernel that "auto" would take otherwise. Costs are in stages of an SM."""
        if not (0 < problem.tokens <= MAX_TOKENS and _tiles_well(problem)):
            return False
        tiles, is_full = _layer_tiles(problem, MAX_TOKENS), problem.tokens > 8
        even_share = tiles * _stages(problem) / target.sm_count
        # A tile's owner collects their sums one after another.
        sharers = min(target.sm_count / tiles, _stages(problem))
        if (whole := NarrowLinear()).suits(problem, target):
            stages = _stages_on_an_sm(problem, whole.configs(problem, target)[0], target)
            return stages >= 1.1 * even_share + 0.4 * sharers + (1 if is_full else 0.5)
        panels = ceil_div(problem.batches * problem.n, 8 * PANEL_OCTETS * target.sm_count)
        ring = _ring_stages(problem, target) + 1.5 * (panels + 1)
        return problem.tokens > 1 and ring >= (0.9 if is_full else 1.35) * even_share + sharers

    def configs(self, problem: Linear, target: Target) -> list[TileConfig]:
        return [TileConfig(_layer_tile(problem))]

    def launch(self, operands: Layer, config: TileConfig) -> None:
        launch_layer(self.name, operands, config, wgmma.new_workspace(config, operands.x))


def _expert_config(problem: Experts, target: Target, tile_tokens: int) -> NarrowConfig:
    pieces = max(problem.likely_busy(), ceil_div(problem.tokens, tile_tokens))
    return _config(tile_tokens, _tiles(pieces, problem.n), target)


def _suits_experts(problem: Experts, target: Target, tile_tokens: int) -> bool:
    if problem.likely_tokens() > tile_tokens:
        return False
    is_short = problem.k <= SHORT_K and problem.n >= TILE_ROWS
    if problem.top_k:  # a token picks an expert once, so crowding only saves passes
        return is_short or _fills_the_sms(problem.likely_busy(), problem.n, target)
    # One expert may get all the tokens.
    is_few = problem.tokens <= MAX_UNROUTED_TOKENS and keeps_up_when_crowded(problem, tile_tokens)
    return is_few and (is_short or _fills_the_sms(1, problem.n, target))


class NarrowExperts(Narrow, ExpertsKernel[NarrowConfig]):
    def suits(self, problem: Experts, target: Target) -> bool:
        return _suits_experts(problem, target, self.configs(problem, target)[0].tile_tokens)

    def configs(self, problem: Experts, target: Target) -> list[NarrowConfig]:
        return [_expert_config(problem, target, tile) for tile in ranked_tiles(problem, 8)]


class NarrowRouted(Narrow, RoutedKernel[NarrowConfig]):
    def suits(self, problem: Experts, target: Target) -> bool:
        return _suits_experts(problem, target, 8)

    def configs(self, problem: Experts, target: Target) -> list[NarrowConfig]:
        return [_expert_config(problem, target, 8)]


KERNELS = (
    SpreadNarrow(),
    DecodingGemm(SpreadNarrow()),
    NarrowLinear(),
    DecodingGemm(NarrowLinear()),
    NarrowExperts(),
    NarrowRouted(),
)
