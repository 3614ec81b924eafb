"""The CPU's kernels, beside torch's own in bfloat16 and int4. Weights outgrow the caches."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

from .._native import INSTRUCTION_SETS
from ..core import conversions
from ..core.repeat import paused
from ..ops.fp8_linear import fp8_linear
from ..ops.linear import linear
from ..ops.product import gemv
from ..ops.quantize import quantize
from ..testing.fp8_weights import exact_dense, exact_fp8_values, random_fp8_weight
from ..testing.reference import Operands, exact_linear, random_values, random_weight, safe_alpha
from . import timing
from .suite import Row, Suite

N, K = 4096, 4096
COPIES = 24  # 226 MB in NVFP4
INT4_GROUP = 32
FP8_SCALES = {
    "tensor": ((N, K), torch.float32),
    "row": ((1, K), torch.float32),
    "128 x 128": ((128, 128), torch.float32),
    "1 x 32": ((1, 32), torch.float8_e8m0fnu),
}
ROUNDS = 5
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 32


@contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _in_turns(contestants: Sequence[tuple[int, Sequence[timing.Call]]]) -> list[float]:
    """Each one's median microseconds a call, on its number of threads, after a round to warm up."""

    def lap(count: int, calls: Sequence[timing.Call]) -> float:
        with threads(count):
            start = time.perf_counter()
            for call in calls:
                call()
            return 1e6 * (time.perf_counter() - start) / len(calls)

    laps = [[lap(*contestant) for contestant in contestants] for _ in range(ROUNDS + 1)]
    return [statistics.median(own) for own in zip(*laps[1:], strict=True)]


def _row(case: str, ours: Sequence[timing.Call], peer: str, theirs: Sequence[timing.Call]) -> Row:
    one, two, other = _in_turns([(1, ours), (2, ours), (1, theirs)])
    row: Row = {"case": case, "ours": one, "peer": peer, "peer's": other}
    return row | {"speed-up": other / one, "two threads over one": one / two}


def _linear_calls(x: torch.Tensor, copies: int, kernel: str = "auto") -> list[timing.Call]:
    weights = [random_weight((N, K), "cpu", seed) for seed in range(copies)]
    expected = exact_linear(x[-1:], weights[0])
    timing.require_correct("linear", expected, linear(x, weights[0], kernel=kernel)[-1:])
    return [functools.partial(linear, x, weight, kernel=kernel) for weight in weights]


def _bf16_calls(x: torch.Tensor) -> list[timing.Call]:
    dense = random_values((N, K), torch.bfloat16, "cpu")
    return [functools.partial(torch.nn.functional.linear, x, dense.clone()) for _ in range(8)]


def measure_linear(tokens: int) -> Row:
    x, copies = random_values((tokens, K), torch.bfloat16, "cpu"), COPIES // (1 + tokens // 64)
    ours = _linear_calls(x, copies)
    return _row(f"linear of {tokens} x {N} x {K}", ours, "bf16", _bf16_calls(x))


def measure_fp8(tokens: int, scaling: str) -> Row:
    x, (block, dtype) = random_values((tokens, K), torch.bfloat16, "cpu"), FP8_SCALES[scaling]
    weight = codes, scales, _ = random_fp8_weight(N, K, block, "cpu", dtype)
    expected = exact_dense(x[-1:], exact_fp8_values(*weight))
    timing.require_correct("fp8_linear", expected, fp8_linear(x, *weight)[-1:])
    copies = [(codes.clone(), scales.clone(), block) for _ in range(COPIES // 2)]
    ours = [functools.partial(fp8_linear, x, *copy) for copy in copies]
    return _row(f"FP8 weight, {tokens} tokens, {scaling} scales", ours, "bf16", _bf16_calls(x))


def measure_int4() -> Row:
    """ATEN_CPU_CAPABILITY=avx2 holds torch to AVX2, and then ours is held to that too."""
    x = random_values((1, K), torch.bfloat16, "cpu")
    aten: Any = torch.ops.aten
    codes = aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (N, K)).int(), 1)
    scales = random_values((K // INT4_GROUP, N, 2), torch.bfloat16, "cpu")
    product = aten._weight_int4pack_mm_for_cpu
    theirs = [
        functools.partial(product, x, codes.clone(), INT4_GROUP, scales.clone())
        for _ in range(COPIES)
    ]
    is_avx2 = torch.backends.cpu.get_cpu_capability() == "AVX2" and "avx2" in INSTRUCTION_SETS
    kernel = "avx2" if is_avx2 else "auto"
    return _row(f"one token, on {kernel}", _linear_calls(x, COPIES, kernel), "int4", theirs)


def measure_gemv() -> Row:
    operands = [Operands.random(N, K, 1, "cpu", seed=seed) for seed in range(COPIES)]
    ours = [functools.partial(gemv, *each, alpha=safe_alpha(K)) for each in operands]
    timing.require_correct("gemv", operands[0].expected(safe_alpha(K)), ours[0]())
    reads = [torch.ones(N * K * 9 // 16 // 4).sum for _ in range(COPIES)]
    return _row("gemv", ours, "pure read", reads)


def measure_search() -> Row:
    search = functools.partial(
        quantize, random_values((1024, K), torch.bfloat16, "cpu"), search=True
    )
    in_torch = mock.patch.object(conversions, "INSTRUCTION_SETS", ())(
        paused("a peer")(lambda: search())
    )
    if not torch.equal(search().data, in_torch().data):
        raise RuntimeError("quantize is wrong: its codes are not those of plain torch")
    return _row("quantize(search=True)", [search], "plain torch", [in_torch])


def measure_generate() -> Row:
    from transformers import AutoModelForCausalLM

    from ..integrations.transformers import quantize_model

    def generating(change: Callable[[Any], object]) -> timing.Call:
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
        change(model)
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        return functools.partial(model.generate, torch.arange(10, 26)[None], **lengths)

    ours, theirs = generating(quantize_model), generating(lambda model: None)
    return _row(f"SmolLM2, {NEW_TOKENS} new tokens", [ours], "bf16", [theirs])


_TOKENS = (1, 8, 256)
_LINEAR = [functools.partial(measure_linear, tokens) for tokens in _TOKENS]
_FP8 = [functools.partial(measure_fp8, tokens, name) for tokens in _TOKENS for name in FP8_SCALES]
SUITES = {
    "cpu": Suite(
        "The CPU, on one thread (µs)",
        [*_LINEAR, *_FP8, measure_int4, measure_gemv, measure_search, measure_generate],
    )
}
