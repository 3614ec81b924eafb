"""`gemv` and `linear` on the ring."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...core.formats import ceil_div
from ...core.problems import Gemv, Linear
from ..cost import Step, layer_bytes
from ..native import GemvKernel, LinearKernel
from ..target import Target
from .shape import (
    MAX_TOKENS,
    MAX_WARPS,
    PANEL_OCTETS,
    WARP_K,
    Ring,
    RingConfig,
    halved_ring,
    is_roomy,
    ring_step,
    uneven_batches,
    whole_ring,
)


class TokenRingConfig(NamedTuple):
    warps: int
    stages: int
    splits: int
    workers: int
    token_slots: int = 1
    share_tokens: bool = False


def _rings(problem: Linear, target: Target, most_splits: int, least_warps: int) -> list[RingConfig]:
    """With K whole, and with each split-K that gives every CTA work and every cluster one panel."""
    rings, panels = [], problem.batches * ceil_div(problem.n, 8 * PANEL_OCTETS)
    for splits in range(1, most_splits + 1):
        if splits > 1 and panels > target.clusters_of(splits):
            break
        ring = whole_ring(problem.k, target, splits)
        ring = ring._replace(warps=max(ring.warps, least_warps))
        slabs = ceil_div(problem.k, ring.warps * WARP_K)
        if (splits - 1) * ceil_div(slabs, splits) < slabs:
            rings.append(ring)
    return rings


def _step(model: str, layer: Linear, ring: RingConfig, target: Target) -> Step:
    size = layer_bytes(layer.batches * layer.tokens, layer.n, layer.k, layer.batches)
    return ring_step(model, layer, layer.batches, size, ring, target)


def _as_layer(problem: Gemv) -> Linear:
    return Linear(1, problem.m, problem.k, problem.batches, problem.blocked)


class RingGemv(Ring, GemvKernel[RingConfig]):
    k_multiple = 64

    def configs(self, problem: Gemv, target: Target) -> list[RingConfig]:
        # This kernel has the registers for one more warp, where that saves a second slab.
        widest = MAX_WARPS // 2 + (problem.k <= (MAX_WARPS // 2 + 1) * WARP_K)
        halved = [halved_ring(problem.k, target, 4, widest)] if is_roomy(target) else []
        return [*_rings(_as_layer(problem), target, 8, 1), *halved]

    def steps(self, problem: Gemv, config: RingConfig, target: Target) -> list[Step]:
        return [_step("ring.gemv", _as_layer(problem), config, target)]


def _with_queues(ring: RingConfig, problem: Linear, target: Target) -> TokenRingConfig:
    tokens, octets, batches = problem.tokens, ceil_div(problem.n, 8), problem.batches
    # Of a panel, if a single round of panels covers the weight.
    panel_octets = (
        ceil_div(octets, target.sm_count // batches) if batches <= target.sm_count else math.inf
    )
    slabs, token_slots = ceil_div(problem.k, ring.warps * WARP_K), 1
    if slabs <= 2 and ring.splits == 1 and panel_octets <= 6:
        # A launch this short gains more from an early first stage, and from equal panels.
        panels = ceil_div(octets, 2 * int(panel_octets)) * 2 * batches
        ring = ring._replace(
            stages=min(ring.stages, 48 // ring.warps), workers=min(panels, ring.workers)
        )
    elif tokens > 1 and slabs > 2 * ring.splits and is_roomy(target):
        # Tokens queue behind the weight's loads, so a short or wide slab asks for them early.
        token_slots += panel_octets <= (PANEL_OCTETS if tokens > 8 else 4)
    return TokenRingConfig(*ring, token_slots)


class RingLinear(Ring, LinearKernel[TokenRingConfig]):
    def refusal(self, problem: Linear, target: Target) -> str | None:
        if problem.tokens > MAX_TOKENS:
            return f"there are {problem.tokens} tokens; kernel 'ring' expects at most {MAX_TOKENS}"
        if problem.tokens == problem.batches == 1 and problem.n % 2 == 0:
            return None  # csrc/sm90/ring/skewed_rows.cuh takes any K
        return super().refusal(problem, target) or uneven_batches(
            problem.batches, problem.n, problem.k
        )

    def configs(self, problem: Linear, target: Target) -> list[TokenRingConfig]:
        adders = 4 * ceil_div(problem.tokens, 8)  # the warps that add up the tokens' sums
        configs = [_with_queues(x, problem, target) for x in _rings(problem, target, 4, adders)]
        # Pairs are clusters, so they need a GPU on which it is known how many fit.
        if problem.tokens > 1 and target.cluster_capacity:
            configs[0] = configs[0]._replace(share_tokens=True)
        if problem.tokens == 1 and is_roomy(target):
            halved = halved_ring(problem.k, target, stages=3)
            configs.append(TokenRingConfig(*halved._replace(warps=max(halved.warps, adders))))
        return configs

    def steps(self, problem: Linear, config: TokenRingConfig, target: Target) -> list[Step]:
        tile = 1 if problem.tokens == 1 else 8 * ceil_div(problem.tokens, 8)
        step = _step(f"ring.{tile}", problem, RingConfig(*config[:4]), target)
        unshared = step.streaming["token_of_full_slab"] * (not config.share_tokens)
        step.streaming["unshared_token_of_full_slab"] = unshared
        return [step]
