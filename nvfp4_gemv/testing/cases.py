"""The problems that `python -m nvfp4_gemv check` runs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch

from ..core.formats import HALF_DTYPES
from ..dispatch import takes
from ..ops.grouped_gemm import grouped_gemm
from ..ops.grouped_linear import grouped_linear
from ..ops.linear import linear
from ..ops.product import gemm, gemv
from .reference import (
    Expected,
    Operands,
    exact_experts,
    exact_linear,
    random_values,
    random_weight,
    safe_alpha,
)


class Case(NamedTuple):
    label: str
    run: Callable[..., torch.Tensor]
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
    (3, 9000, 128),
    (20, 9000, 80),
    (40, 333, 1088),
    (90, 256, 4096),
    (200, 9000, 320),
    (700, 5000, 64),
]
_LARGE_LINEAR = [(1, 28672, 4096), (16, 4096, 14336), (128, 6144, 4096), (2048, 4096, 4096)]


def _plain_and_gated(case: Case) -> Iterator[Case]:
    yield case
    if case.expected.values.shape[-1] % 2 == 0:
        run = functools.partial(case.run, gated=True)
        yield Case(f"{case.label} gated", run, case.expected.gated())


def _linear_cases(kernel: str, device: torch.device, quick: bool) -> Iterator[Case]:
    for tokens, n, k in _SMALL_LINEAR + ([] if quick else _LARGE_LINEAR):
        if not takes("linear", kernel, k, tokens):
            continue
        weight = random_weight((n, k), device, per_row=True)
        for dtype in HALF_DTYPES:
            x, bias = random_values((tokens, k), dtype, device), random_values((n,), dtype, device)
            run = functools.partial(linear, x, weight, bias, kernel=kernel)
            label = f"tokens={tokens} N={n} K={k} {dtype}"
            yield from _plain_and_gated(Case(label, run, exact_linear(x, weight, bias)))


_GEMM_ALPHA = safe_alpha(4096)
# M, N, K, L.
_SMALL_GEMM = [
    (3, 130, 128, 2),
    (130, 77, 96, 1),
    (70, 256, 1088, 2),
    (300, 40, 512, 1),
    (9, 5, 48, 3),
]
_LARGE_GEMM = [(128, 7168, 2048, 1), (1024, 1024, 4096, 2)]


def _gemm_problems(op: str, kernel: str, device: torch.device, quick: bool) -> list[Operands]:
    return [
        Operands.random(m, k, batches, device, n=n)
        for m, n, k, batches in _SMALL_GEMM + ([] if quick else _LARGE_GEMM)
        if takes(op, kernel, k, min(m, n))
    ]


def _gemm_cases(kernel: str, device: torch.device, quick: bool) -> Iterator[Case]:
    for plain in _gemm_problems("gemm", kernel, device, quick):
        expected = plain.expected(_GEMM_ALPHA)
        for operands, dtype in ((plain, torch.float16), (plain.blocked(), torch.bfloat16)):
            run = functools.partial(
                gemm, *operands, alpha=_GEMM_ALPHA, out_dtype=dtype, kernel=kernel
            )
            yield Case(f"a={list(plain.a.shape)} b={list(plain.b.shape)} {dtype}", run, expected)


def _joined(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _grouped_gemm_cases(kernel: str, device: torch.device, quick: bool) -> Iterator[Case]:
    plain = _gemm_problems("grouped_gemm", kernel, device, quick)
    expected = Expected(*map(_joined, zip(*(x.expected(_GEMM_ALPHA) for x in plain), strict=True)))

    def run(groups: list[Operands], dtype: torch.dtype) -> torch.Tensor:
        a, b, sfa, sfb = zip(*groups, strict=True)
        return _joined(
            grouped_gemm(a, b, sfa, sfb, alpha=_GEMM_ALPHA, out_dtype=dtype, kernel=kernel)
        )

    for groups, dtype in ((plain, torch.float16), ([x.blocked() for x in plain], torch.bfloat16)):
        yield Case(f"{len(groups)} groups {dtype}", functools.partial(run, groups, dtype), expected)


# Each expert's tokens, N, K.
_SMALL_EXPERTS = [
    ((0, 3, 0, 0, 1), 200, 1088),
    ((20, 1, 0, 9), 77, 256),
    ((150, 0, 33), 130, 320),
    ((2, 5), 9, 48),
]
_LARGE_EXPERTS = [((1, 0, 0, 0) * 8, 1536, 2048), ((300, 17, 0, 129), 2048, 4096)]


def _expert_cases(kernel: str, device: torch.device, quick: bool) -> Iterator[Case]:
    for counts, n, k in _SMALL_EXPERTS + ([] if quick else _LARGE_EXPERTS):
        if not takes("grouped_linear", kernel, k):
            continue
        weight = random_weight((len(counts), n, k), device, per_row=True)
        offsets = torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32)
        for dtype in HALF_DTYPES:
            x = random_values((sum(counts) + 2, k), dtype, device)
            run = functools.partial(grouped_linear, x, weight, offsets, kernel=kernel)
            label = f"tokens={counts} N={n} K={k} {dtype}"
            yield from _plain_and_gated(Case(label, run, exact_experts(x, weight, offsets)))


# For each operation: (kernel, device, quick) -> cases.
CASES = {
    "gemv": _gemv_cases,
    "gemm": _gemm_cases,
    "grouped_gemm": _grouped_gemm_cases,
    "linear": _linear_cases,
    "grouped_linear": _expert_cases,
}
