"""A whole mixture-of-experts layer."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import dispatch
from ..core import routing
from ..core.activations import Activations, checked_input_scale
from ..core.arguments import require_device, require_dtype, require_tensor
from ..core.epilogue import Activation, Epilogue
from ..core.formats import FLOAT_DTYPES, as_bytes
from ..core.operands import Layer, Matrix, MixtureOperands, Operand, Routed
from ..core.problems import Experts, Mixture, RoutedExperts
from ..core.tensor import NVFP4Tensor, require_nvfp4
from .checks import Metadata, Signature, check_activations, check_experts, output_columns, signature
from .grouped_linear import batch_last, by_expert
from .linear import aligned_rows, follow_autocast, raw_scales

_ACTIVATIONS = {
    "silu": Activation.SILU,
    "gelu_tanh": Activation.GELU_TANH,
    "relu2": Activation.SQUARED_RELU,
}


def moe(
    x: torch.Tensor,
    gate_up: NVFP4Tensor,
    down: NVFP4Tensor,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    *,
    activation: str = "silu",
    activations: Activations = None,
    input_scales: Sequence[torch.Tensor | float | None] = (None, None),
    kernel: str = "auto",
) -> torch.Tensor:
    """For each token, the weighted sum of its experts' `down(activation(gate_up(x)))`.

    Args:
        x: [T, H], bfloat16 or float16.
        gate_up: [E, 2I, H], with rows paired as for `linear`'s `gated`; [E, I, H] for "relu2".
        down: [E, H, I].
        expert_ids: int32 or int64 [T, top_k]. One outside 0 to E - 1 adds nothing.
        expert_weights: [T, top_k], of any float dtype.
        activation: "silu" or "gelu_tanh", of the gate; or "relu2", which has no gate.
        activations: As in `linear`, for both products.
        input_scales: Each product's `input_scale`, as in `grouped_linear`.
        kernel: "auto", or another of `kernels("grouped_linear", device)`.

    Returns:
        [T, H], in the dtype of `x`.
    """
    require_tensor("x", x)
    require_nvfp4("gate_up", gate_up)
    require_nvfp4("down", down)
    require_tensor("expert_ids", expert_ids)
    require_tensor("expert_weights", expert_weights)
    if not isinstance(activation, str) or activation not in _ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; expected one of {', '.join(_ACTIVATIONS)}")
    if not isinstance(input_scales, list | tuple) or len(input_scales) != 2:
        raise TypeError("input_scales must be a pair: the scale for gate_up, and that for down")
    x = follow_autocast(x)
    first, second = (
        checked_input_scale(scale, activations, x, len(gate_up.data), f"input_scales[{index}]")
        for index, scale in enumerate(input_scales)
    )
    needs_grad = (x.requires_grad or expert_weights.requires_grad) and torch.is_grad_enabled()
    # There is no gradient, and as an operator it says so when one is asked for.
    run: Any = _moe_op if needs_grad or torch.compiler.is_compiling() else _run
    result: torch.Tensor = run(
        x,
        *(as_bytes(gate_up.data), as_bytes(raw_scales(gate_up)), gate_up.global_scale, first),
        *(as_bytes(down.data), as_bytes(raw_scales(down)), down.global_scale, second),
        *(expert_ids, expert_weights, activation, activations, kernel),
    )
    return result


class Plans(NamedTuple):
    up: Operand
    down: Operand
    first: dispatch.Plan
    second: dispatch.Plan
    finds_rows: bool  # the first product reads the ids itself
    whole: dispatch.Plan | None  # in place of both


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
    gated: bool,
    activations: Activations,
    kernel: str,
) -> Plans:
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
    _check_routing(ids, weights, x)

    tokens, top_k = ids[0]
    first, second = (
        Experts(tokens * top_k, part.rows, part.k, part.batches, part.blocked, top_k)
        for part in (up, down)
    )
    plans = [dispatch.plan_layer(each, x[2], kernel, activations) for each in (first, second)]
    routed = whole = None
    if plans[0].case.problem == first:
        routed = dispatch.plan_if_suited(first.as_kind(RoutedExperts), x[2], kernel)
        whole = dispatch.plan_if_suited(Mixture(first, second), x[2], kernel)
    return Plans(up, down, routed or plans[0], plans[1], routed is not None, whole)


def _product(
    x: torch.Tensor,
    weight: Matrix,
    global_scale: torch.Tensor | None,
    input_scale: torch.Tensor | None,
    offsets: torch.Tensor | None,
    rows: int,
    activation: Activation | None = None,
) -> Layer:
    gated = activation in (Activation.SILU, Activation.GELU_TANH)
    out = x.new_empty((rows, weight.info.rows >> gated))
    epilogue = Epilogue(
        out,
        1.0,
        by_expert(global_scale),
        by_expert(input_scale),
        gated=gated,
        activation=activation or Activation.SILU,
    )
    return Layer(x, weight, epilogue, offsets=offsets)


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
    activations: str | None,
    kernel: str,
) -> torch.Tensor:
    up_parts = batch_last("gate_up", up_codes, up_scales)
    down_parts = batch_last("down", down_codes, down_scales)
    plans = plan_moe(
        (x.shape, x.dtype, x.device),
        tuple(signature("gate_up or down", part) for part in (*up_parts, *down_parts)),
        (ids.shape, ids.dtype, ids.device),
        (weights.shape, weights.dtype, weights.device),
        activation != "relu2",
        activations,
        kernel,
    )
    pairs = ids.numel()
    if 0 in (pairs, plans.down.batches, plans.down.rows, plans.down.k):
        return x.new_zeros(x.shape)
    x, ids = aligned_rows(x.detach(), len(x)), ids.contiguous()
    up, down = plans.up.matrix(*up_parts), plans.down.matrix(*down_parts)

    weights = (weights if weights.dtype in FLOAT_DTYPES else weights.float()).detach().contiguous()
    if plans.whole:
        first = _product(
            x, up, up_global_scale, up_input_scale, None, pairs, _ACTIVATIONS[activation]
        )
        second = _product(
            first.epilogue.out, down, down_global_scale, down_input_scale, None, len(x)
        )
        plans.whole.launch(MixtureOperands(first, second, ids, weights))
        return second.epilogue.out

    offsets = ids.new_empty(plans.up.batches, dtype=torch.int32)
    places = offsets.new_empty(ids.shape)
    rows = x if plans.finds_rows else routing.sort_tokens(x, ids, offsets, places)
    first = _product(
        rows, up, up_global_scale, up_input_scale, offsets, pairs, _ACTIVATIONS[activation]
    )
    second = _product(first.epilogue.out, down, down_global_scale, down_input_scale, offsets, pairs)
    plans.first.launch(Routed(first, ids, places) if plans.finds_rows else first)
    plans.second.launch(second)
    return routing.weighted_sums(second.epilogue.out, places, weights)


_moe_op = torch.library.custom_op("nvfp4_gemv::moe", _run, mutates_args=())


@_moe_op.register_fake
def _(x: torch.Tensor, *others: Any) -> torch.Tensor:
    return x.new_empty(x.shape)
