"""Problems like those of published models, whole and in tensor-parallel shards."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Iterator

from nvfp4_gemv.bench import backward, fp8_weights, gemm, gemv, linear, moe, odd_shapes, routing
from nvfp4_gemv.core.problems import (
    MAX_ROUTED_PAIRS,
    Experts,
    Fp8Experts,
    Fp8Linear,
    Fp8Moe,
    Fp8WeightLinear,
    Gemm,
    Gemv,
    GroupedGemm,
    Linear,
    Moe,
    Problem,
    RoutedExperts,
    TransposedLinear,
)

WIDTHS = (576, 896, 1024, 1152, 1536, 2048, 2304, 2560, 2880, 3072, 3584, 4096, 5120, 7168, 8192)
INNER_WIDTHS = (4304, 4864, 5632, 6912, 8960, 9728, 11008, 12288, 13824, 14336, 17408, 18944)
INNER_WIDTHS += (25600, 27648, 28672, 29568)  # type: ignore[assignment]
EXPERT_WIDTHS = (256, 384, 512, 704, 768, 1024, 1408, 1536, 1856, 2048, 2880, 6400, 14336)
ROUTERS = ((8, 2), (16, 2), (32, 4), (64, 6), (64, 8), (128, 4), (128, 8), (256, 8), (512, 10))
MOST_VALUES = 2.7e9  # of a weight
MOST_PRODUCTS = 2.5e11


def _tokens(rng: random.Random, least: int, most: int) -> int:
    """Half are powers of two, as servers pad them."""
    exponent = rng.uniform(math.log2(least), math.log2(most))
    return round(2 ** (round(exponent) if rng.random() < 0.5 else exponent))


def _layer(rng: random.Random, least: int = 1, most: int = 4096) -> Linear:
    width, inner, ranks = (rng.choice(x) for x in (WIDTHS, INNER_WIDTHS, (1, 1, 1, 2, 4, 8)))
    joined = width * rng.choice((5, 6, 8, 12)) // 4
    attention = [(joined // ranks, width), (width, width // ranks)]
    mlp = [(2 * inner // ranks, width), (width, inner // ranks)]
    rare = [(rng.choice((8, 32, 64, 128, 256, 512)), width), (rng.choice((50257, 151936)), width)]
    n, k = rng.choice([*attention, *mlp] * 3 + rare)
    tokens = _tokens(rng, least, most if rng.random() < 0.5 else max(2 * least, min(most, 128)))
    return Linear(tokens, n, k - k % 16, blocked=rng.random() < 0.15)


def _moe(rng: random.Random, least: int = 1, most: int = 2048) -> Moe:
    (experts, top_k), h = rng.choice(ROUTERS), rng.choice(WIDTHS[2:])
    inner = rng.choice(EXPERT_WIDTHS) // rng.choice((1, 1, 1, 2, 4))
    return _moe_of(experts, top_k, h, inner, _tokens(rng, least, most), rng.random() < 0.15)


def _moe_of(
    experts: int, top_k: int, h: int, inner: int, tokens: int, blocked: bool = False
) -> Moe:
    sizes = ((2 * inner, h), (h, inner))
    return Moe(*(Experts(tokens * top_k, n, k, experts, blocked, top_k) for n, k in sizes))


def _parts(layer: Moe) -> list[Problem]:
    """Every way in which `moe` may do it."""
    if layer.first.tokens > MAX_ROUTED_PAIRS:
        return [layer.first, layer.second, layer]
    return [layer.first, layer.second, layer.first.as_kind(RoutedExperts), layer]


def _one_product(rng: random.Random, least: int = 1, most: int = 2048) -> Experts:
    layer = _moe(rng, least, most)
    return rng.choice((layer.first, layer.second))


def _sorted_experts(rng: random.Random) -> list[Problem]:
    x = _one_product(rng, most=512)
    return [Experts(x.tokens, x.n, x.k, x.experts, x.blocked)]


def _gemm(rng: random.Random) -> list[Problem]:
    x = _layer(rng)
    return [Gemm(x.tokens, x.n, x.k, blocked=x.blocked)]


def _gemv(rng: random.Random) -> list[Problem]:
    x = _layer(rng)
    return [Gemv(x.n, x.k, rng.choice((1, 1, 1, 2, 4, 8, 32)), rng.random() < 0.5)]


def _groups(rng: random.Random) -> list[Problem]:
    x = _layer(rng, 16, 512)
    sizes = [rng.randint(x.tokens // 3, x.tokens) for _ in range(rng.choice((2, 3, 4, 8, 16)))]
    return [GroupedGemm(tuple(Gemm(m, x.n, x.k, blocked=x.blocked) for m in sizes))]


def _fp8_layer(rng: random.Random) -> list[Problem]:
    x = _layer(rng, 24)
    return [x, x.as_kind(Fp8Linear)]


def _fp8_experts(rng: random.Random) -> list[Problem]:
    x = _one_product(rng, 32, 4096)
    return [x, x.as_kind(Fp8Experts)]


def _fp8_moe(rng: random.Random) -> list[Problem]:
    x = _moe(rng, 128, 8192)
    return [x, x.as_kind(Fp8Moe)]


def _fp8_weight(rng: random.Random) -> list[Problem]:
    x = _layer(rng, 24)
    return [Fp8WeightLinear(x.tokens, x.n, x.k - x.k % 32)]


def _gradient(rng: random.Random) -> list[Problem]:
    x = _layer(rng)
    return [TransposedLinear(_tokens(rng, 32, 16384), x.k, x.n, blocked=x.blocked)]


_SHARES: dict[Callable[[random.Random], list[Problem]], int] = {
    lambda rng: [_layer(rng)]: 50,
    lambda rng: _parts(_moe(rng)): 11,
    _sorted_experts: 6,
    _gemm: 11,
    _gemv: 11,
    _groups: 4,
    _fp8_layer: 5,
    _fp8_experts: 3,
    _fp8_moe: 3,
    _fp8_weight: 7,
    _gradient: 7,
}


def work_of(problem: Problem) -> tuple[int, int]:
    """The values of its largest weight, and its products."""
    match problem:
        case Gemv(m, k, batches):
            return m * k * batches, m * k * batches
        case Gemm(m, n, k):
            return max(m, n) * k, m * n * k
        case Linear(tokens, n, k):
            return n * k, tokens * n * k
        case Experts(tokens, n, k, experts):
            return experts * n * k, tokens * n * k
    parts = problem.groups if isinstance(problem, GroupedGemm) else (problem.first, problem.second)
    return max(work_of(x)[0] for x in parts), sum(work_of(x)[1] for x in parts)


def random_problems(seed: int) -> Iterator[Problem]:
    """Endless, and with repeats."""
    rng = random.Random(seed)
    while True:
        problems = rng.choices(list(_SHARES), list(_SHARES.values()))[0](rng)
        values, products = zip(*map(work_of, problems), strict=True)
        is_whole = all(getattr(x, "k", 16) % 16 == 0 for x in problems)
        if is_whole and max(values) <= MOST_VALUES and max(products) <= MOST_PRODUCTS:
            yield from problems


def published_problems() -> Iterator[Problem]:
    """Those of `bench`: the most used models' layers, and GPU MODE's tasks."""
    for tokens in (1, 8, 16, 64, 128, 256, 512, 2048):
        shapes = (*linear.SHAPES, *odd_shapes.TAIL_SHAPES)
        shapes += linear.OTHER_SHAPES if tokens in linear.OTHER_TOKENS else ()  # type: ignore[assignment]
        yield from (Linear(tokens, n, k) for n, k in shapes)
    yield from (Linear(2048, n, k) for n, k in odd_shapes.NARROW_SHAPES)
    yield from (Fp8Linear(tokens, n, k) for n, k in linear.SHAPES for tokens in (256, 1024))
    for tokens in (64, 256, fp8_weights.MANY_TOKENS):
        yield from (Fp8WeightLinear(tokens, n, k) for n, k in fp8_weights.SHAPES)
    for tokens in backward.TOKENS:
        yield from (TransposedLinear(tokens, k, n) for n, k in backward.LLAMA_8B_SHAPES)
    for blocked in (False, True):
        yield from (Gemv(*x, blocked) for x in (*gemv.GPU_MODE_SHAPES, *gemv.OTHER_SHAPES))
        yield from (Gemm(*x, blocked=blocked) for x in gemm.GEMM_SHAPES)
        for sizes, n, k in gemm.GROUPED_SHAPES:
            yield GroupedGemm(tuple(Gemm(m, n, k, blocked=blocked) for m in sizes))
    yield from (Experts(busy, n, k, experts) for busy, experts, n, k in gemm.EXPERT_SHAPES)
    for experts, n, k in (*routing.SHAPES, *routing.TAIL_SHAPES):
        yield from (Experts(rows, n, k, experts) for rows in routing.ROWS[:-1])
    for shape in (*moe.SHAPES, *moe.OTHER_SHAPES):
        for tokens in moe.FEWER_TOKENS[:-1]:
            yield from _parts(_moe_of(*shape, tokens))
    for shape in moe.SHAPES:
        for layer in (_moe_of(*shape, tokens) for tokens in moe.FEWER_TOKENS[-2:]):
            yield from (layer, layer.as_kind(Fp8Moe))
