"""The linear layers of a mixture of experts, in one launch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from .. import dispatch
from ..core.activations import Activations, checked_input_scale
from ..core.arguments import require_device, require_dtype, require_tensor
from ..core.epilogue import Epilogue, Nonlinearity
from ..core.formats import FLOAT_DTYPES, as_bytes
from ..core.operands import Layer, Operand, make_tuple
from ..core.problems import Experts
from ..core.repeat import repeated
from ..core.swiglu import SwiGLU, flattened, has_gate, nonlinearity
from ..core.tangents import refuse_tangents
from ..core.tensor import NVFP4Tensor, require_nvfp4
from .checks import (
    Metadata,
    Signature,
    aligned_rows,
    check_activations,
    check_experts,
    output_columns,
    signature,
)
from .linear import ZERO_K, checked_tokens, raw_scales, zero_weight

_IDENTITY = Nonlinearity()


def grouped_linear(
    x: torch.Tensor,
    weight: NVFP4Tensor,
    offsets: torch.Tensor,
    bias: torch.Tensor | None = None,
    *,
    gated: bool = False,
    activation: str | SwiGLU | None = None,
    clamp: float | None = None,
    activations: Activations = None,
    input_scale: torch.Tensor | float | None = None,
    kernel: str = "auto",
) -> torch.Tensor:
    """Each expert's rows of `x` times its weight. Only experts that have tokens are read.

    Gradients reach `x` and `bias`.

    Args:
        x: [T, K], bfloat16 or float16, sorted by expert.
        weight: [E, N, K], in either scale layout, with one global scale, one for each expert, or
            one for each row.
        offsets: int32 [E] on the device: the row of `x` at which each expert's tokens end. The
            kernel reads it, so there is no sync. An expert whose offset is below an earlier one
            gets no rows, and an offset above T is treated as T.
        bias: [E, N], applied in float32.
        gated: As in `linear`: pairs of rows give `silu(gate) * value`.
        activation: As in `moe`. `gated` is short for "silu".
        clamp: Before the activation, limits the gate to at most this, and the value to +/- this.
        activations: As in `linear`.
        input_scale: As in `linear`; or float32 [E], with one for each expert.
        kernel: "auto", or another of `kernels("grouped_linear", device)`.

    Returns:
        [T, N], or [T, N / 2] with a gate, in the dtype of `x`. Rows past the last offset are zero.

    Example:
        >>> import torch, nvfp4_gemv as nv
        >>> weight = nv.quantize(torch.stack([torch.ones(1, 64), -torch.ones(1, 64)]))  # 2 experts
        >>> x = torch.ones(4, 64, dtype=torch.bfloat16)
        >>> offsets = torch.tensor([2, 3], dtype=torch.int32)  # rows 0 and 1, and then row 2
        >>> nv.grouped_linear(x, weight, offsets).tolist()
        [[64.0], [64.0], [-64.0], [0.0]]
    """
    if forward_ad._current_level >= 0:
        refuse_tangents(locals())
    require_nvfp4("weight", weight)
    require_tensor("x", x)
    require_tensor("offsets", offsets)
    x = checked_tokens(x)
    input_scale = checked_input_scale(input_scale, activations, x, len(weight.data))
    codes, scales = weight.data, raw_scales(weight)
    if bias is not None:
        require_tensor("bias", bias)
    if gated and activation is not None:
        raise ValueError("gated and activation are both given; expected one of them")
    name, terms = flattened("silu" if gated else activation, clamp)
    run: Any = _run
    if torch.compiler.is_compiling() or needs_grad(x, bias):
        run, codes, scales = experts_op, as_bytes(codes), as_bytes(scales)
    result: torch.Tensor = run(
        *(x, codes, scales, weight.global_scale, offsets, name, terms, kernel),
        *(activations, input_scale, bias),
    )
    return result


def needs_grad(*tensors: torch.Tensor | None) -> bool:
    for x in tensors:  # `any` would take twice as long
        if x is not None and x.requires_grad:
            return torch.is_grad_enabled()
    return False


def bias_signature(bias: torch.Tensor | None) -> Signature | None:
    return None if bias is None else (bias.shape, bias.dtype, bias.device)


def check_expert_bias(
    name: str, bias: Signature | None, weight: Operand, device: torch.device
) -> None:
    if bias is None:
        return
    shape, dtype, bias_device = bias
    require_dtype(name, dtype, FLOAT_DTYPES)
    require_device(name, bias_device, "its weight", device)
    if tuple(shape) != (weight.batches, weight.rows):
        raise ValueError(
            f"{name} has shape {list(shape)}; expected {[weight.batches, weight.rows]}, one for "
            "each row of each expert"
        )


def batch_last(
    name: str, codes: torch.Tensor, scales: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    if codes.dim() != 3:
        raise ValueError(f"{name} has {codes.dim()} dimensions; expected [E, N, K]")
    return codes.permute(1, 2, 0), scales.permute(1, 2, 0) if scales.dim() == 3 else scales


def by_expert(factors: torch.Tensor | None) -> torch.Tensor | None:
    """Input scales [E], or global scales [N, 1] or [E, N, 1], with the experts last."""
    if factors is None or factors.dim() == 0:
        return factors
    if factors.dim() == 1:
        return factors[None, None]
    return factors[..., None] if factors.dim() == 2 else factors.permute(1, 2, 0)


def experts_epilogue(
    out: torch.Tensor,
    global_scale: torch.Tensor | None,
    input_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    function: Nonlinearity = _IDENTITY,
) -> Epilogue:
    scales = by_expert(global_scale), by_expert(input_scale)
    bias = None if bias is None else bias.T[:, None]
    return make_tuple(Epilogue, (out, 1.0, *scales, bias, 0.0, *function))


def _run(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    global_scale: torch.Tensor | None,
    offsets: torch.Tensor,
    activation: str | None,
    terms: Sequence[float],
    kernel: str,
    activations: str | None = None,
    input_scale: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    tensors = x, codes, scales, global_scale, offsets, input_scale, bias
    result: torch.Tensor = repeated(_launch, tensors, activation, tuple(terms), kernel, activations)
    return result


def _launch(x: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, *rest: Any) -> torch.Tensor:
    global_scale, offsets, input_scale, bias, activation, terms, kernel, activations = rest
    codes, scales = batch_last("weight", codes, scales)
    weight, function, plan = plan_experts(
        (x.shape, x.dtype, x.device),
        signature("weight", codes),
        signature("weight.scales", scales),
        (offsets.shape, offsets.dtype, offsets.device),
        bias_signature(bias),
        activation,
        terms,
        kernel,
        activations,
    )
    out = x.new_empty((len(x), output_columns(weight.rows, function.gated)))
    if 0 in (len(x), weight.rows, weight.batches):
        return out.zero_()
    if weight.k == 0:
        zeros = x.new_zeros((len(x), ZERO_K)), *zero_weight(codes, weight.batches, weight.rows)
        return _run(*zeros, global_scale, offsets, activation, terms, "auto", None, None, bias)
    epilogue = experts_epilogue(out, global_scale, input_scale, bias, function)
    x, matrix = aligned_rows(x, len(x)), weight.matrix(codes, scales)
    plan.launch(Layer(x, matrix, epilogue, offsets=offsets.contiguous()))
    return out


@functools.lru_cache(maxsize=4096)
def plan_experts(
    x: Signature,
    codes: Signature,
    scales: Signature,
    offsets: Signature,
    bias: Signature | None,
    activation: str | None,
    terms: tuple[float, ...],
    kernel: str,
    activations: Activations = None,
) -> tuple[Operand, Nonlinearity, dispatch.Plan]:
    meta = Metadata(*codes)
    weight = check_experts("weight", meta, Metadata(*scales))
    if len(x[0]) != 2:
        raise ValueError(f"x has shape {list(x[0])}; expected [T, {weight.k}]")
    check_activations(x, meta, weight.k)
    check_expert_bias("bias", bias, weight, meta.device)
    shape, dtype, device = offsets
    require_dtype("offsets", dtype, (torch.int32,))
    require_device("offsets", device, "weight", meta.device)
    if tuple(shape) != (weight.batches,):
        raise ValueError(
            f"offsets has shape {list(shape)}; expected [{weight.batches}], one an expert"
        )
    problem = Experts(x[0][0], weight.rows, weight.k, weight.batches, weight.blocked)
    plan = dispatch.plan_layer(problem, device, kernel, activations)
    return weight, nonlinearity(activation, terms), plan


experts_op = torch.library.custom_op("nvfp4_gemv::grouped_linear", _run, mutates_args=())


@experts_op.register_fake
def _(x: torch.Tensor, codes: torch.Tensor, *others: Any) -> torch.Tensor:
    gated = has_gate(others[3])
    return x.new_empty((x.shape[0], codes.shape[1] // (1 + gated)))
