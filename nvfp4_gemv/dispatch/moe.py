"""The ways to run an MoE layer, and the choice among them."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..backends.cost import microseconds
from ..backends.portable.moe import sorting_step, summing_step
from ..backends.rounding import Rounding
from ..backends.target import Target, target_of
from ..core import routing
from ..core.activations import Activations
from ..core.epilogue import Epilogue
from ..core.operands import Layer, LayerInMoe, MoeOperands, Routed
from ..core.problems import MAX_ROUTED_PAIRS, Fp8Moe, Moe, RoutedExperts
from ..core.token_rounding import rounded_tokens
from .plans import FP8_WORTHWHILE, Plan, plan, plan_layer, short_cut

# Of the whole layer's time. A long sort does not shrink with ids of -1, which the host cannot see.
SORTING_WORTHWHILE = 0.94


class MoePlan(NamedTuple):
    first: Plan
    second: Plan | None  # None if `first` is the whole layer
    sorts: bool = False  # in a launch of its own; otherwise `first` reads the ids itself
    after_rounding: Plan | None = None  # where `first` only rounds, and then does this

    def launch(self, operands: MoeOperands) -> None:
        if self.second is None:
            return self.first.launch(operands)
        x, up, down, up_epilogue, down_epilogue, ids, weights = operands
        offsets = ids.new_empty(up.info.batches, dtype=torch.int32)
        places, hidden = offsets.new_empty(ids.shape), x.new_empty((ids.numel(), down.info.k))
        first: Layer = LayerInMoe(x, up, Epilogue(hidden, *up_epilogue[1:]), False, offsets)
        if self.after_rounding and first.epilogue.token_scales is None:
            rounded, epilogue = rounded_tokens(first)  # each token once, and not for each id
            first = first._replace(x=rounded, epilogue=epilogue)
            self.after_rounding.launch(routing.sort_tokens(first, ids, places, scaled=True))
        elif self.sorts:
            self.first.launch(routing.sort_tokens(first, ids, places, scaled=False))
        else:
            self.first.launch(Routed(first, ids, places))
        rows = x.new_empty((ids.numel(), down.info.rows))
        self.second.launch(
            LayerInMoe(hidden, down, Epilogue(rows, *down_epilogue[1:]), False, offsets)
        )
        routing.weighted_sums(rows, places, weights, down_epilogue.out)


class _Way(NamedTuple):
    microseconds: float
    plan: MoePlan


def _in_parts(problem: Moe, first: Plan, second: Plan, sorts: bool, target: Target) -> _Way:
    passes = [summing_step(problem.second), *[sorting_step(problem.first)] * sorts]
    time = first.microseconds + second.microseconds + microseconds(passes, target)
    return _Way(time, MoePlan(first, second, sorts))


def _whole(problem: Moe, device: torch.device, kernel: str) -> list[_Way]:
    whole = short_cut(problem, device, kernel)
    return [_Way(whole.microseconds, MoePlan(whole, None))] if whole else []


def _fastest(ways: list[_Way], sorting_share: float = 1) -> _Way:
    return min(ways, key=lambda way: way.microseconds / (sorting_share if way.plan.sorts else 1))


def plan_moe(problem: Moe, device: torch.device, kernel: str, activations: Activations) -> MoePlan:
    target, parts = target_of(device), (problem.first, problem.second)
    rounded = [plan_layer(part, device, kernel, activations) for part in parts if activations]
    if activations == "nvfp4":  # rounding needs sorted tokens
        rounds = isinstance(rounded[0].choice.kernel, Rounding)
        after_rounding = plan(problem.first, device, kernel) if rounds else None
        return MoePlan(rounded[0], rounded[1], True, after_rounding)
    first, second = (plan(part, device, kernel) for part in parts)
    if rounded and kernel != "auto" and rounded != [first, second]:  # it rounds wherever it can
        return MoePlan(rounded[0], rounded[1], True)
    ways = [_in_parts(problem, first, second, True, target), *_whole(problem, device, kernel)]
    if routed := short_cut(problem.first.as_kind(RoutedExperts), device, kernel):
        ways.append(_in_parts(problem, routed, second, False, target))
    exact = _fastest(ways, SORTING_WORTHWHILE if problem.first.tokens > MAX_ROUTED_PAIRS else 1)
    if activations is None:
        return exact.plan
    ways = _whole(problem.as_kind(Fp8Moe), device, kernel)
    fp8 = _fastest([*ways, _in_parts(problem, rounded[0], rounded[1], True, target)])
    return (fp8 if fp8.microseconds < FP8_WORTHWHILE * exact.microseconds else exact).plan
