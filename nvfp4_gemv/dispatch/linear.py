"""Which kernel serves 16-bit activations times NVFP4 weights, and with what configuration."""

from __future__ import annotations

from typing import NamedTuple

from ..formats import ceil_div
from .ring import WARP_K, split_ring_config
from .target import Choice, Kernel, Target, choose
from .wgmma import wgmma_config

RING_TOKENS = 16


class LinearProblem(NamedTuple):
    tokens: int
    n: int
    k: int
    batches: int = 1


def _ring_config(problem: LinearProblem, target: Target) -> tuple[int, ...]:
    tokens, n, k, batches = problem
    rows_per_sm = ceil_div(n * batches, target.sm_count)
    # Splitting K and sharing loads both halve the tokens' traffic. Sharing costs less, unless it
    # leaves a slab too short to hide the next one's load.
    max_splits = 4 if rows_per_sm <= 16 or tokens > 8 else 1
    ring = split_ring_config(n, k, batches, target, 1.5 + tokens / 8, max_splits)
    ring = ring._replace(warps=max(ring.warps, 4 * ceil_div(max(tokens, 1), 8)))
    if ring.splits > ceil_div(k, ring.warps * WARP_K):
        ring = ring._replace(splits=1, workers=target.sm_count)
    token_slots = 2 if tokens <= 8 and rows_per_sm <= 32 and k > 2 * ring.warps * WARP_K else 1
    return (*ring, token_slots, tokens > 1 and target.major == 9)


def _portable_config(problem: LinearProblem, target: Target) -> tuple[int]:
    """The largest tile that the tokens need, unless a smaller one would use more of the SMs."""
    for tile_tokens, tile_rows in ((64, 128), (32, 64)):
        tiles = ceil_div(problem.tokens, tile_tokens) * ceil_div(problem.n, tile_rows)
        if problem.tokens > tile_tokens // 2 and 2 * tiles * problem.batches > target.sm_count:
            return (tile_tokens,)
    return (16 if problem.tokens > 8 else 8,)


LINEAR_KERNELS: tuple[Kernel[LinearProblem], ...] = (
    Kernel("cpu", lambda target: target.capability is None),
    Kernel(
        "ring",
        lambda target: target.major >= 9,
        k_multiple=64,
        max_tokens=RING_TOKENS,
        configure=_ring_config,
    ),
    Kernel(
        "wgmma",
        lambda target: target.major == 9,
        k_multiple=64,
        configure=lambda problem, target: wgmma_config(*problem, target),
    ),
    Kernel("portable", lambda target: target.major >= 8, configure=_portable_config),
)


def choose_linear(problem: LinearProblem, target: Target, name: str = "auto") -> Choice:
    return choose(LINEAR_KERNELS, problem, target, name, problem.k, problem.tokens)
