"""The problems that `python -m nvfp4_gemv check` runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from .dispatch import k_multiple
from .ops.gemv import gemv
from .reference import Expected, Operands, safe_alpha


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
]
_LARGE_GEMV = [(7168, 16384, 1), (4096, 7168, 8), (7168, 2048, 4), (151936, 1024, 1)]


def _gemv_cases(kernel: str, device: torch.device, quick: bool) -> Iterator[Case]:
    for m, k, batches in _SMALL_GEMV + ([] if quick else _LARGE_GEMV):
        if k % k_multiple("gemv", kernel):
            continue
        linear = Operands.random(m, k, batches, device)
        alpha = safe_alpha(k)
        expected = linear.expected(alpha)
        for layout, operands in (("linear", linear), ("blocked", linear.blocked())):
            for dtype in (torch.float16, torch.bfloat16):
                run = functools.partial(
                    gemv, *operands, alpha=alpha, out_dtype=dtype, kernel=kernel
                )
                yield Case(f"M={m} K={k} L={batches} {layout} {dtype}", run, expected)


# For each operation: (kernel, device, quick) -> cases.
CASES = {"gemv": _gemv_cases}
