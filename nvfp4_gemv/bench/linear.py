"""`linear` against Humming and cuBLAS, and the conversions against a copy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..core.tensor import NVFP4Tensor
from ..ops.linear import linear
from ..ops.quantize import quantize
from ..testing.reference import exact_linear, random_weight
from . import peers, timing
from .suite import Row, Suite, geometric_means

SHAPES = ((4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (7168, 16384), (8192, 28672))
TOKENS = (1, 8, 16, 64, 128, 2048)
# From Qwen2.5 and Llama 3 70B: rows that fill the SMs less neatly.
OTHER_SHAPES = (
    (1024, 8192),
    (5120, 5120),
    (18944, 3584),
    (3584, 18944),
    (5120, 13824),
    (10240, 8192),
)
OTHER_TOKENS = (1, 16, 64, 128)


class Weights(NamedTuple):
    """Enough copies of a weight to keep L2 cold, in each contender's form."""

    packed: list[NVFP4Tensor]
    humming: list[Any]
    dense: list[torch.Tensor]


def random_weights(n: int, k: int) -> list[NVFP4Tensor]:
    return [
        random_weight((n, k), "cuda", seed) for seed in range(timing.copies_for(n * k * 9 // 16))
    ]


@functools.lru_cache(maxsize=1)
def weights_for(n: int, k: int) -> Weights:
    packed = random_weights(n, k)
    dense = [weight.dequantize(torch.bfloat16) for weight in packed[: timing.copies_for(2 * n * k)]]
    return Weights(packed, peers.humming_layers(packed), dense)


def _timer(tokens: int) -> Callable[[Sequence[timing.Call]], float]:
    """A full rotation with many tokens would last until the GPU slows."""
    return timing.graph_time if tokens <= 256 else timing.brief_time


def _time(x: torch.Tensor, weights: list[NVFP4Tensor], **options: Any) -> float:
    return _timer(len(x))([functools.partial(linear, x, weight, **options) for weight in weights])


def random_tokens(tokens: int, k: int) -> torch.Tensor:
    return torch.randn(tokens, k, dtype=torch.bfloat16, device="cuda")


def measure(n: int, k: int, tokens: int) -> Row:
    weights, x = weights_for(n, k), random_tokens(tokens, k)
    expected = exact_linear(x, weights.packed[0])
    timing.require_correct(f"linear at {n, k, tokens}", expected, linear(x, weights.packed[0]))
    humming = peers.humming_time(weights.humming, x, expected, timer=_timer(tokens))
    chained = _time(x, weights.packed)
    static = _time(x, weights.packed, static_weight=True)
    with timing.alone():
        alone = _time(x, weights.packed)
    dense = [functools.partial(torch.nn.functional.linear, x, weight) for weight in weights.dense]
    return {
        "N, K": f"{n}, {k}",
        "tokens": tokens,
        "pure read": timing.pure_read_time(n * k * 9 // 16),
        "chained": chained,
        "static": static,
        "alone": alone,
        "Humming": humming,
        "cuBLAS bf16": _timer(tokens)(dense),
        "speed-up": None if humming is None else humming / chained,
    }


def summarize(
    rows: list[Row], columns: Sequence[str] = ("chained", "Humming", "cuBLAS bf16", "speed-up")
) -> list[Row]:
    summary = geometric_means(rows, "tokens", columns)
    for mean in summary:
        ratios = [row["speed-up"] for row in rows if row["tokens"] == mean["tokens"]]
        mean["least speed-up"] = min((x for x in ratios if isinstance(x, float)), default=None)
    return summary


def measure_steps(n: int, k: int) -> Row:
    """Every count up to 17, and then each side of each multiple of 16: tiles end only there."""
    weights = random_weights(n, k)
    counts = sorted({*range(1, 17), *range(16, 257, 16), *range(17, 257, 16)})
    times = {tokens: _time(random_tokens(tokens, k), weights) for tokens in counts}
    ratio, tokens = max((times[t + 1] / times[t], t) for t in counts if t + 1 in times)
    return {"N, K": f"{n}, {k}", "largest step": ratio, "at": f"{tokens} to {tokens + 1}"}


def measure_conversion(name: str, dtype: torch.dtype, size: int = 8192) -> Row:
    values = size * size
    total = values * dtype.itemsize + values * 9 // 16
    inputs = [torch.randn(size, size, dtype=dtype, device="cuda") for _ in range(4)]
    packed = [quantize(x) for x in inputs]
    if not (packed[0].dequantize(dtype) - inputs[0]).float().norm() < 0.11 * size:
        raise RuntimeError(f"{dtype} does not survive quantize and dequantize")
    if name == "dequantize":
        time = timing.graph_time([functools.partial(x.dequantize, dtype) for x in packed * 4])
    else:
        run = functools.partial(quantize, search=name == "search")
        time = timing.graph_time(
            [functools.partial(run, x, packed[0].global_scale) for x in inputs]
        )
    pairs = torch.randint(256, (4, 2, total // 2), dtype=torch.uint8, device="cuda")
    copy = timing.graph_time([functools.partial(to.copy_, source) for to, source in pairs])
    return {
        "operation": name,
        "dtype": str(dtype),
        "copy": copy,
        "chained": time,
        "chained / copy": time / copy,
    }


SUITES = {
    "linear": Suite(
        "linear with bfloat16 tokens (µs); the speed-up is over Humming",
        [functools.partial(measure, *shape, tokens) for shape in SHAPES for tokens in TOKENS],
        summarize,
    ),
    "linear-shapes": Suite(
        "linear on other shapes (µs); the speed-up is over Humming",
        [functools.partial(measure, *shape, t) for shape in OTHER_SHAPES for t in OTHER_TOKENS],
        summarize,
    ),
    "linear-steps": Suite(
        "linear's largest rise in time for one more token, up to 256",
        [functools.partial(measure_steps, *shape) for shape in SHAPES],
    ),
    "convert": Suite(
        "Conversions at 8192 x 8192, and a copy that moves as many bytes (µs)",
        [
            functools.partial(measure_conversion, name, dtype)
            for name in ("quantize", "search", "dequantize")
            for dtype in (torch.bfloat16, torch.float16, torch.float32)
        ],
    ),
}
