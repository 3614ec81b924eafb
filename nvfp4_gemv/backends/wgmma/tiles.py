"""The wgmma kernels' tiles and configuration, and what a launch of them does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...core.formats import ceil_div
from ...core.problems import Experts, Linear
from ..cost import Terms
from ..kernel import Kernel
from ..target import Target

TILE_ROWS = 128
STAGE_K = 256
WIDE_TILES = (32, 64, 96, 128, 160, 192, 256)
NARROW_TILES = (8, 16)
# The orders of the tokens, as in csrc/sm90a/mainloop/config.h.
NATURAL, SHUFFLED_BY_COPY, SHUFFLED_ALREADY = range(3)
SHUFFLED_RUN = 64  # kShuffledRun in csrc/common/format/shuffled_tokens.cuh


class WgmmaConfig(NamedTuple):
    tile_tokens: int  # for groups, the largest
    splits: int = 1
    stream_k: bool = False
    token_order: int = NATURAL
    ctas_per_sm: int = 1


class Wide(Kernel[Any, Any, Any]):
    name = "wgmma"

    def runs_on(self, target: Target) -> bool:
        return target.wgmma


class Narrow(Wide):
    name = "wgmma_narrow"


def tile_for(tokens: int, largest: int, sizes: Sequence[int] = WIDE_TILES) -> int:
    """The smallest wide tile that cuts `tokens` into as few pieces as `largest` does."""
    piece = ceil_div(tokens, ceil_div(tokens, largest))
    return next(tile for tile in sizes if tile >= piece)


def tile_count(problem: Linear, tile_tokens: int) -> int:
    return problem.batches * ceil_div(problem.tokens, tile_tokens) * ceil_div(problem.n, TILE_ROWS)


def stage_terms(layer: Linear | Experts, stages: float, mean_stages: float, filled: float) -> Terms:
    """A tile has the share `filled` of its tokens."""
    return {
        "stage": stages,
        "stage_full_of_tokens": stages * filled,
        # Busy SMs lower the clock, and queue at L2.
        "stage_of_mean_sm": mean_stages,
        "stage_with_odd_scales": stages * (layer.k % 64 > 0),
        "stage_with_odd_codes": stages * (layer.k % 32 > 0),
        "stage_with_narrow_scales": stages * (layer.k % STAGE_K > 0),
        "stage_with_blocked_scales": stages * layer.blocked,
    }
