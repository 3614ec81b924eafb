"""From a problem to a launch: the kernels' own guesses, unless `autotune` has found better."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from ..backends.target import target_of
from ..core.problems import Problem
from . import tuning
from .choice import Choice, choose, kernels

__all__ = ["Plan", "kernels", "plan"]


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
