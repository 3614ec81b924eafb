"""Times the candidates for one problem, and drops any that is wrong."""

from __future__ import annotations

import functools
import statistics
import time
import timeit
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core.operands import Layer, LayerInMoe
from ..core.problems import Problem
from .choice import Choice

RUNS = 15
CPU_RUNS = 3

Timer = Callable[[Callable[[], object]], float]


def run_aside(choice: Choice, operands: Any) -> tuple[Any, list[torch.Tensor]]:
    """Launches into copies of the outputs. Returns the operands with those, and the copies."""
    if isinstance(operands, LayerInMoe):  # all its rows are compared
        operands = Layer(*operands)
    parts = [
        part._replace(epilogue=part.epilogue._replace(out=part.epilogue.out.detach().clone()))
        for part in (operands if isinstance(operands, list) else [operands])
    ]
    operands = parts if isinstance(operands, list) else parts[0]
    choice.kernel.launch(operands, choice.config)
    return operands, [part.epilogue.out for part in parts]


def race(
    problem: Problem, choices: Sequence[Choice], operands: Any, timer: Timer
) -> dict[Choice, float]:
    """The microseconds of each choice that agrees with the reference kernel."""
    reference = next(choice for choice in choices if choice.kernel.is_reference)
    _, expected = run_aside(reference, operands)
    times = {}
    for choice in choices:
        own, results = run_aside(choice, operands)
        if choice == reference or all(map(_agree, results, expected)):
            times[choice] = timer(functools.partial(choice.kernel.launch, own, choice.config))
        else:
            warnings.warn(
                f"{problem.op}'s kernel {choice} disagrees with {reference} on {problem}, and "
                "will not serve it. Please report the output of `python -m nvfp4_gemv check`.",
                stacklevel=2,
            )
    return times


def _agree(result: torch.Tensor, reference: torch.Tensor) -> bool:
    # Each may be an ulp out, and sums that cancel keep the error of their terms.
    largest = float(reference.nan_to_num(0, 0, 0).abs().max())
    info = torch.finfo(reference.dtype)
    left, right = (x.clamp(info.min, info.max) for x in (result, reference))
    slack = 2.0**-13 * largest + info.eps * info.tiny
    return torch.allclose(left, right, rtol=2 * info.eps, atol=slack, equal_nan=True)


def time_on_cpu(call: Callable[[], object]) -> float:
    return 1e6 * statistics.median(timeit.repeat(call, number=1, repeat=CPU_RUNS))


def cold_timer(device: torch.device) -> Timer:
    size = torch.cuda.get_device_properties(device).L2_cache_size
    ballast = torch.zeros(size // 2, dtype=torch.int32, device=device)  # twice L2

    def timer(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        host_microseconds = 1e6 * (time.perf_counter() - start)
        laps = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(RUNS)]
        for begin, end in laps:
            # Reading the ballast empties L2, and keeps the GPU busy while the host queues the call.
            for _ in range(min(100, 3 + int(host_microseconds / 10))):
                ballast.amax()
            begin.record()
            call()
            end.record()
        laps[-1][1].synchronize()
        return 1000 * float(statistics.median(begin.elapsed_time(end) for begin, end in laps))

    return timer
