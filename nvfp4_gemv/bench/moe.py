"""A whole MoE layer: beside its peers, and its awkward cases beside the nearest plain ones."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..core.tensor import NVFP4Tensor
from ..ops.moe import moe
from ..testing.reference import exact_moe, random_values, random_weight
from . import moe_peers, peers, timing
from .linear import random_tokens, summarize
from .moe_peers import MoeLayer
from .suite import Row, Suite, worst

# E, top_k, H, I
SHAPES = ((128, 8, 2048, 768), (256, 8, 2048, 512), (160, 8, 5120, 1536), (256, 8, 7168, 256))
OTHER_SHAPES = ((8, 2, 4096, 14336), (128, 8, 4096, 1408), (512, 10, 2048, 512))
TOKENS = (1, 8, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
FEWER_TOKENS = (1, 8, 32, 256, 1024, 4096)
FP8_TOKENS = 256
PEERS = {"Humming": moe_peers.humming, "Marlin": moe_peers.marlin}


class Mixture(NamedTuple):
    experts: int
    top_k: int
    h: int
    i: int
    activation: str = "silu"

    def label(self) -> Row:
        return {"E, top_k, H, I": ", ".join(map(str, self[:4]))}


# Each with the plain layer that has as many weights, or the next I that is a multiple of 64.
CLIFFS = (
    ("relu2", Mixture(64, 6, 2688, 1920, "relu2"), Mixture(64, 6, 2688, 1280)),
    ("relu2", Mixture(128, 8, 2048, 768, "relu2"), Mixture(128, 8, 2048, 512)),
    ("odd I", Mixture(128, 8, 2048, 464), Mixture(128, 8, 2048, 512)),
    ("odd I", Mixture(128, 8, 2048, 752), Mixture(128, 8, 2048, 768)),
)
RANKS = 8
RANK_SHAPES = ((32, 8, 7168, 2048), (16, 8, 2048, 768))  # E is one rank's
RANK_TOKENS = (8, 32, 64, 128, 256, 1024, 4096, 8192)


class Batch(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


def random_batch(mixture: Mixture, tokens: int, skewed: bool = False, ranks: int = 1) -> Batch:
    """Skewed odds follow Zipf's law. The experts of other ranks have the id -1."""
    experts = ranks * mixture.experts
    x = random_tokens(tokens, mixture.h)
    logits = random_values((tokens, experts), torch.float32, x.device)
    if skewed:
        logits -= torch.arange(experts, device=x.device).log1p()
    logits[0, : mixture.top_k] += 10  # so that one token's turns share no expert
    weights, ids = logits.softmax(-1).topk(mixture.top_k)
    return Batch(x, ids.where(ids < mixture.experts, -1).int(), weights)


@functools.lru_cache(maxsize=2)
def _weights(mixture: Mixture) -> tuple[NVFP4Tensor, NVFP4Tensor]:
    experts, _, h, i, activation = mixture
    rows = i if activation == "relu2" else 2 * i
    return random_weight((experts, rows, h), "cuda"), random_weight((experts, h, i), "cuda", 1)


@functools.lru_cache(maxsize=len(PEERS))
def _peer(name: str, mixture: Mixture) -> list[MoeLayer]:
    return PEERS[name](*_weights(mixture))


