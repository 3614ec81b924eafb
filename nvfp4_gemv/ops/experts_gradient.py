"""The backward pass of `grouped_linear`, which importing this registers, and what `moe`'s shares.

A forward pass keeps only its inputs. The backward one repeats any product that an activation
follows, with 16-bit tokens. It is an operator, so that a compiler never unrolls its chunks.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .._native import has_kernels, ops
from ..backends.cpu.in_torch import transposed_experts
from ..core.activation_gradient import activation_gradient
from ..core.formats import ceil_div
from ..core.operands import Matrix, Operand
from ..core.swiglu import nonlinearity
from ..core.tensor import NVFP4Tensor, ScaleLayout
from .checks import Metadata, Signature, aligned_rows, check_experts, signature
from .grouped_linear import batch_last, by_expert, experts_op, grouped_linear

SCRATCH_BYTES = 1 << 30
_X, _BIAS = 0, 10  # among the forward operator's arguments


@functools.lru_cache(maxsize=4096)
def _operand(codes: Signature, scales: Signature) -> Operand:
    return check_experts("weight", Metadata(*codes), Metadata(*scales))


class ExpertWeights(NamedTuple):
    """One product's [E, N, K], as the operators take them."""

    codes: torch.Tensor
    scales: torch.Tensor
    global_scale: torch.Tensor | None
    bias: torch.Tensor | None

    def row_bytes(self) -> int:
        """The most scratch that a row takes: 32 N for its activation, in float32, and 8 K."""
        return 32 * self.codes.shape[1] + 16 * self.codes.shape[2]

    def matrix(self) -> Matrix:
        parts = batch_last("weight", self.codes, self.scales)
        return _operand(*(signature("weight", part) for part in parts)).matrix(*parts)

    def product(self, x: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        layout: ScaleLayout = "linear" if self.scales.dim() == 3 else "blocked"
        weight = NVFP4Tensor.unchecked(*self[:3], scale_layout=layout)
        with torch.autocast(x.device.type, enabled=False):
            return grouped_linear(x, weight, offsets, self.bias)

    def transposed(self, grad: torch.Tensor, offsets: torch.Tensor, out: torch.Tensor) -> None:
        """Writes the gradient of the product's input. Rows past the last offset get zeros."""
        experts, n, _ = self.codes.shape
        if self.codes.numel() == 0:
            out.zero_()
        elif has_kernels(grad):
            padded = torch.nn.functional.pad(grad, (0, -n % 8)) if n % 8 else grad
            _, codes, scales = self.matrix()
            rows, factors = aligned_rows(padded, len(grad)), by_expert(self.global_scale)
            ops.transposed_experts.default(rows, codes, scales, factors, offsets, out)
        else:
            factors = torch.ones(()) if self.global_scale is None else self.global_scale
            transposed_experts(grad, self.matrix(), factors.expand(experts, n, 1), offsets, out)


def chunks(tokens: int, token_bytes: int) -> Iterator[slice]:
    """As few as the scratch allows, since each reads the weights again."""
    if tokens and token_bytes:
        step = ceil_div(tokens, ceil_div(tokens, max(1, SCRATCH_BYTES // token_bytes)))
        yield from (slice(first, first + step) for first in range(0, tokens, step))


def bias_zeros(codes: torch.Tensor, wanted: bool) -> torch.Tensor:
    """Empty unless it is wanted, as an operator cannot return None."""
    return codes.new_zeros(codes.shape[:2] if wanted else 0, dtype=torch.float32)


def sums_by_expert(rows: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    """In float32. This takes no atomics, so the bits are the same in every run."""
    ends = torch.nn.functional.pad(offsets.clamp(max=len(rows)), (1, 0)).cummax(0).values
    return torch.segment_reduce(rows.float(), "sum", offsets=ends, unsafe=True)


def is_wanted(ctx: Any, argument: int) -> bool:
    """torch leaves out the last arguments where they have their defaults."""
    return any(ctx.needs_input_grad[argument : argument + 1])


def by_argument(ctx: Any, gradients: dict[int, torch.Tensor]) -> tuple[torch.Tensor | None, ...]:
    """Autograd rounds each to its argument's dtype."""
    return tuple(gradients.get(i) if x else None for i, x in enumerate(ctx.needs_input_grad))


@torch.library.custom_op("nvfp4_gemv::grouped_linear_backward", mutates_args=())
def _backward_op(
    grad: torch.Tensor,
    of_bias: bool,
    codes: torch.Tensor,
    scales: torch.Tensor,
    global_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    x: torch.Tensor | None,
    offsets: torch.Tensor,
    activation: str | None,
    terms: Sequence[float],
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradients of `x` and `bias`. Only an activation needs `x` itself."""
    weights = ExpertWeights(codes, scales, global_scale, bias)
    function = nonlinearity(activation, terms)
    grad_x, grad_bias = _new_gradients(grad, of_bias, codes)
    for chunk in chunks(len(grad), weights.row_bytes()):
        rows, ends = grad[chunk], offsets.clamp(min=chunk.start) - chunk.start
        if x is not None:
            rows = activation_gradient(function, weights.product(x[chunk], ends), rows)[0]
        weights.transposed(rows, ends, grad_x[chunk])
        if grad_bias.numel():
            grad_bias += sums_by_expert(rows, ends)
    return grad_x, grad_bias


def _new_gradients(
    grad: torch.Tensor, of_bias: bool, codes: torch.Tensor, *others: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    return grad.new_empty((grad.shape[0], 2 * codes.shape[2])), bias_zeros(codes, of_bias)


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    x, codes, scales, global_scale, offsets, activation, terms, *_, bias = inputs
    ctx.save_for_backward(codes, scales, global_scale, bias, x if activation else None, offsets)
    ctx.function = activation, terms


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    grad_x, grad_bias = _backward_op(grad, is_wanted(ctx, _BIAS), *ctx.saved_tensors, *ctx.function)
    return by_argument(ctx, {_X: grad_x, _BIAS: grad_bias})


_backward_op.register_fake(_new_gradients)
experts_op.register_autograd(_backward, setup_context=_keep_for_backward)
