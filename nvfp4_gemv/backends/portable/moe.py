"""All of `moe` in two launches, for few tokens (csrc/sm80/moe/few_tokens.cu)."""

from __future__ import annotations

from typing import NamedTuple

from ...core.formats import ceil_div
from ...core.problems import MAX_ROUTED_PAIRS, Experts, Moe
from .. import expert_load
from ..cost import WEIGHT_BYTES, Step, pass_over
from ..native import MoeKernel
from ..target import Target
from .base import Portable

CTA_ROWS = 8
CHUNK_K = 1024
QUAD_K = 128
MAX_WARPS = 8
FEW_TOKENS = 4  # up to here, an SM holds two of the widest CTAs, and then three
SM_WARPS = 2 * MAX_WARPS
MAX_FIRST_WARPS = 5  # larger CTAs leave more of those unused


class MoeConfig(NamedTuple):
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


def sorting_step(first: Experts) -> Step:
    """core/routing.py's `sort_tokens`, ahead of that product."""
    return pass_over("moe.sort", 2 * first.tokens * first.k)


def summing_step(second: Experts) -> Step:
    """Its `weighted_sums`, after that one."""
    return pass_over("moe.sums", 2 * second.tokens * second.n)


class PortableMoe(Portable, MoeKernel[MoeConfig]):
    def refusal(self, problem: Moe, target: Target) -> str | None:
        first, second = problem.first, problem.second
        fits = first.k % 32 == 0 and all(x.n * x.k < 1 << 31 for x in (first, second))
        if fits and first.tokens <= MAX_ROUTED_PAIRS:
            return None
        return f"{problem} is for the kernels of grouped_linear"

    def configs(self, problem: Moe, target: Target) -> list[MoeConfig]:
        first, second = problem.first, problem.second
        joined_k = first.top_k * ceil_div(second.k, QUAD_K) * QUAD_K
        if problem.tokens > FEW_TOKENS:
            up, down = (ceil_div(_even_warps(k, MAX_WARPS), 2) for k in (first.k, joined_k))
            return [MoeConfig(up, down, 3)]
        second_warps = _second_warps(joined_k, problem.tokens * second.n // CTA_ROWS, target)
        return [MoeConfig(_even_warps(first.k, MAX_FIRST_WARPS), second_warps, 2)]

    def steps(self, problem: Moe, config: MoeConfig, target: Target) -> list[Step]:
        """It reads an expert again for each of its tokens, from L2 if the experts fit there."""
        first, second = problem.first, problem.second
        values, busy = first.n * first.k + second.n * second.k, expert_load.busy_experts(first)
        joined_k = first.top_k * ceil_div(second.k, QUAD_K) * QUAD_K
        first_ctas = first.tokens * first.n / (CTA_ROWS * target.sm_count)
        second_ctas = problem.tokens * second.n / (CTA_ROWS * target.sm_count)
        again = WEIGHT_BYTES * values * max(0, first.tokens - busy) / target.memory_rate
        streaming = {
            "first_chunk": first_ctas * _chunks(first.k),
            "second_chunk": second_ctas * _chunks(joined_k),
            "second_chunk_with_odd_k": second_ctas * _chunks(joined_k) * (second.k % 32 > 0),
            "microsecond_of_reading_again": again,
            "chunk_with_odd_scales": second_ctas * _chunks(joined_k) * (second.k % 256 > 0),
            "cta": first_ctas + second_ctas,
        }
        serial = {"launch": 1.0, "chunk_of_second_warp": _chunks(joined_k) / config.second_warps}
        model = f"portable.moe.{config.widest_ctas}"
        return [Step(model, WEIGHT_BYTES * values * busy, streaming, serial)]
