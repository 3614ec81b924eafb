"""What every kernel is."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, Generic, NamedTuple, TypeVar

from ..core.problems import GroupedGemm, Problem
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

    def suits(self, problem: P, target: Target) -> bool:
        """Whether "auto" should prefer it to the kernels after it in the list."""
        return True

    @abstractmethod
    def configs(self, problem: P, target: Target) -> list[Config]:
        """The best guess first, and then any others that `autotune` should try."""

    @abstractmethod
    def launch(self, operands: Operands, config: Config) -> None:
        """No size is 0."""

    def __repr__(self) -> str:
        return f"<kernel {self.name!r} of {self.op}>"


class Delegate(Kernel[P, Operands, Config]):
    """Another operation on a kernel of `linear` or `grouped_linear`, which makes the choices."""

    def __init__(self, inner: Kernel[Any, Any, Config]) -> None:
        self.inner, self.name, self.is_reference = inner, inner.name, inner.is_reference

    def inner_problem(self, problem: P) -> Problem:
        return problem

    def runs_on(self, target: Target) -> bool:
        return self.inner.runs_on(target)

    def refusal(self, problem: P, target: Target) -> str | None:
        return self.inner.refusal(self.inner_problem(problem), target)

    def suits(self, problem: P, target: Target) -> bool:
        return self.inner.suits(self.inner_problem(problem), target)

    def configs(self, problem: P, target: Target) -> list[Config]:
        return self.inner.configs(self.inner_problem(problem), target)
