"""Lets the device at hand overrule the estimates."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .._native import INSTRUCTION_SETS, require_real_timings
from ..backends.target import target_of
from ..core import repeat
from ..core.problems import Problem
from . import race, tuning_file
from .choice import Choice, candidates, choose

VARIABLE = "NVFP4_GEMV_TUNING"
# A challenger has to win by more than the noise of the timing.
MARGIN = 0.98
CPU_NAME = f"a CPU with {', '.join(INSTRUCTION_SETS) or 'no compiled kernels'}"


class Case(NamedTuple):
    device: torch.device
    problem: Problem


class Tuned(NamedTuple):
    """One problem's outcome."""

    op: str
    problem: Problem
    microseconds: dict[str, float]  # the best time of each kernel that ran and was right
    winner: str
    config: Any  # the winner's
    trials: dict[str, float]  # the microseconds of every configuration


in_use = False  # until there may be a winner, a call pays only for reading this
_winners: dict[Case, Choice | None] = {}  # None: no file has one
_files: dict[Path, tuning_file.Winners] = {}
_report: ContextVar[list[Tuned] | None] = ContextVar("report", default=None)


@contextmanager
def autotune(cache: str | os.PathLike[str] | None = None) -> Iterator[list[Tuned]]:
    """Inside it, this thread's first call of each problem times the kernels that fit it.

    The fastest, in its fastest configuration, then serves `kernel="auto"` for the rest of the
    process. Timing syncs with the host, so it is left out during graph capture. Yields a list that
    gains an item for each problem.

    `cache` is a file. Its winners are loaded first and not timed again, and all are saved after.

    Example:
        >>> import torch, nvfp4_gemv as nv
        >>> x, weight = torch.randn(8, 256, dtype=torch.bfloat16), nv.quantize(torch.randn(64, 256))
        >>> with nv.autotune() as report:
        ...     y = nv.linear(x, weight)
        >>> report[0].op, report[0].winner in nv.kernels("linear", "cpu")
        ('linear', True)
    """
    require_real_timings("autotune")
    path = None if cache is None else Path(cache).expanduser()
    if path and (path.is_dir() or not os.access(path.parent, os.W_OK)):
        raise ValueError(f"cache is {path}; expected a file, in a folder that can be written")
    load_from_environment()
    if path and path.exists():
        _load(path)
    global in_use
    in_use = True
    report: list[Tuned] = []
    token = _report.set(report)
    try:
        with repeat.paused("autotune"):
            yield report
    finally:
        _report.reset(token)
        if path:
            tuning_file.save(path, _printed_winners())


def _load(path: Path) -> None:
    global in_use
    _files[path] = tuning_file.load(path)
    in_use = True
    repeat.forget()
    for case in [case for case, choice in list(_winners.items()) if choice is None]:
        del _winners[case]


@functools.cache
def load_from_environment() -> None:
    if name := os.environ.get(VARIABLE):
        _load(Path(name).expanduser())


def _printed_winners() -> tuning_file.Winners:
    printed: tuning_file.Winners = {}
    for (device, problem), choice in list(_winners.items()):
        if choice:
            printed.setdefault(_device_name(device), {})[str(problem)] = str(choice)
    return printed


def _device_name(device: torch.device) -> str:
    if device.type == "cpu":
        return CPU_NAME
    target = target_of(device)
    return f"{torch.cuda.get_device_name(device)}, {target}, {target.sm_count} SMs"


def winner(case: Case, operands: Any) -> Choice | None:
    """The one hook. Inside `autotune`, it races a case that has no winner yet."""
    if case not in _winners:
        _winners[case] = _stored_winner(case)
    choice, report = _winners[case], _report.get()
    if choice is None and report is not None:
        with _timer_for(case.device) as timer:
            if timer:
                choice = _winners[case] = _race(case, operands, timer, report)
    return choice


@contextmanager
def _timer_for(device: torch.device) -> Iterator[race.Timer | None]:
    if device.type == "cpu":
        yield race.time_on_cpu
        return
    with torch.cuda.device(device):
        yield None if torch.cuda.is_current_stream_capturing() else race.cold_timer(device)


def _stored_winner(case: Case) -> Choice | None:
    """A file only picks among the candidates, so no edit of it can launch anything else."""
    name = _device_name(case.device)
    for path, winners in reversed(list(_files.items())):
        if winners and name not in winners and name != CPU_NAME:
            tuning_file.ignore(path, f"it was tuned on {'; '.join(winners)}, and this is {name}")
            winners[name] = {}
        if stored := winners.get(name, {}).get(str(case.problem)):
            known = {str(x): x for x in candidates(case.problem, target_of(case.device))}
            if stored in known:
                return known[stored]
            tuning_file.ignore(path, f"its {stored} is no candidate for {case.problem}")
    return None


def _race(case: Case, operands: Any, timer: race.Timer, report: list[Tuned]) -> Choice:
    problem, target = case.problem, target_of(case.device)
    times = race.race(problem, candidates(problem, target), operands, timer)
    default = choose(problem, target)
    best = min(times, key=lambda choice: times[choice] * (MARGIN if choice == default else 1))
    by_kernel = {x.kernel.name: times[x] for x in sorted(times, key=lambda x: -times[x])}
    trials = {str(choice): time for choice, time in times.items()}
    report.append(Tuned(problem.op, problem, by_kernel, best.kernel.name, best.config, trials))
    return best
