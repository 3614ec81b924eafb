"""16-bit activations times NVFP4 weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._native import ops
from ..checks import require_device, require_dtype, require_tensor
from ..dispatch import Choice, target_of
from ..dispatch.linear import LinearProblem, choose_linear
from ..formats import FLOAT_DTYPES, HALF_DTYPES, as_bytes
from ..tensor import NVFP4Tensor
from . import cpu
from .operands import Metadata, Operand, Signature, check_operand, readable, signature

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
    x: torch.Tensor,
    weight: NVFP4Tensor,
    bias: torch.Tensor | None = None,
    *,
    static_weight: bool = False,
    kernel: str = "auto",
) -> torch.Tensor:
    """`x @ weight.T + bias`, as `torch.nn.functional.linear`. Gradients reach `x` and `bias`.

    Args:
        x: [..., K], bfloat16 or float16.
        weight: [N, K], with one global scale or one for each row.
        bias: [N]. It and the global scale are applied in float32, before rounding.
        static_weight: A promise that no work still in flight writes the weight, which lets the
            kernel load it while the one before finishes.
        kernel: "auto", or another of `kernels("linear", device)`.

    Returns:
        [..., N], in the dtype of `x`.
    """
    if not isinstance(weight, NVFP4Tensor):
        raise TypeError(f"weight must be an NVFP4Tensor, got {type(weight).__name__}")
    require_tensor("x", x)
    if bias is not None:
        require_tensor("bias", bias)
    if torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu") and x.dtype in FLOAT_DTYPES:
        x = x.to(torch.get_autocast_dtype(x.device.type))
    needs_grad = x.requires_grad or (bias is not None and bias.requires_grad)
    if torch.compiler.is_compiling() or (needs_grad and torch.is_grad_enabled()):
        codes, scales = as_bytes(weight.data), as_bytes(weight.scales)
        result: torch.Tensor = _linear_op(
            x, codes, scales, weight.global_scale, bias, static_weight, kernel
        )
        return result
    return _run(x, weight.data, weight.scales, weight.global_scale, bias, static_weight, kernel)


def _run(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    global_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    static_weight: bool,
    kernel: str,
) -> torch.Tensor:
    plan = plan_linear(
        (x.shape, x.dtype, x.device),
        signature("weight", codes),
        signature("weight.scales", scales),
        None if bias is None else (bias.shape, bias.dtype, bias.device),
        kernel,
    )
    weight = plan.weight
    out = x.new_empty(plan.shape)
    if weight.k == 0 or plan.tokens == 0 or weight.rows == 0:
        return out.zero_() if bias is None else out.copy_(bias)
    codes, scales = readable(weight, codes, scales)
    # A copy that was just made is work in flight.
    static_weight = bool(static_weight) and not (weight.copy_codes or weight.copy_scales)
    rows = out if len(plan.shape) == 2 else out.view(plan.tokens, weight.rows)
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


def check_activations(x: Signature, weight: Metadata, k: int) -> None:
    shape, dtype, device = x
    require_dtype("x", dtype, HALF_DTYPES)
    require_device("x", device, "weight", weight.device)
    if len(shape) == 0:
        raise ValueError(f"x has shape []; expected [..., {k}]")
    if shape[-1] != k:
        raise ValueError(f"x has K = {shape[-1]}; expected {k}, the K of weight")


def check_bias(bias: Signature, n: int, device: torch.device) -> None:
    shape, dtype, bias_device = bias
    require_dtype("bias", dtype, FLOAT_DTYPES)
    require_device("bias", bias_device, "weight", device)
    if tuple(shape) != (n,):
        raise ValueError(f"bias has shape {list(shape)}; expected [{n}]")


@functools.lru_cache(maxsize=4096)
def plan_linear(
    x: Signature, codes: Signature, scales: Signature, bias: Signature | None, kernel: str
) -> Plan:
    meta = Metadata(*codes)
    if len(meta.shape) != 2:
        raise ValueError(f"weight has {len(meta.shape)} dimensions; expected [N, K]")
    weight = check_operand("weight", meta, Metadata(*scales))
    check_activations(x, meta, weight.k)
    if bias is not None:
        check_bias(bias, weight.rows, meta.device)
    tokens = math.prod(x[0][:-1])
    problem = LinearProblem(tokens, weight.rows, weight.k)
    choice = choose_linear(problem, target_of(meta.device), kernel)
    return Plan(weight, tokens, (*x[0][:-1], weight.rows), choice, runner(choice.name, weight))


def runner(name: str, weight: Operand) -> Callable[..., None]:
    if name == "cpu":
        return functools.partial(cpu.linear, weight)
    run: Callable[..., None] = getattr(ops, f"linear_{name}").default
    return run


_linear_op = torch.library.custom_op("nvfp4_gemv::linear", _run, mutates_args=())


@_linear_op.register_fake
def _(x: torch.Tensor, codes: torch.Tensor, *unused: Any) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], codes.shape[0]))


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
    return grad_x, None, None, None, grad_bias, None, None


_linear_op.register_autograd(_backward, setup_context=_keep_for_backward)
