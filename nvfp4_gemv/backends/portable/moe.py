"""All of `moe` in two launches, for few tokens (csrc/sm80/mixture_portable.cu)."""

from __future__ import annotations

from typing import NamedTuple

from ..core.formats import ceil_div
from ..core.operands import MixtureOperands
from ..core.problems import MAX_ROUTED_PAIRS, Mixture
from .native import bound
from .portable import Portable
from .target import Target

CTA_ROWS = 8
CHUNK_K = 1024
QUAD_K = 128
MAX_WARPS = 8
FEW_TOKENS = 4  # up to here, an SM holds two of the widest CTAs, and then three
SM_WARPS = 2 * MAX_WARPS
MAX_FIRST_WARPS = 5  # larger CTAs leave more of those unused
SET_UP_VALUES = 60e6  # as many as an H100 reads while the other kernels sort and start


class MixtureConfig(NamedTuple):
    first_warps: int
    second_warps: int
    widest_ctas: int


def _chunks(k: int) -> int:
    return max(1, ceil_div(k, CHUNK_K))


def _even_warps(k: int, most: int) -> int:
    """They take equal turns over the chunks."""
    return ceil_div(_chunks(k), ceil_div(_chunks(k), most))


def _second_warps(k: int, ctas: int, target: Target) -> int:
    """Only CTAs that all start at once load their weights ahead of the wait."""
    fitting = SM_WARPS // max(1, ceil_div(ctas, target.sm_count))
    warps = fitting if fitting > 1 else min(max(_chunks(k) // 4, 2), 4)
    return min(_chunks(k), MAX_WARPS, warps)


def _is_faster(problem: Mixture, target: Target) -> bool:
    """It reads an expert again for each of its tokens, which the saved set-up has to pay for."""
    first, second = problem.first, problem.second
    values = first.n * first.k + second.n * second.k
    # The other kernels fall well short of a pure read where K is short.
    slowdown = 1.05 if second.k >= 512 else 1.3 if target.wgmma else 1.7
    return first.tokens * values <= slowdown * first.likely_busy() * values + SET_UP_VALUES


class PortableMixture(Portable):
    op = Mixture.op

    def refusal(self, problem: Mixture, target: Target) -> str | None:
        fits = all(x.k % 32 == 0 and x.n * x.k < 1 << 31 for x in (problem.first, problem.second))
        if fits and problem.first.tokens <= MAX_ROUTED_PAIRS and _is_faster(problem, target):
            return None
        return f"{problem} is for the kernels of grouped_linear"

    def configs(self, problem: Mixture, target: Target) -> list[MixtureConfig]:
        first, second = problem.first, problem.second
        joined_k = first.top_k * ceil_div(second.k, QUAD_K) * QUAD_K
        if problem.tokens > FEW_TOKENS:
            up, down = (ceil_div(_even_warps(k, MAX_WARPS), 2) for k in (first.k, joined_k))
            return [MixtureConfig(up, down, 3)]
        second_warps = _second_warps(joined_k, problem.tokens * second.n // CTA_ROWS, target)
        return [MixtureConfig(_even_warps(first.k, MAX_FIRST_WARPS), second_warps, 2)]

    def launch(self, operands: MixtureOperands, config: MixtureConfig) -> None:
        (x, up, first, *_), (_, down, second, *_), ids, weights = operands
        bound("mixture", self.name, config)(
            *(x, ids, weights, up.codes, up.scales, down.codes, down.scales),
            *(*second.only("out", "row_scales", "bias"), *first),
        )


KERNELS = (PortableMixture(),)
