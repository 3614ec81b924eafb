"""Hopper's kernels for many tokens (csrc/sm90a). wgmma_costs.py estimates their times."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..core.operands import Layer, Product
from ..core.problems import Experts, GroupedGemm, Linear
from . import wgmma_costs as costs
from .decoding import DecodingGemm, decode_groups
from .kernel import Kernel
from .native import ExpertsKernel, LinearKernel, launch_groups, launch_layer
from .portable_tiles import is_tiny
from .target import Target, target_of
from .wgmma_costs import TILE_ROWS, WgmmaConfig

SPREAD_FLAG_BYTES = 5120  # kSpreadFlagBytes in csrc/sm90a/linear_wgmma.h
RIVALS = 4  # configurations that `autotune` tries


class TileConfig(NamedTuple):
    tile_tokens: int  # the largest that a group may take; for experts, 0 lets the device pick


def workspace_bytes(tile_tokens: int, target: Target) -> int:
    return SPREAD_FLAG_BYTES + target.sm_count * tile_tokens * TILE_ROWS * 4


def _workspace(config: TileConfig, beside: torch.Tensor) -> torch.Tensor:
    size = workspace_bytes(config.tile_tokens, target_of(beside.device))
    return beside.new_empty(size, dtype=torch.uint8)


def _tiles(problems: Sequence[Linear], target: Target, spread: bool) -> list[TileConfig]:
    estimates = costs.grouped_estimates(problems, target, spread)
    return [TileConfig(estimate.tile_tokens) for estimate in estimates[:RIVALS]]


class Wgmma(Kernel[Any, Any, Any]):
    name = "wgmma"

    def runs_on(self, target: Target) -> bool:
        return target.wgmma


def _beats_portable(problem: Linear, target: Target) -> bool:
    # Codes that TMA cannot copy slow this kernel, and few tokens do not hide that.
    has_tokens = problem.tokens > 16 or problem.k % 32 == 0
    return has_tokens and problem.n > TILE_ROWS // 2 and not is_tiny(problem, target)


class WgmmaLinear(Wgmma, LinearKernel[WgmmaConfig]):
    def suits(self, problem: Linear, target: Target) -> bool:
        return _beats_portable(problem, target)

    def configs(self, problem: Linear, target: Target) -> list[WgmmaConfig]:
        return costs.ranked_configs(problem, target)[:RIVALS]


class SpreadLinear(Wgmma, LinearKernel[TileConfig]):
    name = "wgmma_spread"

    def suits(self, problem: Linear, target: Target) -> bool:
        is_large = problem.tokens > 16 and _beats_portable(problem, target)
        return is_large and costs.spreading_pays(problem, target)

    def configs(self, problem: Linear, target: Target) -> list[TileConfig]:
        return _tiles([problem], target, True)

    def launch(self, operands: Layer, config: TileConfig) -> None:
        launch_layer(self.name, operands, config, _workspace(config, operands.x))


class WgmmaGroups(Wgmma):
    op = GroupedGemm.op

    def configs(self, problem: GroupedGemm, target: Target) -> list[TileConfig]:
        return _tiles([group.as_linear() for group in problem.groups], target, False)

    def launch(self, operands: Sequence[Product], config: TileConfig) -> None:
        launch_groups(Wgmma.name, decode_groups(operands), config, None)


class SpreadGroups(Wgmma):
    name = SpreadLinear.name
    op = GroupedGemm.op

    def suits(self, problem: GroupedGemm, target: Target) -> bool:
        groups = [group.as_linear() for group in problem.groups]
        spread, whole = (costs.grouped_estimates(groups, target, x)[0] for x in (True, False))
        return spread < whole

    def configs(self, problem: GroupedGemm, target: Target) -> list[TileConfig]:
        return _tiles([group.as_linear() for group in problem.groups], target, True)

    def launch(self, operands: Sequence[Product], config: TileConfig) -> None:
        workspace = _workspace(config, operands[0].a.codes)
        layers = decode_groups(operands, workspace[:SPREAD_FLAG_BYTES])
        launch_groups(Wgmma.name, layers, config, workspace)


class SpreadGemm(DecodingGemm[TileConfig]):
    def launch(self, operands: Product, config: TileConfig) -> None:
        if operands.epilogue.token_scales is None:
            # As a group: its decoding also clears the flags, which saves a launch.
            SpreadGroups().launch([operands], config)
        else:
            super().launch(operands, config)


class WgmmaExperts(Wgmma, ExpertsKernel[TileConfig]):
    def suits(self, problem: Experts, target: Target) -> bool:
        return problem.k >= 512 or problem.tokens > 64

    def configs(self, problem: Experts, target: Target) -> list[TileConfig]:
        return [TileConfig(tile) for tile in (0, 32, 64, 128, 256)]


KERNELS = (
    SpreadLinear(),
    WgmmaLinear(),
    SpreadGemm(SpreadLinear()),
    DecodingGemm(WgmmaLinear()),
    SpreadGroups(),
    WgmmaGroups(),
    WgmmaExperts(),
)
