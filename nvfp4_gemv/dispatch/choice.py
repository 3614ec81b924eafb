"""Takes the candidate with the least estimate. That needs no GPU, so it is tested with none."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..backends import KERNELS
from ..backends.cost import microseconds
from ..backends.expert_load import blend, routings
from ..backends.kernel import Kernel
from ..backends.target import Target, target_of
from ..core.problems import OPERATIONS, Gemm, GroupedGemm, Moe, Problem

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
    """The names that `kernel=` accepts for `op` on `device`, "auto" first.

    Example:
        >>> import nvfp4_gemv as nv
        >>> names = nv.kernels("linear", "cpu")
        >>> names[0], "cpu" in names
        ('auto', True)
    """
    if op not in OPERATIONS:
        raise ValueError(f"op is {op!r}; expected one of {', '.join(OPERATIONS)}")
    return ["auto", *kernels_on(op, target_of(torch.device(device)))]


def _taking(problem: Problem, target: Target) -> Iterator[AnyKernel]:
    return (x for x in kernels_on(problem.op, target).values() if not x.refusal(problem, target))


def takes(name: str, problem: Problem, target: Target) -> bool:
    return any(name in ("auto", kernel.name) for kernel in _taking(problem, target))


def _with_no_empty_size(problem: Any) -> Any:
    """An empty problem is never launched, but it is planned."""
    if isinstance(problem, GroupedGemm):
        return problem if problem.groups else GroupedGemm((Gemm(1, 1, 64),))
    if isinstance(problem, Moe):
        return type(problem)(*map(_with_no_empty_size, (problem.first, problem.second)))
    least = {"m": 1, "n": 1, "k": 64, "batches": 1, "experts": 1}
    least["tokens"] = getattr(problem, "top_k", 0) or 1
    empty = {name: size for name, size in least.items() if getattr(problem, name, None) == 0}
    return dataclasses.replace(problem, **empty) if empty else problem


def candidates(problem: Problem, target: Target, name: str = "auto") -> list[Choice]:
    """Each configuration of each kernel that takes the problem, or of one."""
    named = (x for x in _taking(problem, target) if name in ("auto", x.name))
    sized = _with_no_empty_size(problem)
    return [Choice(x, config) for x in named for config in dict.fromkeys(x.configs(sized, target))]


def estimates(problem: Problem, target: Target, name: str = "auto") -> dict[Choice, float]:
    """In microseconds."""
    cases = routings(_with_no_empty_size(problem))
    choices = candidates(problem, target, name)
    times = [
        [microseconds(kernel.steps(case, config, target), target) for kernel, config in choices]
        for case in cases
    ]
    blended = times[0] if len(cases) == 1 else [blend(x, cases) for x in zip(*times, strict=True)]
    return dict(zip(choices, blended, strict=True))


def require_taken(problem: Problem, target: Target, name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"kernel must be a str, got {type(name).__name__}")
    if name == "auto":
        return
    if name not in (named := kernels_on(problem.op, target)):
        expected = ", ".join(["auto", *named])
        raise ValueError(f"kernel is {name!r}; expected one of {expected} on {target}")
    if refusal := named[name].refusal(problem, target):
        raise ValueError(refusal)


def least_estimate(problem: Problem, target: Target, name: str) -> tuple[Choice, float]:
    require_taken(problem, target, name)
    return min(estimates(problem, target, name).items(), key=lambda pair: pair[1])


def choose(problem: Problem, target: Target, name: str = "auto") -> Choice:
    return least_estimate(problem, target, name)[0]
