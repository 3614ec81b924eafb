"""CUTLASS's SM100 GEMMs with its own epilogue (csrc/sm100/stock).

Their wrappers pad what CUTLASS cannot take as it is.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..._native import ops
from ...core.formats import BLOCK, as_bytes, ceil_div
from ...core.layouts import batch_first, from_blocked, to_blocked
from ...core.operands import Matrix, Product, copy_with_k_contiguous
from ...core.overlap import byte_span
from ...core.problems import PADDED_N, Gemm, Gemv, GroupedGemm, Problem
from ..cost import WEIGHT_BYTES, Step, pass_over
from ..kernel import Kernel
from ..native import factors_of
from ..target import Target, target_of
from .tiles import SM_ROWS, CutlassTile, relayouts

N_MULTIPLE = 8  # a row of the output is a multiple of 16 bytes
LARGE_TENSOR_BYTES = 128 * 1024  # kLargeTensorBytes in csrc/common/host/tensor_map.h


def _scales_are_ready(blocked: bool, k: int) -> bool:
    # A padding column meets zero codes, but a NaN there would still spoil the sum.
    return blocked and k % 64 == 0


def blocked_copy(linear_scales: torch.Tensor) -> torch.Tensor:
    return to_blocked(torch.atleast_2d(linear_scales))


def _mma_scales(matrix: Matrix) -> torch.Tensor:
    """Blocked scales that the MMA may read to their padded end."""
    operand, _, scales = matrix
    if _scales_are_ready(operand.blocked, operand.k):
        return scales
    if operand.blocked:
        scales = from_blocked(scales, operand.rows, operand.k // BLOCK, operand.batches)
    return blocked_copy(scales)


def _risks_a_faulting_map(tensor: torch.Tensor, grouped: bool) -> bool:
    """Whether it is small and not dense, for which Blackwell's drivers may encode a wrong map."""
    mapped = batch_first(tensor)[: 1 if grouped else None]  # each batch of a group has its own
    span = byte_span(mapped.shape, mapped.stride(), mapped.dtype)
    return span < LARGE_TENSOR_BYTES and not mapped.is_contiguous()


def mappable(codes: torch.Tensor, grouped: bool) -> torch.Tensor:
    return copy_with_k_contiguous(codes) if _risks_a_faulting_map(codes, grouped) else codes


