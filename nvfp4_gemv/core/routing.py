"""An MoE layer's way from tokens to rows sorted by expert, and back.

A pair is one token and one of its ids. Pairs are sorted by expert, and then by their own order.
`places` [T, top_k] has each one's row, or -1 if its id names no expert.
"""

from __future__ import annotations

import torch

from .._native import has_kernels, ops
from .formats import CHUNK_VALUES
from .operands import Layer


def sort_tokens(layer: Layer, ids: torch.Tensor, places: torch.Tensor, scaled: bool) -> Layer:
    """Writes its offsets, and `places`. The rows past the last offset may hold anything.

    If `scaled`, the layer has a scale for each token, which goes along with it.
    """
    x, _, epilogue, _, offsets = layer
    assert offsets is not None
    scales = epilogue.token_scales if scaled else None
    if has_kernels(x):
        rows = x.new_empty((ids.numel(), x.shape[1]))
        row_scales = None if scales is None else scales.new_empty(len(rows))
        ops.sort_tokens.default(x, ids, offsets, places, rows, scales, row_scales)
    else:
        experts = len(offsets)
        keys = ids.flatten().long()
        keys = keys.where((keys >= 0) & (keys < experts), experts)
        order = keys.argsort(stable=True)
        offsets.copy_(keys.bincount(minlength=experts + 1)[:experts].cumsum(0))
        places.view(-1).copy_(order.argsort().where(keys < experts, -1))
        tokens = order // ids.shape[1]
        rows, row_scales = x[tokens], None if scales is None else scales[tokens]
    if scaled:
        epilogue = epilogue._replace(token_scales=row_scales)
    return layer._replace(x=rows, epilogue=epilogue)


def weighted_sums(
    rows: torch.Tensor, places: torch.Tensor, weights: torch.Tensor, out: torch.Tensor
) -> None:
    """Each token's rows times their weights, added in float32 and in the order of its ids."""
    if has_kernels(rows):
        ops.weighted_sums.default(rows, places, weights, out)
        return
    step = max(1, CHUNK_VALUES // (places.shape[1] * rows.shape[1]))
    for part, where, factors in zip(*(x.split(step) for x in (out, places, weights)), strict=True):
        terms = rows[where.long()].float() * factors.float()[..., None]
        part.copy_(terms.where(where[..., None] >= 0, 0).sum(1))
