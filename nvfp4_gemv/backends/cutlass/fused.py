"""The kernels for Blackwell's FP4 tensor cores that have this library's own epilogue.

csrc/block_scaled launches them. No such GPU was at hand, so the guesses follow from the tiles'
sizes and the public records, and `autotune` has every tile to try.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..core.formats import BLOCK, ceil_div
from ..core.layouts import blocked_strides
from ..core.operands import Layer, Matrix, Product
from ..core.problems import Gemm, GroupedGemm, Linear, Nvfp4Experts, Nvfp4Linear, Problem
from ..core.token_rounding import packed_tokens
from .cutlass import CutlassGroups, blocked_copy, mappable
from .decoding import tokens_first
from .kernel import Kernel
from .native import bound, factors_of
from .ring import MAX_TOKENS as STREAMED_TOKENS
from .target import Target, target_of

FEW_TOKENS = 128
MAX_SPLITS = 8
LEAST_SPLIT_K = 512  # two steps of the mainloop
MAX_GRID_SIDE = 65535
# From here on, an operand is read often enough to pay for blocking its scales on each call.
RELAYOUT_TOKENS = 128
# Upper bounds on what csrc/block_scaled/grouped.cuh lays out, which checks them.
ENTRY_BYTES = 2048
TENSOR_MAP_BYTES = 16384  # for each SM


class CutlassTile(NamedTuple):
    tile_rows: int  # of the weight
    tile_tokens: int
    splits: int = 1

    @property
    def name(self) -> str:
        return f"cutlass_{self.tile_rows}x{self.tile_tokens}"

    def count(self, problem: Linear) -> int:
        tiles = ceil_div(problem.n, self.tile_rows) * ceil_div(problem.tokens, self.tile_tokens)
        return tiles * problem.batches

    def split_bytes(self, tokens: int, n: int) -> int:
        """Counters and partial sums, as csrc/sm100/split_sums.cuh lays them out."""
        return ceil_div(n, 32) * (8 * ceil_div(tokens, 64) + 128 * self.splits * tokens)


NARROW, MIDDLE, WIDE = CutlassTile(128, 64), CutlassTile(256, 128), CutlassTile(256, 256)  # SM100
SQUARE = CutlassTile(128, 128)  # SM120


def _is_large(problems: Sequence[Linear], target: Target) -> bool:
    """Whether the wide tile, which takes two SMs, is mostly full and makes two rounds."""
    fills = max(problem.tokens for problem in problems) > 3 * WIDE.tile_tokens // 4
    return fills and sum(map(WIDE.count, problems)) >= target.sm_count


def _narrow_tiles(problem: Linear, target: Target) -> list[CutlassTile]:
    """From the most splits of K that leave no SM two tiles, down to none."""
    room = target.sm_count // max(1, NARROW.count(problem)) if problem.batches == 1 else 1
    most = max(1, min(room, MAX_SPLITS, problem.k // LEAST_SPLIT_K))
    equal = (x for x in range(most, 0, -1) if x == 1 or problem.k % (64 * x) == 0)
    return [NARROW._replace(splits=splits) for splits in equal]


def _dense_tiles(problem: Linear, target: Target) -> list[CutlassTile]:
    if target.runs_folder("sm120"):
        return [SQUARE]
    narrow = _narrow_tiles(problem, target)
    if problem.tokens <= FEW_TOKENS or 2 * NARROW.count(problem) <= target.sm_count:
        return [*narrow, MIDDLE]
    return [WIDE, MIDDLE] if _is_large([problem], target) else [MIDDLE, WIDE, narrow[0]]


def _grouped_tiles(tokens: float, target: Target) -> list[CutlassTile]:
    if target.runs_folder("sm120"):
        return [SQUARE]
    return [NARROW, WIDE] if tokens <= FEW_TOKENS else [WIDE, NARROW]


def _streams(tokens: float, target: Target) -> bool:
    """SM120's tile is too wide for few tokens. SM100's narrow one streams as well as the ring."""
    return tokens <= STREAMED_TOKENS and target.runs_folder("sm120")


def _leaves_sms_idle(problem: Linear, target: Target) -> bool:
    """SM120's tile cannot split K, and `portable` can."""
    is_short = 8 * SQUARE.count(problem) < target.sm_count and problem.tokens <= FEW_TOKENS
    return is_short and problem.k >= 4096 and target.runs_folder("sm120")


def _parts(matrix: Matrix, grouped: bool) -> tuple[torch.Tensor, torch.Tensor]:
    info, codes, scales = matrix
    return mappable(codes, grouped), scales if info.blocked else blocked_copy(scales)


def _entries_workspace(entries: int, beside: torch.Tensor) -> torch.Tensor:
    size = entries * ENTRY_BYTES + target_of(beside.device).sm_count * TENSOR_MAP_BYTES
    return beside.new_empty(size, dtype=torch.uint8)


def _launch_dense(x: tuple[torch.Tensor, ...], layer: Product | Layer, tile: CutlassTile) -> None:
    _, weight, epilogue, *_ = layer
    workspace = None
    if tile.splits > 1:
        size = tile.split_bytes(len(epilogue.out), weight.info.rows)
        workspace = new_split_workspace(x[0], size)
    launch = bound("packed", tile.name, (tile.splits,))
    launch(*x, *_parts(weight, False), None, workspace, *epilogue)


def new_split_workspace(beside: torch.Tensor, size: int) -> torch.Tensor:
    return beside.new_empty(size, dtype=torch.uint8)


