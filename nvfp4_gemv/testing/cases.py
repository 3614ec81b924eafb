"""The problems that `python -m nvfp4_gemv check` runs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ..backends.target import Target, target_of
from ..core.formats import FLOAT_DTYPES, HALF_DTYPES
from ..core.layouts import from_blocked, to_blocked
from ..core.problems import (
    OPERATIONS,
    Experts,
    Fp8Experts,
    Fp8Linear,
    Fp8WeightLinear,
    Gemm,
    Gemv,
    GroupedGemm,
    Linear,
    Nvfp4Experts,
    Nvfp4Linear,
    Problem,
    TransposedLinear,
)
from ..core.swiglu import SwiGLU
from ..core.tensor import NVFP4Tensor
from ..dispatch.choice import kernels, kernels_on, takes
from ..ops.fp8_linear import dequantize_fp8, fp8_linear
from ..ops.grouped_gemm import grouped_gemm
from ..ops.grouped_linear import grouped_linear
from ..ops.linear import linear, raw_scales
from ..ops.linear_gradient import transposed_product
from ..ops.moe import moe
from ..ops.norm import rms_norm
from ..ops.product import gemm, gemv
from ..ops.quantize import quantize
from .fp8_reference import exact_fp8_linear
from .fp8_weights import exact_dense, exact_fp8_values, random_fp8_weight
from .gradient_reference import exact_input_gradient, exact_transposed
from .reference import (
    Expected,
    Operands,
    exact_experts,
    exact_linear,
    exact_moe,
    exact_norm,
    exact_values,
    exactly_rounded,
    random_values,
    random_weight,
    safe_alpha,
)


class Case(NamedTuple):
    label: str
    run: Callable[..., torch.Tensor]
    expected: Expected


class Scope(NamedTuple):
    """Which cases to make."""

    kernel: str
    device: torch.device  # of their tensors
    target: Target  # where they are to run
    quick: bool

    def takes(self, problem: Problem) -> bool:
        return takes(self.kernel, problem, self.target)


_SMALL_GEMV = [
    (1, 64, 1),
    (7, 80, 3),
    (129, 96, 2),
    (600, 256, 2),
    (300, 2880, 3),
    (33, 4096, 2),
    (3, 32832, 1),
    (300, 16384, 1),
    (17000, 64, 1),
]
_LARGE_GEMV = [(7168, 16384, 1), (4096, 7168, 8), (7168, 2048, 4), (151936, 1024, 1)]


def _gemv_cases(scope: Scope) -> Iterator[Case]:
    kernel, device, _, quick = scope
    for m, k, batches in _SMALL_GEMV + ([] if quick else _LARGE_GEMV):
        if not scope.takes(Gemv(m, k, batches)):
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
    (6, 300, 2400),
    (14, 520, 1232),
    (50, 260, 1104),
    (130, 140, 864),
    (1100, 520, 144),
    (1, 17000, 96),
    (1, 602, 4304),
]
_LARGE_LINEAR = [(1, 28672, 4096), (16, 4096, 14336), (128, 6144, 4096), (2048, 4096, 4096)]


def _plain_and_gated(case: Case) -> Iterator[Case]:
    yield case
    if case.expected.values.shape[-1] % 2 == 0:
        run = functools.partial(case.run, gated=True)
        yield Case(f"{case.label} gated", run, case.expected.gated())


def _as_kind_takes(
    kind: type[Problem], x: torch.Tensor, weight: NVFP4Tensor
) -> tuple[NVFP4Tensor, dict[str, Any], torch.Tensor]:
    """The weight and the options to pass, and the tokens that the product is then of."""
    if kind in (Nvfp4Linear, Nvfp4Experts):
        return weight.to_layout("blocked"), {"activations": "nvfp4"}, exactly_rounded(x)
    return weight, {"activations": "fp8"} if kind in (Fp8Linear, Fp8Experts) else {}, x


def _linear_cases(scope: Scope, kind: type[Linear] = Linear) -> Iterator[Case]:
    kernel, device, _, quick = scope
    exact = exact_fp8_linear if kind is Fp8Linear else exact_linear
    for tokens, n, k in _SMALL_LINEAR + ([] if quick else _LARGE_LINEAR):
        if not scope.takes(kind(tokens, n, k)):
            continue
        weight = random_weight((n, k), device, per_row=True)
        for dtype in HALF_DTYPES:
            x, bias = random_values((tokens, k), dtype, device), random_values((n,), dtype, device)
            given, options, values = _as_kind_takes(kind, x, weight)
            run = functools.partial(linear, x, given, bias, kernel=kernel, **options)
            label = f"tokens={tokens} N={n} K={k} {dtype}"
            yield from _plain_and_gated(Case(label, run, exact(values, weight, bias)))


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


def _gemm_operands(scope: Scope, problem_of: Callable[[Gemm], Problem]) -> list[Operands]:
    return [
        Operands.random(m, k, batches, scope.device, n=n)
        for m, n, k, batches in _SMALL_GEMM + ([] if scope.quick else _LARGE_GEMM)
        if scope.takes(problem_of(Gemm(m, n, k, batches)))
    ]


def _gemm_cases(scope: Scope) -> Iterator[Case]:
    for plain in _gemm_operands(scope, lambda problem: problem):
        expected = plain.expected(_GEMM_ALPHA)
        for operands, dtype in ((plain, torch.float16), (plain.blocked(), torch.bfloat16)):
            run = functools.partial(
                gemm, *operands, alpha=_GEMM_ALPHA, out_dtype=dtype, kernel=scope.kernel
            )
            yield Case(f"a={list(plain.a.shape)} b={list(plain.b.shape)} {dtype}", run, expected)


def _joined(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _grouped_gemm_cases(scope: Scope) -> Iterator[Case]:
    plain = _gemm_operands(scope, lambda problem: GroupedGemm((problem,)))
    expected = Expected(*map(_joined, zip(*(x.expected(_GEMM_ALPHA) for x in plain), strict=True)))

    def run(groups: list[Operands], dtype: torch.dtype) -> torch.Tensor:
        a, b, sfa, sfb = zip(*groups, strict=True)
        return _joined(
            grouped_gemm(a, b, sfa, sfb, alpha=_GEMM_ALPHA, out_dtype=dtype, kernel=scope.kernel)
        )

    for groups, dtype in ((plain, torch.float16), ([x.blocked() for x in plain], torch.bfloat16)):
        yield Case(f"{len(groups)} groups {dtype}", functools.partial(run, groups, dtype), expected)


# Each expert's tokens, N, K.
_SMALL_EXPERTS = [
    ((0, 3, 0, 0, 1), 200, 1088),
    ((20, 1, 0, 9), 77, 256),
    ((150, 0, 33), 130, 320),
    ((2, 5), 9, 48),
    ((1, 0, 70, 12), 136, 1120),
]
_LARGE_EXPERTS = [((1, 0, 0, 0) * 8, 1536, 2048), ((300, 17, 0, 129), 2048, 4096)]


def _expert_cases(scope: Scope, kind: type[Experts] = Experts) -> Iterator[Case]:
    kernel, device, _, quick = scope
    product = exact_fp8_linear if kind is Fp8Experts else exact_linear
    for counts, n, k in _SMALL_EXPERTS + ([] if quick else _LARGE_EXPERTS):
        if not scope.takes(kind(sum(counts), n, k, len(counts))):
            continue
        weight = random_weight((len(counts), n, k), device, per_row=True)
        offsets = torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32)
        for dtype in HALF_DTYPES:
            x = random_values((sum(counts) + 2, k), dtype, device)
            given, options, values = _as_kind_takes(kind, x, weight)
            run = functools.partial(grouped_linear, x, given, offsets, kernel=kernel, **options)
            label = f"tokens={counts} N={n} K={k} {dtype}"
            expected = exact_experts(values, weight, offsets, product)
            yield from _plain_and_gated(Case(label, run, expected))


def _input_gradient(grad: torch.Tensor, weight: NVFP4Tensor, offsets: torch.Tensor) -> torch.Tensor:
    x = grad.new_zeros((len(grad), weight.shape[-1]), requires_grad=True)
    return torch.autograd.grad(grouped_linear(x, weight, offsets), x, grad)[0]


def _transposed_cases(scope: Scope) -> Iterator[Case]:
    sizes = ((3, 8, 64), (70, 776, 192), (190, 264, 128), (200, 1032, 64), (300, 520, 320))
    for (tokens, n, k), dtype in itertools.product(sizes, HALF_DTYPES):
        is_half = dtype == torch.float16
        weight = random_weight((n, k), scope.device, per_row=is_half)
        given = weight if is_half else weight.to_layout("blocked")
        grad = random_values((tokens, n), dtype, scope.device)
        parts = grad, given.data, raw_scales(given), given.global_scale
        run = functools.partial(transposed_product, *parts, scope.kernel)
        expected = exact_transposed(grad, weight, by_torch=scope.kernel == "portable")
        yield Case(f"tokens={tokens} N={n} K={k} {dtype}", run, expected)


def _gradient_cases(scope: Scope) -> Iterator[Case]:
    for (counts, n, k), dtype in itertools.product(_SMALL_EXPERTS, HALF_DTYPES):
        is_half = dtype == torch.float16
        weight = random_weight((len(counts), n, k), scope.device, per_row=is_half)
        offsets = torch.tensor(counts, device=scope.device).cumsum(0, dtype=torch.int32)
        grad = random_values((sum(counts) + 2, n), dtype, scope.device)
        given = weight if is_half else weight.to_layout("blocked")
        run = functools.partial(_input_gradient, grad, given, offsets)
        label = f"tokens={counts} N={n} K={k} {dtype}"
        yield Case(label, run, exact_input_gradient(grad, weight, offsets))


# T, top_k, E, H, I, and the activation.
_MOE_LAYERS: list[tuple[int, int, int, int, int, str | SwiGLU]] = [
    (1, 2, 4, 512, 96, "silu"),
    (9, 3, 11, 1088, 64, "gelu_tanh"),
    (150, 2, 3, 256, 160, "relu2"),
    (5, 2, 3, 48, 16, "silu"),
    (1, 3, 4, 128, 208, "silu"),
    (2, 2, 4, 256, 64, SwiGLU(0.7, 0.9, alpha=1.702, offset=1.0)),
    (40, 2, 3, 256, 96, SwiGLU(0.7, 2.0, mode="tanh")),
]


def _moe_cases(scope: Scope) -> Iterator[Case]:
    kernel, device, _, _ = scope
    for (tokens, top_k, experts, h, i, activation), dtype in itertools.product(
        _MOE_LAYERS, HALF_DTYPES
    ):
        if not all(scope.takes(Experts(tokens * top_k, h, k, experts)) for k in (h, i)):
            continue
        up = random_weight((experts, i if activation == "relu2" else 2 * i, h), device)
        down = random_weight((experts, h, i), device, 1, per_row=True)
        weights = random_values((tokens, top_k), torch.float32, device)
        ids = (weights.abs() * 1000).long() % (experts + 1) - 1
        arguments = (random_values((tokens, h), dtype, device), up, down, ids, weights)
        terms: dict[str, Any] = {"activation": activation}
        if dtype == torch.float16:
            terms["biases"] = [random_values(x.shape[:2], dtype, device) for x in (up, down)]
            terms |= {"clamp": 0.7} if activation in ("silu", "gelu_tanh") else {}
        run = functools.partial(moe, *arguments, kernel=kernel, **terms)
        label = f"tokens={tokens} H={h} I={i} {activation} {dtype}"
        yield Case(label, run, exact_moe(*arguments, **terms))


def _round_trip(x: torch.Tensor) -> torch.Tensor:
    packed = quantize(x, 2.0**-7)
    scales = from_blocked(to_blocked(packed.scales), *packed.scales.shape)
    return NVFP4Tensor(packed.data, scales, scale_layout="linear").dequantize(x.dtype)


def _conversion_cases(scope: Scope) -> Iterator[Case]:
    for dtype in FLOAT_DTYPES:
        x = random_values((131, 80), dtype, scope.device)
        packed = quantize(x.cpu(), 2.0**-7)
        values = exact_values(packed.data, packed.scales).to(x.device)
        expected = Expected(values, torch.zeros_like(values))
        yield Case(f"{dtype}", functools.partial(_round_trip, x), expected)


def _norm_cases(scope: Scope) -> Iterator[Case]:
    for width, dtype in itertools.product((72, 4104), HALF_DTYPES):
        x, weight = (random_values(x, dtype, scope.device, len(x)) for x in ((3, width), (width,)))
        run = functools.partial(rms_norm, x, weight, 1e-5)
        yield Case(f"width={width} {dtype}", run, exact_norm(x, weight, 1e-5))


# Tokens, N, K, the block, and the scales' dtype.
_FP8_LAYERS = [
    (1, 33, 2304, (128, 128), torch.float32),
    (16, 70, 256, (1, 256), torch.bfloat16),
    (7, 40, 160, (1, 32), torch.float8_e8m0fnu),
    (35, 9, 2208, (4, 64), torch.float16),
    (70, 33, 96, (33, 96), torch.float32),
]


def _fp8_weight_cases(scope: Scope) -> Iterator[Case]:
    for (tokens, n, k, block, scale_dtype), dtype in itertools.product(_FP8_LAYERS, HALF_DTYPES):
        weight = random_fp8_weight(n, k, block, scope.device, scale_dtype)
        x, bias = (random_values(shape, dtype, scope.device) for shape in ((tokens, k), (n,)))
        label, values = f"N={n} K={k} block={block} {dtype}", exact_fp8_values(*weight)
        run = functools.partial(fp8_linear, x, *weight, bias)
        yield Case(f"tokens={tokens} {label}", run, exact_dense(x, values, bias))
        run = functools.partial(dequantize_fp8, *weight, dtype)
        yield Case(label, run, Expected(values, torch.zeros_like(values)))


def _wide_fp8_weight_cases(scope: Scope) -> Iterator[Case]:
    sizes = ((17, 5, 32), (70, 133, 800), (190, 264, 384), (200, 64, 1056), (300, 130, 544))
    for (tokens, n, k), dtype in itertools.product(sizes, HALF_DTYPES):
        is_half = dtype == torch.float16
        weight = random_fp8_weight(n, k, (1 if is_half else 48, k), scope.device, dtype)
        x = random_values((tokens, k), dtype, scope.device)
        bias = random_values((n,), dtype, scope.device) if is_half else None
        run = functools.partial(fp8_linear, x, *weight, bias)
        expected = exact_dense(x, exact_fp8_values(*weight), bias)
        yield Case(f"tokens={tokens} N={n} K={k} {dtype}", run, expected)


CASES: dict[str, Callable[[Scope], Iterator[Case]]] = {
    Gemv.op: _gemv_cases,
    Gemm.op: _gemm_cases,
    GroupedGemm.op: _grouped_gemm_cases,
    Linear.op: _linear_cases,
    Experts.op: _expert_cases,
    Nvfp4Linear.op: functools.partial(_linear_cases, kind=Nvfp4Linear),
    Nvfp4Experts.op: functools.partial(_expert_cases, kind=Nvfp4Experts),
    Fp8Linear.op: functools.partial(_linear_cases, kind=Fp8Linear),
    Fp8Experts.op: functools.partial(_expert_cases, kind=Fp8Experts),
    TransposedLinear.op: _transposed_cases,
    Fp8WeightLinear.op: _wide_fp8_weight_cases,
    "moe": _moe_cases,
    "gradients": _gradient_cases,
    "conversions": _conversion_cases,
    "rms_norm": _norm_cases,
    "fp8_weights": _fp8_weight_cases,
}


# Each call of these is one product, which `in_each_config` can vary.
_ON_SOME_GPUS = (Fp8Linear.op, Fp8Experts.op, TransposedLinear.op, Fp8WeightLinear.op)
PRODUCTS = (*OPERATIONS, *_ON_SOME_GPUS)


def kernels_to_check(op: str, device: torch.device) -> list[str]:
    if op in _ON_SOME_GPUS:  # "auto" may take another path instead
        return list(kernels_on(op, target_of(device)))
    if op in (*OPERATIONS, "moe"):
        return kernels(Experts.op if op == "moe" else op, device)
    return ["auto"]
