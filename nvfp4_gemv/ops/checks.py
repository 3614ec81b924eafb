"""Checks of raw operands. They see only metadata, so their verdicts can be cached."""

from __future__ import annotations

import functools
import math
import numbers
import sys
import warnings
from typing import Any, NamedTuple

import torch

from ..core.arguments import require_device, require_dtype, require_tensor, require_whole_blocks
from ..core.formats import BLOCK, CODE_DTYPES, FLOAT_DTYPES, HALF_DTYPES, SCALE_DTYPES, as_bytes
from ..core.layout_choice import UNSTATED, LayoutPair, ScaleLayout, layout_of
from ..core.layouts import blocked_shape, blocked_strides, padded_shapes
from ..core.operands import Operand
from ..core.overlap import overlaps_itself
from ..core.problems import MAX_EXPERTS
from ..core.tensor import NVFP4Tensor

MAX_K = 2**30
_PAIR_ADVICE = '. A pair, such as scale_layout=("blocked", "linear"), gives sfa and sfb one each'


class Metadata(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    misalignment: int  # the address modulo 16


Signature = tuple[Any, ...]
Factor = tuple[torch.Tensor | None, float]


def require_raw(name: str, value: object) -> None:
    if isinstance(value, NVFP4Tensor):
        raise TypeError(
            f"{name} is an NVFP4Tensor, which has its own scales; expected either two of them with "
            "no sfa and sfb (and out as a keyword), or four raw tensors"
        )
    require_tensor(name, value)


def signature(name: str, tensor: torch.Tensor) -> Signature:
    """The fields of `Metadata` as a plain tuple, which is quicker to build on every call."""
    try:
        return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() & 15
    except (AttributeError, RuntimeError, TypeError):
        require_tensor(name, tensor)
        raise


def traceable(tensor: torch.Tensor) -> torch.Tensor:
    """Compilers know little of the FP4 dtype."""
    return as_bytes(tensor) if tensor.dtype == torch.float4_e2m1fn_x2 else tensor


def aligned_rows(x: torch.Tensor, tokens: int) -> torch.Tensor:
    """`x` as [tokens, K] with K contiguous and rows aligned to 16 bytes, copied only if needed."""
    if x.dim() != 2:
        x = x.reshape(tokens, -1)
    row_stride, k_stride = x.stride()
    if k_stride == 1 and (tokens == 1 or row_stride % 8 == 0) and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int, int]:
    """A shape of rank 1, 2 or 3 as (rows, columns, batches)."""
    if len(shape) == 1:
        return 1, shape[0], 1
    return shape[0], shape[1], shape[2] if len(shape) == 3 else 1


def _columns_are_contiguous(meta: Metadata) -> bool:
    axis = min(1, len(meta.shape) - 1)
    return meta.shape[axis] <= 1 or meta.strides[axis] == 1


def _rows_are_aligned(meta: Metadata, widest_load: int) -> bool:
    """Whether rows are as well aligned as a compact copy's. If so, both get the same kernel."""
    rows, columns, _ = matrix_shape(meta.shape)
    alignment = math.gcd(columns, widest_load)
    # Rows that start within a load must do so alike in every batch.
    batch_alignment = alignment if alignment == widest_load else math.gcd(rows * columns, 16)
    return (
        _columns_are_contiguous(meta)
        and meta.misalignment % alignment == 0
        and all(
            meta.strides[axis] % wanted == 0
            for axis, wanted in ((0, alignment), (2, batch_alignment))
            if axis < len(meta.shape) > 1 and meta.shape[axis] > 1
        )
    )


def _blocked_is_compact(meta: Metadata, rows: int, cols: int) -> bool:
    expected = blocked_strides(rows, cols) if len(meta.shape) == 6 else (*meta.shape[1:], 1)
    return meta.misalignment == 0 and all(
        size <= 1 or stride == compact
        for size, stride, compact in zip(meta.shape, meta.strides, expected, strict=True)
    )


def _callers_stack_level() -> int:
    """Counted from this function's caller: the first frame outside the package."""
    level, frame = 1, sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("nvfp4_gemv."):
        level, frame = level + 1, frame.f_back
    return level


@functools.cache
def _warn_of_strided_k(name: str, batched: bool) -> None:
    remedy = "Call .contiguous() on its codes once."
    if batched:
        remedy = (
            f"Store it as [L, rows, K/2] and pass {name}.permute(1, 2, 0); .contiguous() on a "
            "batch-last tensor undoes that order."
        )
    warnings.warn(
        f"K is not contiguous in {name}, so every call copies it. {remedy}",
        stacklevel=_callers_stack_level(),
    )


def _raw_layout(
    name: str, codes: Metadata, scales: Metadata, stated: ScaleLayout | None
) -> ScaleLayout:
    rows, row_bytes, batches = matrix_shape(codes.shape)
    cols = 2 * row_bytes // BLOCK
    linear = [(cols,) if len(codes.shape) == 1 else (rows, cols, *codes.shape[2:])]
    if batches == 1:  # with more, flat scales would not show where the batches are
        linear += [(rows, cols, 1), (rows, cols), (rows * cols,)]
    flat, stacked, _ = padded_shapes(rows, cols, [batches])
    blocked = [flat, stacked, blocked_shape(rows, cols, batches)]
    return layout_of(name, tuple(scales.shape), linear, blocked, stated, _PAIR_ADVICE)


