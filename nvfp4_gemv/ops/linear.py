"""16-bit activations times NVFP4 weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import tuning
from ..core.arguments import require_tensor
from ..core.formats import FLOAT_DTYPES, as_bytes
from ..core.tensor import NVFP4Tensor, require_nvfp4
from ..dispatch import Choice, target_of
from ..dispatch.linear import choose_linear
from ..dispatch.target import LinearProblem
from .cpu import silu_mul
from .decoded import linear_runner
from .operands import (
    Metadata,
    Operand,
    Signature,
    check_activations,
    check_bias,
    check_weight,
    output_columns,
    readable,
    signature,
)
from .quantized_linear import quantized_linear_op

# How many weights the backward pass decodes at a time.
_BACKWARD_VALUES = 1 << 26


class Plan(NamedTuple):
    """All that follows from a call's metadata."""

    weight: Operand
    tokens: int
    shape: tuple[int, ...]
    choice: Choice
    run: Callable[..., None]


def linear(
    x: torch.Tensor | NVFP4Tensor,
    weight: NVFP4Tensor,
    bias: torch.Tensor | None = None,
    *,
    static_weight: bool = False,
    gated: bool = False,
    kernel: str = "auto",
) -> torch.Tensor:
    """`x @ weight.T + bias`, as `torch.nn.functional.linear`. Gradients reach `x` and `bias`.

    Args:
        x: [..., K], bfloat16 or float16. An NVFP4Tensor goes through `gemm`'s kernels, and gives
            bfloat16.
        weight: [N, K], with one global scale or one for each row.
        bias: [N]. It and the global scale are applied in float32, before rounding.
        static_weight: A promise that no work still in flight writes the weight, which lets the
            kernel load it while the one before finishes.
        gated: Rows 2i and 2i + 1 of the weight are a gate and its value, and output i is
            `silu(gate) * value`. There are N/2 outputs.
        kernel: "auto", or another of `kernels("linear", device)`.

    Returns:
        [..., N], in the dtype of `x`.
    """
    require_nvfp4("weight", weight)
    if bias is not None:
        require_tensor("bias", bias)
    if isinstance(x, NVFP4Tensor):
        product: torch.Tensor = quantized_linear_op(*_parts(x), *_parts(weight), bias, kernel)
        return _gate_afterwards(product) if gated else product
    require_tensor("x", x)
    x = follow_autocast(x)
    needs_grad = x.requires_grad or (bias is not None and bias.requires_grad)
    needs_grad = needs_grad and torch.is_grad_enabled()
    if gated and needs_grad:
        return _gate_afterwards(linear(x, weight, bias, static_weight=static_weight, kernel=kernel))
    if needs_grad or torch.compiler.is_compiling():
        codes, scales = as_bytes(weight.data), as_bytes(weight.scales)
        result: torch.Tensor = _linear_op(
            x, codes, scales, weight.global_scale, bias, static_weight, gated, kernel
        )
        return result
    return _run(
        x, weight.data, weight.scales, weight.global_scale, bias, static_weight, gated, kernel
    )


def _gate_afterwards(product: torch.Tensor) -> torch.Tensor:
    output_columns(product.shape[-1], True)
    return silu_mul(product).to(product.dtype)


def _parts(tensor: NVFP4Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return as_bytes(tensor.data), as_bytes(tensor.scales), tensor.scale_or_one()


def follow_autocast(x: torch.Tensor) -> torch.Tensor:
    if torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu") and x.dtype in FLOAT_DTYPES:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def _run(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    global_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    static_weight: bool,
    gated: bool,
    kernel: str,
) -> torch.Tensor:
    plan = plan_linear(
        (x.shape, x.dtype, x.device),
        signature("weight", codes),
        signature("weight.scales", scales),
        None if bias is None else (bias.shape, bias.dtype, bias.device),
        gated,
        kernel,
    )
    weight = plan.weight
    out = x.new_empty(plan.shape)
    if weight.k == 0 or plan.tokens == 0 or weight.rows == 0:
        return out.zero_() if bias is None else out.copy_(silu_mul(bias) if gated else bias)
    if tuning.in_use and kernel == "auto":
        run = functools.partial(_run, x, codes, scales, global_scale, bias, static_weight, gated)
        case = tuning.Case("linear", x.device, (plan.tokens, weight))
        if winner := tuning.overruling(case, plan.choice.name, run):
            return run(winner)
    codes, scales = readable(weight, codes, scales)
    # A copy that was just made is work in flight.
    static_weight = bool(static_weight) and not (weight.copy_codes or weight.copy_scales)
    rows = out if len(plan.shape) == 2 else out.view(plan.tokens, -1)
    x = aligned_rows(x, plan.tokens)
    plan.run(
        x,
        codes,
        scales,
        rows,
        global_scale,
        None,
        bias,
        1.0,
        0.0,
        static_weight,
        bool(gated),
        *plan.choice.config,
    )
    return out


def aligned_rows(x: torch.Tensor, tokens: int) -> torch.Tensor:
    """`x` as [tokens, K] with K contiguous and rows aligned to 16 bytes, copied only if needed."""
    if x.dim() != 2:
        x = x.reshape(tokens, -1)
    row_stride, k_stride = x.stride()
    if k_stride == 1 and (tokens == 1 or row_stride % 8 == 0) and x.data_ptr() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


@functools.lru_cache(maxsize=4096)
def plan_linear(
    x: Signature,
    codes: Signature,
    scales: Signature,
    bias: Signature | None,
    gated: bool,
    kernel: str,
) -> Plan:
    meta = Metadata(*codes)
    weight = check_weight(meta, Metadata(*scales))
    check_activations(x, meta, weight.k)
    if bias is not None:
        check_bias(bias, weight.rows, meta.device)
    tokens = math.prod(x[0][:-1])
    problem = LinearProblem(tokens, weight.rows, weight.k)
    choice = choose_linear(problem, target_of(meta.device), kernel)
    shape = (*x[0][:-1], output_columns(weight.rows, gated))
    return Plan(weight, tokens, shape, choice, linear_runner(choice.name, weight))


_linear_op = torch.library.custom_op("nvfp4_gemv::linear", _run, mutates_args=())


@_linear_op.register_fake
def _(x: torch.Tensor, codes: torch.Tensor, *others: Any) -> torch.Tensor:
    gated = others[-2]
    return x.new_empty((*x.shape[:-1], codes.shape[0] // (1 + gated)))


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[1:5])


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    codes, scales, global_scale, bias = ctx.saved_tensors
    rows = grad.reshape(math.prod(grad.shape[:-1]), grad.shape[-1])
    grad_x = grad_bias = None
    if ctx.needs_input_grad[0]:
        n, k = codes.shape[0], 2 * codes.shape[1]
        weight = NVFP4Tensor(codes, scales, global_scale)
        step = max(1, _BACKWARD_VALUES // max(1, n * 16)) * 16
        parts = [
            rows @ weight.columns(i, i + step).dequantize(grad.dtype)
            for i in range(0, k or 1, step)
        ]
        grad_x = torch.cat(parts, dim=1).view(*grad.shape[:-1], k)
    if bias is not None and ctx.needs_input_grad[4]:
        grad_bias = rows.sum(0, dtype=torch.float32).to(bias.dtype)
    return grad_x, None, None, None, grad_bias, None, None, None


_linear_op.register_autograd(_backward, setup_context=_keep_for_backward)