def _calls(layer: MoeLayer, mixture: Mixture, batch: Batch, tokens: int) -> list[timing.Call]:
    """They take turns over the experts, so that L2 stays cold. Many tokens read most experts."""
    x, ids, weights = batch
    turns = range(min(max(128 // tokens, 2), 16))
    routes = (ids.where(ids < 0, (ids + turn * mixture.top_k) % mixture.experts) for turn in turns)
    return [functools.partial(layer, x, route, weights) for route in routes]


def _ours(mixture: Mixture, **options: Any) -> MoeLayer:
    gate_up, down = _weights(mixture)
    options["activation"] = mixture.activation
    return lambda x, ids, weights: moe(x, gate_up, down, ids, weights, **options)


def _check(
    mixture: Mixture, batch: Batch, ours: MoeLayer, rough: dict[str, list[MoeLayer]]
) -> None:
    """float64 is slow, so on one token: the last that has an expert here."""
    token = batch.ids.ge(0).any(1).nonzero()[-1]
    x, ids, weights = (part[token] for part in batch)
    expected = exact_moe(x, *_weights(mixture), ids, weights, mixture.activation)
    timing.require_correct("moe", expected, ours(*batch)[token])
    for name, layers in rough.items():
        for layer in layers:
            limit = 0.1 if name == "fp8" else peers.DISTANCE
            peers.require_near(name, expected, layer(*batch)[token], limit)


def _in_turns(contestants: Sequence[Sequence[timing.Call]]) -> list[float]:
    timing.release_memory()
    return timing.in_turns(contestants, lambda calls: timing.graph_time(calls, 5, len(calls)))


def _ratio(over: float | None, under: float | None) -> float | None:
    return None if over is None or under is None else over / under


def measure(mixture: Mixture, tokens: int, skewed: bool = False, ampere: bool = False) -> Row:
    batch = random_batch(mixture, tokens, skewed)
    ours = _ours(mixture, kernel="portable" if ampere else "auto")
    others = {name: _peer(name, mixture) for name in (["Marlin"] if ampere else PEERS)}
    if not ampere:
        others["fp8"] = [_ours(mixture, activations="fp8")] if tokens >= FP8_TOKENS else []
    layers = [ours, *(layer for settings in others.values() for layer in settings)]
    with timing.alone() if ampere else contextlib.nullcontext():
        _check(mixture, batch, ours, others)
        calls = [_calls(layer, mixture, batch, tokens) for layer in layers]
        times = dict(zip(layers, _in_turns(calls), strict=True))
    best = {name: min((times[x] for x in each), default=None) for name, each in others.items()}
    peer = min(filter(None, map(best.get, PEERS)), default=None)
    row = mixture.label() | {"tokens": tokens, "ours": times[ours]} | best
    row["speed-up"] = _ratio(peer, times[ours])
    return row if ampere else row | {"fp8 speed-up": _ratio(peer, best["fp8"])}


def _over_plain(case: str, tokens: int, *pair: tuple[Mixture, Batch]) -> Row:
    for mixture, batch in pair:
        _check(mixture, batch, _ours(mixture), {})
    own, plain = _in_turns([_calls(_ours(each), each, batch, tokens) for each, batch in pair])
    row: Row = {"case": case, **pair[0][0].label(), "tokens": tokens}
    return row | {"ours": own, "plain": plain, "ratio": own / plain}


def measure_cliff(case: str, awkward: Mixture, plain: Mixture, tokens: int) -> Row:
    return _over_plain(case, tokens, *((x, random_batch(x, tokens)) for x in (awkward, plain)))


def measure_rank(mixture: Mixture, tokens: int) -> Row:
    """The plain case has the same products: a token for each id that is not -1."""
    x, ids, weights = batch = random_batch(mixture, tokens, ranks=RANKS)
    rows, slots = ids.ge(0).nonzero().T
    plain = Batch(x[rows], ids[rows, slots, None], weights[rows, slots, None])
    return _over_plain(f"1 of {RANKS} ranks", tokens, (mixture, batch), (mixture, plain))


def _cases(
    run: Callable[..., Row], shapes: Sequence[tuple[int, int, int, int]], counts: Sequence[int]
) -> list[Callable[[], Row]]:
    return [functools.partial(run, Mixture(*x), tokens) for x in shapes for tokens in counts]


def _summary(rows: list[Row]) -> list[Row]:
    return summarize(rows, [name for name in rows[0] if name.endswith("speed-up")])


_OVER_PEERS = "(µs); the speed-ups are over the better peer"
SUITES = {
    "moe": Suite(f"moe {_OVER_PEERS}", _cases(measure, SHAPES, TOKENS), _summary),
    "moe-shapes": Suite(
        f"moe on other shapes {_OVER_PEERS}", _cases(measure, OTHER_SHAPES, FEWER_TOKENS), _summary
    ),
    "moe-skewed": Suite(
        f"moe under skewed routing {_OVER_PEERS}",
        _cases(functools.partial(measure, skewed=True), SHAPES, FEWER_TOKENS[1:]),
        _summary,
    ),
    "moe-cliffs": Suite(
        "moe's awkward cases, against the nearest plain ones (µs), and the worst",
        [
            *_cases(measure_rank, RANK_SHAPES, RANK_TOKENS),
            *(functools.partial(measure_cliff, *x, t) for x in CLIFFS for t in FEWER_TOKENS),
        ],
        lambda rows: worst(rows, "ratio", 5),
    ),
    "ampere-moe": Suite(
        "moe on Ampere's path (µs); the speed-up is over Marlin",
        _cases(functools.partial(measure, ampere=True), SHAPES, FEWER_TOKENS),
        _summary,
    ),
}
