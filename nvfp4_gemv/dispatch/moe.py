"""The ways to run an MoE layer, and the choice among them."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..backends.cost import microseconds
from ..backends.portable.moe import sorting_step, summing_step
from ..backends.rounding import Rounding
from ..backends.target import target_of
from ..core import routing
from ..core.activations import Activations
from ..core.operands import MoeOperands, Routed
from ..core.problems import Moe, RoutedExperts
from ..core.token_rounding import rounded_tokens
from .plans import Plan, plan, plan_layer, short_cut


class MoePlan(NamedTuple):
    first: Plan
    second: Plan | None  # None if `first` is the whole layer
    sorts: bool = False  # in a launch of its own; otherwise `first` reads the ids itself
    after_rounding: Plan | None = None  # where `first` only rounds, and then does this

    def launch(self, operands: MoeOperands) -> None:
        if self.second is None:
            return self.first.launch(operands)
        first, second, ids, weights = operands
        offsets = ids.new_empty(first.weight.info.batches, dtype=torch.int32)
        places = offsets.new_empty(ids.shape)
        first = first._replace(offsets=offsets)
        if self.after_rounding and first.epilogue.token_scales is None:
            rounded, epilogue = rounded_tokens(first)  # each token once, and not for each id
            first = first._replace(x=rounded, epilogue=epilogue)
            self.after_rounding.launch(routing.sort_tokens(first, ids, places, scaled=True))
        elif self.sorts:
            self.first.launch(routing.sort_tokens(first, ids, places, scaled=False))
        else:
            self.first.launch(Routed(first, ids, places))
        out = second.epilogue.out
        rows = out.new_empty((ids.numel(), out.shape[1]))
        epilogue = second.epilogue._replace(out=rows)
        self.second.launch(second._replace(epilogue=epilogue, offsets=offsets))
        routing.weighted_sums(rows, places, weights, out)


def plan_moe(problem: Moe, device: torch.device, kernel: str, activations: Activations) -> MoePlan:
    first, second = (
        plan_layer(part, device, kernel, activations) for part in (problem.first, problem.second)
    )
    if first.case.problem != problem.first:  # rounding needs sorted tokens
        rounds = isinstance(first.choice.kernel, Rounding)
        return MoePlan(first, second, True, plan(problem.first, device, kernel) if rounds else None)
    target = target_of(device)
    sorting = microseconds([sorting_step(problem.first)], target)
    rest = second.microseconds + microseconds([summing_step(problem.second)], target)
    ways = {MoePlan(first, second, sorts=True): sorting + first.microseconds + rest}
    if routed := short_cut(problem.first.as_kind(RoutedExperts), device, kernel):
        ways[MoePlan(routed, second)] = routed.microseconds + rest
    if whole := short_cut(problem, device, kernel):
        ways[MoePlan(whole, None)] = whole.microseconds
    return min(ways, key=ways.__getitem__)
