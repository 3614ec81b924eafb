"""The problems that `python -m nvfp4_gemv check` runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from .dispatch import takes
from .formats import HALF_DTYPES
from .ops.gemv import gemv
from .ops.linear import linear
from .reference import Expected, Operands, exact_linear, random_values, random_weight, safe_alpha


class Case(NamedTuple):
    label: str
    run: Callable[[], torch.Tensor]
    expected: Expected


_SMALL_GEMV = [
    (1, 64, 1),
    (7, 80, 3),
    (129, 96, 2),
    (600, 256, 2),
    (300, 2880, 3),
    (33, 4096, 2),
    (3, 32832, 1),
    (300, 16384, 1),
]
_LARGE_GEMV = [(7168, 16384, 1), (4096, 7168, 8), (7168, 2048, 4), (151936, 1024, 1)]


def _gemv_cases(kernel: str, device: torch.device, quick: bool) -> Iterator[Case]:
    for m, k, batches in _SMALL_GEMV + ([] if quick else _LARGE_GEMV):
        if not takes("gemv", kernel, k):
            continue
        plain = Operands.random(m, k, batches, device)
        alpha = safe_alpha(k)
        expected = plain.expected(alpha)
        for layout, operands in (("linear", plain), ("blocked", plain.blocked())):
            for dtype in HALF_DTYPES:
                run = functools.partial(
                    gemv, *operands, alpha=alpha, out_dtype=dtype, kernel=kernel
                )
                yield Case(f"M={m} K={k} L={batches} {layout} {dtype}", run, expected)


# Tokens, N, K.
_SMALL_LINEAR = [
    (1, 1, 16),
    (1, 200, 4096),
    (7, 77, 2880),
    (16, 130, 2304),
    (12, 2200, 1088),
    (9, 2200, 4224),
    (5, 100, 16384),
    (20, 9000, 80),
    (40, 333, 1088),
    (90, 256, 4096),
    (200, 9000, 320),
    (700, 5000, 64),
]
_LARGE_LINEAR = [(1, 28672, 4096), (16, 4096, 14336), (128, 6144, 4096), (2048, 4096, 4096)]


def _linear_cases(kernel: str, device: torch.device, quick: bool) -> Iterator[Case]:
    for tokens, n, k in _SMALL_LINEAR + ([] if quick else _LARGE_LINEAR):
        if not takes("linear", kernel, k, tokens):
            continue
        weight = random_weight((n, k), device, per_row=True)
        for dtype in HALF_DTYPES:
            x, bias = random_values((tokens, k), dtype, device), random_values((n,), dtype, device)
            run = functools.partial(linear, x, weight, bias, kernel=kernel)
            yield Case(f"tokens={tokens} N={n} K={k} {dtype}", run, exact_linear(x, weight, bias))


# For each operation: (kernel, device, quick) -> cases.
CASES = {"gemv": _gemv_cases, "linear": _linear_cases}
