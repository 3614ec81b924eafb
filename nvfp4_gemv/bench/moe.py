"""A whole MoE layer, against a pure read of the experts that it uses."""

from __future__ import annotations

import functools

import torch

from ..core.tensor import NVFP4Tensor
from ..ops.moe import moe
from ..testing.reference import exact_moe, random_values, random_weight
from . import timing
from .linear import random_tokens
from .suite import Row, Suite, geometric_means

SHAPES = ((128, 8, 2048, 768), (160, 8, 5120, 1536))  # E, top_k, H, I
OTHER_SHAPES = ((256, 8, 7168, 256), (8, 2, 4096, 14336))
TOKENS = (1, 8, 32, 256, 4096)
ROUTES = 16


@functools.lru_cache(maxsize=1)
def layer_of(experts: int, h: int, i: int) -> tuple[NVFP4Tensor, NVFP4Tensor]:
    return random_weight((experts, 2 * i, h), "cuda"), random_weight((experts, h, i), "cuda", 1)


def calls_on(
    experts: int, top_k: int, h: int, i: int, tokens: int
) -> tuple[list[timing.Call], int]:
    """Calls that take turns over the experts, so that L2 stays cold; and the bytes each reads."""
    logits = random_values((tokens, experts), torch.float32, "cuda")
    logits[0, :top_k] += 10
    weights, ids = logits.softmax(-1).topk(top_k)
    x, layer = random_tokens(tokens, h), layer_of(experts, h, i)
    routes = [(ids + turn * top_k) % experts for turn in range(ROUTES)]
    calls = [functools.partial(moe, x, *layer, route, weights) for route in routes]
    expected = exact_moe(x[-1:], *layer, ids[-1:], weights[-1:])
    timing.require_correct("moe", expected, calls[0]()[-1:])
    return [*calls], len(ids.unique()) * 3 * h * i * 9 // 16


def measure(experts: int, top_k: int, h: int, i: int, tokens: int) -> Row:
    calls, size = calls_on(experts, top_k, h, i, tokens)
    ours = timing.graph_time(calls) if tokens == 1 else timing.brief_time(calls)
    floor = timing.pure_read_time(size)
    row: Row = {"E, top_k, H, I": f"{experts}, {top_k}, {h}, {i}", "tokens": tokens}
    return row | {"pure read": floor, "ours": ours, "ours / read": ours / floor}


SUITES = {
    name: Suite(
        f"moe on {kind} (µs)",
        [functools.partial(measure, *shape, tokens) for shape in shapes for tokens in TOKENS],
        lambda rows: geometric_means(rows, "tokens", ["ours / read"]),
    )
    for name, kind, shapes in (
        ("moe", "many small experts", SHAPES),
        ("moe-shapes", "thin experts, and few large ones", OTHER_SHAPES),
    )
}
