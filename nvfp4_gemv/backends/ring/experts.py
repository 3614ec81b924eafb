"""The ring's kernels for a mixture's experts, each of which has few tokens."""

from __future__ import annotations

from typing import NamedTuple

from ..core.formats import ceil_div
from ..core.problems import Experts
from .native import ExpertsKernel, RoutedKernel
from .ring import MAX_TOKENS, PANEL_OCTETS, Ring, is_roomy, max_warps, ring_config, uneven_batches
from .target import Target

MAX_DIRECT_TOKENS = 32 * 65535


class ExpertRingConfig(NamedTuple):
    warps: int
    stages: int
    workers: int
    tile_tokens: int


class DirectConfig(NamedTuple):
    warps: int
    stages: int
    workers: int


def _expert_ring(problem: Experts, target: Target, tile_tokens: int) -> ExpertRingConfig:
    ring = ring_config(problem.k, target.sm_count, max_warps=max_warps(target))
    panels = min(problem.tokens, problem.experts) * ceil_div(problem.n, 8 * PANEL_OCTETS)
    # A small CTA is half as fast, so a second round of panels that is not full costs twice as much.
    ends_unevenly = ring.warps > 8 and 2 * target.sm_count < panels <= 4 * target.sm_count
    if tile_tokens <= 8 and is_roomy(target) and not ends_unevenly:
        # One of two small CTAs an SM streams while the other ends a panel.
        stages = 3 if problem.tokens <= 16 else 4
        ring = ring_config(problem.k, 2 * target.sm_count, max_warps=8)._replace(stages=stages)
    warps = max(ring.warps, 4 if tile_tokens <= 8 else 8)
    return ExpertRingConfig(warps, ring.stages, ring.workers, tile_tokens)


def _narrow_tile(problem: Experts) -> int:
    return max(1, min(problem.tokens // max(1, problem.top_k), 8))


def keeps_up_when_crowded(problem: Experts, tile_tokens: int) -> bool:
    """Whether it keeps up with 16-bit weights even if one expert gets all the tokens.

    That expert is then read once for each tile of them. The times are microseconds on an H100.
    """
    if problem.top_k and tile_tokens <= 8:
        return True  # a token picks an expert once, so crowding only saves passes
    millions = problem.n * problem.k / 1e6
    passes = ceil_div(problem.tokens, tile_tokens)
    ours = 5 + passes * millions / (5.5 if tile_tokens <= 8 else 4.4)
    return ours <= 1.15 * max(8 + problem.k / 320, 6 + millions / 1.4)


def ranked_tiles(problem: Experts, small: int) -> tuple[int, int]:
    """The small tile goes first if it holds most experts' tokens, and keeps up when crowded."""
    is_enough = problem.likely_tokens() <= 8 and keeps_up_when_crowded(problem, small)
    return (small, MAX_TOKENS) if is_enough else (MAX_TOKENS, small)


class RingExperts(Ring, ExpertsKernel[ExpertRingConfig]):
    def refusal(self, problem: Experts, target: Target) -> str | None:
        return super().refusal(problem, target) or uneven_batches(
            problem.experts, problem.n, problem.k
        )

    def suits(self, problem: Experts, target: Target) -> bool:
        tile = self.configs(problem, target)[0].tile_tokens
        return (
            problem.k >= 512
            and problem.likely_tokens() <= MAX_TOKENS
            and keeps_up_when_crowded(problem, tile)
        )

    def configs(self, problem: Experts, target: Target) -> list[ExpertRingConfig]:
        tiles = ranked_tiles(problem, _narrow_tile(problem))
        return [_expert_ring(problem, target, tile) for tile in tiles]


class DirectRing(Ring, ExpertsKernel[DirectConfig]):
    name = "ring_direct"

    def refusal(self, problem: Experts, target: Target) -> str | None:
        if problem.tokens > MAX_DIRECT_TOKENS:
            return f"kernel 'ring_direct' expects at most {MAX_DIRECT_TOKENS} tokens"
        return super().refusal(problem, target) or RingExperts().refusal(problem, target)

    def suits(self, problem: Experts, target: Target) -> bool:
        return problem.tokens <= MAX_TOKENS and problem.k > 1024

    def configs(self, problem: Experts, target: Target) -> list[DirectConfig]:
        ring = ring_config(problem.k, target.sm_count, max_warps=max_warps(target))
        whole = DirectConfig(max(ring.warps, 4), min(ring.stages, 4), ring.workers)
        if not is_roomy(target):
            return [whole]
        ring = ring_config(problem.k, 2 * target.sm_count, max_warps=8)
        half = DirectConfig(max(ring.warps, 4), 3, ring.workers)
        # One of two small CTAs an SM streams while the other starts, or ends a panel.
        has_many_ends = problem.tokens > 2 and problem.n * problem.k < 30e6
        return [half, whole] if has_many_ends else [whole, half]


class RoutedRing(Ring, RoutedKernel[ExpertRingConfig]):
    def refusal(self, problem: Experts, target: Target) -> str | None:
        return super().refusal(problem, target) or RingExperts().refusal(problem, target)

    def suits(self, problem: Experts, target: Target) -> bool:
        return problem.k >= 512 and problem.likely_tokens() <= 8

    def configs(self, problem: Experts, target: Target) -> list[ExpertRingConfig]:
        return [_expert_ring(problem, target, _narrow_tile(problem))]


KERNELS = (RingExperts(), RoutedRing())
