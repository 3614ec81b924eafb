"""Cuts the small kernels from a one-token step. Beside NVFP4 layers, they take half the time."""

from __future__ import annotations

import functools
import inspect
import sys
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

_ATTENTION = "nvfp4_one_token"
_ROTARY = ["q", "k", "cos", "sin"]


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


class _RotaryAsMatrix:
    """Stands in for a model's `apply_rotary_pos_emb`, which is ten kernels a layer.

    At one position it is a linear map, so its result for the identity is a matrix that does the
    same in one product. All of a step's layers share that matrix.
    """

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original
        self.known: list[tuple[torch.Tensor, torch.Tensor, Any]] = []

    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, cos: Any, sin: Any, *more: Any, **named: Any
    ) -> Any:
        one_token = q.dim() == 4 and q.shape[0] == q.shape[2] == 1 and cos.shape[:-1] == (1, 1)
        if more or named or not one_token or (k.shape[2:], k.dtype) != (q.shape[2:], q.dtype):
            return self.original(q, k, cos, sin, *more, **named)
        matrices = next((x for c, s, x in self.known if c is cos and s is sin), None)
        if matrices is None:
            identity = torch.eye(q.shape[-1], dtype=q.dtype, device=q.device)[None, :, None]
            matrices = self.original(identity, identity, cos, sin)
            self.known = [*self.known[-3:], (cos, sin, matrices)]
        return tuple(
            (x[0, :, 0].to(matrix.dtype) @ matrix[0, :, 0])[None, :, None]
            for x, matrix in zip((q, k), matrices, strict=True)
        )


def _replace_rotary(model: Any, undo: ExitStack) -> None:
    code: Any = sys.modules[type(model).__module__]
    original: Any = getattr(code, "apply_rotary_pos_emb", None)
    function = getattr(original, "forward", original)  # some releases wrap it in a module
    if inspect.isroutine(function) and [*inspect.signature(function).parameters][:4] == _ROTARY:
        undo.callback(setattr, code, "apply_rotary_pos_emb", original)
        code.apply_rotary_pos_emb = _RotaryAsMatrix(original)


@contextmanager
def lean_step(model: Any) -> Iterator[None]:
    """For capturing a step. The caller promises that nothing will write the weights."""
    if model.device.type == "cuda":
        torch.cuda.synchronize(model.device)  # so that the weights have settled
    with ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            if isinstance(module, NVFP4Linear) and "static_weight" in vars(module):
                undo.callback(setattr, module, "static_weight", module.static_weight)
                module.static_weight = True
            elif "forward" not in vars(module) and (fused := _as_one_kernel(module)):
                undo.callback(delattr, module, "forward")
                vars(module)["forward"] = fused
        if model.config._attn_implementation == "sdpa" and model._can_set_attn_implementation():
            undo.callback(setattr, model.config, "_attn_implementation", "sdpa")
            model.config._attn_implementation = _ATTENTION
        _replace_rotary(model, undo)
        yield
