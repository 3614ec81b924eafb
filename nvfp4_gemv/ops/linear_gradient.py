"""The gradient of `linear`'s input: `grad @ weight`, which sums over the weight's rows."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch.autograd import forward_ad

from .. import dispatch
from ..backends.portable.transposed import dequantized_columns
from ..core.epilogue import Epilogue
from ..core.operands import Layer, Operand
from ..core.problems import TransposedLinear
from ..core.repeat import is_traced, repeated
from .checks import Metadata, Signature, aligned_rows, check_weight, signature


def input_gradient(
    grad: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor | None
) -> torch.Tensor:
    # Only torch's own product has a second derivative, and takes a batch of gradients.
    is_differentiated = torch.is_grad_enabled() or forward_ad._current_level >= 0
    if is_differentiated or not torch._C._has_storage(grad):
        return _by_dequantizing(grad, codes, scales, global_scale)
    tensors = grad, codes, scales, global_scale
    result: torch.Tensor = _operator(*tensors) if is_traced(grad) else repeated(_run, tensors)
    return result


def _by_dequantizing(
    grad: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor | None
) -> torch.Tensor:
    # A loop's variable would hold one slice while the next is made.
    parts = list(map(grad.matmul, dequantized_columns(codes, scales, global_scale, grad.dtype)))
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)


@functools.lru_cache(maxsize=4096)
def _plan(
    tokens: int, codes: Signature, scales: Signature, kernel: str
) -> tuple[Operand, dispatch.Plan | None]:
    meta = Metadata(*codes)
    weight = check_weight(meta, Metadata(*scales))
    if tokens * weight.rows * weight.k == 0:
        return weight, None
    problem = TransposedLinear(tokens, weight.k, weight.rows, blocked=weight.blocked)
    return weight, dispatch.short_cut(problem, meta.device, kernel)


def transposed_product(
    grad: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    global_scale: torch.Tensor | None,
    kernel: str,
) -> torch.Tensor:
    tokens = math.prod(grad.shape[:-1])
    weight, plan = _plan(
        tokens, signature("weight", codes), signature("weight.scales", scales), kernel
    )
    if plan is None:
        return _by_dequantizing(grad, codes, scales, global_scale)
    out = _new_gradient(grad, codes)
    epilogue = Epilogue(out.view(tokens, -1), row_scales=global_scale)
    by_torch = plan.choice.kernel.is_reference  # which reads any strides
    rows = grad.detach().reshape(tokens, -1) if by_torch else aligned_rows(grad, tokens)
    plan.launch(Layer(rows, weight.matrix(codes, scales), epilogue))
    return out


def _run(
    grad: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor | None
) -> torch.Tensor:
    """torch.compile's cache on disk keeps calls with these arguments across our versions."""
    return transposed_product(grad, codes, scales, global_scale, "auto")


def _new_gradient(grad: torch.Tensor, codes: torch.Tensor, *others: Any) -> torch.Tensor:
    return grad.new_empty((*grad.shape[:-1], 2 * codes.shape[1]))


_operator = torch.library.custom_op("nvfp4_gemv::linear_backward", _run, mutates_args=())
_operator.register_fake(_new_gradient)
