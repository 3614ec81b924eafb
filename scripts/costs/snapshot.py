"""What `auto` takes for published models' layers on some GPUs. A test holds the code to it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nvfp4_gemv._native import TARGETS, Gpu
from nvfp4_gemv.backends.target import Target
from nvfp4_gemv.core.problems import ROUNDED_KINDS, Experts, Linear, Problem
from nvfp4_gemv.dispatch.choice import candidates, choose

from . import sampling

FILE = Path(__file__).parents[2] / "tests/dispatch/choices.txt"
HOPPER_CLUSTERS = (132, 66, 39, 30, 22, 17, 15, 15)


def _target(gpu: Gpu) -> Target:
    capacity = HOPPER_CLUSTERS if gpu.major == 9 else ()
    return dataclasses.replace(
        Target.of_gpu(gpu), architectures=tuple(TARGETS), cluster_capacity=capacity
    )


GPUS = {
    "A100": _target(Gpu(8, 0, 108, 166_912, 2.039e6)),
    "RTX 4090": _target(Gpu(8, 9, 128, 101_376, 1.008e6)),
    "H100": _target(Gpu(9, 0, 132, 232_448, 3.352e6)),
    "H200": _target(Gpu(9, 0, 132, 232_448, 4.814e6)),
    "B200": _target(Gpu(10, 0, 148, 232_448, 8e6)),
    "RTX 5090": _target(Gpu(12, 0, 170, 101_376, 1.792e6)),
}


def problems_for(target: Target) -> Iterator[Problem]:
    """Only FP4 tensor cores make another choice for NVFP4 activations."""
    for problem in dict.fromkeys(sampling.published_problems()):
        yield problem
        kind = ROUNDED_KINDS.get((problem.op, "nvfp4"))
        if kind and target.fp4_tensor_cores and isinstance(problem, Linear | Experts):
            yield dataclasses.replace(problem.as_kind(kind), blocked=True)


def _values(fields: Any) -> str:
    if isinstance(fields, int):
        return str(int(fields))
    parts = fields if isinstance(fields, tuple) else vars(fields).values()
    return f"({' '.join(map(_values, parts))})"


def text() -> str:
    lines = ["# Written by `python -m costs snapshot`. Numbers are the fields' values."]
    for name, target in GPUS.items():
        for problem in problems_for(target):
            if candidates(problem, target):
                kernel, config = choose(problem, target)
                lines.append(
                    f"{name}: {problem.op} {_values(problem)}: {kernel.name} {_values(config)}"
                )
    return "\n".join(lines) + "\n"
