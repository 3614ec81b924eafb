"""`gemv` and `gemm`: batched products of two NVFP4 operands."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch.autograd import forward_ad

from .. import dispatch
from ..core.epilogue import Epilogue
from ..core.layout_choice import UNSTATED, LayoutPair, ScaleLayout, layout_pair
from ..core.operands import Operand, Product, make_tuple
from ..core.overlap import byte_span, require_apart
from ..core.problems import PADDED_N, Gemm, Gemv
from ..core.repeat import repeated
from ..core.tangents import refuse_tangents
from ..core.tensor import NVFP4Tensor
from .checks import (
    Metadata,
    check_output,
    check_pair,
    require_raw,
    signature,
    split_alpha,
    traceable,
)
from .tensor_products import multiply_tensors, require_no_layout, require_operand

INPUTS = ("a", "b", "sfa", "sfb")
Run = Callable[..., torch.Tensor]


def gemv(
    a: torch.Tensor | NVFP4Tensor,
    b: torch.Tensor | NVFP4Tensor,
    sfa: torch.Tensor | None = None,
    sfb: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    *,
    scale_layout: ScaleLayout | LayoutPair | None = None,
    alpha: float | torch.Tensor = 1.0,
    out_dtype: torch.dtype | None = None,
    kernel: str = "auto",
) -> torch.Tensor:
    """`alpha * a @ b` for each batch, of two NVFP4Tensors or of raw operands in CUTLASS's order.

    NVFP4Tensors are [M, K] and [K], or [L, M, K] and [L, K], and give [M] or [L, M]. They bring
    their own scales, and both global scales are applied. The shapes below are raw operands'.

    Args:
        a: The matrices' codes, [M, K/2, L] or [M, K/2]. K is a multiple of 16.
        b: The vectors' codes, [N, K/2, L], [N, K/2] or [K/2]. N is 1, or 128 with only row 0 read.
        sfa: The scales of `a`: linear ([M, K/16, L], [M, K/16]) or blocked (flat, 2-D or 6-D).
        sfb: The scales of `b`, likewise.
        out: Where to write the result, with any strides.
        scale_layout: "linear" or "blocked", or a pair for `sfa` and `sfb`. Flat or 2-D scales need
            it if their rows are a multiple of 128 and K of 64, since they then fit both layouts.
        alpha: A number, or one float32 on the device. Applied in float32, before rounding.
        out_dtype: float16 (the default) or bfloat16.
        kernel: "auto", or another of `kernels("gemv", device)`.

    Returns:
        [M, 1, L]; [M, 1] for a 2-D `a`; [M] for a 1-D `b`.

    Example:
        >>> import torch, nvfp4_gemv as nv
        >>> a, b = nv.quantize(torch.ones(3, 64)), nv.quantize(torch.full((64,), 2.0))
        >>> nv.gemv(a, b)
        tensor([128., 128., 128.], dtype=torch.float16)
    """
    if forward_ad._current_level >= 0:
        refuse_tangents(locals())
    if sfa is None and sfb is None:
        return _of_tensors("gemv", a, b, out, scale_layout, alpha, 0.0, out_dtype, kernel)
    layouts = UNSTATED if scale_layout is None else layout_pair(scale_layout)
    return _of_raw("gemv", a, b, sfa, sfb, out, alpha, 0.0, out_dtype, kernel, layouts)


def gemm(
    a: torch.Tensor | NVFP4Tensor,
    b: torch.Tensor | NVFP4Tensor,
    sfa: torch.Tensor | None = None,
    sfb: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    *,
    scale_layout: ScaleLayout | LayoutPair | None = None,
    alpha: float | torch.Tensor = 1.0,
    beta: float = 0.0,
    out_dtype: torch.dtype | None = None,
    kernel: str = "auto",
) -> torch.Tensor:
    """`alpha * a @ b.T + beta * out` for each batch. The arguments are `gemv`'s, with any N.

    At a `beta` of 0 the old `out` is never read; any other value needs `out`.

    Returns:
        [M, N, L]; [M, N] for a 2-D `a`; [M] for a 1-D `b`. NVFP4Tensors [L, M, K] and [L, N, K]
        give [L, M, N].

    Example:
        >>> import torch, nvfp4_gemv as nv
        >>> a, b = nv.quantize(torch.ones(2, 64)), nv.quantize(torch.ones(3, 64))
        >>> nv.gemm(a, b, alpha=0.5)
        tensor([[32., 32., 32.],
                [32., 32., 32.]], dtype=torch.float16)
    """
    if forward_ad._current_level >= 0:
        refuse_tangents(locals())
    if not isinstance(beta, float | numbers.Real):
        raise TypeError(f"beta must be a number, got {type(beta).__name__}")
    if beta != 0 and out is None:
        raise ValueError(f"beta is {beta}; expected 0, or an out for it to scale")
    if sfa is None and sfb is None:
        return _of_tensors("gemm", a, b, out, scale_layout, alpha, float(beta), out_dtype, kernel)
    layouts = UNSTATED if scale_layout is None else layout_pair(scale_layout)
    return _of_raw("gemm", a, b, sfa, sfb, out, alpha, float(beta), out_dtype, kernel, layouts)


def _of_raw(
    op: str, a: Any, b: Any, sfa: Any, sfb: Any, out: Any, alpha: Any, *rest: Any
) -> torch.Tensor:
    if torch.compiler.is_compiling():
        return _traced(op, a, b, sfa, sfb, out, alpha, *rest)
    if out is not None:  # its checks read addresses
        return _run(op, a, b, sfa, sfb, out, alpha, *rest)
    scale, number = (None, alpha) if isinstance(alpha, float | int) else (alpha, None)
    result: torch.Tensor = repeated(_new_product, (a, b, sfa, sfb, scale), op, number, *rest)
    return result


def _new_product(a: Any, b: Any, sfa: Any, sfb: Any, scale: Any, op: str, *rest: Any) -> Any:
    number, *others = rest
    return _run(op, a, b, sfa, sfb, None, scale if number is None else number, *others)


def _new_product_of_tensors(*arguments: Any) -> torch.Tensor:
    op, alpha, a_layout, b_layout, *rest = arguments[6:]
    a = NVFP4Tensor.unchecked(*arguments[:3], scale_layout=a_layout)
    b = NVFP4Tensor.unchecked(*arguments[3:6], scale_layout=b_layout)
    return _multiply_tensors(op, a, b, None, alpha, 0.0, *rest)


def _of_tensors(
    op: str,
    a: Any,
    b: Any,
    out: torch.Tensor | None,
    scale_layout: object,
    alpha: float | torch.Tensor,
    beta: float,
    out_dtype: torch.dtype | None,
    kernel: str,
) -> torch.Tensor:
    require_operand("a", a)
    require_operand("b", b)
    require_no_layout(scale_layout)
    if out is not None or not isinstance(alpha, float | int) or torch.compiler.is_compiling():
        return _multiply_tensors(op, a, b, out, alpha, beta, out_dtype, kernel)
    tensors = a.data, a.scales, a.global_scale, b.data, b.scales, b.global_scale
    options = op, alpha, a.scale_layout, b.scale_layout, out_dtype, kernel
    result: torch.Tensor = repeated(_new_product_of_tensors, tensors, *options)
    return result


def _multiply_tensors(
    op: str,
    a: NVFP4Tensor,
    b: NVFP4Tensor,
    out: torch.Tensor | None,
    alpha: float | torch.Tensor,
    beta: float,
    out_dtype: torch.dtype | None,
    kernel: str,
) -> torch.Tensor:
    run: Run = _traced if torch.compiler.is_compiling() else _run

    def raw_product(*lists: list[torch.Tensor]) -> None:
        tensors = [only for (only,) in lists]
        run(op, *tensors[:6], beta, out_dtype, kernel, UNSTATED, *tensors[6:])

    alphas = [split_alpha(alpha, a.device)]
    return multiply_tensors(op, [a], [b], [out], alphas, beta, out_dtype, kernel, raw_product)[0]


class Shapes(NamedTuple):
    """A checked product."""

    left: Operand
    right: Operand
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    empty: bool  # there is nothing to multiply
    spans: tuple[int, ...]  # of the inputs, and then of `out` where one is given

    def result_maker(self) -> Callable[[], torch.Tensor]:
        layout = (self.shape, self.strides)
        return functools.partial(torch.empty_strided, *layout, dtype=self.dtype, device=self.device)

    def gemm(self) -> Gemm:
        left, right = self.left, self.right
        return Gemm(left.rows, right.rows, left.k, left.batches, left.blocked and right.blocked)


def _result_layout(
    op: str, a: tuple[int, ...], b: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    rank = 1 if len(b) == 1 else len(a)
    n = 1 if op == "gemv" or len(b) == 1 else b[0]
    return (a[0], n, *a[2:])[:rank], (n, 1, a[0] * n)[:rank]


def empty_result(
    op: str, a: torch.Tensor, b: torch.Tensor, dtype: torch.dtype | None
) -> torch.Tensor:
    """What the result will look like, for a tracer. Nothing is checked."""
    layout = _result_layout(op, a.shape, b.shape)
    return torch.empty_strided(*layout, dtype=dtype or torch.float16, device=a.device)


@functools.lru_cache(maxsize=4096)
def check_product(op: str, *arguments: Any) -> Shapes:
    """Takes the signatures of a, b, sfa, sfb and out (or None), and then out_dtype and layouts."""
    *signatures, out_dtype, layouts = arguments
    tensors = [Metadata(*fields) for fields in signatures if fields is not None]
    left, right = check_pair(tensors[0], tensors[1], tensors[2], tensors[3], layouts)
    if op == "gemv" and right.rows not in (1, PADDED_N):
        raise ValueError(
            f"b has N = {right.rows}; expected 1, or 128 with the vector in row 0. "
            "Use gemm for a matrix."
        )
    device = tensors[0].device
    shape, strides = _result_layout(op, tensors[0].shape, tensors[1].shape)
    dtype = check_output(tensors[4] if len(tensors) > 4 else None, out_dtype, shape, device)
    empty = 0 in (left.rows, right.rows, left.k, left.batches)
    spans = tuple(byte_span(meta.shape, meta.strides, meta.dtype) for meta in tensors)
    return Shapes(left, right, shape, strides, dtype, device, empty, spans)


def _signatures(a: Any, b: Any, sfa: Any, sfb: Any, out: Any) -> tuple[Any, ...]:
    """`signature` of each, end to end. As one flat tuple it is a microsecond quicker to look up."""
    try:
        return (
            a.shape, a.stride(), a.dtype, a.device, a.data_ptr() & 15,
            b.shape, b.stride(), b.dtype, b.device, b.data_ptr() & 15,
            sfa.shape, sfa.stride(), sfa.dtype, sfa.device, sfa.data_ptr() & 15,
            sfb.shape, sfb.stride(), sfb.dtype, sfb.device, sfb.data_ptr() & 15,
            None if out is None else signature("out", out),
        )  # fmt: skip
    except (AttributeError, RuntimeError, TypeError):
        for name, tensor in zip(INPUTS, (a, b, sfa, sfb), strict=True):
            require_raw(name, tensor)
        raise


@functools.lru_cache(maxsize=4096)
def plan_product(
    op: str,
    kernel: str,
    signatures: tuple[Any, ...],
    out_dtype: torch.dtype | None,
    layouts: LayoutPair,
) -> tuple[Shapes, dispatch.Plan, Callable[[], torch.Tensor]]:
    size = len(Metadata._fields)
    each = (signatures[i * size : (i + 1) * size] for i in range(len(INPUTS)))
    shapes = check_product(op, *each, signatures[-1], out_dtype, layouts)
    whole = shapes.gemm()
    problem = Gemv(whole.m, whole.k, whole.batches, whole.blocked) if op == "gemv" else whole
    return shapes, dispatch.plan(problem, shapes.device, kernel), shapes.result_maker()


def kernel_for(a: torch.Tensor, b: torch.Tensor, sfa: torch.Tensor, sfb: torch.Tensor) -> str:
    """The kernel that `gemv` picks for these operands."""
    _, plan, _ = plan_product("gemv", "auto", _signatures(a, b, sfa, sfb, None), None, UNSTATED)
    return plan.choice.kernel.name


def _run(
    op: str,
    a: torch.Tensor,
    b: torch.Tensor,
    sfa: torch.Tensor,
    sfb: torch.Tensor,
    out: torch.Tensor | None,
    alpha: float | torch.Tensor,
    beta: float,
    out_dtype: torch.dtype | None,
    kernel: str,
    layouts: LayoutPair,
    second_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    signatures = _signatures(a, b, sfa, sfb, out)
    shapes, plan, new_result = plan_product(op, kernel, signatures, out_dtype, layouts)
    scale, number = (None, alpha) if isinstance(alpha, float) else split_alpha(alpha, shapes.device)
    if out is None:
        out = new_result()
    else:
        for label, tensor, span in zip(INPUTS, (a, b, sfa, sfb), shapes.spans, strict=False):
            require_apart(out, shapes.spans[-1], label, tensor, span)
        label = "alpha" if second_scale is None else "a global scale"
        for factor in (scale, second_scale):
            if factor is not None:
                require_apart(out, shapes.spans[-1], label, factor, 4)
        torch.autograd.graph.increment_version(out)

    if shapes.empty:
        out.detach()[...] = beta * out.detach().float() if beta != 0 else 0.0
    else:
        epilogue = Epilogue(out, number, scale, second_scale, None, beta)
        left, right = shapes.left.matrix(a, sfa), shapes.right.matrix(b, sfb)
        plan.launch(make_tuple(Product, (left, right, epilogue)))
    return out


# Dynamo cannot trace a path that looks at addresses, so compiled code calls it as one operator.
@torch.library.custom_op("nvfp4_gemv::product", mutates_args=("out",))
def _product_op(
    op: str,
    a: torch.Tensor,
    b: torch.Tensor,
    sfa: torch.Tensor,
    sfb: torch.Tensor,
    out: torch.Tensor,
    alpha_tensor: torch.Tensor | None,
    alpha: float,
    beta: float,
    out_dtype: torch.dtype | None,
    kernel: str,
    sfa_layout: str | None = None,
    sfb_layout: str | None = None,
) -> None:
    layouts = cast(LayoutPair, (sfa_layout, sfb_layout))
    factor = alpha if alpha_tensor is None else alpha_tensor
    _run(op, a, b, sfa, sfb, out, factor, beta, out_dtype, kernel, layouts)


def _traced(
    op: str,
    a: torch.Tensor,
    b: torch.Tensor,
    sfa: torch.Tensor,
    sfb: torch.Tensor,
    out: torch.Tensor | None,
    alpha: float | torch.Tensor,
    beta: float,
    out_dtype: torch.dtype | None,
    kernel: str,
    layouts: LayoutPair,
) -> torch.Tensor:
    for name, tensor in zip(INPUTS, (a, b, sfa, sfb), strict=True):
        require_raw(name, tensor)
    if out is None:
        out = empty_result(op, a, b, out_dtype)
    inputs = [traceable(tensor) for tensor in (a, b, sfa, sfb)]
    _product_op(op, *inputs, out, *split_alpha(alpha, a.device), beta, out_dtype, kernel, *layouts)
    return out
