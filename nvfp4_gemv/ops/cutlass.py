"""The wrappers around the SM100 kernels. They pad what CUTLASS cannot take as it is."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .._native import ops
from ..core.formats import BLOCK, as_bytes, ceil_div
from ..core.layouts import from_blocked, to_blocked
from .decoded import alpha_lists
from .operands import Matrix, Operand, Product, batch_first, copy_with_k_contiguous
from .overlap import byte_span

PADDED_N = 128  # of a GEMV
N_MULTIPLE = 8  # a row of the output is a multiple of 16 bytes
LARGE_TENSOR_BYTES = 128 * 1024  # kLargeTensorBytes in csrc/common/tensor_map.h


def scales_are_ready(operand: Operand) -> bool:
    # A padding column meets zero codes, but a NaN there would still spoil the sum.
    return operand.blocked and operand.k % 64 == 0


def _mma_scales(matrix: Matrix) -> torch.Tensor:
    """Blocked scales that the MMA may read to their padded end."""
    operand, _, scales = matrix
    if scales_are_ready(operand):
        return scales
    if operand.blocked:
        scales = from_blocked(scales, operand.rows, operand.k // BLOCK, operand.batches)
    return to_blocked(scales.unsqueeze(0) if scales.dim() == 1 else scales)


def _risks_a_faulting_map(tensor: torch.Tensor, grouped: bool) -> bool:
    """Whether it is small and not dense, for which Blackwell's drivers may encode a wrong map."""
    mapped = batch_first(tensor)[: 1 if grouped else None]  # each batch of a group has its own
    span = byte_span(mapped.shape, mapped.stride(), mapped.dtype)
    return span < LARGE_TENSOR_BYTES and not mapped.is_contiguous()


def _mappable(codes: torch.Tensor, grouped: bool) -> torch.Tensor:
    return copy_with_k_contiguous(codes) if _risks_a_faulting_map(codes, grouped) else codes


def _takes_as_output(out: torch.Tensor, grouped: bool) -> bool:
    steps = [out.stride(axis) for axis in range(0, out.dim(), 2) if out.shape[axis] > 1]
    aligned = out.stride(1) == 1 and all(n % 8 == 0 for n in (*steps, out.data_ptr() // 2))
    return aligned and not _risks_a_faulting_map(out, grouped)


def _arguments(product: Product, n: int, beta: float, grouped: bool) -> tuple[torch.Tensor, ...]:
    """a, b, sfa, sfb and out, with B padded to `n` rows and a stand-in for `out` if need be."""
    left, right, out = product.a.info, product.b.info, product.out
    b = product.b.codes
    if right.rows != n:
        padded = b.new_zeros((right.batches, n, right.k // 2), dtype=torch.uint8)
        padded[:, : right.rows] = batch_first(as_bytes(b))
        b = padded.permute(1, 2, 0)
    if out.shape[1] != n or not _takes_as_output(out, grouped):
        out = out.new_empty((left.batches, left.rows, n)).permute(1, 2, 0)
        if beta != 0:
            _own_columns(out, product).copy_(product.out.detach())
    a, b = _mappable(product.a.codes, grouped), _mappable(b, grouped)
    # Blocked scales have whole bands of 128 rows. What B's extra rows hold stays in their columns.
    return a, b, _mma_scales(product.a), _mma_scales(product.b), out


def _own_columns(wide: torch.Tensor, product: Product) -> torch.Tensor:
    return wide[:, : product.out.shape[1]].view(product.out.shape)


def _copy_back(wide: torch.Tensor, product: Product) -> None:
    if wide is not product.out:
        product.out.detach().copy_(_own_columns(wide, product))


def _whole_n(product: Product) -> int:
    return ceil_div(product.b.info.rows, N_MULTIPLE) * N_MULTIPLE


def gemm(product: Product, beta: float, sm_count: int, n: int | None = None) -> None:
    arguments = _arguments(product, n or _whole_n(product), beta, grouped=False)
    ops.cutlass_gemm.default(*arguments, product.alpha_tensor, product.alpha, beta, sm_count)
    _copy_back(arguments[-1], product)


def gemv(product: Product, sm_count: int) -> None:
    """Pads B to N = 128, and slices column 0."""
    gemm(product, 0.0, sm_count, PADDED_N)


def grouped_gemm(products: Sequence[Product], sm_count: int, device_sms: int) -> None:
    lists = list(zip(*(_arguments(x, _whole_n(x), 0.0, True) for x in products), strict=True))
    factors = alpha_lists([(product.alpha_tensor, product.alpha) for product in products])
    ops.cutlass_grouped_gemm.default(*lists, *factors, sm_count, device_sms)
    for wide, product in zip(lists[-1], products, strict=True):
        _copy_back(wide, product)
