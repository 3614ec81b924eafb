"""Layers whose weight is stored in FP8, against a pure read and cuBLAS."""

from __future__ import annotations

import functools

import torch

from ..backends.fp8_weights import KERNEL_TOKENS
from ..ops.fp8_linear import fp8_linear
from ..testing.fp8_weights import exact_dense, exact_fp8_values, random_fp8_weight
from . import timing
from .linear import random_tokens
from .suite import Row, Suite, geometric_means

# Attention's projections, in and out.
SHAPES = (
    *((12288, 5120), (10240, 5120), (5120, 6144)),  # Qwen3.6-27B
    *((4096, 4096), (1024, 4096)),  # Llama-3.1-8B
    *((1536, 7168), (24576, 1536), (7168, 16384)),  # DeepSeek-V3
)
FEW_TOKENS = (1, 16, KERNEL_TOKENS)
MANY_TOKENS = 2048
RATIOS = (*(f"{tokens} / read" for tokens in FEW_TOKENS), f"{MANY_TOKENS} / bf16")


def measure(n: int, k: int, form: str) -> Row:
    block = {"tensor": (n, k), "row": (1, k), "block": (128, 128)}[form]
    weights = [
        random_fp8_weight(n, k, block, "cuda", seed=seed)
        for seed in range(timing.copies_for(n * k))
    ]
    exact = exact_fp8_values(*weights[0])
    rounded = exact.float().bfloat16()

    def calls_of(x: torch.Tensor) -> list[timing.Call]:
        values = rounded if form == "block" and len(x) > KERNEL_TOKENS else exact
        result = fp8_linear(x, *weights[0])
        timing.require_correct(f"FP8 at {n, k, len(x)}", exact_dense(x[:16], values), result[:16])
        return [functools.partial(fp8_linear, x, *weight) for weight in weights]

    read = timing.pure_read_time(n * k)
    ratios = [timing.graph_time(calls_of(random_tokens(t, k))) / read for t in FEW_TOKENS]
    x = random_tokens(MANY_TOKENS, k)
    dense = [
        functools.partial(torch.nn.functional.linear, x, rounded.clone())
        for _ in range(timing.copies_for(2 * n * k))
    ]
    ours, bf16 = timing.in_turns([calls_of(x), dense])
    row: Row = {"N, K": f"{n}, {k}", "scales": form, "pure read": read, "cuBLAS bf16": bf16}
    return row | dict(zip(RATIOS, [*ratios, ours / bf16], strict=True))


SUITES = {
    "fp8-weights": Suite(
        "FP8 weights: the time at so many bfloat16 tokens, over a pure read or cuBLAS (µs)",
        [
            functools.partial(measure, *shape, form)
            for shape in SHAPES
            for form in ("tensor", "row", "block")
        ],
        functools.partial(geometric_means, by="scales", columns=RATIOS),
    )
}
