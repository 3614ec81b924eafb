"""How tokens are likely to fall on experts. Only the device knows how they really do."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import NamedTuple

from ..core.formats import ceil_div
from ..core.problems import Experts, Problem, RoutedExperts
from .cost import Terms, layer_bytes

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


def _draws(tokens: int, experts: int, top_k: int) -> tuple[int, float]:
    """How many times an expert may be picked at random, and the odds of each."""
    picks = top_k or 1
    return tokens // picks, min(1, picks / experts)


def _busy(experts: int, draws: int, odds: float) -> float:
    return experts * (1 - (1 - odds) ** draws)


def busy_experts(problem: Experts) -> float:
    return _busy(problem.experts, *_draws(problem.tokens, problem.experts, problem.top_k))


def usual_tokens(problem: Experts) -> float:
    """A count that most experts stay under."""
    draws, odds = _draws(problem.tokens, problem.experts, problem.top_k)
    return min(draws, max(1, draws * odds) + 1.5 * math.sqrt(draws * odds * (1 - odds)))


class Pieces(NamedTuple):
    """How many tiles of tokens all the experts need."""

    mean: float
    deviation: float

    def rounds(self, tiles_each: int, ctas: int) -> float:
        """The busiest CTA's tiles, on average. One piece too many can cost a whole round."""
        mean, deviation = self
        if deviation * tiles_each > ctas / 2:  # chance has smoothed the steps away
            return mean * tiles_each / ctas + 1 / 2
        rounds = ceil_div(max(1, round(mean - 3 * deviation)) * tiles_each, ctas)
        expected = float(rounds)
        while (fitting := rounds * ctas // tiles_each) + 1 / 2 < mean + 3 * deviation:
            expected, rounds = expected + _odds_above(fitting, mean, deviation), rounds + 1
        return expected


def _odds_above(count: int, mean: float, deviation: float) -> float:
    return math.erfc((count + 1 / 2 - mean) / (math.sqrt(2) * deviation + 1e-6)) / 2


def pieces(problem: Experts, tile_tokens: int) -> Pieces:
    return _pieces(problem.tokens, problem.experts, problem.top_k, tile_tokens)


@functools.lru_cache(maxsize=64)  # by the routing alone, which a layer's products share
def _pieces(tokens: int, experts: int, top_k: int, tile_tokens: int) -> Pieces:
    draws, odds = _draws(tokens, experts, top_k)
    busy = _busy(experts, draws, odds)
    mean, deviation = draws * odds, math.sqrt(draws * odds * (1 - odds))
    surely = max(0, int((mean - 4 * deviation - 1 / 2) / tile_tokens))
    ends = range((surely + 1) * tile_tokens, min(draws, int(mean + 4 * deviation) + 1), tile_tokens)
    further = [_odds_above(end, mean, deviation) for end in ends]
    # With few tokens, the busy experts vary only by those that tokens share.
    variance = max(0, min(tokens - busy, busy * (1 - busy / experts)))
    variance += experts * sum(x * (1 - x) for x in further)
    return Pieces(busy + experts * (surely + sum(further)), math.sqrt(variance))


@functools.lru_cache(maxsize=8)
def expert_bytes(problem: Experts) -> float:
    return layer_bytes(problem.tokens, problem.n, problem.k, busy_experts(problem))


def table_terms(problem: Experts) -> Terms:
    """Of the table of work that each CTA makes, from the offsets or by sorting the ids."""
    terms: Terms = {"expert": problem.experts}
    if isinstance(problem, RoutedExperts):
        # An id is ranked among those of its expert.
        terms["sorted_id"] = problem.tokens
        terms["thousand_compared_ids"] = problem.tokens * usual_tokens(problem) / 1e3
    return terms
