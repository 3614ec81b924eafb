"""Which kernel serves a mixture-of-experts layer. Only the mean number of tokens is known here."""

from __future__ import annotations

import math

from .linear import portable_tile
from .ring import max_warps, ring_config
from .target import Choice, Kernel, LinearProblem, Target, choose
from .wgmma import TILE_TOKENS, WgmmaConfig

MAX_EXPERTS = 1024  # kMaxExperts in csrc/params.h
SHORT_LAUNCH = 1 << 26  # values of the active experts


def _likely_tokens(problem: LinearProblem) -> float:
    """A count that most active experts stay under, if tokens pick theirs at random."""
    mean = problem.tokens / max(1, min(problem.tokens, problem.batches))
    return min(problem.tokens, mean + 1.5 * math.sqrt(mean))


def _ring_config(problem: LinearProblem, target: Target) -> tuple[int, ...]:
    tile_tokens = 16 if _likely_tokens(problem) > 8 else max(1, min(problem.tokens, 8))
    ring = ring_config(problem.k, target.sm_count, max_warps=max_warps(target))
    values = min(problem.tokens, problem.batches) * problem.n * problem.k
    if tile_tokens <= 8 and target.major != 12 and (values <= SHORT_LAUNCH or ring.warps <= 8):
        # Two small CTAs an SM take half the rounds, and prefetch twice the panels.
        ring = ring_config(problem.k, 2 * target.sm_count, max_warps=8)._replace(stages=3)
    return max(ring.warps, 4 if tile_tokens <= 8 else 8), ring.stages, ring.workers, tile_tokens


def _wgmma_config(problem: LinearProblem, target: Target) -> tuple[int]:
    largest = WgmmaConfig(TILE_TOKENS[-1], 1)
    return (largest.evened(math.ceil(_likely_tokens(problem))).tile_tokens,)


def _portable_config(problem: LinearProblem, target: Target) -> tuple[int]:
    return portable_tile(problem._replace(tokens=round(_likely_tokens(problem))), target)


EXPERT_KERNELS: tuple[Kernel[LinearProblem], ...] = (
    Kernel("cpu", lambda target: target.capability is None),
    Kernel(
        "ring",
        lambda target: target.major >= 9,
        k_multiple=64,
        preferred=lambda problem, target: _likely_tokens(problem) <= 16,
        configure=_ring_config,
    ),
    Kernel("wgmma", lambda target: target.major == 9, k_multiple=64, configure=_wgmma_config),
    Kernel("portable", lambda target: target.major >= 8, configure=_portable_config),
)


def choose_experts(problem: LinearProblem, target: Target, name: str = "auto") -> Choice:
    """The problem's batches are the experts, and its tokens are all of theirs together."""
    return choose(EXPERT_KERNELS, problem, target, name, problem.k)
