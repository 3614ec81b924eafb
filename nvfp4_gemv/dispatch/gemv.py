"""Which kernel serves a GEMV, and with what configuration."""

from __future__ import annotations

from typing import NamedTuple

from ..core.formats import ceil_div
from .ring import WARP_K, RingConfig, ring_config, split_ring_config
from .target import Choice, Kernel, Target, choose, cutlass_rows


class GemvProblem(NamedTuple):
    m: int
    k: int
    batches: int
    blocked: bool  # both operands' scales


class PortableConfig(NamedTuple):
    threads: int
    lanes_per_row: int
    rows_per_lane: int
    tiles_per_cta: int
    stage_vector: bool


def portable_config(problem: GemvProblem, target: Target) -> PortableConfig:
    chunks = max(1, problem.k // (16 if problem.k % 32 else 32))
    rows = problem.m * problem.batches
    if problem.k < 512 and problem.m >= 512:
        # Rows this short leave a lane too little work to pay for decoding the vector.
        return PortableConfig(256, min(4, _power_of_two_below(chunks)), 2, 4, True)
    # About four steps along K for each lane.
    lanes = _power_of_two_below(max(chunks // 4, min(chunks, 4)))
    rows_per_sm = ceil_div(rows, target.sm_count)
    if rows_per_sm <= 4:
        return _whole_groups(min(lanes, 512), max(2, rows_per_sm))
    if rows_per_sm <= 8:
        return _whole_groups(min(lanes, 256), ceil_div(rows_per_sm, 2))
    return _whole_groups(min(lanes, 128), 3 if rows_per_sm <= 12 else 4)


def _power_of_two_below(value: int) -> int:
    return 1 << (value.bit_length() - 1)


def _whole_groups(lanes: int, rows_per_lane: int) -> PortableConfig:
    return PortableConfig(max(lanes, 128), lanes, rows_per_lane, 1, False)


def _suits_cutlass(problem: GemvProblem) -> bool:
    return problem.blocked and problem.k % 64 == 0


def _suits_two_sms(problem: GemvProblem) -> bool:
    # A pair of SMs shares the padded B, but an odd number of row tiles leaves one of them idle.
    return ceil_div(problem.m, 128) % 2 == 0


def _suits_ring(problem: GemvProblem, target: Target) -> bool:
    # A panel never mixes batches, and the ring's set-up needs some work to pay for it. Up to two
    # rows an SM, the portable kernel reaches every SM, which clusters cannot.
    enough_rows = problem.m >= 16 and problem.m * problem.batches > 2 * target.sm_count
    return target.major == 9 and problem.k >= 768 and enough_rows


def _ring_config(problem: GemvProblem, target: Target) -> RingConfig:
    if problem.k <= 9 * WARP_K and target.major != 12:
        # Short rows make few warps, and a second CTA hides their latency.
        return ring_config(problem.k, 2 * target.sm_count)._replace(stages=4)
    return split_ring_config(problem.m, problem.k, problem.batches, target, slab_cost=2)


GEMV_KERNELS: tuple[Kernel[GemvProblem], ...] = (
    Kernel("cpu", lambda target: target.capability is None),
    *cutlass_rows(_suits_cutlass, _suits_two_sms),
    Kernel(
        "ring",
        lambda target: target.major >= 9,
        k_multiple=64,
        preferred=_suits_ring,
        configure=_ring_config,
    ),
    Kernel("portable", lambda target: target.major >= 8, configure=portable_config),
)


def choose_gemv(problem: GemvProblem, target: Target, name: str = "auto") -> Choice:
    return choose(GEMV_KERNELS, problem, target, name, problem.k)
