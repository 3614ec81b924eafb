"""The kernels for every GPU and every shape (csrc/sm80)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..core.formats import ceil_div
from ..core.operands import Product
from ..core.problems import Experts, Gemv, GroupedGemm, Linear
from .decoding import DecodingGemm, decode_groups
from .kernel import Kernel
from .native import ExpertsKernel, GemvKernel, LinearKernel, launch_groups
from .target import Target


class Portable(Kernel[Any, Any, Any]):
    name = "portable"
    is_reference = True

    def runs_on(self, target: Target) -> bool:
        return target.is_gpu


class GemvConfig(NamedTuple):
    threads: int
    lanes_per_row: int
    rows_per_lane: int
    tiles_per_cta: int = 1
    stage_vector: bool = False


def _power_of_two_below(value: int) -> int:
    return 1 << (value.bit_length() - 1)


def _whole_groups(lanes: int, rows_per_lane: int) -> GemvConfig:
    return GemvConfig(max(lanes, 128), lanes, rows_per_lane)


def _best_gemv(problem: Gemv, target: Target) -> GemvConfig:
    chunks = max(1, problem.k // (16 if problem.k % 32 else 32))
    if problem.k < 512 and problem.m >= 512:
        # Rows this short leave a lane too little work to pay for decoding the vector.
        return GemvConfig(256, min(4, _power_of_two_below(chunks)), 2, 4, True)
    # About four steps along K for each lane.
    lanes = _power_of_two_below(max(chunks // 4, min(chunks, 4)))
    rows_per_sm = ceil_div(problem.m * problem.batches, target.sm_count)
    if rows_per_sm <= 4:
        return _whole_groups(min(lanes, 512), max(2, rows_per_sm))
    if rows_per_sm <= 8:
        return _whole_groups(min(lanes, 256), ceil_div(rows_per_sm, 2))
    return _whole_groups(min(lanes, 128), 3 if rows_per_sm <= 12 else 4)


class PortableGemv(Portable, GemvKernel[GemvConfig]):
    def configs(self, problem: Gemv, target: Target) -> list[GemvConfig]:
        best = _best_gemv(problem, target)
        widths = (best.lanes_per_row // 2, best.lanes_per_row, best.lanes_per_row * 2)
        return [best, *(_whole_groups(x, rows) for x in widths if 1 <= x <= 512 for rows in (2, 4))]


class TileConfig(NamedTuple):
    tile_tokens: int


def _tiles(problem: Linear, target: Target) -> list[TileConfig]:
    """The largest tile that the tokens need, unless a smaller one would use more of the SMs."""
    best = 16 if problem.tokens > 8 else 8
    for tile_tokens, tile_rows in ((32, 64), (64, 128)):
        tiles = ceil_div(problem.tokens, tile_tokens) * ceil_div(problem.n, tile_rows)
        if problem.tokens > tile_tokens // 2 and 2 * tiles * problem.batches > target.sm_count:
            best = tile_tokens
    return [TileConfig(tile) for tile in (best, min(2 * best, 64), max(best // 2, 8))]


class PortableLinear(Portable, LinearKernel[TileConfig]):
    def configs(self, problem: Linear, target: Target) -> list[TileConfig]:
        return _tiles(problem, target)


class PortableExperts(Portable, ExpertsKernel[TileConfig]):
    def configs(self, problem: Experts, target: Target) -> list[TileConfig]:
        tokens = round(problem.likely_tokens())
        return _tiles(Linear(tokens, problem.n, problem.k, problem.experts), target)


class PortableGroups(Portable):
    op = GroupedGemm.op

    def configs(self, problem: GroupedGemm, target: Target) -> list[TileConfig]:
        groups = [group.as_linear() for group in problem.groups]
        tokens = ceil_div(sum(group.tokens for group in groups), max(1, len(groups)))
        return _tiles(Linear(tokens, sum(group.n * group.batches for group in groups), 0), target)

    def launch(self, operands: Sequence[Product], config: TileConfig) -> None:
        launch_groups(self.name, decode_groups(operands), config, None)


KERNELS = (
    PortableGemv(),
    PortableLinear(),
    DecodingGemm(PortableLinear()),
    PortableGroups(),
    PortableExperts(),
)
