"""Hopper's kernels for many tokens (csrc/sm90a). wgmma_costs.py estimates their times."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..core.formats import ceil_div
from ..core.operands import Layer, Product
from ..core.problems import Experts, Gemm, GroupedGemm, Linear
from . import wgmma_costs as costs
from .decoding import DecodingGemm, decode_groups
from .kernel import Kernel
from .native import ExpertsKernel, LinearKernel, launch_groups, launch_layer
from .portable_tiles import is_tiny
from .target import Target, target_of
from .wgmma_costs import TILE_ROWS, WgmmaConfig

SPREAD_FLAG_BYTES = 10240  # kSpreadFlagBytes in csrc/sm90a/linear_wgmma.h
LARGEST_PARCEL_TILE = 16  # sum_bytes in csrc/sm90a/handoff.cuh
SHUFFLED_RUN = 64  # kShuffledRun in csrc/common/shuffled_tokens.cuh
RIVALS = 4  # configurations that `autotune` tries


class TileConfig(NamedTuple):
    tile_tokens: int  # the largest that a group may take; for experts, 0 lets the device pick


class SpreadConfig(NamedTuple):
    tile_tokens: int
    shuffled: bool  # a first launch copies the tokens into the order that decodes fastest


def workspace_bytes(tile_tokens: int, target: Target) -> int:
    sum_bytes = 8 if tile_tokens <= LARGEST_PARCEL_TILE else 4
    return SPREAD_FLAG_BYTES + target.sm_count * tile_tokens * TILE_ROWS * sum_bytes


def new_workspace(config: TileConfig, beside: torch.Tensor, more: int = 0) -> torch.Tensor:
    size = workspace_bytes(config.tile_tokens, target_of(beside.device))
    return beside.new_empty(size + more, dtype=torch.uint8)


def _launch_groups(
    products: Sequence[Product], config: TileConfig, workspace: torch.Tensor | None = None
) -> None:
    shuffled = all(product.a.info.k % SHUFFLED_RUN == 0 for product in products)
    launch_groups(Wgmma.name, decode_groups(products, shuffled), (*config, shuffled), workspace)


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


def _decodes_shuffled(operands: Product, tile_tokens: int) -> bool:
    return tile_tokens <= costs.LARGEST_SHUFFLED_TILE and operands.a.info.k % SHUFFLED_RUN == 0


class WgmmaGemm(DecodingGemm[WgmmaConfig]):
    def launch(self, operands: Product, config: WgmmaConfig) -> None:
        if _decodes_shuffled(operands, config.tile_tokens):
            launch_layer("wgmma_shuffled", decode_groups([operands], shuffled=True)[0], config)
        else:
            super().launch(operands, config)


def _may_spread(problem: Linear, target: Target) -> bool:
    return problem.tokens > 16 and _beats_portable(problem, target)


class SpreadLinear(Wgmma, LinearKernel[SpreadConfig]):
    name = "wgmma_spread"

    def suits(self, problem: Linear, target: Target) -> bool:
        pays = costs.spreading_pays(problem, target) or costs.shuffling_pays(problem, target)
        return pays and _may_spread(problem, target)

    def configs(self, problem: Linear, target: Target) -> list[SpreadConfig]:
        plain = [SpreadConfig(*tile, False) for tile in _tiles([problem], target, True)]
        if plain[0].tile_tokens > costs.LARGEST_SHUFFLED_TILE:
            return plain
        shuffled = plain[0]._replace(shuffled=True)
        return [shuffled, *plain] if costs.shuffling_pays(problem, target) else [*plain, shuffled]

    def launch(self, operands: Layer, config: SpreadConfig) -> None:
        name, tile, copy_bytes = self.name, TileConfig(config.tile_tokens), 0
        if config.shuffled:
            _, k, batches, *_ = operands.weight.info
            name = "wgmma_shuffling"
            copy_bytes = 2 * batches * len(operands.x) * ceil_div(k, SHUFFLED_RUN) * SHUFFLED_RUN
        launch_layer(name, operands, tile, new_workspace(tile, operands.x, copy_bytes))


class WgmmaGroups(Wgmma):
    op = GroupedGemm.op

    def configs(self, problem: GroupedGemm, target: Target) -> list[TileConfig]:
        return _tiles([group.as_linear() for group in problem.groups], target, False)

    def launch(self, operands: Sequence[Product], config: TileConfig) -> None:
        _launch_groups(operands, config)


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
        _launch_groups(operands, config, new_workspace(config, operands[0].a.codes))


class SpreadGemm(DecodingGemm[SpreadConfig]):
    def suits(self, problem: Gemm, target: Target) -> bool:
        """Decoding shuffles for nothing, so that is no reason to spread."""
        linear = problem.as_linear()
        return _may_spread(linear, target) and costs.spreading_pays(linear, target)

    def configs(self, problem: Gemm, target: Target) -> list[SpreadConfig]:
        return [config for config in super().configs(problem, target) if not config.shuffled]

    def launch(self, operands: Product, config: SpreadConfig) -> None:
        if _decodes_shuffled(operands, config.tile_tokens):
            (layer,) = decode_groups([operands], shuffled=True)
            workspace = new_workspace(TileConfig(config.tile_tokens), layer.x)
            launch_layer("wgmma_shuffled", layer, WgmmaConfig(config.tile_tokens, 1), workspace)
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
    WgmmaGemm(WgmmaLinear()),
    SpreadGroups(),
    WgmmaGroups(),
    WgmmaExperts(),
)