def check_operand(
    name: str, codes: Metadata, scales: Metadata, stated: ScaleLayout | None
) -> Operand:
    """Checks the codes `name` against their scales, `sf<name>`."""
    scales_name = f"sf{name}"
    require_dtype(name, codes.dtype, CODE_DTYPES)
    require_dtype(scales_name, scales.dtype, SCALE_DTYPES)
    require_device(scales_name, scales.device, name, codes.device)
    rows, row_bytes, batches = matrix_shape(codes.shape)
    k = 2 * row_bytes
    require_whole_blocks(name, k)
    if k > MAX_K:
        raise ValueError(f"{name} has K = {k}; expected at most 2^30")

    cols, rank = k // BLOCK, len(scales.shape)
    new_shape: tuple[int, ...] | None = None
    blocked = _raw_layout(scales_name, codes, scales, stated) == "blocked"
    if blocked:
        new_shape = (-1,) if rank == 2 else None
        scales_in_place = _blocked_is_compact(scales, rows, cols)
    else:
        if rank == 1 and len(codes.shape) > 1:
            new_shape, (step,) = (rows, cols), scales.strides
            scales = scales._replace(shape=new_shape, strides=(cols * step, step))
        scales_in_place = _rows_are_aligned(scales, 4)
    if rows > 1 and batches > 0 and not _columns_are_contiguous(codes):
        _warn_of_strided_k(name, len(codes.shape) == 3 and name in ("a", "b"))
    copy_codes = not _rows_are_aligned(codes, 16)
    return Operand(rows, k, batches, blocked, copy_codes, not scales_in_place, new_shape)


def check_pair(
    a: Metadata, b: Metadata, sfa: Metadata, sfb: Metadata, layouts: LayoutPair = UNSTATED
) -> tuple[Operand, Operand]:
    if len(a.shape) not in (2, 3):
        raise ValueError(f"a has shape {list(a.shape)}; expected [M, K/2] or [M, K/2, L]")
    if len(b.shape) not in (1, 2, 3):
        raise ValueError(f"b has shape {list(b.shape)}; expected [K/2], [N, K/2] or [N, K/2, L]")
    require_device("b", b.device, "a", a.device)
    left = check_operand("a", a, sfa, layouts[0])
    _, row_bytes, batches = matrix_shape(b.shape)
    if 2 * row_bytes != left.k:
        raise ValueError(f"b has K = {2 * row_bytes}; expected {left.k}, the K of a")
    if batches != left.batches:
        raise ValueError(f"b has L = {batches}; expected {left.batches}, the L of a")
    return left, check_operand("b", b, sfb, layouts[1])


def check_by_rank(name: str, codes: Metadata, scales: Metadata) -> Operand:
    """For an NVFP4Tensor's parts, which reach an operator with any blocked scales flat."""
    return check_operand(name, codes, scales, "blocked" if len(scales.shape) == 1 else "linear")


def check_weight(codes: Metadata, scales: Metadata) -> Operand:
    if len(codes.shape) != 2:
        raise ValueError(f"weight has {len(codes.shape)} dimensions; expected [N, K]")
    return check_by_rank("weight", codes, scales)


def check_experts(name: str, codes: Metadata, scales: Metadata) -> Operand:
    weight = check_by_rank(name, codes, scales)
    if weight.batches > MAX_EXPERTS:
        raise ValueError(f"{name} has {weight.batches} experts; expected at most {MAX_EXPERTS}")
    return weight


def check_activations(x: Signature, weight: Metadata, k: int, name: str = "weight") -> None:
    shape, dtype, device = x
    require_dtype("x", dtype, HALF_DTYPES)
    require_device("x", device, name, weight.device)
    if len(shape) == 0:
        raise ValueError(f"x has shape []; expected [..., {k}]")
    if shape[-1] != k:
        raise ValueError(f"x has K = {shape[-1]}; expected {k}, the K of {name}")


def output_columns(n: int, gated: bool, name: str = "weight") -> int:
    if gated and n % 2:
        raise ValueError(f"{name} has N = {n}; expected an even number, as gated pairs its rows")
    return n // 2 if gated else n


def check_bias(bias: Signature, n: int, device: torch.device) -> None:
    shape, dtype, bias_device = bias
    require_dtype("bias", dtype, FLOAT_DTYPES)
    require_device("bias", bias_device, "weight", device)
    if tuple(shape) != (n,):
        raise ValueError(f"bias has shape {list(shape)}; expected [{n}]")


def check_output(
    out: Metadata | None, out_dtype: object, shape: tuple[int, ...], device: torch.device
) -> torch.dtype:
    """Checks `out` and `out_dtype`, and returns the result's dtype."""
    if out_dtype is not None:
        require_dtype("out_dtype", out_dtype, HALF_DTYPES)
    if out is None:
        return out_dtype if isinstance(out_dtype, torch.dtype) else torch.float16
    require_dtype("out", out.dtype, HALF_DTYPES)
    require_device("out", out.device, "a", device)
    if out_dtype not in (None, out.dtype):
        raise ValueError(f"out is {out.dtype}; expected {out_dtype}, the out_dtype given")
    if tuple(out.shape) != shape:
        raise ValueError(f"out has shape {list(out.shape)}; expected {list(shape)}")
    if overlaps_itself(out.shape, out.strides):
        raise ValueError(
            f"out overlaps itself (shape {list(out.shape)}, strides {out.strides}); "
            "expected each element to have its own memory"
        )
    return out.dtype


def split_alpha(alpha: object, device: torch.device, name: str = "alpha") -> Factor:
    """`alpha` as the operators take it: a tensor, or else a number."""
    if isinstance(alpha, float):
        return None, alpha
    if isinstance(alpha, torch.Tensor):
        require_dtype(name, alpha.dtype, (torch.float32,))
        require_device(name, alpha.device, "a", device)
        if alpha.numel() != 1:
            raise ValueError(f"{name} has shape {list(alpha.shape)}; expected one element")
        return alpha.detach(), 1.0
    if isinstance(alpha, numbers.Real):
        return None, float(alpha)
    raise TypeError(f"{name} must be a number or a float32 tensor, got {type(alpha).__name__}")
