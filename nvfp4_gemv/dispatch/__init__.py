"""From a problem to a launch: the kernels' own guesses, unless `autotune` has found better."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from ..backends.target import target_of
from ..core.activations import Activations
from ..core.problems import ROUNDED_KINDS, Experts, Linear, Problem
from . import tuning
from .choice import Choice, choose, choose_if_suited, kernels

__all__ = ["Plan", "kernels", "plan", "plan_if_suited", "plan_layer"]


@dataclass(frozen=True, slots=True)
class Plan:
    """Operations keep one for each kind of call, so that choosing costs the host nothing."""

    choice: Choice
    case: tuning.Case
    is_automatic: bool

    def launch(self, operands: Any) -> None:
        choice = self.choice
        if tuning.in_use and self.is_automatic:
            choice = tuning.winner(self.case, operands) or choice
        choice.kernel.launch(operands, choice.config)


def plan(problem: Problem, device: torch.device, kernel: str) -> Plan:
    choice = choose(problem, target_of(device), kernel)
    tuning.load_from_environment()
    return Plan(choice, tuning.Case(device, problem), kernel == "auto")


def plan_if_suited(problem: Problem, device: torch.device, kernel: str) -> Plan | None:
    """For a short cut that only some kernels have. `autotune` has no reference to race it with."""
    choice = choose_if_suited(problem, target_of(device), kernel)
    return choice and Plan(choice, tuning.Case(device, problem), False)


def plan_layer(
    problem: Linear | Experts, device: torch.device, kernel: str, activations: Activations
) -> Plan:
    if activations is None:
        return plan(problem, device, kernel)
    rounded = problem.as_kind(ROUNDED_KINDS[problem.op, activations])
    if activations == "nvfp4":
        return plan(rounded, device, kernel)
    return plan_if_suited(rounded, device, kernel) or plan(problem, device, kernel)