def _oriented(product: Product, tile: CutlassTile) -> Product:
    """Only the narrow tile gains more from having the fewer rows than a transposed output costs."""
    is_narrow = tile.tile_tokens == NARROW.tile_tokens
    return tokens_first(product) if is_narrow else product.with_2d_out()


class BlockScaled(Kernel[Any, Any, CutlassTile]):
    name = "cutlass"
    k_multiple = 32

    def runs_on(self, target: Target) -> bool:
        return target.runs_folder("sm100") or target.runs_folder("sm120")

    def layers(self, problem: Any) -> list[Linear]:
        return [problem]

    def refusal(self, problem: Problem, target: Target) -> str | None:
        for layer in self.layers(problem):
            rows = max(layer.tokens, layer.n, 1)
            scale_bytes = layer.batches * blocked_strides(rows, max(1, layer.k // BLOCK))[-1]
            if max(layer.batches, rows // 64) >= MAX_GRID_SIDE or scale_bytes >= 1 << 31:
                return (
                    f"the problem is {problem}; kernel 'cutlass' expects under {MAX_GRID_SIDE} "
                    f"batches, {64 * MAX_GRID_SIDE} rows and 2 GiB of scales"
                )
        return super().refusal(problem, target)


class BlockScaledLinear(BlockScaled):
    op = Nvfp4Linear.op

    def suits(self, problem: Linear, target: Target) -> bool:
        is_ready = problem.blocked or problem.tokens > STREAMED_TOKENS
        return is_ready and not (
            _streams(problem.tokens, target) or _leaves_sms_idle(problem, target)
        )

    def configs(self, problem: Linear, target: Target) -> list[CutlassTile]:
        return _dense_tiles(problem, target)

    def launch(self, operands: Layer, config: CutlassTile) -> None:
        codes, scales, epilogue = packed_tokens(operands)
        _launch_dense((codes, scales), operands._replace(epilogue=epilogue), config)


class BlockScaledGemm(BlockScaled):
    op = Gemm.op

    def layers(self, problem: Gemm) -> list[Linear]:
        return [problem.as_linear()]

    def suits(self, problem: Gemm, target: Target) -> bool:
        # The card's two variants have the middle tile already, and store by TMA.
        is_the_cards = self.configs(problem, target)[0] == MIDDLE and not problem.layer
        layer = problem.as_linear()
        return not (
            is_the_cards or _streams(layer.tokens, target) or _leaves_sms_idle(layer, target)
        )

    def configs(self, problem: Gemm, target: Target) -> list[CutlassTile]:
        return _dense_tiles(problem.as_linear(), target)

    def launch(self, operands: Product, config: CutlassTile) -> None:
        product = _oriented(operands, config)
        _launch_dense(_parts(product.a, False), product, config)


class BlockScaledGroups(BlockScaled):
    op = GroupedGemm.op

    def layers(self, problem: GroupedGemm) -> list[Linear]:
        return [group.as_linear() for group in problem.groups]

    def suits(self, problem: GroupedGemm, target: Target) -> bool:
        layers = self.layers(problem)
        tokens = max((layer.tokens for layer in layers), default=0)
        if target.runs_folder("sm100") and tokens > FEW_TOKENS and not _is_large(layers, target):
            return not CutlassGroups(1).suits(problem, target)
        is_ready = tokens >= RELAYOUT_TOKENS or all(layer.blocked for layer in layers)
        return is_ready and not _streams(tokens, target)

    def configs(self, problem: GroupedGemm, target: Target) -> list[CutlassTile]:
        return _grouped_tiles(max((x.tokens for x in self.layers(problem)), default=0), target)

    def launch(self, operands: Sequence[Product], config: CutlassTile) -> None:
        tokens, weights, epilogues = zip(*(_oriented(x, config) for x in operands), strict=True)
        bound("packed_groups", config.name, ())(
            *zip(*(_parts(x, True) for x in tokens), strict=True),
            *zip(*(_parts(x, True) for x in weights), strict=True),
            [epilogue.out for epilogue in epilogues],
            *factors_of(epilogues),
            epilogues[0].beta,
            _entries_workspace(sum(x.info.batches for x in weights), weights[0].codes),
        )


class BlockScaledExperts(BlockScaled):
    op = Nvfp4Experts.op

    def layers(self, problem: Nvfp4Experts) -> list[Linear]:
        """Each expert's tokens start a band of scales."""
        return [Linear(problem.tokens + 128 * problem.experts, problem.n, problem.k)]

    def suits(self, problem: Nvfp4Experts, target: Target) -> bool:
        is_ready = problem.blocked or problem.tokens >= RELAYOUT_TOKENS * problem.experts
        return is_ready and not _streams(problem.tokens / max(1, problem.top_k), target)

    def configs(self, problem: Nvfp4Experts, target: Target) -> list[CutlassTile]:
        return _grouped_tiles(problem.likely_tokens(), target)

    def launch(self, operands: Layer, config: CutlassTile) -> None:
        x, weight, _, _, offsets = operands
        *packed, epilogue = packed_tokens(operands)
        bound("packed_experts", config.name, ())(
            *packed,
            *_parts(weight, True),
            *(offsets, _entries_workspace(weight.info.batches, x), *epilogue),
        )


KERNELS = (BlockScaledLinear(), BlockScaledGemm(), BlockScaledGroups(), BlockScaledExperts())
