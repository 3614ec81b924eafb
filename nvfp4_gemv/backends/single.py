"""The kernels that take tokens one at a time (csrc/sm80/single_tokens.cuh)."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..core.formats import ceil_div
from ..core.operands import MixtureOperands
from ..core.problems import Experts, Linear, Mixture
from .kernel import Kernel
from .native import ExpertsKernel, LinearKernel, bound
from .target import Target

CHUNK_K = 1024
QUAD_K = 128
MAX_WARPS = 8
MAX_TOKENS = 1024
SET_UP_VALUES = 60e6  # as many as an H100 reads while the other kernels sort and start


def _warps(k: int) -> list[int]:
    """As many as take equal turns over the chunks, and then half of that."""
    chunks = max(1, ceil_div(k, CHUNK_K))
    turns = ceil_div(chunks, MAX_WARPS)
    return [ceil_div(chunks, turns), ceil_div(chunks, 2 * turns)]


class Single(Kernel[Any, Any, Any]):
    name = "single"
    k_multiple = 32

    def runs_on(self, target: Target) -> bool:
        return target.is_gpu

    def refusal(self, problem: Linear | Experts, target: Target) -> str | None:
        if problem.tokens > MAX_TOKENS or problem.n % 8 or problem.n * problem.k >= 1 << 32:
            return (
                f"the problem is {problem}; kernel 'single' expects at most {MAX_TOKENS} tokens, "
                "N a multiple of 8, and a matrix under 2 GiB"
            )
        return super().refusal(problem, target)


class SingleLinearConfig(NamedTuple):
    warps: int
    prefetching_ctas: int


class SingleLinear(Single, LinearKernel[SingleLinearConfig]):
    def suits(self, problem: Linear, target: Target) -> bool:
        return False

    def configs(self, problem: Linear, target: Target) -> list[SingleLinearConfig]:
        return [SingleLinearConfig(warps, 512) for warps in _warps(problem.k)]


class SingleConfig(NamedTuple):
    warps: int


class SingleExperts(Single, ExpertsKernel[SingleConfig]):
    def suits(self, problem: Experts, target: Target) -> bool:
        return False

    def configs(self, problem: Experts, target: Target) -> list[SingleConfig]:
        return [SingleConfig(warps) for warps in _warps(problem.k)]


class MixtureConfig(NamedTuple):
    first_warps: int
    second_warps: int


class SingleMixture(Single):
    op = Mixture.op

    def refusal(self, problem: Mixture, target: Target) -> str | None:  # type: ignore[override]
        return super().refusal(problem.first, target) or super().refusal(problem.second, target)

    def suits(self, problem: Mixture, target: Target) -> bool:
        """An expert is read again for each of its tokens, which the saved set-up must pay for."""
        first, second = problem.first, problem.second
        odds = min(1, first.top_k / max(1, first.experts))
        busy = first.experts * (1 - (1 - odds) ** (first.tokens // max(1, first.top_k)))
        values = first.n * first.k + second.n * second.k
        # The other kernels fall well short of a pure read where K is short.
        slowdown = 1.05 if second.k >= 512 else 1.7
        return first.tokens * values <= slowdown * busy * values + SET_UP_VALUES

    def configs(self, problem: Mixture, target: Target) -> list[MixtureConfig]:
        first, second = problem.first, problem.second
        joined_k = first.top_k * ceil_div(second.k, QUAD_K) * QUAD_K
        return [MixtureConfig(_warps(first.k)[0], _warps(joined_k)[0])]

    def launch(self, operands: MixtureOperands, config: MixtureConfig) -> None:
        (x, up, first, *_), (hidden, down, second, *_), ids, weights = operands
        bound("mixture", self.name, config)(
            *(x, ids, weights, up.codes, up.scales, first.row_scales),
            *(down.codes, down.scales, second.row_scales),
            *(hidden, second.out, first.gated, first.activation),
        )


KERNELS = (SingleLinear(), SingleExperts(), SingleMixture())
