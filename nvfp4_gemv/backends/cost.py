"""Turns what a launch does into microseconds. docs/kernels.md explains the model.

scripts/costs fits coefficients.json, which has the microseconds that one of each term takes.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from .target import Target

COEFFICIENTS = Path(__file__).with_name("coefficients.json")
# A GPU that lacks a kernel's coefficients borrows those of this one.
TIMED_ARCH = "90a"
# Memory and the SMs work side by side, but not perfectly. Their times add as this power's root.
OVERLAP = 4
WEIGHT_BYTES = 9 / 16  # for each value
CACHED_BYTES = 20e6

Terms = dict[str, float]


class Step(NamedTuple):
    """One launch. Its terms are counts on the busiest SM, unless their names say otherwise."""

    model: str  # names its coefficients
    memory_bytes: float  # of the whole launch; at the memory's peak rate, the term "memory"
    streaming: Terms  # what the SM does while memory streams
    serial: Terms  # and what it does before and after


@functools.cache
def coefficients(arch: str | None) -> dict[str, Terms]:
    """What was fitted on this architecture comes first, and then what was reasoned for it."""
    stored, merged = json.loads(COEFFICIENTS.read_bytes()), dict[str, Terms]()
    for name in (TIMED_ARCH, arch) if arch else ():
        for source in ("reasoned", "fitted"):
            for model, terms in stored.get(name, {}).get(source, {}).items():
                merged[model] = merged.get(model, {}) | terms
    return merged


def _time_of(terms: Terms, each: Terms) -> float:
    time = 0.0
    for name, count in terms.items():  # a first call waits for this, and `sum` is slower
        if count:
            time += each[name] * count
    return time


def microseconds(steps: Iterable[Step], target: Target) -> float:
    """Infinite where there are no coefficients: on the CPU, or for a kernel not yet timed."""
    table, total = coefficients(target.arch), 0.0
    for model, memory_bytes, streaming, serial in steps:
        if (each := table.get(model)) is None:
            return math.inf
        memory = each["memory"] * memory_bytes / target.memory_rate
        busy = _time_of(streaming, each)
        total += (memory**OVERLAP + busy**OVERLAP) ** (1 / OVERLAP) + _time_of(serial, each)
    return total


def layer_bytes(tokens: float, n: int, k: int, weights: float = 1) -> float:
    """Of so many weights [n, k], and of their 16-bit tokens and outputs, past what L2 keeps."""
    return WEIGHT_BYTES * weights * n * k + max(0, 2 * tokens * (n + k) - CACHED_BYTES)


def start_terms(ctas: float, target: Target) -> Terms:
    """The next launch starts early only on the SMs that this one leaves free."""
    share = min(1, ctas / target.sm_count)
    return {"launch": 1, "share_of_sms": share, "over_half_the_sms": share > 1 / 2}


def idle_share(rounds: float, mean_rounds: float) -> float:
    """Of the CTAs, in the last of several rounds. The few at work cannot keep memory busy."""
    return max(0, rounds - max(1, mean_rounds))


def pass_over(model: str, memory_bytes: float) -> Step:
    """A launch that does little but move bytes."""
    return Step(model, memory_bytes, {}, {"launch": 1})
