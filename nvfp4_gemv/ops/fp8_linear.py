"""16-bit activations times a weight that is stored in FP8, as some layers of checkpoints are."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from .. import dispatch
from ..backends.fp8_weights import PASS_TOKENS, Fp8Weight, multiply, multiply_transposed
from ..core.arguments import require_device, require_dtype, require_tensor
from ..core.eager_gradient import with_gradient
from ..core.formats import FLOAT_DTYPES, ceil_div
from ..core.operands import Fp8WeightLayer
from ..core.problems import Fp8WeightLinear
from ..core.repeat import is_traced, repeated
from ..core.tangents import refuse_tangents
from .checks import Metadata, Signature, aligned_rows, check_activations, check_bias, signature
from .linear import checked_tokens

FP8_SCALE_DTYPES = (*FLOAT_DTYPES, torch.float8_e8m0fnu)


def fp8_linear(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    block: Sequence[int],
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """`x @ weight.T + bias`, with float32 sums. Gradients reach `x` and `bias`.

    The weight is never rounded, except on a GPU with over 64 tokens and several scales in a row.
    That case, and every gradient, takes `dequantize_fp8`'s values in the dtype of `x`.

    Args:
        x: [..., K], bfloat16 or float16.
        codes: [N, K], float8_e4m3fn.
        scales: One for each block, as a matrix of float32, bfloat16, float16 or float8_e8m0fnu.
        block: The rows and columns that share a scale. The last blocks may be cut short.
        bias: [N].

    Returns:
        [..., N], in the dtype of `x`.
    """
    if forward_ad._current_level >= 0:
        refuse_tangents(locals())
    require_tensor("x", x)
    x = checked_tokens(x)
    needs_grad = x.requires_grad
    if bias is not None:
        require_tensor("bias", bias)
        needs_grad = needs_grad or bias.requires_grad
    needs_grad = needs_grad and torch.is_grad_enabled()
    run: Any = _with_gradient if needs_grad else _product
    if is_traced(x):
        run, scales = _product_op, scales.detach()
    result: torch.Tensor = run(x, codes, scales, block, bias, False)
    return result


def dequantize_fp8(
    codes: torch.Tensor, scales: torch.Tensor, block: Sequence[int], dtype: torch.dtype
) -> torch.Tensor:
    """Each code times its scale in float32, rounded to `dtype`."""
    block = _checked_block(codes, scales, block)
    out = codes.new_empty(codes.shape, dtype=dtype)
    if out.numel():
        Fp8Weight(codes, scales, *block).dequantize(out)
    return out


def _checked_block(codes: Any, scales: Any, block: Sequence[int]) -> tuple[int, int]:
    """It is cut to the weight's size. Only the tensors' shapes, dtypes and devices are read."""
    require_dtype("codes", codes.dtype, (torch.float8_e4m3fn,))
    require_dtype("scales", scales.dtype, FP8_SCALE_DTYPES)
    require_device("scales", scales.device, "codes", codes.device)
    if len(codes.shape) != 2:
        raise ValueError(f"codes has shape {list(codes.shape)}; expected [N, K]")
    n, k = codes.shape
    if n == 0 or k == 0:  # nothing is scaled
        return 1, 1
    if len(block) != 2 or min(block) < 1:
        raise ValueError(f"block is {block}; expected positive numbers of rows and of columns")
    rows, columns = block
    expected = [ceil_div(n, rows), ceil_div(k, columns)]
    if list(scales.shape) != expected:
        raise ValueError(
            f"scales has shape {list(scales.shape)}; expected {expected}, "
            f"for blocks of {rows} x {columns} in a weight of {n} x {k}"
        )
    return min(rows, n), min(columns, k)


@functools.lru_cache(maxsize=4096)
def _check(
    x: Signature,
    codes: Signature,
    scales: Signature,
    block: tuple[int, ...],
    bias: Signature | None,
    transposed: bool,
) -> tuple[tuple[int, int], int, tuple[int, ...]]:
    """The block, the number of tokens, and the result's shape."""
    meta = Metadata(*codes)
    block = _checked_block(meta, Metadata(*scales), block)
    n, k = meta.shape[::-1] if transposed else meta.shape
    check_activations(x, meta, k, "codes")
    if bias is not None:
        check_bias(bias, n, meta.device)
    return block, math.prod(x[0][:-1]), (*x[0][:-1], n)


@functools.lru_cache(maxsize=4096)
def _plan(tokens: int, n: int, k: int, device: torch.device) -> dispatch.Plan | None:
    return dispatch.short_cut(Fp8WeightLinear(tokens, n, k), device, "auto")


def _product(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    block: Sequence[int],
    bias: torch.Tensor | None,
    transposed: bool,
) -> torch.Tensor:
    """The transposed product is the other's gradient, and has no bias."""
    result: torch.Tensor = repeated(_run, (x, codes, scales, bias), tuple(block), transposed)
    return result


def _run(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    bias: torch.Tensor | None,
    block: tuple[int, ...],
    transposed: bool,
) -> torch.Tensor:
    block, tokens, shape = _check(
        (x.shape, x.dtype, x.device),
        signature("codes", codes),
        signature("scales", scales),
        block,
        None if bias is None else (bias.shape, bias.dtype, bias.device),
        transposed,
    )
    out = x.new_empty(*shape)
    if tokens == 0 or 0 in codes.shape:
        return out.zero_() if bias is None else out.copy_(bias.detach())
    rows = out if len(shape) == 2 else out.view(tokens, -1)
    x, weight = aligned_rows(x, tokens), Fp8Weight(codes, scales, *block)
    may_tile = tokens > PASS_TOKENS and scales.shape[1] == 1 and weight.suits_kernels()
    if transposed:
        multiply_transposed(x, weight, rows)
    elif may_tile and (plan := _plan(tokens, *codes.shape, x.device)):
        plan.launch(Fp8WeightLayer(x, weight, bias, rows))
    else:
        multiply(x, weight, bias, rows)
    return out


_product_op = torch.library.custom_op("nvfp4_gemv::fp8_linear", _product, mutates_args=())


@_product_op.register_fake
def _(x: torch.Tensor, codes: torch.Tensor, *others: Any) -> torch.Tensor:
    transposed = others[3]
    return x.new_empty((*x.shape[:-1], codes.shape[1 if transposed else 0]))


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, codes, scales, ctx.block, bias, ctx.transposed = inputs
    ctx.save_for_backward(codes, scales)
    ctx.bias_dtype = None if bias is None else bias.dtype


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    grad_x = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_x = _product_op(grad, *ctx.saved_tensors, ctx.block, None, not ctx.transposed)
    if ctx.needs_input_grad[4]:
        rows = grad.reshape(math.prod(grad.shape[:-1]), grad.shape[-1])
        grad_bias = rows.sum(0, dtype=torch.float32).to(ctx.bias_dtype)
    return grad_x, None, None, None, grad_bias, None


_product_op.register_autograd(_backward, setup_context=_keep_for_backward)
_with_gradient = with_gradient(_product, _keep_for_backward, _backward)
