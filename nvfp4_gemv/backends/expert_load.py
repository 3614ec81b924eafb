"""How tokens are likely to fall on experts. Only the device knows how they really do."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable
from statistics import NormalDist

from ..core.problems import Experts, Problem
from .cost import layer_bytes

# A kernel that reads an expert again for every few tokens is slow if one expert gets very many.
MANY_TOKENS = 64
CROWDED_WEIGHT = 2 / 3


def routings(problem: Problem) -> dict[Problem, float]:
    """The cases that a choice has to serve, and their weights.

    `moe`'s routing is taken as random. `grouped_linear` may also give one expert all the tokens.
    """
    if not isinstance(problem, Experts) or problem.top_k or problem.tokens <= MANY_TOKENS:
        return {problem: 1}
    crowded = dataclasses.replace(problem, experts=1)
    if crowded == problem:
        return {problem: 1}
    return {problem: 1 - CROWDED_WEIGHT, crowded: CROWDED_WEIGHT}


def blend(times: Iterable[float], cases: dict[Problem, float]) -> float:
    """Their weighted geometric mean."""
    return float(math.prod(map(pow, times, cases.values())))


def _draws(problem: Experts) -> tuple[int, float]:
    """How many times an expert may be picked at random, and the odds of each."""
    top_k = max(1, problem.top_k)
    return problem.tokens // top_k, min(1, top_k / problem.experts)


def busy_experts(problem: Experts) -> float:
    draws, odds = _draws(problem)
    return problem.experts * (1 - (1 - odds) ** draws)


def usual_tokens(problem: Experts) -> float:
    """A count that most experts stay under."""
    draws, odds = _draws(problem)
    return min(draws, max(1, draws * odds) + 1.5 * math.sqrt(draws * odds * (1 - odds)))


@functools.lru_cache(maxsize=64)
def pieces(problem: Experts, tile_tokens: int) -> float:
    """How many tiles of tokens all the experts need, on average."""
    draws, odds = _draws(problem)
    mean, deviation = draws * odds, math.sqrt(draws * odds * (1 - odds)) + 1e-6
    surely = max(0, int((mean - 4 * deviation) / tile_tokens))
    ends = range((surely + 1) * tile_tokens, min(draws, int(mean + 4 * deviation) + 1), tile_tokens)
    count = NormalDist(mean, deviation)
    further = surely + sum(1 - count.cdf(end + 0.5) for end in ends)
    return busy_experts(problem) + problem.experts * further


def expert_bytes(problem: Experts) -> float:
    return layer_bytes(problem.tokens, problem.n, problem.k, busy_experts(problem))


def rounds_of(tiles: float, ctas: int, problem: Experts) -> float:
    """The busiest CTA's tiles. Chance blurs the steps, unless every expert's load is certain."""
    if problem.experts == 1 or problem.tokens == problem.top_k:
        return math.ceil(tiles / ctas - 1e-3)
    return (math.ceil(0.95 * tiles / ctas) + math.ceil(1.05 * tiles / ctas)) / 2
