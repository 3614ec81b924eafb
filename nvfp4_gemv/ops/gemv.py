"""The batched NVFP4 matrix-vector product."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from .._native import ops
from ..checks import require_tensor
from ..dispatch import Choice, target_of
from ..dispatch.gemv import GemvProblem, choose_gemv
from ..formats import CODE_DTYPES, as_bytes
from . import cpu, cutlass
from .operands import (
    Metadata,
    Operand,
    Signature,
    check_output,
    check_pair,
    readable,
    signature,
    split_alpha,
)
from .overlap import byte_span, require_apart

_INPUTS = ("a", "b", "sfa", "sfb")


class Plan(NamedTuple):
    """All that follows from a call's metadata."""

    left: Operand
    right: Operand
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    choice: Choice
    run: Callable[..., None] | None  # None where there is nothing to multiply
    spans: tuple[int, ...]  # of the inputs, and then of `out` where one is given


def gemv(
    a: torch.Tensor,
    b: torch.Tensor,
    sfa: torch.Tensor,
    sfb: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    alpha: float | torch.Tensor = 1.0,
    out_dtype: torch.dtype | None = None,
    kernel: str = "auto",
) -> torch.Tensor:
    """`alpha * a @ b` for each batch, with NVFP4 operands in CUTLASS's order.

    Args:
        a: The matrices' codes, [M, K/2, L] or [M, K/2]. K is a multiple of 16.
        b: The vectors' codes, [N, K/2, L], [N, K/2] or [K/2]. N is 1, or 128 with only row 0 read.
        sfa: The scales of `a`: linear ([M, K/16, L], [M, K/16]) or blocked (flat or 6-D).
        sfb: The scales of `b`, likewise.
        out: Where to write the result, with any strides.
        alpha: A number, or one float32 on the device. Applied in float32, before rounding.
        out_dtype: float16 (the default) or bfloat16.
        kernel: "auto", or another of `kernels("gemv", device)`.

    Returns:
        [M, 1, L]; [M, 1] for a 2-D `a`; [M] for a 1-D `b`.
    """
    if torch.compiler.is_compiling():
        return _traced(a, b, sfa, sfb, out, alpha, out_dtype, kernel)
    return _run(a, b, sfa, sfb, out, alpha, out_dtype, kernel)


def kernel_for(a: torch.Tensor, b: torch.Tensor, sfa: torch.Tensor, sfb: torch.Tensor) -> str:
    """The kernel that "auto" picks for these operands."""
    signatures = map(signature, _INPUTS, (a, b, sfa, sfb))
    return plan_gemv(*signatures, None, None, "auto").choice.name


def _run(
    a: torch.Tensor,
    b: torch.Tensor,
    sfa: torch.Tensor,
    sfb: torch.Tensor,
    out: torch.Tensor | None,
    alpha: float | torch.Tensor,
    out_dtype: torch.dtype | None,
    kernel: str,
) -> torch.Tensor:
    plan = plan_gemv(
        signature("a", a),
        signature("b", b),
        signature("sfa", sfa),
        signature("sfb", sfb),
        None if out is None else signature("out", out),
        out_dtype,
        kernel,
    )
    alpha_tensor, alpha = split_alpha(alpha, plan.device)
    if out is None:
        out = torch.empty_strided(plan.shape, plan.strides, dtype=plan.dtype, device=plan.device)
    else:
        for name, tensor, span in zip(_INPUTS, (a, b, sfa, sfb), plan.spans, strict=False):
            require_apart(out, plan.spans[-1], name, tensor, span)
        if alpha_tensor is not None:
            require_apart(out, plan.spans[-1], "alpha", alpha_tensor, 4)
        torch.autograd.graph.increment_version(out)
    if plan.run is None:
        return out.zero_()
    a, sfa = readable(plan.left, a, sfa)
    b, sfb = readable(plan.right, b, sfb)
    plan.run(a, b, sfa, sfb, out, alpha_tensor, alpha, *plan.choice.config)
    return out


