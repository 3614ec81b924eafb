"""`linear` where a slow path could hide: awkward K, few rows, and a random sweep."""

from __future__ import annotations

import functools
import random

import torch

from ..backends.target import target_of
from ..core.formats import ceil_div
from ..core.problems import Linear
from ..core.tensor import NVFP4Tensor
from ..dispatch.choice import choose, kernels, takes
from ..ops.linear import linear
from ..testing.reference import exact_linear, random_weight
from . import timing
from .linear import random_tokens
from .suite import Row, Suite, worst

# Tensor-parallel shards of Qwen2.5-72B, and SigLIP.
TAIL_SHAPES = ((8192, 3696), (8192, 7392), (1152, 4304))
TAIL_TOKENS = (1, 8, 16, 64, 128, 512, 4096)
NARROW_SHAPES = ((8, 4096), (16, 5120), (32, 2880), (64, 2048), (64, 4096), (64, 7168))
NARROW_TOKENS = 2048

SWEEP_CASES = 300
_WIDTHS = (896, 1152, 1536, 2048, 2304, 2880, 3072, 3584, 4096, 5120, 7168, 8192)
_INNER_WIDTHS = (4304, 4864, 5632, 8960, 11008, 13824, 14336, 18944, 28672, 29568)
_SWEEP_TOKENS = (1, 2, 4, 8, 12, 16, 20, 32, 48, 64, 96, 128, 200, 256, 512, 1024, 2048)


@functools.lru_cache(maxsize=2)
def _weights(n: int, k: int) -> list[NVFP4Tensor]:
    whole = random_weight((timing.brief_copies(n * k * 9 // 16), n, k), "cuda")
    parts = zip(whole.data, whole.scales, strict=True)
    return [NVFP4Tensor(*x, whole.global_scale, scale_layout="linear") for x in parts]


def _calls(x: torch.Tensor, n: int, kernel: str = "auto") -> list[timing.Call]:
    weights = _weights(n, x.shape[1])
    calls = [functools.partial(linear, x, weight, kernel=kernel) for weight in weights]
    last = slice(-16, None)  # float64 is slow
    what = f"linear on {kernel} at {len(x), *weights[0].shape}"
    timing.require_correct(what, exact_linear(x[last], weights[0]), calls[0]()[last])
    return [*calls]


def _dense_calls(x: torch.Tensor, n: int) -> list[timing.Call]:
    k = x.shape[1]
    dense = (
        weight.dequantize(x.dtype) for weight in _weights(n, k)[: timing.brief_copies(2 * n * k)]
    )
    return [functools.partial(torch.nn.functional.linear, x, weight) for weight in dense]


def _kernel_for(tokens: int, n: int, k: int) -> str:
    return choose(Linear(tokens, n, k), target_of(torch.device("cuda"))).kernel.name


def measure_tail(n: int, k: int, tokens: int) -> Row:
    sizes = (k, ceil_div(k, 64) * 64)
    own, whole = timing.in_turns([_calls(random_tokens(tokens, size), n) for size in sizes])
    return {
        "N, K": f"{n}, {k}",
        "tokens": tokens,
        "kernel": _kernel_for(tokens, n, k),
        "ours": own,
        "next K": whole,
        "ratio": own / whole,
    }


def measure_narrow(n: int, k: int) -> Row:
    x = random_tokens(NARROW_TOKENS, k)
    ours, dense = timing.in_turns([_calls(x, n), _dense_calls(x, n)])
    return {"N, K": f"{n}, {k}", "ours": ours, "cuBLAS bf16": dense, "ours / bf16": ours / dense}


def sweep_shapes() -> list[tuple[int, int, int]]:
    """Tokens, N and K of the layers of models, whole and in tensor-parallel shards."""
    rng = random.Random(0)
    shapes: dict[tuple[int, int, int], None] = {}
    while len(shapes) < SWEEP_CASES:
        width, inner, ranks = (rng.choice(x) for x in (_WIDTHS, _INNER_WIDTHS, (1, 1, 2, 4, 8)))
        attention = [(width * 3 // 2 // ranks, width), (width, width // ranks)]
        mlp = [(2 * inner // ranks, width), (width, inner // ranks)]
        n, k = rng.choice([*attention, *mlp, (rng.choice((64, 128, 256, 512)), width)])
        if k % 16 == 0:
            shapes[rng.choice(_SWEEP_TOKENS), n, k] = None
    return list(shapes)


def measure_against_best(tokens: int, n: int, k: int) -> Row:
    x, target = random_tokens(tokens, k), target_of(torch.device("cuda"))
    names = [x for x in kernels("linear", "cuda")[1:] if takes(x, Linear(tokens, n, k), target)]
    times = {name: timing.brief_time(_calls(x, n, name)) for name in names}
    chosen, best = _kernel_for(tokens, n, k), min(names, key=times.__getitem__)
    return {
        "tokens, N, K": f"{tokens}, {n}, {k}",
        "auto": chosen,
        "time": times[chosen],
        "best": best,
        "auto / best": times[chosen] / times[best],
        "auto / bf16": times[chosen] / timing.brief_time(_dense_calls(x, n)),
    }


SUITES = {
    "tails": Suite(
        "linear where K is no multiple of 64, against the next K that is (µs)",
        [functools.partial(measure_tail, *shape, t) for shape in TAIL_SHAPES for t in TAIL_TOKENS],
        lambda rows: worst(rows, "ratio", 3),
    ),
    "narrow": Suite(
        f"linear with few rows, at {NARROW_TOKENS} tokens (µs)",
        [functools.partial(measure_narrow, *shape) for shape in NARROW_SHAPES],
    ),
    "sweep": Suite(
        "linear on random layers: auto against the best kernel and cuBLAS, and the worst of each",
        [functools.partial(measure_against_best, *shape) for shape in sweep_shapes()],
        lambda rows: worst(rows, "auto / best", 5) + worst(rows, "auto / bf16", 5),
    ),
}
