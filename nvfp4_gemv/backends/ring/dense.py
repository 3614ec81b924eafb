"""The kernels on the TMA ring (csrc/common/ring.cuh), which stream a weight past few tokens."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ..core.formats import ceil_div
from ..core.problems import Gemv, Linear
from .decoding import DecodingGemm
from .kernel import Kernel
from .native import GemvKernel, LinearKernel
from .portable_tiles import is_tiny
from .target import Target

MAX_TOKENS = 16
WARP_K = 128
MAX_WARPS = 16
STAGE_ROWS = 16
PANEL_OCTETS = 8
SPLIT_COST = 2.5
LONE_SHORT_K = 3072  # up to here, one token is faster on two CTAs an SM


class RingConfig(NamedTuple):
    warps: int
    stages: int
    splits: int
    workers: int


class TokenRingConfig(NamedTuple):
    warps: int
    stages: int
    splits: int
    workers: int
    token_slots: int = 1
    share_tokens: bool = False


def is_roomy(target: Target) -> bool:
    """Whether an SM holds the widest slabs, or two CTAs of half that."""
    return target.shared_bytes >= 200_000


def max_warps(target: Target) -> int:
    return MAX_WARPS if is_roomy(target) else MAX_WARPS // 2


def ring_config(k: int, workers: int, splits: int = 1, max_warps: int = MAX_WARPS) -> RingConfig:
    """Equal slabs, as wide as allowed, and about 60 KB of codes in flight."""
    k = max(k, 1)
    slabs = splits * ceil_div(k, splits * max_warps * WARP_K)
    warps = ceil_div(k, slabs * WARP_K)
    if k % (2 * WARP_K) == 0 or k % 64 == 32:
        warps += warps % 2  # so that scales can be copied 16 at a time
    # Wider slabs may leave the last splits with nothing.
    slabs = ceil_div(k, warps * WARP_K)
    splits = ceil_div(slabs, ceil_div(slabs, splits))
    return RingConfig(warps, min(8, round(60 / warps)), splits, workers)


def split_ring_config(
    rows: int,
    k: int,
    batches: int,
    target: Target,
    slab_cost: float,
    max_splits: int = 8,
    split_cost: float = SPLIT_COST,
) -> RingConfig:
    """The ring that finishes first, splitting K where rows are too few to fill the SMs.

    Costs count the time of one octet of a full slab. `slab_cost` is that of the other operand.
    """
    whole = ring_config(k, target.sm_count, 1, max_warps(target))
    if rows * batches == 0:
        return whole

    def cost(config: RingConfig) -> float:
        octets = ceil_div(ceil_div(rows, 8), max(1, config.workers // batches))
        if config.splits > 1 and (octets > PANEL_OCTETS or batches > config.workers):
            return math.inf
        slabs = ceil_div(k, config.splits * config.warps * WARP_K)
        work = slabs * config.warps / MAX_WARPS * (max(octets, 2) + slab_cost)
        return work * ceil_div(batches, config.workers) + split_cost * (config.splits > 1)

    capacities = enumerate(target.cluster_capacity[1:max_splits], start=2)
    split = (
        ring_config(k, capacity, splits, max_warps(target))
        for splits, capacity in capacities
        if capacity
    )
    return min((whole, *(config for config in split if config.splits > 1)), key=cost)


def _halved_ring(k: int, target: Target, stages: int) -> RingConfig:
    """Two small CTAs an SM, of which one streams while the other starts or ends."""
    return ring_config(k, 2 * target.sm_count, max_warps=MAX_WARPS // 2)._replace(stages=stages)


def _is_tall(rows: int, target: Target) -> bool:
    """Whether two CTAs an SM would each have more than a stage of rows."""
    return is_roomy(target) and rows >= 3 * STAGE_ROWS * target.sm_count


def _plain_rings(k: int, target: Target) -> list[RingConfig]:
    """Rivals for `autotune`: K whole, and split in two and in four."""
    splits = (1, 2, 4) if target.clusters else (1,)
    return [ring_config(k, max(1, target.sm_count // x), x, max_warps(target)) for x in splits]


def _vector_rings(k: int, target: Target) -> list[RingConfig]:
    """Rivals for one vector, whose kernels have the registers for two CTAs an SM."""
    halved = [_halved_ring(k, target, stages=4)] if is_roomy(target) else []
    return [*_plain_rings(k, target), *halved]


class Ring(Kernel[Any, Any, Any]):
    name = "ring"
    k_multiple = 32

    def runs_on(self, target: Target) -> bool:
        return target.tma


class RingGemv(Ring, GemvKernel[RingConfig]):
    k_multiple = 64

    def suits(self, problem: Gemv, target: Target) -> bool:
        # A panel never mixes batches, and the ring's set-up needs some work to pay for it. Up to
        # two rows an SM, the portable kernel reaches every SM, which clusters cannot. Where e2m1
        # converts in hardware, public records have plain loads ahead of TMA.
        enough_rows = problem.m >= 16 and problem.m * problem.batches > 2 * target.sm_count
        return problem.k >= 768 and enough_rows and not target.fp4_tensor_cores

    def configs(self, problem: Gemv, target: Target) -> list[RingConfig]:
        m, k, batches = problem.m, problem.k, problem.batches
        halved = _halved_ring(k, target, stages=4)
        if k <= 9 * WARP_K and is_roomy(target):
            # Short rows make few warps, and a second CTA hides their latency.
            best = ring_config(k, 2 * target.sm_count)._replace(stages=4)
        elif _is_tall(m * batches, target) and halved.warps == MAX_WARPS // 2 and k < 8192:
            best = halved
        else:
            best = split_ring_config(m, k, batches, target, slab_cost=2)
        return [best, *_vector_rings(k, target)]


def _for_tokens(ring: RingConfig, problem: Linear, target: Target) -> RingConfig:
    """With the warps that add up the tokens' sums, which may leave a split with no work."""
    ring = ring._replace(warps=max(ring.warps, 4 * ceil_div(max(problem.tokens, 1), 8)))
    slabs = ceil_div(problem.k, ring.warps * WARP_K)
    if slabs == 0 or (ring.splits - 1) * ceil_div(slabs, ring.splits) >= slabs:
        return ring._replace(splits=1, workers=target.sm_count)
    return ring


