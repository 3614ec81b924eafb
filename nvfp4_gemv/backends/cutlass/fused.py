"""CUTLASS's block-scaled mainloop with this library's epilogue (csrc/sm100/fused, sm120/fused)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...core.formats import BLOCK
from ...core.layouts import blocked_strides
from ...core.operands import Layer, Matrix, Product
from ...core.problems import Gemm, GroupedGemm, Linear, Nvfp4Experts, Nvfp4Linear, Problem
from ...core.token_rounding import packed_tokens
from .. import expert_load
from ..cost import Step, layer_bytes
from ..dequantizing import tokens_first
from ..kernel import Kernel
from ..native import bound, factors_of
from ..target import Target
from .stock import blocked_copy, mappable
from .tiles import CutlassTile, relayouts

MAX_SPLITS = 8
LEAST_SPLIT_K = 512  # two steps of the mainloop
MAX_GRID_SIDE = 65535

NARROW, MIDDLE, WIDE = CutlassTile(128, 64), CutlassTile(256, 128), CutlassTile(256, 256)  # SM100
SQUARE = CutlassTile(128, 128)  # SM120


def _dense_tiles(problem: Linear, target: Target) -> list[CutlassTile]:
    """The narrow tile may split K into equal parts, as long as no SM gets two."""
    if target.runs_folder("sm120"):
        return [SQUARE]
    room = (
        target.sm_count // NARROW.tiles_of(problem.tokens, problem.n) if problem.batches == 1 else 1
    )
    most = min(room, MAX_SPLITS, problem.k // LEAST_SPLIT_K)
    splits = (x for x in range(2, most + 1) if problem.k % (64 * x) == 0)
    return [NARROW, *(NARROW._replace(splits=x) for x in splits), MIDDLE, WIDE]


def _grouped_tiles(target: Target) -> list[CutlassTile]:
    return [SQUARE] if target.runs_folder("sm120") else [NARROW, WIDE]


def _launcher(problem: str, tile: CutlassTile, *config: int) -> Callable[..., None]:
    return bound(problem, f"cutlass_{tile.tile_rows}x{tile.tile_tokens}", config)


def _parts(matrix: Matrix, grouped: bool) -> tuple[torch.Tensor, torch.Tensor]:
    info, codes, scales = matrix
    return mappable(codes, grouped), scales if info.blocked else blocked_copy(scales)


def _launch_dense(x: tuple[torch.Tensor, ...], layer: Product | Layer, tile: CutlassTile) -> None:
    _, weight, epilogue, *_ = layer
    _launcher("packed", tile, tile.splits)(*x, *_parts(weight, False), None, *epilogue)


def _oriented(product: Product, tile: CutlassTile) -> Product:
    """Only the narrow tile gains more from having the fewer rows than a transposed output costs."""
    is_narrow = tile.tile_tokens == NARROW.tile_tokens
    return tokens_first(product) if is_narrow else product.with_2d_out()


class Fused(Kernel[Any, Any, CutlassTile]):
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

    def configs(self, problem: Problem, target: Target) -> list[CutlassTile]:
        return _dense_tiles(self.layers(problem)[0], target)

    def steps(self, problem: Problem, config: CutlassTile, target: Target) -> list[Step]:
        layers = self.layers(problem)
        count = sum(x.batches * config.tiles_of(x.tokens, x.n) for x in layers)
        size = sum(layer_bytes(x.batches * x.tokens, x.n, x.k, x.batches) for x in layers)
        copies = relayouts(*((x.batches * x.n, x.k) for x in layers if not x.blocked))
        return [*copies, config.step("cutlass", count, max(x.k for x in layers), size, target)]


class FusedLinear(Fused):
    op = Nvfp4Linear.op

    def launch(self, operands: Layer, config: CutlassTile) -> None:
        codes, scales, epilogue = packed_tokens(operands)
        _launch_dense((codes, scales), operands._replace(epilogue=epilogue), config)


class FusedGemm(Fused):
    op = Gemm.op

    def layers(self, problem: Gemm) -> list[Linear]:
        return [problem.as_linear()]

    def launch(self, operands: Product, config: CutlassTile) -> None:
        product = _oriented(operands, config)
        _launch_dense(_parts(product.a, False), product, config)


class FusedGroups(Fused):
    op = GroupedGemm.op

    def layers(self, problem: GroupedGemm) -> list[Linear]:
        return [group.as_linear() for group in problem.groups]

    def configs(self, problem: Problem, target: Target) -> list[CutlassTile]:
        return _grouped_tiles(target)

    def launch(self, operands: Sequence[Product], config: CutlassTile) -> None:
        tokens, weights, epilogues = zip(*(_oriented(x, config) for x in operands), strict=True)
        _launcher("packed_groups", config)(
            *zip(*(_parts(x, True) for x in tokens), strict=True),
            *zip(*(_parts(x, True) for x in weights), strict=True),
            [epilogue.out for epilogue in epilogues],
            *factors_of(epilogues),
        )


class FusedExperts(Fused):
    op = Nvfp4Experts.op

    def layers(self, problem: Nvfp4Experts) -> list[Linear]:
        """Each expert's tokens start a band of scales."""
        return [Linear(problem.tokens + 128 * problem.experts, problem.n, problem.k)]

    def configs(self, problem: Problem, target: Target) -> list[CutlassTile]:
        return _grouped_tiles(target)

    def steps(self, problem: Problem, config: CutlassTile, target: Target) -> list[Step]:
        assert isinstance(problem, Nvfp4Experts)
        count = expert_load.pieces(problem, config.tile_tokens).mean * config.tiles_of(1, problem.n)
        copies = [] if problem.blocked else relayouts((problem.experts * problem.n, problem.k))
        size = expert_load.expert_bytes(problem)
        return [*copies, config.step("cutlass", count, problem.k, size, target)]

    def launch(self, operands: Layer, config: CutlassTile) -> None:
        *packed, epilogue = packed_tokens(operands)
        weight = _parts(operands.weight, True)
        _launcher("packed_experts", config)(*packed, *weight, operands.offsets, *epilogue)
