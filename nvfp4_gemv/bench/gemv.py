"""The GEMV against a pure read of the same bytes."""

from __future__ import annotations

import functools

from ..ops.product import gemv, kernel_for
from ..testing.reference import Operands, safe_alpha
from . import timing
from .suite import Row, Suite, geometric_means

GPU_MODE_SHAPES = ((7168, 16384, 1), (4096, 7168, 8), (7168, 2048, 4))

# From 16 MB up: awkward K, few and many rows, and many batches.
OTHER_SHAPES = (
    (1000, 2880, 11),
    (1000, 2880, 64),
    (1000, 11008, 3),
    (1000, 32768, 1),
    (4096, 11008, 1),
    (151936, 1024, 1),
    (151936, 2880, 1),
    (30000, 1088, 1),
    (256, 2048, 64),
    (256, 131072, 1),
)


def measure(m: int, k: int, batches: int, layout: str) -> Row:
    size = m * k * batches * 9 // 16
    alpha = safe_alpha(k)
    linear = [
        Operands.random(m, k, batches, "cuda", seed=i) for i in range(timing.copies_for(size))
    ]
    problems = linear if layout == "linear" else [operands.blocked() for operands in linear]
    calls = [functools.partial(gemv, *operands, alpha=alpha) for operands in problems]
    timing.require_correct(f"gemv at {m, k, batches}", linear[0].expected(alpha), calls[0]())
    chained, alone = timing.chained_and_alone(calls)
    floor = timing.pure_read_time(size)
    return {
        "M, K, L": f"{m}, {k}, {batches}",
        "scales": layout,
        "kernel": kernel_for(*problems[0]),
        "pure read": floor,
        "chained": chained,
        "alone": alone,
        "chained / read": chained / floor,
    }


def _suite(title: str, shapes: tuple[tuple[int, int, int], ...]) -> Suite:
    return Suite(
        title,
        [
            functools.partial(measure, *shape, layout)
            for layout in ("linear", "blocked")
            for shape in shapes
        ],
        lambda rows: geometric_means(rows, "scales", ["chained / read"]),
    )


SUITES = {
    "gemv": _suite("gemv on GPU MODE's shapes (µs)", GPU_MODE_SHAPES),
    "gemv-shapes": _suite("gemv on other shapes (µs)", OTHER_SHAPES),
}