def _takes_as_output(out: torch.Tensor, grouped: bool) -> bool:
    steps = [out.stride(axis) for axis in range(0, out.dim(), 2) if out.shape[axis] > 1]
    aligned = out.stride(1) == 1 and all(n % 8 == 0 for n in (*steps, out.data_ptr() // 2))
    return aligned and not _risks_a_faulting_map(out, grouped)


def _arguments(product: Product, n: int, grouped: bool) -> tuple[torch.Tensor, ...]:
    """a, b, sfa, sfb and out, with B padded to `n` rows and a stand-in for `out` if need be."""
    left, right, out = product.a.info, product.b.info, product.epilogue.out
    b = product.b.codes
    if right.rows != n:
        padded = b.new_zeros((right.batches, n, right.k // 2), dtype=torch.uint8)
        padded[:, : right.rows] = batch_first(as_bytes(b))
        b = padded.permute(1, 2, 0)
    if out.shape[1] != n or not _takes_as_output(out, grouped):
        out = out.new_empty((left.batches, left.rows, n)).permute(1, 2, 0)
        if product.epilogue.beta != 0:
            _own_columns(out, product).copy_(product.epilogue.out.detach())
    a, b = mappable(product.a.codes, grouped), mappable(b, grouped)
    # Blocked scales have whole bands of 128 rows. What B's extra rows hold stays in their columns.
    return a, b, _mma_scales(product.a), _mma_scales(product.b), out


def _own_columns(wide: torch.Tensor, product: Product) -> torch.Tensor:
    return wide[:, : product.epilogue.out.shape[1]].view(product.epilogue.out.shape)


def _copy_back(wide: torch.Tensor, product: Product) -> None:
    if wide is not product.epilogue.out:
        product.epilogue.out.detach().copy_(_own_columns(wide, product))


def _whole_n(product: Product) -> int:
    return ceil_div(product.b.info.rows, N_MULTIPLE) * N_MULTIPLE


def _with_one_scale(product: Product) -> Product:
    """CUTLASS's epilogue has one alpha, and takes a bias as the old value of the output."""
    epilogue = product.epilogue
    if epilogue.token_scales is not None and epilogue.row_scales is not None:
        scale = epilogue.token_scales.view(()) * epilogue.row_scales.view(())
        product = product.with_epilogue(row_scales=scale, token_scales=None)
    if (
        epilogue.bias is not None
        and epilogue.bias.dtype == epilogue.out.dtype
        and not epilogue.beta
    ):
        epilogue.out.copy_(epilogue.bias)
        product = product.with_epilogue(bias=None, beta=1.0)
    return product


class StockConfig(NamedTuple):
    sms: int  # that share each MMA


def _multiply(product: Product, n: int, config: StockConfig) -> None:
    product = _with_one_scale(product.with_2d_out())
    arguments, epilogue = _arguments(product, n, grouped=False), product.epilogue
    ops.cutlass_gemm.default(*arguments, *epilogue.only("row_scales", "alpha", "beta"), config.sms)
    _copy_back(arguments[-1], product)


class Stock(Kernel[Any, Any, StockConfig]):
    k_multiple = 32

    def __init__(self, sms: int) -> None:
        self.name, self.sms = f"cutlass_{sms}sm", sms

    def runs_on(self, target: Target) -> bool:
        return target.runs_folder("sm100")

    def configs(self, problem: Problem, target: Target) -> list[StockConfig]:
        return [StockConfig(self.sms)]

    def _steps(self, products: Sequence[Gemm], target: Target) -> list[Step]:
        """Each copy is a launch of its own, for each product."""
        tile, copies = CutlassTile(SM_ROWS * self.sms, PADDED_N), []
        for x in products:
            if not _scales_are_ready(x.blocked, x.k):
                copies += relayouts((x.batches * x.m, x.k), (x.batches * x.n, x.k))
            if x.n % N_MULTIPLE:
                copies += [pass_over("copy", x.batches * x.n * size) for size in (x.k, 4 * x.m)]
        count = sum(x.batches * tile.tiles_of(x.n, x.m) for x in products)
        size = sum(x.batches * (WEIGHT_BYTES * (x.m + x.n) * x.k + 2 * x.m * x.n) for x in products)
        return [
            *copies,
            tile.step("cutlass.stock", count, max(x.k for x in products), size, target),
        ]


class StockGemv(Stock):
    op = Gemv.op

    def steps(self, problem: Gemv, config: StockConfig, target: Target) -> list[Step]:
        return self._steps(
            [Gemm(problem.m, 1, problem.k, problem.batches, problem.blocked)], target
        )

    def launch(self, operands: Product, config: StockConfig) -> None:
        """Pads B to N = 128, and slices column 0."""
        _multiply(operands, PADDED_N, config)


class StockGemm(Stock):
    op = Gemm.op

    def refusal(self, problem: Gemm, target: Target) -> str | None:
        if not problem.one_scale:
            return f"kernel {self.name!r} expects single global scales, and a bfloat16 bias"
        return super().refusal(problem, target)

    def steps(self, problem: Gemm, config: StockConfig, target: Target) -> list[Step]:
        # A layer's two scales are multiplied first, and its bias is copied to the output.
        first = [pass_over("copy", 2 * problem.m * problem.n)] if problem.layer else []
        return [*first, *self._steps([problem], target)]

    def launch(self, operands: Product, config: StockConfig) -> None:
        _multiply(operands, _whole_n(operands), config)


class StockGroups(Stock):
    op = GroupedGemm.op

    def steps(self, problem: GroupedGemm, config: StockConfig, target: Target) -> list[Step]:
        return self._steps(problem.groups, target)

    def launch(self, operands: Sequence[Product], config: StockConfig) -> None:
        products = [product.with_2d_out() for product in operands]
        lists = list(zip(*(_arguments(x, _whole_n(x), True) for x in products), strict=True))
        factors = factors_of([product.epilogue for product in products])
        device_sms = target_of(lists[0][0].device).sm_count
        ops.cutlass_grouped_gemm.default(*lists, *factors, config.sms, device_sms)
        for wide, product in zip(lists[-1], products, strict=True):
            _copy_back(wide, product)
