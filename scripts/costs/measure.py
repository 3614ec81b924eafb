"""Times each candidate as `bench` would: back to back in a CUDA graph, with a cold L2."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from nvfp4_gemv._native import ops, require_real_timings
from nvfp4_gemv.backends.expert_load import routings
from nvfp4_gemv.backends.target import Target, target_of
from nvfp4_gemv.core.problems import Problem
from nvfp4_gemv.dispatch.choice import Choice, candidates

from . import sampling
from .operands import Operands
from .timings import Timed

HELD_OUT = 300
HELD_OUT_SEED = 7  # change it once their timings have helped to shape a term or a kernel
GRAPH_MICROSECONDS = 250
MOST_LAUNCHES = 20
# After each replay, only candidates within so many times the best, plus so many microseconds, go
# on. The first also uploads the graph, so it counts only for those that it rules out.
CONTENDERS = ((4, 200), (1.3, 0), (1.3, 0))
SWEPT_BYTES = 128 << 20  # twice L2
# Sweeps that let the host get ahead. With one, the first graph's time can include a wait for it.
FIRST_SWEEPS = 8


class Timer:
    def __init__(self) -> None:
        self.operands, self.target = Operands(), target_of(torch.device("cuda"))
        self.ballast = torch.zeros(SWEPT_BYTES, dtype=torch.uint8, device="cuda")
        self.sink = torch.zeros(1, dtype=torch.int32, device="cuda")
        # The graphs share a pool of memory, which lasts as long as one of them does.
        self.pool, self.graphs = torch.cuda.graph_pool_handle(), list[torch.cuda.CUDAGraph]()

    def capture(self, choice: Choice, copies: Sequence[Any]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self.pool)
        try:
            for operands in copies:
                choice.kernel.launch(operands, choice.config)
        finally:
            graph.capture_end()
        return graph

    def replay(self, graphs: Sequence[torch.cuda.CUDAGraph]) -> list[float]:
        laps = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in graphs]
        for index, (graph, (start, end)) in enumerate(zip(graphs, laps, strict=True)):
            # This empties L2, and keeps the GPU busy while the host launches the graph.
            for _ in range(1 if index else FIRST_SWEEPS):
                ops.pure_read.default(self.ballast, self.sink, 512, 4, 0)
            start.record()
            graph.replay()
            end.record()
        laps[-1][1].synchronize()
        return [1000 * start.elapsed_time(end) for start, end in laps]

    def times(self, problem: Problem) -> dict[str, list[float]]:
        choices = candidates(problem, self.target)
        times: dict[str, list[float]] = {str(choice): [] for choice in choices}
        values, products = sampling.work_of(problem)
        least = 3 + min(values, products) / 5e6 + products / 4e8  # microseconds, roughly
        count = min(max(round(GRAPH_MICROSECONDS / least), 2), MOST_LAUNCHES)
        for case in routings(problem):
            copies = self.operands.copies(problem, count, crowded=case is not problem)
            self.graphs = [self.capture(choice, copies) for choice in choices]
            laps = [[lap] for lap in self.replay(self.graphs)]
            for factor, slack in CONTENDERS:
                limit = factor * min(own[-1] for own in laps) + slack
                going_on = [i for i, own in enumerate(laps) if own[-1] <= limit]
                again = self.replay([self.graphs[i] for i in going_on])
                for index, lap in zip(going_on, again, strict=True):
                    laps[index].append(lap)
            for own_times, own in zip(times.values(), laps, strict=True):
                own_times.append(float(f"{min(own[1:] or own) / count:.4g}"))
        return times


def _samples(target: Target) -> Iterator[tuple[Problem, str]]:
    """No problem comes twice, so the fit never sees one that is held out."""
    seen = set[Problem]()

    def fresh(problems: Iterator[Problem]) -> Iterator[Problem]:
        for problem in problems:
            if problem not in seen and candidates(problem, target):
                seen.add(problem)
                yield problem

    yield from ((x, "published") for x in fresh(sampling.published_problems()))
    yield from (
        (x, "held out")
        for x in itertools.islice(fresh(sampling.random_problems(HELD_OUT_SEED)), HELD_OUT)
    )
    # Each kind of GPU gets other problems, so that together they cover more.
    yield from ((x, "random") for x in fresh(sampling.random_problems(int(target.memory_rate))))


def measure() -> Iterator[Timed]:
    """Endless."""
    require_real_timings("timing the candidates")
    with torch.cuda.stream(torch.cuda.Stream()):
        timer = Timer()
        for problem, sample in _samples(timer.target):
            yield Timed(problem, sample, timer.times(problem))
