"""Chooses the wgmma kernel's tile and cluster (csrc/sm90a/kernel.cuh) by estimating their time."""

from __future__ import annotations

from typing import NamedTuple

from ..formats import ceil_div
from .target import Target

TILE_ROWS = 128
STAGE_K = 256
TILE_TOKENS = (32, 64, 96, 128, 160, 192, 256)
MAX_CLUSTER = 8


class WgmmaConfig(NamedTuple):
    tile_tokens: int
    splits: int
    sharers: int
    ws: int = 4
    flags: int = 0


def candidates(k: int) -> list[WgmmaConfig]:
    return [
        WgmmaConfig(tile_tokens, splits, sharers)
        for tile_tokens in TILE_TOKENS
        for sharers in (1, 2)
        for splits in range(1, min(MAX_CLUSTER // sharers, ceil_div(max(k, 1), STAGE_K)) + 1)
    ]


def works(config: WgmmaConfig, tokens: int, n: int) -> int:
    return ceil_div(tokens, config.tile_tokens) * ceil_div(n, TILE_ROWS * config.sharers)


def microseconds(config: WgmmaConfig, work_count: int, k: int, target: Target) -> float:
    capacity = target.cluster_capacity[config.splits * config.sharers - 1]
    stages = ceil_div(ceil_div(k, STAGE_K), config.splits)
    stage = max(0.75, config.tile_tokens / 100)
    tile = stages * stage + 1 + (config.splits > 1) * (1 + config.tile_tokens / 100)
    return ceil_div(work_count, capacity) * tile


def wgmma_config(tokens: int, n: int, k: int, batches: int, target: Target) -> WgmmaConfig:
    return min(
        candidates(k),
        key=lambda config: microseconds(config, batches * works(config, tokens, n), k, target),
    )
