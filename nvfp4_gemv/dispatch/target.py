"""What a device can run, and how a table of kernels is searched."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch

from .. import _native

Problem = TypeVar("Problem")


@dataclass(frozen=True)
class Target:
    """A device, and the build that is to run on it. The CPU has no capability."""

    capability: tuple[int, int] | None
    sm_count: int = 0
    architectures: tuple[str, ...] = _native.ARCHITECTURES
    cluster_capacity: tuple[int, ...] = ()  # on Hopper: how many clusters of 1 to 8 SMs fit

    @property
    def major(self) -> int:
        return 0 if self.capability is None else self.capability[0]

    def __str__(self) -> str:
        if self.capability is None:
            return "the CPU"
        return "compute capability {}.{}".format(*self.capability)

    def require_built(self) -> None:
        if self.capability is None:
            return
        arch = _native.ARCH_BY_MAJOR.get(self.major)
        if arch is None:
            raise ValueError(f"the device has {self}; expected 8.0 to 12.x, or CPU tensors")
        if arch not in self.architectures:
            built = ", ".join(f"sm_{name}" for name in self.architectures) or "the CPU only"
            raise ValueError(
                f"the device has {self}, but nvfp4_gemv was built for {built}; "
                f"reinstall it with nvcc on PATH and NVFP4_GEMV_ARCHS={arch}"
            )


CPU = Target(None)


def target_of(device: torch.device) -> Target:
    if device.type == "cpu":
        return CPU
    if device.type != "cuda":
        raise ValueError(f"the device is {device}; expected a CUDA device or the CPU")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"the device is {device}; torch sees {torch.cuda.device_count()} GPUs")
    return _gpu_target(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _gpu_target(index: int) -> Target:
    gpu = _native.describe_gpu(index)
    target = Target((gpu.major, gpu.minor), gpu.sm_count)
    if target.major != 9 or "90a" not in target.architectures:
        return target
    capacity = tuple(_native.ops.cluster_capacity(index, size) for size in range(1, 9))
    return dataclasses.replace(target, cluster_capacity=capacity)


class LinearProblem(NamedTuple):
    """16-bit tokens [tokens, k] times an NVFP4 weight [n, k], for each batch."""

    tokens: int
    n: int
    k: int
    batches: int = 1


class Choice(NamedTuple):
    """A kernel, and the trailing arguments of its operator."""

    name: str
    config: tuple[int, ...] = ()


@dataclass(frozen=True)
class Kernel(Generic[Problem]):
    """A row of an operation's table. "auto" takes the first that runs, fits and is preferred."""

    name: str
    runs_on: Callable[[Target], bool]
    k_multiple: int = 16
    max_tokens: float = math.inf
    preferred: Callable[[Problem, Target], bool] = lambda problem, target: True
    configure: Callable[[Problem, Target], tuple[int, ...]] = lambda problem, target: ()

    def refusal(self, k: int, tokens: int) -> str | None:
        if k % self.k_multiple:
            return f"K is {k}; kernel {self.name!r} expects a multiple of {self.k_multiple}"
        if tokens > self.max_tokens:
            return (
                f"there are {tokens} tokens; kernel {self.name!r} expects at most {self.max_tokens}"
            )
        return None


def cutlass_rows(
    suits: Callable[[Problem], bool], two_sms: Callable[[Problem], bool]
) -> tuple[Kernel[Problem], ...]:
    """`two_sms` picks the variant, for problems that the kernels suit."""

    def row(sm_count: int) -> Kernel[Problem]:
        return Kernel(
            f"cutlass_{sm_count}sm",
            lambda target: target.major == 10,
            k_multiple=32,
            preferred=lambda problem, target: (
                suits(problem) and (sm_count == 1 or two_sms(problem))
            ),
            configure=lambda problem, target: (sm_count,),
        )

    return row(2), row(1)


def names_for(table: Sequence[Kernel[Problem]], target: Target) -> list[str]:
    target.require_built()
    return ["auto", *(kernel.name for kernel in table if kernel.runs_on(target))]


def choose(
    table: Sequence[Kernel[Problem]],
    problem: Problem,
    target: Target,
    name: str,
    k: int,
    tokens: int = 1,
) -> Choice:
    if not isinstance(name, str):
        raise TypeError(f"kernel must be a str, got {type(name).__name__}")
    names = names_for(table, target)
    if name not in names:
        raise ValueError(f"kernel is {name!r}; expected one of {', '.join(names)} on {target}")
    if name == "auto":
        fitting = (row for row in table if row.runs_on(target) and not row.refusal(k, tokens))
        kernel = next(row for row in fitting if row.preferred(problem, target))
    else:
        kernel = next(row for row in table if row.name == name)
        if refusal := kernel.refusal(k, tokens):
            raise ValueError(refusal)
    return Choice(kernel.name, kernel.configure(problem, target))
