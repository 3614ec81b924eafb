"""16-bit activations times NVFP4 weights."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch.autograd import forward_ad

from .. import dispatch
from ..core.activations import Activations, checked_input_scale
from ..core.arguments import require_tensor
from ..core.eager_gradient import with_gradient
from ..core.epilogue import Epilogue, silu_mul
from ..core.formats import BLOCK, FLOAT_DTYPES, as_bytes
from ..core.operands import Layer, Operand, make_tuple
from ..core.problems import Linear
from ..core.repeat import is_traced, repeated
from ..core.tangents import refuse_tangents
from ..core.tensor import NVFP4Tensor, require_nvfp4
from .checks import (
    Metadata,
    Signature,
    aligned_rows,
    check_activations,
    check_bias,
    check_weight,
    output_columns,
    signature,
)
from .linear_gradient import input_gradient
from .quantized_linear import quantized_linear_op

ZERO_K = 32


def linear(
    x: torch.Tensor | NVFP4Tensor,
    weight: NVFP4Tensor,
    bias: torch.Tensor | None = None,
    *,
    static_weight: bool = False,
    gated: bool = False,
    activations: Activations = None,
    input_scale: torch.Tensor | float | None = None,
    kernel: str = "auto",
) -> torch.Tensor:
    """`x @ weight.T + bias`, as `torch.nn.functional.linear`. Gradients reach `x` and `bias`.

    Args:
        x: [..., K], bfloat16 or float16. An NVFP4Tensor goes through `gemm`'s kernels, and gives
            bfloat16.
        weight: [N, K], in either scale layout, with one global scale or one for each row.
        bias: [N]. It and the global scale are applied in float32, before rounding.
        static_weight: A promise that no work still in flight writes the weight, which lets the
            kernel load it while the one before finishes.
        gated: Rows 2i and 2i + 1 of the weight are a gate and its value, and output i is
            `silu(gate) * value`. There are N/2 outputs.
        activations: "nvfp4" quantises `x` on the way in, as `quantize` would. "fp8" lets both
            operands be rounded to e4m3, where that is faster. Gradients ignore either rounding.
        input_scale: The global scale for "nvfp4", which multiplies. By default each token gets the
            one that fits it.
        kernel: "auto", or another of `kernels("linear", device)`.

    Returns:
        [..., N], in the dtype of `x`.

    Example:
        >>> import torch, nvfp4_gemv as nv
        >>> x, weight = torch.randn(8, 256, dtype=torch.bfloat16), nv.quantize(torch.randn(64, 256))
        >>> expected = x.float() @ weight.dequantize().T
        >>> torch.allclose(nv.linear(x, weight).float(), expected, rtol=0.01, atol=0.01)
        True
    """
    if forward_ad._current_level >= 0:
        refuse_tangents(locals())
    require_nvfp4("weight", weight)
    if bias is not None:
        require_tensor("bias", bias)
    if isinstance(x, NVFP4Tensor):
        if activations not in (None, "nvfp4") or input_scale is not None:
            raise ValueError("x is quantised already; expected no activations or input_scale")
        if x.data.dim() != 2:  # blocked scales pad each matrix, so its rows cannot be joined
            x = x.to_layout("linear")
        product: torch.Tensor = quantized_linear_op(*_parts(x), *_parts(weight), bias, kernel)
        return _gate_afterwards(product) if gated else product
    require_tensor("x", x)
    x = checked_tokens(x)
    if activations is not None or input_scale is not None:
        input_scale = checked_input_scale(input_scale, activations, x)
    needs_grad = x.requires_grad or (bias is not None and bias.requires_grad)
    needs_grad = needs_grad and torch.is_grad_enabled()
    gates_afterwards, gated = gated and needs_grad, gated and not needs_grad
    codes, scales = weight.data, weight.scales
    if weight.scale_layout == "blocked":
        static_weight = static_weight and scales.is_contiguous()  # or this may be a copy
        scales = raw_scales(weight)
    run: Any = _with_gradient if needs_grad else _product
    if is_traced(x):
        run, codes, scales = _linear_op, as_bytes(codes), as_bytes(scales)
    result: torch.Tensor = run(
        x, codes, scales, weight.global_scale, bias, static_weight, gated, kernel, activations,
        input_scale,
    )  # fmt: skip
    return _gate_afterwards(result) if gates_afterwards else result


def raw_scales(tensor: NVFP4Tensor) -> torch.Tensor:
    """As operators take them: blocked ones flat, so that their rank tells their layout."""
    return tensor.scales if tensor.scale_layout == "linear" else tensor.scales.reshape(-1)


def _gate_afterwards(product: torch.Tensor) -> torch.Tensor:
    output_columns(product.shape[-1], True)
    return silu_mul(product).to(product.dtype)


def _parts(tensor: NVFP4Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    return as_bytes(tensor.data), as_bytes(raw_scales(tensor)), tensor.scale_or_one()


def checked_tokens(x: torch.Tensor) -> torch.Tensor:
    """In the dtype that autocast asks for."""
    if not torch._C._is_any_autocast_enabled():  # in under half the time of the next line
        return x
    if torch.is_autocast_enabled("cuda" if x.is_cuda else "cpu") and x.dtype in FLOAT_DTYPES:
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def _product(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    global_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    static_weight: bool,
    gated: bool,
    kernel: str,
    activations: str | None = None,
    input_scale: torch.Tensor | None = None,
) -> torch.Tensor:
    tensors = x, codes, scales, global_scale, bias, input_scale
    result: torch.Tensor = repeated(_run, tensors, static_weight, gated, kernel, activations)
    return result


def _run(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    global_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    input_scale: torch.Tensor | None,
    static_weight: bool,
    gated: bool,
    kernel: str,
    activations: str | None,
) -> torch.Tensor:
    weight, tokens, shape, plan = plan_linear(
        (x.shape, x.dtype, x.device),
        signature("weight", codes),
        signature("weight.scales", scales),
        None if bias is None else (bias.shape, bias.dtype, bias.device),
        gated,
        kernel,
        activations,
    )
    out = x.new_empty(*shape)  # torch parses a tuple half a microsecond slower
    if tokens == 0 or weight.rows == 0:
        return out
    if weight.k == 0:
        zeros = x.new_zeros((*x.shape[:-1], ZERO_K)), *zero_weight(codes, weight.rows)
        return _run(*zeros, global_scale, bias, None, False, gated, "auto", None)
    # A copy that is made here is work in flight.
    static_weight = bool(static_weight) and not (weight.copy_codes or weight.copy_scales)
    rows = out if len(shape) == 2 else out.view(tokens, -1)
    epilogue = Epilogue(rows, 1.0, global_scale, input_scale, bias, 0.0, bool(gated))
    x, matrix = aligned_rows(x, tokens), weight.matrix(codes, scales)
    plan.launch(make_tuple(Layer, (x, matrix, epilogue, static_weight, None)))
    return out


def zero_weight(
    beside: torch.Tensor, *rows: int, k: int = ZERO_K
) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and scales that stand in for a K of 0, so that the epilogue still runs."""
    codes = beside.new_zeros((*rows, k // 2), dtype=torch.uint8)
    return codes, codes.new_zeros((*rows, k // BLOCK))


@functools.lru_cache(maxsize=4096)
def plan_linear(
    x: Signature,
    codes: Signature,
    scales: Signature,
    bias: Signature | None,
    gated: bool,
    kernel: str,
    activations: Activations = None,
) -> tuple[Operand, int, tuple[int, ...], dispatch.Plan]:
    """The weight, the number of tokens, the result's shape, and the launch."""
    meta = Metadata(*codes)
    weight = check_weight(meta, Metadata(*scales))
    check_activations(x, meta, weight.k)
    if bias is not None:
        check_bias(bias, weight.rows, meta.device)
    tokens = math.prod(x[0][:-1])
    problem = Linear(tokens, weight.rows, weight.k, blocked=weight.blocked)
    plan = dispatch.plan_layer(problem, meta.device, kernel, activations)
    return weight, tokens, (*x[0][:-1], output_columns(weight.rows, gated)), plan


_linear_op = torch.library.custom_op("nvfp4_gemv::linear", _product, mutates_args=())


@_linear_op.register_fake
def _(x: torch.Tensor, codes: torch.Tensor, *others: Any) -> torch.Tensor:
    gated = others[4]
    return x.new_empty((*x.shape[:-1], codes.shape[0] // (1 + gated)))


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[1:5])


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    codes, scales, global_scale, bias = ctx.saved_tensors
    grad_x = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_x = input_gradient(grad, codes, scales, global_scale)
    if bias is not None and ctx.needs_input_grad[4]:
        rows = grad.reshape(math.prod(grad.shape[:-1]), grad.shape[-1])
        grad_bias = rows.sum(0, dtype=torch.float32).to(bias.dtype)
    return (grad_x, None, None, None, grad_bias, *[None] * 5)[: len(ctx.needs_input_grad)]


_linear_op.register_autograd(_backward, setup_context=_keep_for_backward)
_with_gradient = with_gradient(_product, _keep_for_backward, _backward)
