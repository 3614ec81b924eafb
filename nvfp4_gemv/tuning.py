"""Lets the GPU at hand overrule the tables in `dispatch`."""

from __future__ import annotations

import statistics
import time
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from ._native import require_real_timings
from .dispatch import kernels

RUNS = 15
# A challenger has to win by more than the noise of the timing.
MARGIN = 0.98

# Runs the caller's problem with the kernel of that name, into memory of its own.
Trial = Callable[[str], Any]


class Case(NamedTuple):
    op: str
    device: torch.device
    problem: Hashable


class Tuned(NamedTuple):
    """One problem's outcome. `microseconds` has the kernels that ran and were right."""

    op: str
    problem: Hashable
    microseconds: dict[str, float]
    winner: str


in_use = False  # until the first autotune(), a call pays only for reading this
_winners: dict[Case, str] = {}
_report: ContextVar[list[Tuned] | None] = ContextVar("report", default=None)


@contextmanager
def autotune() -> Iterator[list[Tuned]]:
    """Inside it, this thread's first call of each problem on a GPU times the kernels that fit it.

    The fastest then serves `kernel="auto"` for the rest of the process. Timing syncs with the host,
    so it is left out during graph capture. Yields a list that gains an item for each problem.
    """
    require_real_timings("autotune")
    global in_use
    in_use = True
    report: list[Tuned] = []
    token = _report.set(report)
    try:
        yield report
    finally:
        _report.reset(token)


def overruling(case: Case, default: str, trial: Trial) -> str | None:
    """The kernel to run in place of `default`, if another has won this case."""
    report = _report.get()
    if report is not None and case not in _winners and case.device.type == "cuda":
        with torch.cuda.device(case.device):
            if not torch.cuda.is_current_stream_capturing():
                names = kernels(case.op, case.device)[1:]
                report.append(race(case, names, default, trial, _cold_timer(case.device)))
                _winners[case] = report[-1].winner
    winner = _winners.get(case, default)
    return None if winner == default else winner


def race(
    case: Case,
    names: Sequence[str],
    default: str,
    trial: Trial,
    timer: Callable[[Callable[[], object]], float],
) -> Tuned:
    reference, times = trial("portable"), {}
    for name in names:
        try:
            result = trial(name)
        except ValueError:  # it does not take this problem
            continue
        if name == "portable" or _agree(result, reference):
            times[name] = timer(lambda name=name: trial(name))  # type: ignore[misc]
        else:
            warnings.warn(
                f"{case.op}'s kernel {name!r} disagrees with the portable one on {case.problem}, "
                "and will not serve it. Please report the output of `python -m nvfp4_gemv check`.",
                stacklevel=2,
            )
    winner = min(times, key=lambda name: times[name] * (MARGIN if name == default else 1))
    return Tuned(case.op, case.problem, times, winner)


def _agree(result: Any, reference: Any) -> bool:
    if not isinstance(reference, torch.Tensor):
        return all(map(_agree, result, reference))
    if reference.numel() == 0:
        return True
    # Each may be an ulp out, and sums that cancel keep the error of their terms.
    largest = float(reference.nan_to_num(0, 0, 0).abs().max())
    info = torch.finfo(reference.dtype)
    left, right = (x.clamp(info.min, info.max) for x in (result, reference))
    slack = 2.0**-13 * largest + info.eps * info.tiny
    return torch.allclose(left, right, rtol=2 * info.eps, atol=slack, equal_nan=True)


def _cold_timer(device: torch.device) -> Callable[[Callable[[], object]], float]:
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
