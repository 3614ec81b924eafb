"""From a problem to a launch: the least estimate, unless `autotune` has found better."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from ..backends.target import target_of
from ..core.activations import Activations
from ..core.problems import ROUNDED_KINDS, Experts, Linear, Problem
from . import tuning
from .choice import Choice, least_estimate, takes

FP8_WORTHWHILE = 0.95  # of the exact time; accuracy is not given up for less


@dataclass(frozen=True, slots=True)
class Plan:
    """Operations keep one for each kind of call, so that choosing costs the host nothing."""

    choice: Choice
    case: tuning.Case
    is_automatic: bool
    microseconds: float  # as estimated

    def launch(self, operands: Any) -> None:
        choice = self.choice
        if tuning.in_use and self.is_automatic:
            choice = tuning.winner(self.case, operands) or choice
        choice.kernel.launch(operands, choice.config)


def plan(problem: Problem, device: torch.device, kernel: str) -> Plan:
    choice, microseconds = least_estimate(problem, target_of(device), kernel)
    tuning.load_from_environment()
    return Plan(choice, tuning.Case(device, problem), kernel == "auto", microseconds)


def short_cut(problem: Problem, device: torch.device, kernel: str) -> Plan | None:
    """For a problem that only some kernels take. `autotune` has no reference to race them with."""
    if not takes(kernel, problem, target_of(device)):
        return None
    return replace(plan(problem, device, kernel), is_automatic=False)


def plan_layer(
    problem: Linear | Experts, device: torch.device, kernel: str, activations: Activations
) -> Plan:
    if activations is None:
        return plan(problem, device, kernel)
    rounded = problem.as_kind(ROUNDED_KINDS[problem.op, activations])
    if activations == "nvfp4":
        return plan(rounded, device, kernel)
    exact, fp8 = plan(problem, device, kernel), short_cut(rounded, device, kernel)
    pays = fp8 and (kernel != "auto" or fp8.microseconds < FP8_WORTHWHILE * exact.microseconds)
    return fp8 if fp8 and pays else exact
