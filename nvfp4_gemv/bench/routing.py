"""`grouped_linear` under level and skewed routing, and where K is no multiple of 64."""

from __future__ import annotations

import functools

import torch

from ..core.formats import ceil_div
from ..core.tensor import NVFP4Tensor
from ..ops.grouped_linear import grouped_linear
from ..testing.reference import exact_linear, expert_of, random_weight
from . import timing
from .linear import random_tokens
from .suite import Row, Suite, worst

SHAPES = ((256, 7168, 256), (128, 1536, 2048), (64, 2048, 7168))  # E, N, K
ROWS = (8, 64, 512, 2048, 32768)
ROUTINGS = ("level", "Zipf", "eight busy", "one busy")
TAIL_SHAPES = ((64, 2048, 352), (128, 2048, 96))
TAIL_ROWS = (8, 64, 512, 4096)
ROUTES = 8  # calls take turns over these, each with other experts busy


def routes(routing: str, experts: int, rows: int) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    ranks = torch.arange(1.0, experts + 1)
    busy = {"eight busy": 8, "one busy": 1}.get(routing, experts)
    odds = 1 / ranks if routing == "Zipf" else (ranks <= busy).float()
    counts = odds.multinomial(rows, True, generator=generator).bincount(minlength=experts)
    shuffled = (counts[torch.randperm(experts, generator=generator)] for _ in range(ROUTES))
    return [x.cumsum(0, dtype=torch.int32).cuda() for x in shuffled]


@functools.lru_cache(maxsize=2)
def _layer(experts: int, n: int, k: int) -> NVFP4Tensor:
    return random_weight((experts, n, k), "cuda")


@functools.lru_cache(maxsize=1)
def _dense_layer(experts: int, n: int, k: int) -> torch.Tensor:
    return _layer(experts, n, k).dequantize(torch.bfloat16).mT


def calls_on(x: torch.Tensor, layer: NVFP4Tensor, offsets: list[torch.Tensor]) -> list[timing.Call]:
    calls = [functools.partial(grouped_linear, x, layer, ends) for ends in offsets]
    # float64 is slow, so only the last row, which is the last busy expert's.
    expert = int(offsets[0].argmax())
    own = expert_of(layer, expert)
    timing.require_correct("grouped_linear", exact_linear(x[-1:], own), calls[0]()[-1:])
    return [*calls]


def measure(experts: int, n: int, k: int, rows: int) -> list[Row]:
    x, dense, results = random_tokens(rows, k), _dense_layer(experts, n, k), list[Row]()
    for routing in ROUTINGS:
        offsets = routes(routing, experts, rows)
        ours = timing.brief_time(calls_on(x, _layer(experts, n, k), offsets))
        theirs = timing.brief_time(
            [functools.partial(torch._grouped_mm, x, dense, ends) for ends in offsets]
        )
        row: Row = {"E, N, K": f"{experts}, {n}, {k}", "rows": rows, "routing": routing}
        results.append(row | {"ours": ours, "bf16": theirs, "ours / bf16": ours / theirs})
    return results


def measure_tail(experts: int, n: int, k: int, rows: int) -> Row:
    offsets = routes("level", experts, rows)
    own, whole = timing.in_turns(
        [
            calls_on(random_tokens(rows, size), _layer(experts, n, size), offsets)
            for size in (k, ceil_div(k, 64) * 64)
        ]
    )
    row: Row = {"E, N, K": f"{experts}, {n}, {k}", "rows": rows}
    return row | {"ours": own, "next K": whole, "ratio": own / whole}


SUITES = {
    "routing": Suite(
        "grouped_linear against torch._grouped_mm in bfloat16 (µs), and the worst",
        [functools.partial(measure, *shape, rows) for shape in SHAPES for rows in ROWS],
        lambda rows: worst(rows, "ours / bf16", 3),
    ),
    "expert-tails": Suite(
        "grouped_linear where K is no multiple of 64, against the next K that is (µs)",
        [functools.partial(measure_tail, *shape, x) for shape in TAIL_SHAPES for x in TAIL_ROWS],
    ),
}
