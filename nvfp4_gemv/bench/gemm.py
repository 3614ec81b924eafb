"""`gemm`, `grouped_gemm` and `grouped_linear`. Their times include all dequantising."""

from __future__ import annotations

import functools

import torch

from ..core.tensor import NVFP4Tensor
from ..ops.grouped_gemm import grouped_gemm
from ..ops.grouped_linear import grouped_linear
from ..ops.product import gemm
from ..testing.reference import (
    Operands,
    exact_experts,
    exact_linear,
    random_values,
    random_weight,
    safe_alpha,
)
from . import peers, timing
from .suite import Row, Suite, geometric_means

GEMM_SHAPES = ((128, 7168, 16384), (128, 4096, 7168), (128, 7168, 2048))
GROUPED_SHAPES = (
    ((80, 176, 128, 72, 64, 248, 96, 160), 4096, 7168),
    ((40, 76, 168, 72, 164, 148, 196, 160), 7168, 2048),
    ((192, 320), 3072, 4096),
    ((128, 384), 4096, 1536),
)
EXPERT_SHAPES = ((2, 8, 14336, 4096), (8, 128, 1536, 2048))  # active, E, N, K


def _matrix(codes: torch.Tensor, scales: torch.Tensor, scale: float | None = None) -> NVFP4Tensor:
    return NVFP4Tensor(codes[:, :, 0], scales[:, :, 0], scale, scale_layout="linear")


def _values(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return _matrix(codes, scales).dequantize(torch.bfloat16)


def _cublas_time(problems: list[list[Operands]], size: int) -> float:
    """A loop of products over operands that were dequantised beforehand."""

    def loop(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        for a, b in pairs:
            torch.nn.functional.linear(a, b)

    copies = problems[: timing.copies_for(size * 32 // 9)]
    dense = [[(_values(x.a, x.sfa), _values(x.b, x.sfb)) for x in groups] for groups in copies]
    return timing.graph_time([functools.partial(loop, pairs) for pairs in dense])


def measure_gemm(m: int, n: int, k: int, layout: str) -> Row:
    size, alpha = n * k * 9 // 16, safe_alpha(k)
    plain = [Operands.random(m, k, 1, "cuda", n=n, seed=i) for i in range(timing.copies_for(size))]
    problems = plain if layout == "linear" else [operands.blocked() for operands in plain]
    calls = [functools.partial(gemm, *operands, alpha=alpha) for operands in problems]
    timing.require_correct(f"gemm at {m, n, k}", plain[0].expected(alpha), calls[0]())
    chained, alone = timing.chained_and_alone(calls)
    weights = [_matrix(x.b, x.sfb, alpha) for x in plain]
    x = _values(plain[0].a, plain[0].sfa)
    humming = peers.humming_time(peers.humming_layers(weights), x, exact_linear(x, weights[0]))
    return {
        "M, N, K": f"{m}, {n}, {k}",
        "scales": layout,
        "chained": chained,
        "alone": alone,
        "Humming": humming,
        "cuBLAS bf16": _cublas_time([[operands] for operands in plain], size),
        "speed-up": None if humming is None else humming / chained,
    }


def measure_groups(ms: tuple[int, ...], n: int, k: int, layout: str) -> Row:
    size, alpha = len(ms) * n * k * 9 // 16, safe_alpha(k)
    plain = [
        [Operands.random(m, k, 1, "cuda", n=n, seed=100 * copy + i) for i, m in enumerate(ms)]
        for copy in range(timing.copies_for(size))
    ]
    problems = plain if layout == "linear" else [[x.blocked() for x in groups] for groups in plain]
    calls = [
        functools.partial(grouped_gemm, *zip(*groups, strict=True), alpha=alpha)
        for groups in problems
    ]
    for group, result in zip(plain[0], calls[0](), strict=True):
        timing.require_correct(f"grouped_gemm at {ms, n, k}", group.expected(alpha), result)
    chained, alone = timing.chained_and_alone(calls)
    loop = _cublas_time(plain, size)
    return {
        "groups, N, K": f"{len(ms)}, {n}, {k}",
        "scales": layout,
        "chained": chained,
        "alone": alone,
        "cuBLAS bf16 loop": loop,
        "speed-up": loop / chained,
    }


def measure_experts(active: int, experts: int, n: int, k: int) -> Row:
    """One token for each active expert. The calls take turns over layers and over experts."""
    size, spacing = active * n * k * 9 // 16, experts // active
    layers = [
        random_weight((experts, n, k), "cuda", seed)
        for seed in range(timing.copies_for(size * spacing))
    ]
    x = random_values((active, k), torch.bfloat16, "cuda")
    place = torch.arange(experts, device="cuda") % spacing
    routes = [(place == first).cumsum(0, dtype=torch.int32) for first in range(spacing)]
    calls = [
        functools.partial(grouped_linear, x, layer, route) for layer in layers for route in routes
    ]
    timing.require_correct("grouped_linear", exact_experts(x, layers[0], routes[0]), calls[0]())
    chained, alone = timing.chained_and_alone(calls)
    floor = timing.pure_read_time(size)
    return {
        "experts": f"{active} of {experts}",
        "N, K": f"{n}, {k}",
        "pure read": floor,
        "chained": chained,
        "alone": alone,
        "chained / read": chained / floor,
    }


_LAYOUTS = ("linear", "blocked")
SUITES = {
    "gemm": Suite(
        "gemm on GPU MODE's shapes (µs); the speed-up is over Humming",
        [
            functools.partial(measure_gemm, *shape, layout)
            for layout in _LAYOUTS
            for shape in GEMM_SHAPES
        ],
        lambda rows: geometric_means(rows, "scales", ["chained", "Humming", "speed-up"]),
    ),
    "grouped-gemm": Suite(
        "grouped_gemm on GPU MODE's shapes (µs)",
        [
            functools.partial(measure_groups, ms, n, k, layout)
            for layout in _LAYOUTS
            for ms, n, k in GROUPED_SHAPES
        ],
        lambda rows: geometric_means(rows, "scales", ["chained", "cuBLAS bf16 loop", "speed-up"]),
    ),
    "experts": Suite(
        "grouped_linear with one token for each active expert (µs)",
        [functools.partial(measure_experts, *shape) for shape in EXPERT_SHAPES],
    ),
}
