"""The path that Ampere and Ada take: `portable`, with no overlap between launches."""

from __future__ import annotations

import functools

import torch

from ..ops.linear import linear
from ..ops.product import gemv
from ..testing.reference import Operands, exact_linear, safe_alpha
from . import peers, timing
from .gemv import GPU_MODE_SHAPES
from .linear import SHAPES, random_tokens, summarize, weights_for
from .suite import Row, Suite, geometric_means

TOKENS = (1, 16, 64, 256, 512)
MANY_TOKENS = 4096


def _portable_calls(n: int, k: int, x: torch.Tensor) -> list[timing.Call]:
    weights = weights_for(n, k).packed
    calls = [functools.partial(linear, x, weight, kernel="portable") for weight in weights]
    last = slice(-64, None)  # float64 is slow
    expected = exact_linear(x[last], weights[0])
    timing.require_correct(f"linear at {n, k, len(x)}", expected, calls[0]()[last])
    return [*calls]


def _dense_calls(n: int, k: int, x: torch.Tensor) -> list[timing.Call]:
    return [functools.partial(torch.nn.functional.linear, x, w) for w in weights_for(n, k).dense]


def measure_linear(n: int, k: int, tokens: int) -> Row:
    weights, x = weights_for(n, k), random_tokens(tokens, k)
    time = timing.graph_time if tokens <= 64 else timing.brief_time
    with timing.alone():
        ours = time(_portable_calls(n, k, x))
    expected = exact_linear(x, weights.packed[0])
    humming = peers.humming_time(weights.humming, x, expected, peers.ampere_settings, time)
    return {
        "N, K": f"{n}, {k}",
        "tokens": tokens,
        "ours": ours,
        "Humming": humming,
        "speed-up": None if humming is None else humming / ours,
    }


def measure_many_tokens(n: int, k: int) -> Row:
    x = random_tokens(MANY_TOKENS, k)
    contestants = (_portable_calls(n, k, x), _dense_calls(n, k, x))
    with timing.alone():
        ours, dense = timing.in_turns(contestants)
    return {
        "N, K": f"{n}, {k}",
        "tokens": MANY_TOKENS,
        "ours": ours,
        "cuBLAS bf16": dense,
        "ours / bf16": ours / dense,
    }


def measure_gemv(m: int, k: int, batches: int, layout: str) -> Row:
    size, alpha = m * k * batches * 9 // 16, safe_alpha(k)
    plain = [Operands.random(m, k, batches, "cuda", seed=i) for i in range(timing.copies_for(size))]
    problems = plain if layout == "linear" else [operands.blocked() for operands in plain]
    calls = [functools.partial(gemv, *x, alpha=alpha, kernel="portable") for x in problems]
    timing.require_correct(f"gemv at {m, k, batches}", plain[0].expected(alpha), calls[0]())
    with timing.alone():
        ours, floor = timing.graph_time(calls), timing.pure_read_time(size)
    return {
        "M, K, L": f"{m}, {k}, {batches}",
        "scales": layout,
        "pure read": floor,
        "ours": ours,
        "ours / read": ours / floor,
    }


SUITES = {
    "ampere-linear": Suite(
        "linear on Ampere's path (µs); the speed-up is over Humming's Ampere tiles",
        [functools.partial(measure_linear, *shape, t) for shape in SHAPES for t in TOKENS],
        lambda rows: summarize(rows, ["speed-up"]),
    ),
    "ampere-prefill": Suite(
        f"linear on Ampere's path at {MANY_TOKENS} tokens (µs)",
        [functools.partial(measure_many_tokens, *shape) for shape in SHAPES],
        lambda rows: geometric_means(rows, "tokens", ["ours / bf16"]),
    ),
    "ampere-gemv": Suite(
        "gemv on Ampere's path, on GPU MODE's shapes (µs)",
        [
            functools.partial(measure_gemv, *shape, layout)
            for layout in ("linear", "blocked")
            for shape in GPU_MODE_SHAPES
        ],
        lambda rows: geometric_means(rows, "scales", ["ours / read"]),
    ),
}
