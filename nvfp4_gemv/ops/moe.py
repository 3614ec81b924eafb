"""A whole mixture-of-experts (MoE) layer."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from .. import dispatch
from ..core.activations import Activations, checked_input_scale, require_activations
from ..core.arguments import require_device, require_dtype, require_tensor
from ..core.epilogue import Nonlinearity
from ..core.formats import FLOAT_DTYPES, as_bytes
from ..core.operands import MoeOperands, Operand
from ..core.problems import Experts, Moe
from ..core.repeat import repeated
from ..core.swiglu import SwiGLU, flattened, nonlinearity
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
from .grouped_linear import (
    batch_last,
    bias_signature,
    check_expert_bias,
    experts_epilogue,
    needs_grad,
)
from .linear import ZERO_K, checked_tokens, raw_scales, zero_weight

_NEITHER = (None, None)


def moe(
    x: torch.Tensor,
    gate_up: NVFP4Tensor,
    down: NVFP4Tensor,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    *,
    biases: Sequence[torch.Tensor | None] = _NEITHER,
    activation: str | SwiGLU = "silu",
    clamp: float | None = None,
    activations: Activations = None,
    input_scales: Sequence[torch.Tensor | float | None] = _NEITHER,
    kernel: str = "auto",
) -> torch.Tensor:
    """For each token, the weighted sum of its experts' `down(activation(gate_up(x)))`.

    Gradients reach `x`, `expert_weights` and `biases`.

    Args:
        x: [T, H], bfloat16 or float16.
        gate_up: [E, 2I, H], with rows paired as for `linear`'s `gated`; [E, I, H] for "relu2".
        down: [E, H, I].
        expert_ids: int32 or int64 [T, top_k]. One outside 0 to E - 1 adds nothing.
        expert_weights: [T, top_k], of any float dtype.
        biases: Each product's `bias`, as in `grouped_linear`. That of `down` is weighted too.
        activation: "silu" or "gelu_tanh", of the gate; a `SwiGLU`; or "relu2", which has no gate.
        clamp: As in `grouped_linear`.
        activations: As in `linear`. "fp8" may round one product and not the other.
        input_scales: Each product's `input_scale`, as in `grouped_linear`.
        kernel: "auto", or another of `kernels("grouped_linear", device)`.

    Returns:
        [T, H], in the dtype of `x`.

    Example:
        >>> import torch, nvfp4_gemv as nv
        >>> gate_up = nv.quantize(torch.randn(8, 2 * 64, 256))  # 8 experts; I is 64, and H is 256
        >>> down = nv.quantize(torch.randn(8, 256, 64))
        >>> x = torch.randn(5, 256, dtype=torch.bfloat16)
        >>> weights, ids = torch.randn(5, 8).softmax(-1).topk(2)  # as from a router
        >>> nv.moe(x, gate_up, down, ids, weights).shape
        torch.Size([5, 256])
    """
    if forward_ad._current_level >= 0:
        refuse_tangents(locals())
    require_tensor("x", x)
    require_nvfp4("gate_up", gate_up)
    require_nvfp4("down", down)
    require_tensor("expert_ids", expert_ids)
    require_tensor("expert_weights", expert_weights)
    require_activations(activations)
    if activation is None:
        raise ValueError("activation is None; expected a name, or a SwiGLU")
    function = flattened(activation, clamp)
    is_compiling = torch.compiler.is_compiling()
    if is_compiling or biases is not _NEITHER or input_scales is not _NEITHER:
        _check_pairs(biases, input_scales)
    x = checked_tokens(x)
    first, second = input_scales
    if first is not None or second is not None:
        experts = len(gate_up.data)
        first = checked_input_scale(first, activations, x, experts, "input_scales[0]")
        second = checked_input_scale(second, activations, x, experts, "input_scales[1]")
    packed: Sequence[torch.Tensor] = gate_up.data, raw_scales(gate_up), down.data, raw_scales(down)
    result: torch.Tensor
    if needs_grad(x, expert_weights, *biases) or is_compiling:
        packed = tuple(map(as_bytes, packed))
        result = moe_op(
            *(x, *packed[:2], gate_up.global_scale, first, *packed[2:], down.global_scale, second),
            *(expert_ids, expert_weights, *function, activations, kernel, *biases),
        )
    else:
        factors = gate_up.global_scale, down.global_scale, first, second
        tensors = x, expert_ids, expert_weights, *packed, *factors, *biases
        result = repeated(_launch, tensors, *function, activations, kernel)
    return result


def _check_pairs(biases: Sequence[object], input_scales: Sequence[object]) -> None:
    for name, pair in (("input_scales", input_scales), ("biases", biases)):
        if not isinstance(pair, (list, tuple)) or len(pair) != 2:
            raise TypeError(f"{name} must be a pair: one for gate_up, and one for down")
    for name, bias in (("biases[0]", biases[0]), ("biases[1]", biases[1])):
        if bias is not None:
            require_tensor(name, bias)


def _check_routing(ids: Signature, weights: Signature, x: Signature) -> None:
    require_dtype("expert_ids", ids[1], (torch.int32, torch.int64))
    if not weights[1].is_floating_point:
        raise TypeError(f"expert_weights must be of a float dtype, got {weights[1]}")
    require_device("expert_ids", ids[2], "x", x[2])
    require_device("expert_weights", weights[2], "x", x[2])
    if len(ids[0]) != 2 or ids[0][0] != x[0][0]:
        raise ValueError(f"expert_ids has shape {list(ids[0])}; expected [{x[0][0]}, top_k]")
    if weights[0] != ids[0]:
        raise ValueError(
            f"expert_weights has shape {list(weights[0])}; expected {list(ids[0])}, as expert_ids"
        )


@functools.lru_cache(maxsize=4096)
def plan_moe(
    x: Signature,
    packed: tuple[Signature, ...],
    ids: Signature,
    weights: Signature,
    biases: tuple[Signature | None, Signature | None],
    activation: str,
    terms: tuple[float, ...],
    activations: Activations,
    kernel: str,
) -> tuple[Operand, Operand, Nonlinearity, dispatch.MoePlan]:
    function = nonlinearity(activation, terms)
    gated = function.gated
    up_codes, up_scales, down_codes, down_scales = (Metadata(*fields) for fields in packed)
    up = check_experts("gate_up", up_codes, up_scales)
    down = check_experts("down", down_codes, down_scales)
    if len(x[0]) != 2:
        raise ValueError(f"x has shape {list(x[0])}; expected [T, {up.k}]")
    check_activations(x, up_codes, up.k, "gate_up")
    require_device("down", down_codes.device, "gate_up", up_codes.device)
    expected = [up.batches, up.k, output_columns(up.rows, gated, "gate_up")]
    if (shape := [down.batches, down.rows, down.k]) != expected:
        raise ValueError(
            f"down has shape {shape}; expected {expected}, as gate_up is "
            f"{[up.batches, up.rows, up.k]} and the activation has {'a' if gated else 'no'} gate"
        )
    check_expert_bias("biases[0]", biases[0], up, x[2])
    check_expert_bias("biases[1]", biases[1], down, x[2])
    _check_routing(ids, weights, x)

    tokens, top_k = ids[0]
    first, second = (
        Experts(tokens * top_k, part.rows, part.k, part.batches, part.blocked, top_k)
        for part in (up, down)
    )
    return up, down, function, dispatch.plan_moe(Moe(first, second), x[2], kernel, activations)


def _run(
    x: torch.Tensor,
    up_codes: torch.Tensor,
    up_scales: torch.Tensor,
    up_global_scale: torch.Tensor | None,
    up_input_scale: torch.Tensor | None,
    down_codes: torch.Tensor,
    down_scales: torch.Tensor,
    down_global_scale: torch.Tensor | None,
    down_input_scale: torch.Tensor | None,
    ids: torch.Tensor,
    weights: torch.Tensor,
    activation: str,
    terms: Sequence[float],
    activations: str | None,
    kernel: str,
    up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
) -> torch.Tensor:
    packed = up_codes, up_scales, down_codes, down_scales
    factors = up_global_scale, down_global_scale, up_input_scale, down_input_scale
    tensors = x, ids, weights, *packed, *factors, up_bias, down_bias
    result: torch.Tensor = repeated(_launch, tensors, activation, tuple(terms), activations, kernel)
    return result


def _launch(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *rest: Any) -> torch.Tensor:
    up_codes, up_scales, down_codes, down_scales = rest[:4]
    up_global_scale, down_global_scale, up_input_scale, down_input_scale = rest[4:8]
    up_bias, down_bias, activation, terms, activations, kernel = rest[8:]
    up_parts = batch_last("gate_up", up_codes, up_scales)
    down_parts = batch_last("down", down_codes, down_scales)
    up_info, down_info, function, plan = plan_moe(
        (x.shape, x.dtype, x.device),
        tuple([signature("gate_up or down", part) for part in (*up_parts, *down_parts)]),
        (ids.shape, ids.dtype, ids.device),
        (weights.shape, weights.dtype, weights.device),
        (bias_signature(up_bias), bias_signature(down_bias)),
        activation,
        terms,
        activations,
        kernel,
    )
    tokens, pairs = x.shape[0], ids.numel()
    if 0 in (pairs, down_info.batches, down_info.rows):
        return x.new_zeros(x.shape)
    if down_info.k == 0:  # zeros stand in, so that the second epilogue still runs
        up_zeros = zero_weight(x, up_info.batches, ZERO_K << function.gated, k=up_info.k)
        down_zeros = zero_weight(x, down_info.batches, down_info.rows)
        stand_ins = (*up_zeros, None, None, *down_zeros, down_global_scale, None)
        return _run(x, *stand_ins, ids, weights, activation, terms, None, "auto", None, down_bias)
    x, ids = aligned_rows(x.detach(), tokens), ids.contiguous()
    weights = (weights if weights.dtype in FLOAT_DTYPES else weights.float()).detach().contiguous()
    out = x.new_empty((tokens, down_info.rows))
    first_epilogue = experts_epilogue(out, up_global_scale, up_input_scale, up_bias, function)
    second_epilogue = experts_epilogue(out, down_global_scale, down_input_scale, down_bias)
    up, down = up_info.matrix(*up_parts), down_info.matrix(*down_parts)
    plan.launch(MoeOperands(x, up, down, first_epilogue, second_epilogue, ids, weights))
    return out


moe_op = torch.library.custom_op("nvfp4_gemv::moe", _run, mutates_args=())
ARGUMENTS = tuple(inspect.signature(_run).parameters)


@moe_op.register_fake
def _(x: torch.Tensor, *others: Any) -> torch.Tensor:
    return x.new_empty(x.shape)
