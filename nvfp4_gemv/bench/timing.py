"""Timing by graph replay, with a cold L2."""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from .._native import ops, set_launch_overlap
from ..core.formats import ceil_div
from ..testing.reference import Expected

ROTATION_BYTES = 500_000_000
MIN_CALLS = 40
MAX_COPIES = 400
REPLAYS = 9
REST_SECONDS = 0.02
# For suites with many cases, or long calls.
BRIEF_ROTATION_BYTES = 200_000_000
BRIEF_COPIES = 64
BRIEF_MICROSECONDS = 1500
_SPARE_BYTES = 2 << 30

# Threads, loads in flight, and CTAs an SM (0: as many as cover the data).
_READ_CONFIGS = [
    (threads, loads, ctas)
    for threads, persistent in ((256, 8), (512, 4), (1024, 2))
    for loads in (4, 8)
    for ctas in (0, persistent)
]

Call = Callable[[], object]


def copies_for(size: int) -> int:
    """How many copies of `size` bytes to rotate over, so that none is still in L2 when reused."""
    return min(MAX_COPIES, max(2, ceil_div(ROTATION_BYTES, size)))


def brief_copies(size: int) -> int:
    return min(BRIEF_COPIES, max(2, ceil_div(BRIEF_ROTATION_BYTES, size)))


def graph_time(
    calls: Sequence[Call],
    replays: int = REPLAYS,
    least_calls: int = MIN_CALLS,
    rest: float = REST_SECONDS,
) -> float:
    """Microseconds a call: the median replay of a graph that holds them back to back."""
    sequence = list(calls) * ceil_div(least_calls, len(calls))
    calls[0]()
    # A GPU slows down after a tenth of a second at full power. Each timing starts from rest, so
    # that none inherits that from the one before.
    torch.cuda.synchronize()
    time.sleep(rest)
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graph.capture_begin()
        for call in sequence:
            call()
        graph.capture_end()
        # No wait between replays, so that the GPU never idles for the host.
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
        graph.replay()
        for mark in marks:
            graph.replay()
            mark.record()
    stream.synchronize()
    laps = [start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
    return 1000 * float(statistics.median(laps)) / len(sequence)


def brief_time(calls: Sequence[Call]) -> float:
    """`graph_time` on a graph of about 1.5 ms, which is over before the GPU can slow."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(2):  # the second is recorded, which is slow (core/repeat.py)
        calls[0]()
    start.record()
    calls[-1]()
    end.record()
    end.synchronize()
    count = int(BRIEF_MICROSECONDS / (1000 * start.elapsed_time(end)))
    # Calls long enough to cut the rotation short are not bound by memory.
    some = calls[: max(count, 2)] if count < 8 else calls
    return graph_time(some, 5, min(max(count, 2), MIN_CALLS), 0.002 if count >= 8 else REST_SECONDS)


def in_turns(
    contestants: Sequence[Sequence[Call]], timer: Callable[[Sequence[Call]], float] = brief_time
) -> list[float]:
    """Each one's median of three times, taken in turns, since the GPU's clock drifts."""
    turns = [[timer(calls) for calls in contestants] for _ in range(3)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def release_memory() -> None:
    """Frees the scratch of earlier graphs once it has grown large, which a capture cannot do."""
    if torch.cuda.memory_reserved() - torch.cuda.memory_allocated() > _SPARE_BYTES:
        torch.cuda.empty_cache()
        time.sleep(0.15)  # for so long after gigabytes are freed, memory is slower


@contextmanager
def alone() -> Iterator[None]:
    """Inside it, this library's launches do not overlap their neighbours."""
    previous = set_launch_overlap(False)
    try:
        yield
    finally:
        set_launch_overlap(previous)


def chained_and_alone(calls: Sequence[Call]) -> tuple[float, float]:
    chained = graph_time(calls)
    with alone():
        return chained, graph_time(calls)


@functools.cache
def pure_read_time(size: int) -> float:
    """The fastest plain kernel that loads `size` bytes and does nothing else."""
    padded = ceil_div(size, 512) * 512
    buffers = torch.randint(256, (copies_for(size), padded), dtype=torch.uint8, device="cuda")
    sink = torch.zeros(1, dtype=torch.int32, device="cuda")
    return min(
        graph_time([functools.partial(ops.pure_read, row[:size], sink, *config) for row in buffers])
        for config in _READ_CONFIGS
    )


def require_correct(what: str, expected: Expected, result: torch.Tensor) -> None:
    if not (error := expected.error(result)) <= 1:
        raise RuntimeError(f"{what} is wrong: its error is {error:.3g} times the bound")


def host_time(call: Call, synchronize: Call, calls: int = 100, rounds: int = 9) -> float:
    """Microseconds of host time a call, in rounds too short to fill the launch queue."""
    laps = []
    for _ in range(rounds):
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        laps.append(time.perf_counter() - start)
    synchronize()
    return 1e6 * statistics.median(laps) / calls
