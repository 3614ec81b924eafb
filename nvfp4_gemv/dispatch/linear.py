"""Which kernel serves 16-bit activations times NVFP4 weights, and with what configuration."""

from __future__ import annotations

import math

from ..core.formats import ceil_div
from .ring import PANEL_OCTETS, WARP_K, split_ring_config
from .target import Choice, Kernel, LinearProblem, Target, choose
from .wgmma import grouped_estimate, spreading_pays, wgmma_config

RING_TOKENS = 16


def _ring_config(problem: LinearProblem, target: Target) -> tuple[int, ...]:
    tokens, n, k, batches = problem
    octets = ceil_div(n, 8)
    # Of a panel, if a single round of panels covers the weight.
    panel_octets = (
        ceil_div(octets, target.sm_count // batches) if 0 < batches <= target.sm_count else math.inf
    )
    # Splitting K and sharing loads both cut the tokens' traffic, and sharing costs less. Splitting
    # pays where it fills the stages of a short weight, or deals the rows more evenly.
    slab_cost, max_splits = (1.5 + tokens / 8, 4) if panel_octets <= 2 else (0.5, 2)
    ring = split_ring_config(n, k, batches, target, slab_cost, max_splits)
    ring = ring._replace(warps=max(ring.warps, 4 * ceil_div(max(tokens, 1), 8)))
    slabs = ceil_div(k, ring.warps * WARP_K)
    if slabs == 0 or (ring.splits - 1) * ceil_div(slabs, ring.splits) >= slabs:
        ring = ring._replace(splits=1, workers=target.sm_count)

    token_slots = 1
    if slabs <= 2 and ring.splits == 1 and 0 < panel_octets <= 6:
        # A launch this short gains more from an early first stage, and from equal panels.
        panels = ceil_div(octets, 2 * int(panel_octets)) * 2 * batches
        ring = ring._replace(
            stages=min(ring.stages, 48 // ring.warps), workers=min(panels, ring.workers)
        )
    elif slabs > 2 * ring.splits and target.major != 12:
        # Tokens queue behind the weight's loads, so a short or wide slab asks for them early.
        token_slots += panel_octets <= (PANEL_OCTETS if tokens > 8 else 4)
    return (*ring, token_slots, tokens > 1 and target.major == 9)


def portable_tile(problem: LinearProblem, target: Target) -> tuple[int]:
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
        "wgmma_spread",
        lambda target: target.major == 9,
        k_multiple=64,
        preferred=spreading_pays,
        configure=lambda problem, target: grouped_estimate([problem], target, True)[1:],
    ),
    Kernel(
        "wgmma",
        lambda target: target.major == 9,
        k_multiple=64,
        configure=wgmma_config,
    ),
    Kernel("portable", lambda target: target.major >= 8, configure=portable_tile),
)


def choose_linear(problem: LinearProblem, target: Target, name: str = "auto") -> Choice:
    return choose(LINEAR_KERNELS, problem, target, name, problem.k, problem.tokens)
