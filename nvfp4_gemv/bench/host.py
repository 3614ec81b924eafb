"""What an eager call costs the host, on sizes so small that the GPU waits for it."""

from __future__ import annotations

import statistics
from functools import partial

import torch

from ..nn import NVFP4Linear
from ..ops.linear import linear
from ..ops.moe import moe
from ..ops.product import gemm, gemv
from ..ops.quantize import quantize
from . import timing
from .suite import Row, Suite

SIZE = 1024
EXPERTS, TOP_K, HIDDEN = 8, 2, 256


def _calls(tokens: int, device: str) -> dict[str, tuple[timing.Call, timing.Call]]:
    """Ours, and the call of torch's that it is set beside."""

    def values(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device=device, dtype=torch.bfloat16)

    plain = torch.nn.Linear(SIZE, SIZE, False, device, torch.bfloat16).requires_grad_(False)
    layer, x, trained = NVFP4Linear.from_linear(plain), values(tokens, SIZE), values(tokens, SIZE)
    weight, packed, vector = layer.packed, quantize(x), quantize(x[0])
    up, down = (quantize(values(EXPERTS, *shape)) for shape in ((2 * HIDDEN, SIZE), (SIZE, HIDDEN)))
    shares, ids = values(tokens, EXPERTS).topk(TOP_K)
    theirs, theirs_trained = (
        partial(torch.nn.functional.linear, rows, plain.weight)
        for rows in (x, trained.requires_grad_())
    )
    raw = packed.data, weight.data, packed.scales, weight.scales
    raw_gemv = weight.data, vector.data, weight.scales, vector.scales
    return {
        "linear": (partial(linear, x, weight), theirs),
        "NVFP4Linear": (partial(layer, x), partial(plain, x)),
        "linear, with a gradient": (partial(linear, trained, weight), theirs_trained),
        "NVFP4Linear, with a gradient": (partial(layer, trained), partial(plain, trained)),
        "gemv": (partial(gemv, weight, vector), theirs),
        "gemv, raw operands": (partial(gemv, *raw_gemv, scale_layout="linear"), theirs),
        "gemm": (partial(gemm, packed, weight), theirs),
        "gemm, raw operands": (partial(gemm, *raw, scale_layout="linear"), theirs),
        "moe": (partial(moe, x, up, down, ids, shares), theirs),
        "quantize": (partial(quantize, x), theirs),
    }


def measure(tokens: int) -> list[Row]:
    rows: list[Row] = []
    for name, calls in _calls(tokens, "cuda").items():
        # In turns, since the host's speed drifts.
        turns = [[timing.host_time(x, torch.cuda.synchronize) for x in calls] for _ in range(5)]
        ours, theirs = (statistics.median(times) for times in zip(*turns, strict=True))
        rows.append(
            {"tokens": tokens, "call": name, "ours": ours, "torch": theirs, "ratio": ours / theirs}
        )
    return rows


SUITES = {"host": Suite("Host time of an eager call (µs)", [partial(measure, x) for x in (1, 16)])}
