"""Attention of one token to a fixed cache, which importing this registers with transformers.

Given a mask, torch's own choice is a kernel with one CTA for a head, however long the text, or
cuDNN's, which takes over half a second to compile for each length.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch.backends import cuda
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

# By whether the text has gaps: padding that follows some of its tokens.
ATTENTION = {False: "nvfp4_one_token", True: "nvfp4_one_token_with_gaps"}


@dataclass
class _Runs:
    """A mask under which each row sees one run of keys, in the form that FlashAttention takes."""

    allowed: torch.Tensor
    known: tuple[int, Any] | None = None

    def for_heads(self, heads: int) -> Any:
        """Each head of keys counts as a text: where its query and its run start, and how long."""
        if self.known is None or self.known[0] != heads:
            rows = self.allowed.flatten(1).expand(heads, -1, -1).transpose(0, 1).flatten(0, 1)
            texts = torch.arange(len(rows) + 1, dtype=torch.int32, device=rows.device)
            starts = texts * rows.shape[1]
            starts[:-1] += rows.to(torch.uint8).argmax(1)
            self.known = heads, (texts, starts, rows.sum(1, dtype=torch.int32))
        return self.known[1]


def _additive_mask(has_gaps: bool, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
    """Made once a step. Each layer would convert a boolean one again."""
    allowed = sdpa_mask(**options | {"allow_is_causal_skip": False})
    mask: Any = torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)
    if not has_gaps and not options.get("use_vmap"):  # which marks a model's own kind of mask
        mask.runs = _Runs(allowed)
    return mask


def _flash(query: Any, key: Any, value: Any, runs: _Runs, scale: float) -> Any:
    """It reads only the runs, and splits each among the SMs."""
    _, heads, length, width = key.shape
    texts, starts, counts = runs.for_heads(heads)
    queries = query.reshape(len(counts), -1, width)
    keys, values = key.reshape(-1, 1, width), value.reshape(-1, 1, width)
    return torch.ops.aten._flash_attention_forward(
        queries, keys, values, texts, starts, 1, length, 0.0, False, False,
        scale=scale, seqused_k=counts,
    )[0]  # fmt: skip


def _attend(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **options: Any
) -> Any:
    batch, heads, tokens, width = query.shape
    usual = attention_mask is not None and attention_mask.shape == (batch, 1, 1, key.shape[2])
    usual = usual and tokens == 1 and attention_mask.dtype == query.dtype
    if not usual or options.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    scale, runs = options.get("scaling") or width**-0.5, getattr(attention_mask, "runs", None)
    unmasked = cuda.SDPAParams(query, key, value, None, 0.0, False, True)
    if runs and width % 8 == 0 and query.is_cuda and cuda.can_use_flash_attention(unmasked):
        result = _flash(query, key, value, runs, scale)
    else:
        # The heads that share keys and values stand as that many queries, so nothing is repeated.
        queries = query.reshape(batch, key.shape[1], -1, width) * scale
        result = (queries @ key.mT + attention_mask).softmax(-1) @ value
    return result.reshape(batch, 1, heads, -1), None


for _has_gaps, _name in ATTENTION.items():
    transformers.AttentionInterface.register(_name, _attend)
    transformers.AttentionMaskInterface.register(
        _name, functools.partial(_additive_mask, _has_gaps)
    )
