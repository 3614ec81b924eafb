"""The kernels for every GPU and every shape (csrc/sm80)."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..core.formats import ceil_div
from ..core.operands import Layer, Product
from ..core.problems import Experts, Gemv, GroupedGemm, Linear
from . import slices
from .decoding import DecodingGemm, decode_groups
from .kernel import Kernel
from .native import GemvKernel, launch_groups, launch_layer
from .portable_tiles import GROUP_TILES, TILES, TileConfig, ranked_configs
from .target import Target, target_of

MAX_STAGED_K = 28672  # kMaxStagedK in csrc/sm80/gemv_portable.cu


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


def _staged(problem: Gemv, target: Target, steps: int) -> GemvConfig:
    """A lane takes about `steps` steps along K. 32 rows pay for a CTA's decoding of the vector."""
    lanes = min(_power_of_two_below(max(16, problem.k // 32 // steps)), 256)
    threads = 256 if lanes > 32 else 128
    tile_rows = threads // lanes * 2
    tiles = ceil_div(problem.m, tile_rows) * max(1, problem.batches)
    filling = ceil_div(tiles, 512 // threads * target.sm_count)
    return GemvConfig(threads, lanes, 2, min(filling, 32 // tile_rows), True)


def _may_stage(problem: Gemv) -> bool:
    return 1024 <= problem.k <= MAX_STAGED_K and problem.m >= 256


def _best_gemv(problem: Gemv, target: Target) -> GemvConfig:
    chunks = max(1, problem.k // (16 if problem.k % 32 else 32))
    if problem.k < 512 and problem.m >= 512:
        # Rows this short leave a lane too little work to pay for decoding the vector.
        return GemvConfig(256, min(4, _power_of_two_below(chunks)), 2, 4, True)
    has_rows_to_spare = problem.m * problem.batches >= 32 * target.sm_count
    if _may_stage(problem) and has_rows_to_spare and not target.fp4_tensor_cores:
        return _staged(problem, target, 7)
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
        plain = [_whole_groups(x, rows) for x in widths if 1 <= x <= 512 for rows in (2, 4)]
        staged = [_staged(problem, target, steps) for steps in (3, 7, 14) if _may_stage(problem)]
        return [best, *plain, *staged]


def new_workspace(config: TileConfig, beside: torch.Tensor) -> torch.Tensor | None:
    return beside.new_empty(config.workspace_bytes(), dtype=torch.uint8) if config.spread else None


@functools.lru_cache(maxsize=256)  # a launch that slices cannot serve asks too
def _tiles_for(problem: Linear, target: Target) -> list[TileConfig]:
    return ranked_configs(list(TILES.values()), [problem], target)


def sliced_tokens(target: Target) -> int:
    """From here on, decoding the weight once costs little beside the product."""
    # On a B200 only torch's product reaches the full rate of the tensor cores.
    return 256 if target.runs_folder("sm100") else 1024


class PortableLinear(Portable):
    op = Linear.op

    def configs(self, problem: Linear, target: Target) -> list[TileConfig | slices.SlicesConfig]:
        tiles, sliced = _tiles_for(problem, target), slices.configs(problem)
        enough = sliced_tokens(target)
        if problem.tokens >= enough:
            return [*sliced, *tiles]
        return [*tiles, *sliced] if problem.tokens >= enough // 4 else [*tiles]

    def launch(self, operands: Layer, config: TileConfig | slices.SlicesConfig) -> None:
        if isinstance(config, slices.SlicesConfig):
            if slices.takes(operands):
                return slices.launch(operands, config)
            x, weight = operands.x, operands.weight.info
            config = _tiles_for(Linear(len(x), weight.rows, weight.k), target_of(x.device))[0]
        launch_layer(self.name, operands, config, new_workspace(config, operands.x))


class PortableExperts(Portable):
    op = Experts.op

    def configs(self, problem: Experts, target: Target) -> list[TileConfig]:
        """All the tokens may go to one expert. The largest tile skips most of those it lacks."""
        narrow, middle, wide = (8, 64), (16, 128), (64, 128)
        if problem.tokens <= 16 and problem.k >= 2 * TILES[narrow].stage_k:
            sizes = (narrow, middle)
        else:
            sizes = (middle, wide) if problem.tokens <= 64 else (wide, middle)
        pays = problem.k >= 1024
        return [
            TileConfig(*x, target.sm_count, spread) for x in sizes for spread in (pays, not pays)
        ]

    def launch(self, operands: Layer, config: TileConfig) -> None:
        launch_layer(self.name, operands, config, new_workspace(config, operands.x))


class PortableGroups(Portable):
    op = GroupedGemm.op

    def configs(self, problem: GroupedGemm, target: Target) -> list[TileConfig]:
        return ranked_configs(GROUP_TILES, [group.as_linear() for group in problem.groups], target)

    def launch(self, operands: Sequence[Product], config: TileConfig) -> None:
        workspace = new_workspace(config, operands[0].a.codes)
        launch_groups(self.name, decode_groups(operands), config, workspace)


KERNELS = (
    PortableGemv(),
    PortableLinear(),
    DecodingGemm(PortableLinear()),
    PortableGroups(),
    PortableExperts(),
)
