"""Searches the list of kernels. It needs no GPU, so every GPU's choices are tested anywhere."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..backends import KERNELS
from ..backends.kernel import Kernel
from ..backends.target import Target, target_of
from ..core.problems import OPERATIONS, Problem

AnyKernel = Kernel[Any, Any, Any]


class Choice(NamedTuple):
    kernel: AnyKernel
    config: Any

    def __str__(self) -> str:
        fields = (f"{name}={value}" for name, value in self.config._asdict().items())
        return f"{self.kernel.name}({', '.join(fields)})"


def kernels_on(op: str, target: Target) -> dict[str, AnyKernel]:
    target.require_built()
    return {x.name: x for x in KERNELS if x.op == op and x.runs_on(target)}


def kernels(op: str, device: torch.device | str | int) -> list[str]:
    """The names that `kernel=` accepts for `op` on `device`, "auto" first."""
    if op not in OPERATIONS:
        raise ValueError(f"op is {op!r}; expected one of {', '.join(OPERATIONS)}")
    return ["auto", *kernels_on(op, target_of(torch.device(device)))]


def _taking(problem: Problem, target: Target) -> Iterator[AnyKernel]:
    return (x for x in kernels_on(problem.op, target).values() if not x.refusal(problem, target))


def takes(name: str, problem: Problem, target: Target) -> bool:
    return name == "auto" or any(kernel.name == name for kernel in _taking(problem, target))


def choose(problem: Problem, target: Target, name: str = "auto") -> Choice:
    if not isinstance(name, str):
        raise TypeError(f"kernel must be a str, got {type(name).__name__}")
    named = kernels_on(problem.op, target)
    if name == "auto":
        kernel = next(x for x in _taking(problem, target) if x.suits(problem, target))
    elif name not in named:
        expected = ", ".join(["auto", *named])
        raise ValueError(f"kernel is {name!r}; expected one of {expected} on {target}")
    elif refusal := (kernel := named[name]).refusal(problem, target):
        raise ValueError(refusal)
    return Choice(kernel, kernel.configs(problem, target)[0])


def choose_if_suited(problem: Problem, target: Target, name: str) -> Choice | None:
    for kernel in _taking(problem, target):
        if kernel.name == name or (name == "auto" and kernel.suits(problem, target)):
            return Choice(kernel, kernel.configs(problem, target)[0])
    return None


def candidates(problem: Problem, target: Target) -> list[Choice]:
    """Every configuration of every kernel that takes the problem."""
    return [
        Choice(kernel, config)
        for kernel in _taking(problem, target)
        for config in dict.fromkeys(kernel.configs(problem, target))
    ]
