"""What every kernel is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Generic, NamedTuple, TypeVar

from ..core.problems import GroupedGemm, Problem
from .cost import Step
from .target import Target

P = TypeVar("P", bound=Problem)
Operands = TypeVar("Operands")
Config = TypeVar("Config", bound=tuple[Any, ...])


class NoConfig(NamedTuple):
    pass


class Kernel(ABC, Generic[P, Operands, Config]):
    """One way to do one operation. Only `launch` needs a device; the rest is tested with none.

    A configuration is a named tuple of integers.
    """

    name: str
    op: str
    k_multiple = 16
    is_reference = False  # it takes every problem, so `autotune` holds the others to its result

    @abstractmethod
    def runs_on(self, target: Target) -> bool: ...

    def refusal(self, problem: P, target: Target) -> str | None:
        """Why it cannot take the problem, in the user's words."""
        parts = problem.groups if isinstance(problem, GroupedGemm) else (problem,)
        for k in (part.k for part in parts if part.k % self.k_multiple):
            return f"K is {k}; kernel {self.name!r} expects a multiple of {self.k_multiple}"
        return None

    @abstractmethod
    def configs(self, problem: P, target: Target) -> list[Config]:
        """All that are worth an estimate, and at least one. No size is 0, here or below."""

    def steps(self, problem: P, config: Config, target: Target) -> list[Step]:
        """What its launches do, from which cost.py estimates its time."""
        return [Step(self.name, 0, {}, {})]

    @abstractmethod
    def launch(self, operands: Operands, config: Config) -> None: ...

    def __repr__(self) -> str:
        return f"<kernel {self.name!r} of {self.op}>"


class Delegate(Kernel[P, Operands, Config]):
    """Another operation on a kernel of `linear` or `grouped_linear`."""

    def __init__(self, inner: Kernel[Any, Any, Config]) -> None:
        self.inner, self.name, self.is_reference = inner, inner.name, inner.is_reference

    def inner_problem(self, problem: P) -> Problem:
        return problem

    def runs_on(self, target: Target) -> bool:
        return self.inner.runs_on(target)

    def refusal(self, problem: P, target: Target) -> str | None:
        return self.inner.refusal(self.inner_problem(problem), target)

    def configs(self, problem: P, target: Target) -> list[Config]:
        return self.inner.configs(self.inner_problem(problem), target)

    def steps(self, problem: P, config: Config, target: Target) -> list[Step]:
        return self.inner.steps(self.inner_problem(problem), config, target)
