"""Runs a call in every configuration that `autotune` could give its kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from unittest import mock

import torch

from ..backends.target import target_of
from ..dispatch import Plan
from ..dispatch.choice import Choice, estimates

Result = TypeVar("Result")


@contextmanager
def dirty_memory() -> Iterator[None]:
    """Inside it, torch fills each new tensor, and so each workspace, with NaNs or bytes of 0xFF."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def in_each_config(call: Callable[[], Result]) -> Iterator[tuple[Choice, Result]]:
    """`call` makes one product. No other thread may make any meanwhile."""
    choices: list[Choice] = []

    def launch(plan: Plan, operands: Any) -> None:
        if not choices:
            problem, target = plan.case.problem, target_of(plan.case.device)
            choices.extend(estimates(problem, target, plan.choice.kernel.name))
        choices[0].kernel.launch(operands, choices[0].config)

    while True:
        with mock.patch.object(Plan, "launch", launch):
            result = call()
        yield choices.pop(0), result
        if not choices:
            return