def _result_layout(
    a_shape: tuple[int, ...], b_rank: int
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    rank = 1 if b_rank == 1 else len(a_shape)
    return (a_shape[0], 1, *a_shape[2:])[:rank], (1, 1, a_shape[0])[:rank]


@functools.lru_cache(maxsize=4096)
def plan_gemv(
    a: Signature,
    b: Signature,
    sfa: Signature,
    sfb: Signature,
    out: Signature | None,
    out_dtype: torch.dtype | None,
    kernel: str,
) -> Plan:
    tensors = [Metadata(*fields) for fields in (a, b, sfa, sfb, out) if fields is not None]
    left, right = check_pair(*tensors[:4])
    if right.rows not in (1, cutlass.PADDED_N):
        raise ValueError(
            f"b has N = {right.rows}; expected 1, or 128 with the vector in row 0. "
            "A product of two matrices is a gemm."
        )
    device = tensors[0].device
    shape, strides = _result_layout(tensors[0].shape, len(tensors[1].shape))
    dtype = check_output(None if out is None else tensors[4], out_dtype, shape, device)
    problem = GemvProblem(left.rows, left.k, left.batches, left.blocked and right.blocked)
    choice = choose_gemv(problem, target_of(device), kernel)
    empty = 0 in (left.rows, left.k, left.batches)
    run = None if empty else _runner(choice.name, left, right)
    spans = tuple(byte_span(meta.shape, meta.strides, meta.dtype) for meta in tensors)
    return Plan(left, right, shape, strides, dtype, device, choice, run, spans)


def _runner(name: str, left: Operand, right: Operand) -> Callable[..., None]:
    if name == "cpu":
        return functools.partial(cpu.gemv, left, right)
    if name.startswith("cutlass"):
        return functools.partial(cutlass.gemv, left, right)
    run: Callable[..., None] = (ops.gemv_ring if name == "ring" else ops.gemv_portable).default
    return run


# Dynamo cannot trace a path that looks at addresses, so compiled code calls it as one operator.


@torch.library.custom_op("nvfp4_gemv::gemv", mutates_args=())
def _gemv_op(
    a: torch.Tensor,
    b: torch.Tensor,
    sfa: torch.Tensor,
    sfb: torch.Tensor,
    alpha_tensor: torch.Tensor | None,
    alpha: float,
    out_dtype: torch.dtype | None,
    kernel: str,
) -> torch.Tensor:
    factor = alpha if alpha_tensor is None else alpha_tensor
    return _run(a, b, sfa, sfb, None, factor, out_dtype, kernel)


@_gemv_op.register_fake
def _(
    a: torch.Tensor,
    b: torch.Tensor,
    sfa: torch.Tensor,
    sfb: torch.Tensor,
    alpha_tensor: torch.Tensor | None,
    alpha: float,
    out_dtype: torch.dtype | None,
    kernel: str,
) -> torch.Tensor:
    return a.new_empty_strided(*_result_layout(a.shape, b.dim()), dtype=out_dtype or torch.float16)


@torch.library.custom_op("nvfp4_gemv::gemv_out", mutates_args=("out",))
def _gemv_out_op(
    a: torch.Tensor,
    b: torch.Tensor,
    sfa: torch.Tensor,
    sfb: torch.Tensor,
    out: torch.Tensor,
    alpha_tensor: torch.Tensor | None,
    alpha: float,
    out_dtype: torch.dtype | None,
    kernel: str,
) -> None:
    _run(a, b, sfa, sfb, out, alpha if alpha_tensor is None else alpha_tensor, out_dtype, kernel)


def _traced(
    a: torch.Tensor,
    b: torch.Tensor,
    sfa: torch.Tensor,
    sfb: torch.Tensor,
    out: torch.Tensor | None,
    alpha: float | torch.Tensor,
    out_dtype: torch.dtype | None,
    kernel: str,
) -> torch.Tensor:
    for name, tensor in zip(_INPUTS, (a, b, sfa, sfb), strict=True):
        require_tensor(name, tensor)
    a, b = (as_bytes(codes) if codes.dtype in CODE_DTYPES else codes for codes in (a, b))
    factor = split_alpha(alpha, a.device)
    if out is None:
        result: torch.Tensor = _gemv_op(a, b, sfa, sfb, *factor, out_dtype, kernel)
        return result
    _gemv_out_op(a, b, sfa, sfb, out, *factor, out_dtype, kernel)
    return out
