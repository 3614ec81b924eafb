"""Which kernel serves a product of two NVFP4 matrices, or a list of them."""

from __future__ import annotations

import math
from typing import NamedTuple

from ..core.formats import ceil_div
from .linear import LINEAR_KERNELS, portable_tile
from .target import Choice, Kernel, LinearProblem, Target, choose, cutlass_rows
from .wgmma import grouped_estimate

MAX_GROUPS = 16  # a launch; kMaxGroups in csrc/params.h


class GroupedProblem(NamedTuple):
    groups: tuple[LinearProblem, ...]
    cutlass_ready: bool  # no group needs a copy for CUTLASS, which would be a launch of its own


def as_linear(m: int, n: int, k: int, batches: int) -> LinearProblem:
    """The smaller operand is decoded, and plays the tokens."""
    return LinearProblem(min(m, n), max(m, n), k, batches)


def _fills_two_sms(problem: LinearProblem) -> bool:
    return problem.tokens > 128


GEMM_KERNELS: tuple[Kernel[LinearProblem], ...] = (
    *cutlass_rows(lambda problem: True, _fills_two_sms),
    *LINEAR_KERNELS,
)


def _portable_config(problem: GroupedProblem, target: Target) -> tuple[int]:
    tokens = ceil_div(sum(group.tokens for group in problem.groups), max(1, len(problem.groups)))
    rows = sum(group.n * group.batches for group in problem.groups)
    return portable_tile(LinearProblem(tokens, rows, 0), target)


GROUPED_GEMM_KERNELS: tuple[Kernel[GroupedProblem], ...] = (
    Kernel("cpu", lambda target: target.capability is None),
    *cutlass_rows(
        lambda problem: problem.cutlass_ready,
        lambda problem: all(map(_fills_two_sms, problem.groups)),
    ),
    Kernel(
        "wgmma_spread",
        lambda target: target.major == 9,
        k_multiple=64,
        preferred=lambda problem, target: (
            grouped_estimate(problem.groups, target, True)
            < grouped_estimate(problem.groups, target, False)
        ),
        configure=lambda problem, target: grouped_estimate(problem.groups, target, True)[1:],
    ),
    Kernel(
        "wgmma",
        lambda target: target.major == 9,
        k_multiple=64,
        configure=lambda problem, target: grouped_estimate(problem.groups, target, False)[1:],
    ),
    Kernel("portable", lambda target: target.major >= 8, configure=_portable_config),
)


def choose_gemm(problem: LinearProblem, target: Target, name: str = "auto") -> Choice:
    return choose(GEMM_KERNELS, problem, target, name, problem.k, problem.tokens)


def choose_grouped_gemm(problem: GroupedProblem, target: Target, name: str = "auto") -> Choice:
    k = math.gcd(*(group.k for group in problem.groups))
    return choose(GROUPED_GEMM_KERNELS, problem, target, name, k)
