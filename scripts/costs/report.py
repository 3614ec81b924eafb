"""How far `auto`'s choices fall behind the best candidates."""

from __future__ import annotations

from collections.abc import Iterable
from statistics import mean

from nvfp4_gemv.backends.expert_load import blend, routings
from nvfp4_gemv.backends.target import Target
from nvfp4_gemv.dispatch.choice import choose

from .timings import Timed, Timings


def slowdown(timed: Timed, target: Target) -> float:
    """The choice's time over the best. A choice that was never timed cannot be judged."""
    times = {name: blend(own, routings(timed.problem)) for name, own in timed.times.items()}
    chosen = str(choose(timed.problem, target))
    if chosen not in times:
        raise SystemExit(f"{chosen} was not timed on {timed.problem}; time the GPU again")
    return times[chosen] / min(times.values())


def print_report(files: Iterable[Timings]) -> None:
    for gpu, target, problems in files:
        for sample in ("published", "random", "held out"):
            own = [(slowdown(x, target), x.problem) for x in problems if x.sample == sample]
            worst, problem = max(own, key=lambda pair: pair[0])
            print(
                f"{gpu}, {len(own)} {sample}: {mean(x for x, _ in own):.3f} times the best "
                f"on average, and {worst:.3f} at worst, on {problem.op} {problem}"
            )
