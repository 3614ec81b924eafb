"""Runs a call in every configuration that `autotune` could give its kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from unittest import mock

import torch

from .._native import ARCHITECTURES, ops
from ..backends.native import launch_moe
from ..backends.target import target_of
from ..core import repeat
from ..dispatch import MoePlan, Plan
from ..dispatch.choice import Choice, candidates

Result = TypeVar("Result")


@contextmanager
def dirty_memory() -> Iterator[None]:
    """Inside it, each new tensor and each workspace is filled with NaNs or bytes of 0xFF."""
    was_on = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    were_dirty = ARCHITECTURES and ops.swap_dirty_workspaces(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=True)
        if ARCHITECTURES:
            ops.swap_dirty_workspaces(were_dirty)


@contextmanager
def as_whole_layer(name: str, config: tuple[int, ...]) -> Iterator[None]:
    """Inside it, `moe` is one launch of that kernel of csrc, whatever the estimates are."""
    launch = dirty_memory()(lambda _, operands: launch_moe(name, operands, config))
    with mock.patch.object(MoePlan, "launch", launch), repeat.paused("testing"):
        yield


def in_each_config(call: Callable[[], Result]) -> Iterator[tuple[Choice, Result]]:
    """Only the first product that `call` makes varies. No other thread may make any meanwhile."""
    choices: list[Choice] = []
    varied: list[Plan] = []

    def launch(plan: Plan, operands: Any) -> None:
        if not varied:
            varied.append(plan)
            problem, target = plan.case.problem, target_of(plan.case.device)
            choices.extend(candidates(problem, target, plan.choice.kernel.name))
        kernel, config = choices[0] if plan == varied[0] else plan.choice
        kernel.launch(operands, config)

    while True:
        with mock.patch.object(Plan, "launch", launch), repeat.paused("testing"):
            result = call()
        yield choices.pop(0), result
        if not choices:
            return
