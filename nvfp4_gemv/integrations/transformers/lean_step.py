"""Cuts the small kernels from a one-token step. Beside NVFP4 layers, they take half the time."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ...nn import NVFP4Linear
from ...ops.norm import rms_norm
from .rotary import matrix_rotary_forwards

_ATTENTION = "nvfp4_one_token"


def _attend(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> Any:
    """With a mask, torch's default kernel gives a head one CTA, however long the text."""
    batch, heads, tokens, width = query.shape
    usual = attention_mask is not None and attention_mask.shape[1] == tokens == 1
    if not usual or options.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scale = options.get("scaling") or width**-0.5
    problem = cuda.SDPAParams(query, key, value, attention_mask, 0.0, False, True)
    if query.is_cuda and cuda.can_use_cudnn_attention(problem):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            result = torch.nn.functional.scaled_dot_product_attention(
                query, key, value, attention_mask, scale=scale, enable_gqa=True
            )
    else:
        # The heads that share keys and values stand as that many queries, so nothing is repeated.
        queries = query.reshape(batch, key.shape[1], -1, width) * scale
        result = (queries @ key.mT + attention_mask).softmax(-1) @ value
    return result.reshape(batch, 1, heads, -1), None


def _additive_mask(dtype: torch.dtype = torch.float32, **options: Any) -> torch.Tensor:
    """Made once a step. Each layer would convert a boolean one again."""
    allowed = sdpa_mask(**options | {"allow_is_causal_skip": False})
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)


transformers.AttentionInterface.register(_ATTENTION, _attend)
transformers.AttentionMaskInterface.register(_ATTENTION, _additive_mask)


def _as_one_kernel(norm: Any) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """A plain RMS norm, if `norm` computes the same. Many that have the name do not."""
    weight = getattr(norm, "weight", None)
    eps = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
    if not type(norm).__name__.endswith("RMSNorm") or weight is None or eps is None:
        return None
    if len(inspect.signature(norm.forward).parameters) != 1 or weight.element_size() != 2:
        return None
    fused = functools.partial(rms_norm, weight=weight, eps=eps)
    probe = torch.linspace(-1, 3, weight.numel()).view(1, 1, *weight.shape).to(weight)
    return fused if torch.allclose(fused(probe), norm(probe), rtol=0.02, atol=0) else None


def _replace_forward(module: torch.nn.Module, forward: Callable[..., Any], undo: ExitStack) -> None:
    undo.callback(delattr, module, "forward")
    vars(module)["forward"] = forward


@contextmanager
def lean_step(model: Any) -> Iterator[None]:
    """For capturing a step. The caller promises that nothing will write the weights."""
    if model.device.type == "cuda":
        torch.cuda.synchronize(model.device)  # so that the weights have settled
    with ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            if isinstance(module, NVFP4Linear):
                undo.callback(setattr, module, "static_weight", module.static_weight)
                module.static_weight = True
            elif "forward" not in vars(module) and (fused := _as_one_kernel(module)):
                _replace_forward(module, fused, undo)
        for module, forward in matrix_rotary_forwards(model):
            _replace_forward(module, forward, undo)
        if model.config._attn_implementation == "sdpa" and model._can_set_attn_implementation():
            undo.callback(setattr, model.config, "_attn_implementation", "sdpa")
            model.config._attn_implementation = _ATTENTION
        yield
