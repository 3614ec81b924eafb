"""The backward pass of `moe`, which importing this registers. It goes as `grouped_linear`'s does.

Rows are weighted last, as they are going forward. So the gradient of a pair's weight is that of its
hidden row times the row itself, and the second product need not be repeated.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..core import routing
from ..core.activation_gradient import activation_gradient
from ..core.epilogue import Epilogue, Nonlinearity
from ..core.operands import Layer
from ..core.swiglu import nonlinearity
from .checks import aligned_rows
from .experts_gradient import (
    ExpertWeights,
    bias_zeros,
    by_argument,
    chunks,
    is_wanted,
    sums_by_expert,
)
from .moe import ARGUMENTS, moe_op

# Both operators have arguments of these names, and of those in _Gradients.
_SAVED = (
    *("x", "ids", "weights"),
    *("up_codes", "up_scales", "up_global_scale", "up_bias"),
    *("down_codes", "down_scales", "down_global_scale", "down_bias"),
)


class _Gradients(NamedTuple):
    x: torch.Tensor
    weights: torch.Tensor
    up_bias: torch.Tensor
    down_bias: torch.Tensor


def _backward_of_chunk(
    grad: torch.Tensor,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    up: ExpertWeights,
    down: ExpertWeights,
    function: Nonlinearity,
    out: _Gradients,
) -> None:
    """Writes the gradients of these tokens, and adds to those of the biases."""
    experts, pairs = len(up.codes), ids.numel()
    offsets = ids.new_empty(experts, dtype=torch.int32)
    places, matrix = offsets.new_empty(ids.shape), up.matrix()

    def sort(tokens: torch.Tensor) -> torch.Tensor:
        layer = Layer(aligned_rows(tokens, len(x)), matrix, Epilogue(tokens), offsets=offsets)
        return routing.sort_tokens(layer, ids, places, scaled=False).x

    sums, rows = up.product(sort(x), offsets), sort(grad)
    grad_hidden = x.new_empty((pairs, 2 * down.codes.shape[2]))
    down.transposed(rows, offsets, grad_hidden)
    grad_sums, hidden = activation_gradient(function, sums, grad_hidden)

    by_pair = hidden.mul_(grad_hidden).sum(1)[places]
    if down.bias is not None:
        by_expert = by_pair.new_zeros((len(x), experts)).addmm_(grad.float(), down.bias.float().T)
        by_pair += by_expert.gather(1, ids.long().clamp(0, experts - 1))
    out.weights.copy_(by_pair.masked_fill_(places < 0, 0))
    for total, terms in ((out.up_bias, grad_sums), (out.down_bias, rows)):
        if total.numel():
            # A place of -1 names the last row, which no expert has if there is such a place.
            row_weights = weights.new_zeros(pairs).index_put_((places,), weights)
            total += sums_by_expert(terms.float().mul_(row_weights[:, None]), offsets)

    up.transposed(grad_sums, offsets, rows)
    routing.weighted_sums(rows, places, weights, out.x)


@torch.library.custom_op("nvfp4_gemv::moe_backward", mutates_args=())
def _backward_op(
    grad: torch.Tensor,
    of_biases: Sequence[bool],
    ids: torch.Tensor,
    up_codes: torch.Tensor,
    down_codes: torch.Tensor,
    up_scales: torch.Tensor,
    down_scales: torch.Tensor,
    up_global_scale: torch.Tensor | None,
    down_global_scale: torch.Tensor | None,
    up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
    x: torch.Tensor,
    weights: torch.Tensor,
    activation: str,
    terms: Sequence[float],
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    up = ExpertWeights(up_codes, up_scales, up_global_scale, up_bias)
    down = ExpertWeights(down_codes, down_scales, down_global_scale, down_bias)
    out = _new_gradients(grad, of_biases, ids, up_codes, down_codes)
    if 0 in (ids.numel(), len(up_codes), x.shape[1]):
        return out.x.zero_(), out.weights.zero_(), out.up_bias, out.down_bias
    function = nonlinearity(activation, terms)
    ids, weights = ids.contiguous(), weights.float().contiguous()
    for chunk in chunks(len(x), ids.shape[1] * up.row_bytes()):
        part = out._replace(x=out.x[chunk], weights=out.weights[chunk])
        tokens = grad[chunk], x[chunk], ids[chunk], weights[chunk]
        _backward_of_chunk(*tokens, up, down, function, part)
    return out


def _new_gradients(
    grad: torch.Tensor,
    of_biases: Sequence[bool],
    ids: torch.Tensor,
    up_codes: torch.Tensor,
    down_codes: torch.Tensor,
    *others: Any,
) -> _Gradients:
    biases = map(bias_zeros, (up_codes, down_codes), of_biases)
    return _Gradients(
        grad.new_empty(grad.shape), ids.new_empty(ids.shape, dtype=torch.float32), *biases
    )


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    named = dict(zip(ARGUMENTS, inputs, strict=True))
    ctx.save_for_backward(*(named[name] for name in _SAVED))
    ctx.function = {name: named[name] for name in ("activation", "terms")}


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    of_biases = [is_wanted(ctx, ARGUMENTS.index(name)) for name in ("up_bias", "down_bias")]
    saved = dict(zip(_SAVED, ctx.saved_tensors, strict=True))
    gradients = _backward_op(grad, of_biases, **saved, **ctx.function)
    places = map(ARGUMENTS.index, _Gradients._fields)
    return by_argument(ctx, dict(zip(places, gradients, strict=True)))


_backward_op.register_fake(_new_gradients)
moe_op.register_autograd(_backward, setup_context=_keep_for_backward)
