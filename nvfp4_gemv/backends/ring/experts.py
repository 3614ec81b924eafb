"""The ring's kernels for experts, each of which has few tokens."""

from __future__ import annotations

import math
from typing import NamedTuple

from ...core.formats import ceil_div
from ...core.problems import Experts, Linear
from .. import expert_load
from ..cost import Step
from ..native import ExpertsKernel, RoutedKernel
from ..target import Target
from .shape import (
    MAX_TOKENS,
    Ring,
    RingConfig,
    halved_ring,
    is_roomy,
    ring_step,
    uneven_batches,
    whole_ring,
)

RUN_TOKENS = 32  # kRunTokens in csrc/sm90/ring/direct.cu
MAX_DIRECT_TOKENS = RUN_TOKENS * 65535


class ExpertRingConfig(NamedTuple):
    warps: int
    stages: int
    workers: int
    tile_tokens: int


class DirectConfig(NamedTuple):
    warps: int
    stages: int
    workers: int


def _small_tiles(problem: Experts, target: Target, halved_stages: int) -> list[ExpertRingConfig]:
    """Of up to eight tokens, whose kernels have the registers for two CTAs an SM."""
    rings, tile = [whole_ring(problem.k, target)], min(problem.tokens // max(1, problem.top_k), 8)
    if is_roomy(target):
        rings.append(halved_ring(problem.k, target, halved_stages))
    return [ExpertRingConfig(max(x.warps, 4), x.stages, x.workers, tile) for x in rings]


def _step(model: str, problem: Experts, config: ExpertRingConfig, target: Target) -> Step:
    pieces = expert_load.pieces(problem, config.tile_tokens).mean
    piece = Linear(round(problem.tokens / pieces), problem.n, problem.k, 1, problem.blocked)
    ring = RingConfig(config.warps, config.stages, 1, config.workers)
    step = ring_step(model, piece, pieces, expert_load.expert_bytes(problem), ring, target)
    step.serial.update(expert_load.table_terms(problem))
    return step


class RingOfExperts(Ring):
    def refusal(self, problem: Experts, target: Target) -> str | None:
        return super().refusal(problem, target) or uneven_batches(
            problem.experts, problem.n, problem.k
        )

    def configs(self, problem: Experts, target: Target) -> list[ExpertRingConfig]:
        return _small_tiles(problem, target, 3 if problem.tokens <= 16 else 4)


class RingExperts(RingOfExperts, ExpertsKernel[ExpertRingConfig]):
    def configs(self, problem: Experts, target: Target) -> list[ExpertRingConfig]:
        warps, stages, _, workers = whole_ring(problem.k, target)
        large = ExpertRingConfig(max(warps, 8), stages, workers, MAX_TOKENS)
        return [*super().configs(problem, target), large]

    def steps(self, problem: Experts, config: ExpertRingConfig, target: Target) -> list[Step]:
        model = f"ring.experts.{8 * ceil_div(config.tile_tokens, 8)}"
        return [_step(model, problem, config, target)]


class RoutedRing(RingOfExperts, RoutedKernel[ExpertRingConfig]):
    def steps(self, problem: Experts, config: ExpertRingConfig, target: Target) -> list[Step]:
        return [_step("ring.routed", problem, config, target)]


class DirectRing(RingOfExperts, ExpertsKernel[DirectConfig]):
    name = "ring_direct"

    def refusal(self, problem: Experts, target: Target) -> str | None:
        if problem.tokens > MAX_DIRECT_TOKENS:
            return f"kernel 'ring_direct' expects at most {MAX_DIRECT_TOKENS} tokens"
        return super().refusal(problem, target)

    def configs(self, problem: Experts, target: Target) -> list[DirectConfig]:  # type: ignore[override]
        rings = _small_tiles(problem, target, 3)
        return [DirectConfig(x.warps, min(x.stages, 4), x.workers) for x in rings]

    def steps(self, problem: Experts, config: DirectConfig, target: Target) -> list[Step]:
        """Each run of tokens gets as many CTAs, so a full one is the last to end."""
        starts, runs = expert_load.busy_experts(problem), ceil_div(problem.tokens, RUN_TOKENS)
        # A pool also starts at every eighth token.
        pools = starts + (ceil_div(problem.tokens, 8) - 1) * (1 - starts / problem.tokens)
        tokens = problem.tokens / pools
        piece = Linear(round(tokens), problem.n, problem.k, 1, problem.blocked)
        run_pools = min(problem.tokens, RUN_TOKENS) / tokens
        pool_ctas = int(max(config.workers // runs, RUN_TOKENS) / run_pools + 1e-6)
        pieces = runs * run_pools
        ring = RingConfig(config.warps, config.stages, 1, config.workers)
        step = ring_step(
            "ring.direct", piece, pieces, expert_load.expert_bytes(problem), ring, target
        )
        stages = step.streaming["stage"]
        step.streaming["stage_past_32_tokens"] = stages * (runs > 1)
        # A lone token takes the ring's lighter way, but the slowest pool ends the launch.
        has_several = 1 - math.exp(min(0, pools - problem.tokens))
        step.streaming["stage_with_several_tokens"] = stages * has_several
        # Runs and pools take whole CTAs.
        slowest = stages * max(0, config.workers / (pieces * pool_ctas) - 1)
        step.streaming["stage_of_pool_with_fewer_ctas"] = slowest
        step.serial.update(expert_load.table_terms(problem))
        return [step]