def _divided_for_tokens(problem: Linear, target: Target, is_short: bool) -> RingConfig:
    """Splitting K and sharing loads both cut the tokens' traffic, and sharing costs less.

    Splitting pays where it fills the stages of a short weight, or deals the rows more evenly.
    """
    tokens, n, k, batches = problem.tokens, problem.n, problem.k, problem.batches
    slab_cost, max_splits = (1.5 + tokens / 8, 4) if is_short else (0.5, 2)
    if tokens != 1:
        return split_ring_config(n, k, batches, target, slab_cost, max_splits)
    if k <= LONE_SHORT_K and _is_tall(n * batches, target):
        return _halved_ring(k, target, stages=3)
    return split_ring_config(n, k, batches, target, 1, max_splits, split_cost=3.5)


def _best_token_ring(problem: Linear, target: Target) -> TokenRingConfig:
    tokens, octets, batches = problem.tokens, ceil_div(problem.n, 8), problem.batches
    # Of a panel, if a single round of panels covers the weight.
    panel_octets = (
        ceil_div(octets, target.sm_count // batches) if 0 < batches <= target.sm_count else math.inf
    )
    ring = _for_tokens(_divided_for_tokens(problem, target, panel_octets <= 2), problem, target)
    slabs = ceil_div(problem.k, ring.warps * WARP_K)
    has_whole_sms = ring.splits == 1 and ring.workers <= target.sm_count

    token_slots = 1
    if slabs <= 2 and has_whole_sms and 0 < panel_octets <= 6:
        # A launch this short gains more from an early first stage, and from equal panels.
        panels = ceil_div(octets, 2 * int(panel_octets)) * 2 * batches
        ring = ring._replace(
            stages=min(ring.stages, 48 // ring.warps), workers=min(panels, ring.workers)
        )
    elif tokens > 1 and slabs > 2 * ring.splits and is_roomy(target):
        # Tokens queue behind the weight's loads, so a short or wide slab asks for them early.
        token_slots += panel_octets <= (PANEL_OCTETS if tokens > 8 else 4)
    # Pairs are clusters, so they are a guess only where it is known how many fit.
    return TokenRingConfig(*ring, token_slots, tokens > 1 and bool(target.cluster_capacity))


def uneven_batches(batches: int, n: int, k: int) -> str | None:
    if batches > 1 and k % 64 and n % 8:
        return f"N is {n} and K is {k}; kernel 'ring' expects a multiple of 8, or of 64 for K"
    return None


class RingLinear(Ring, LinearKernel[TokenRingConfig]):
    def refusal(self, problem: Linear, target: Target) -> str | None:
        if problem.tokens > MAX_TOKENS:
            return f"there are {problem.tokens} tokens; kernel 'ring' expects at most {MAX_TOKENS}"
        if problem.tokens == problem.batches == 1 and problem.n % 2 == 0:
            return None  # csrc/sm90/skewed_rows.cuh takes any K
        return super().refusal(problem, target) or uneven_batches(
            problem.batches, problem.n, problem.k
        )

    def suits(self, problem: Linear, target: Target) -> bool:
        n, k = problem.n * problem.batches, problem.k
        if problem.tokens <= 8:
            return k > 512
        # A second octet of tokens costs the ring most where rows are short, or few for each SM.
        is_small = k <= 1024 or k / 4 <= n < 26 * target.sm_count
        return not is_tiny(problem, target) and not (is_small and target.wgmma)

    def configs(self, problem: Linear, target: Target) -> list[TokenRingConfig]:
        best = _best_token_ring(problem, target)
        if problem.tokens == 1:
            firsts, rings = [best], _vector_rings(problem.k, target)
        else:
            firsts = [best, best._replace(share_tokens=not best.share_tokens)]
            rings = _plain_rings(problem.k, target)
        return [*firsts, *(TokenRingConfig(*_for_tokens(x, problem, target)) for x in rings)]


KERNELS = (RingGemv(), RingLinear(), DecodingGemm(RingLinear()))
