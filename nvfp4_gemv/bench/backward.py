"""A frozen layer's forward and backward pass on the GPU, beside bfloat16's."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from ..ops.linear import linear
from ..testing.reference import random_weight
from . import timing
from .linear import SHAPES
from .suite import Row, Suite, geometric_means

LLAMA_8B_SHAPES = SHAPES[:4]
TOKENS = (512, 4096)


def measure(n: int, k: int) -> list[Row]:
    packed = [random_weight((n, k), "cuda", seed) for seed in range(timing.brief_copies(2 * n * k))]
    dense = [weight.dequantize(torch.bfloat16) for weight in packed]
    rows: list[Row] = []
    for tokens in TOKENS:
        x, grad = (torch.randn(tokens, size, device="cuda").bfloat16() for size in (k, n))
        ours, theirs = timing.in_turns(
            [
                [partial(_both_passes, product, x, weight, grad) for weight in weights]
                for product, weights in ((linear, packed), (torch.nn.functional.linear, dense))
            ]
        )
        row: Row = {"N, K": f"{n}, {k}", "tokens": tokens, "NVFP4": ours, "bf16": theirs}
        rows.append(row | {"ratio": ours / theirs})
    timing.release_memory()
    return rows


def _both_passes(
    product: Callable[..., torch.Tensor], x: torch.Tensor, weight: object, grad: torch.Tensor
) -> object:
    x = x.detach().requires_grad_()
    return torch.autograd.grad(product(x, weight), x, grad)


SUITES = {
    "backward": Suite(
        "A frozen layer's forward and backward pass (µs)",
        [partial(measure, *shape) for shape in LLAMA_8B_SHAPES],
        lambda rows: geometric_means(rows, "tokens", ["ratio"]),
    )
}
