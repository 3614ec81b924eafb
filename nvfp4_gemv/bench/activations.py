"""`linear` with FP8 and NVFP4 activations. Their times include rounding the tokens."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from ..backends.target import target_of
from ..core.tensor import NVFP4Tensor
from ..ops.linear import linear
from ..ops.product import gemm
from ..ops.quantize import quantize
from ..testing.fp8_reference import exact_fp8_linear
from ..testing.reference import exact_linear, exactly_rounded, random_weight
from . import timing
from .linear import SHAPES, random_tokens
from .suite import Row, Suite, geometric_means

FP8_TOKENS = (256, 1024, 4096)
NVFP4_TOKENS = (1, 16, 128, 1024, 4096)
INPUT_SCALE = 0.002


@functools.lru_cache(maxsize=1)
def _weights(n: int, k: int) -> list[NVFP4Tensor]:
    copies = timing.brief_copies(n * k * 9 // 16)
    return [random_weight((n, k), "cuda", seed) for seed in range(copies)]


def measure_fp8(n: int, k: int, tokens: int) -> Row:
    x, weights = random_tokens(tokens, k), _weights(n, k)
    rounded = [functools.partial(linear, x, weight, activations="fp8") for weight in weights]
    exact = [functools.partial(linear, x, weight) for weight in weights]
    if not torch.equal(result := rounded[0]()[-8:], exact[0]()[-8:]):
        timing.require_correct("FP8 linear", exact_fp8_linear(x[-8:], weights[0]), result)
    dense = [weight.dequantize(x.dtype) for weight in weights[: timing.brief_copies(2 * n * k)]]
    cublas = [functools.partial(torch.nn.functional.linear, x, weight) for weight in dense]
    ours, unrounded, theirs = timing.in_turns([rounded, exact, cublas])
    row: Row = {"N, K": f"{n}, {k}", "tokens": tokens, "FP8": ours, "exact": unrounded}
    return row | {"cuBLAS bf16": theirs, "speed-up": theirs / ours}


def _scaled_mm(x: NVFP4Tensor, weight: NVFP4Tensor) -> torch.Tensor:
    a, b = (part.data.view(torch.float4_e2m1fn_x2) for part in (x, weight))
    sfa, sfb = (part.scales.view(torch.float8_e4m3fn) for part in (x, weight))
    return torch._scaled_mm(a, b.T, sfa, sfb, out_dtype=torch.bfloat16)


def measure_nvfp4(n: int, k: int, tokens: int) -> Row:
    """`gemm` and `torch._scaled_mm` get tokens that are quantised already."""
    x, plain = random_tokens(tokens, k), _weights(n, k)
    weights = [weight.to_layout("blocked") for weight in plain]
    packed = quantize(x, INPUT_SCALE).to_layout("blocked")
    scale = packed.scale_or_one()
    layer = functools.partial(linear, x, activations="nvfp4", input_scale=scale)
    alpha = scale * plain[0].scale_or_one()

    def product(weight: NVFP4Tensor) -> torch.Tensor:
        operands = (packed.data, weight.data, packed.scales, weight.scales)
        return gemm(*operands, scale_layout="blocked", alpha=alpha, out_dtype=torch.bfloat16)

    expected = exact_linear(exactly_rounded(x[-8:], scale), plain[0])
    for call in (layer, product):
        timing.require_correct(f"W4A4 at {n, k, tokens}", expected, call(weights[0])[-8:])
    rivals: list[Callable[[NVFP4Tensor], object]] = [layer, product]
    if target_of(x.device).fp4_tensor_cores:
        rivals.append(functools.partial(_scaled_mm, packed))
    whole, ours, *theirs = timing.in_turns(
        [[functools.partial(call, weight) for weight in weights] for call in rivals]
    )
    row: Row = {"N, K": f"{n}, {k}", "tokens": tokens, "linear": whole, "gemm": ours}
    peer = theirs[0] if theirs else None
    return row | {"torch._scaled_mm": peer, "speed-up": peer and peer / ours}


def measure_fitting(tokens: int, k: int) -> Row:
    x = random_tokens(tokens, k)
    fitted, given = (
        timing.graph_time([functools.partial(quantize, x, scale)])
        for scale in (None, quantize(x).global_scale)
    )
    return {"tokens": tokens, "K": k, "fitted": fitted, "given": given, "added": fitted - given}


SUITES = {
    "fp8": Suite(
        "linear with FP8 activations (µs); the speed-up is over cuBLAS",
        [functools.partial(measure_fp8, *shape, x) for shape in SHAPES for x in FP8_TOKENS],
        lambda rows: geometric_means(rows, "tokens", ["FP8", "exact", "cuBLAS bf16", "speed-up"]),
    ),
    "block-scaled": Suite(
        "W4A4 (µs), beside torch._scaled_mm where the GPU has FP4 tensor cores",
        [functools.partial(measure_nvfp4, *shape, x) for shape in SHAPES[:4] for x in NVFP4_TOKENS],
        lambda rows: geometric_means(rows, "tokens", ["linear", "gemm", "speed-up"]),
    ),
    "fit": Suite(
        "quantize with a fitted global scale, and with a given one (µs)",
        [functools.partial(measure_fitting, x, k) for k in (4096, 14336) for x in (1, 16, 64)],
    ),
}
