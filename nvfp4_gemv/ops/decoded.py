"""NVFP4 times NVFP4 on `linear`'s kernels: the smaller operand decodes exactly to bfloat16."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._native import ops
from ..dispatch import target_of
from ..dispatch.wgmma import SPREAD_FLAG_BYTES, workspace_bytes
from . import cpu
from .operands import Matrix, Operand, Product


def _workspace(tile_tokens: int, beside: torch.Tensor) -> torch.Tensor:
    size = workspace_bytes(tile_tokens, target_of(beside.device))
    return beside.new_empty(size, dtype=torch.uint8)


def _linear_spread(x: torch.Tensor, *others: Any) -> None:
    ops.linear_wgmma_spread.default(x, *others, _workspace(others[-1], x))


def linear_runner(name: str, weight: Operand) -> Callable[..., None]:
    if name == "cpu":
        return functools.partial(cpu.linear, weight)
    if name == "wgmma_spread":
        return _linear_spread
    run: Callable[..., None] = getattr(ops, f"linear_{name}").default
    return run


def _smaller_first(product: Product) -> tuple[Matrix, Matrix, torch.Tensor]:
    a, b, out = product.a, product.b, product.out
    return (a, b, out) if a.info.rows <= b.info.rows else (b, a, out.transpose(0, 1))


def _scratch(matrices: Sequence[Matrix]) -> list[torch.Tensor]:
    """Room for each matrix's values, as [L, rows, K], in one allocation."""
    shapes = [(matrix.info.batches, matrix.info.rows, matrix.info.k) for matrix in matrices]
    sizes = [batches * rows * k for batches, rows, k in shapes]
    memory = matrices[0].codes.new_empty(sum(sizes), dtype=torch.bfloat16)
    return [part.view(shape) for part, shape in zip(memory.split(sizes), shapes, strict=True)]


def decode(matrix: Matrix) -> torch.Tensor:
    """[rows, K, L], with no global scale."""
    (values,) = _scratch([matrix])
    if values.is_cuda:
        ops.dequantize_rows.default(matrix.codes, matrix.scales, None, values)
    else:
        cpu.decode_into(values, *matrix)
    return values.permute(1, 2, 0)


def gemm(name: str, product: Product, beta: float, config: tuple[int, ...]) -> None:
    if name == "wgmma_spread":  # a group's decoding also clears the flags, which saves a launch
        return grouped_gemm(name, [product], config, beta)
    small, large, out = _smaller_first(product)
    tensors = (decode(small), large.codes, large.scales, out, product.alpha_tensor, None, None)
    linear_runner(name, large.info)(*tensors, product.alpha, beta, False, False, *config)


def alpha_lists(
    factors: Sequence[tuple[torch.Tensor | None, float]],
) -> tuple[list[torch.Tensor], list[int], list[float]]:
    """Groups' factors as the operators take them: tensors, each group's index or -1, numbers."""
    tensors: list[torch.Tensor] = []
    slots = []
    for tensor, _ in factors:
        slots.append(-1 if tensor is None else len(tensors))
        tensors += [] if tensor is None else [tensor]
    return tensors, slots, [number for _, number in factors]


def grouped_gemm(
    name: str, products: Sequence[Product], config: tuple[int, ...], beta: float = 0.0
) -> None:
    """Two launches."""
    small, large, outs = zip(*map(_smaller_first, products), strict=True)
    values = _scratch(small)
    workspace = flags = None
    if name == "wgmma_spread":
        workspace = _workspace(config[0], outs[0])
        flags = workspace[:SPREAD_FLAG_BYTES]
    ops.dequantize_groups.default(
        [x.codes for x in small], [x.scales for x in small], values, flags
    )
    (ops.grouped_portable if name == "portable" else ops.grouped_wgmma).default(
        [part.permute(1, 2, 0) for part in values],
        [x.codes for x in large],
        [x.scales for x in large],
        outs,
        *alpha_lists([(product.alpha_tensor, product.alpha) for product in products]),
        beta,
        workspace,
        *config,
    )
