"""What a device can run, and how a table of kernels is searched."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch

from .. import _native

Problem = TypeVar("Problem")

# Each target's code runs on every GPU of one major compute capability, and on no other.
_ARCH_BY_MAJOR = {8: "80", 9: "90a", 10: "100f", 11: "110f", 12: "120f"}


@dataclass(frozen=True)
class Target:
    """A device, and the build that is to run on it. The CPU has no capability."""

    capability: tuple[int, int] | None
    sm_count: int = 0
    architectures: tuple[str, ...] = _native.ARCHITECTURES
    cuda_version: tuple[int, int] | None = _native.CUDA_VERSION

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
        arch = _ARCH_BY_MAJOR.get(self.major)
        if arch is None:
            raise ValueError(f"the device has {self}; expected 8.0 to 12.x, or CPU tensors")
        if arch not in self.architectures:
            built = ", ".join(f"sm_{name}" for name in self.architectures) or "the CPU only"
            raise ValueError(
                f"the device has {self}, but nvfp4_gemv was built for {built}; "
                f"reinstall it with nvcc on PATH and NVFP4_GEMV_ARCHS={arch}"
            )


def target_of(device: torch.device) -> Target:
    if device.type == "cpu":
        return Target(None)
    if device.type != "cuda":
        raise ValueError(f"the device is {device}; expected a CUDA device or the CPU")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"the device is {device}; torch sees {torch.cuda.device_count()} GPUs")
    properties = torch.cuda.get_device_properties(device)
    return Target((properties.major, properties.minor), properties.multi_processor_count)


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
    preferred: Callable[[Problem, Target], bool] = lambda problem, target: True
    configure: Callable[[Problem, Target], tuple[int, ...]] = lambda problem, target: ()


def names_for(table: Sequence[Kernel[Problem]], target: Target) -> list[str]:
    target.require_built()
    return ["auto", *(kernel.name for kernel in table if kernel.runs_on(target))]


def choose(
    table: Sequence[Kernel[Problem]], problem: Problem, k: int, target: Target, name: str
) -> Choice:
    if not isinstance(name, str):
        raise TypeError(f"kernel must be a str, got {type(name).__name__}")
    names = names_for(table, target)
    if name not in names:
        raise ValueError(f"kernel is {name!r}; expected one of {', '.join(names)} on {target}")
    if name == "auto":
        fitting = (row for row in table if row.runs_on(target) and k % row.k_multiple == 0)
        kernel = next(row for row in fitting if row.preferred(problem, target))
    else:
        kernel = next(row for row in table if row.name == name)
        if k % kernel.k_multiple:
            raise ValueError(f"K is {k}; kernel {name!r} expects a multiple of {kernel.k_multiple}")
    return Choice(kernel.name, kernel.configure(problem, target))
