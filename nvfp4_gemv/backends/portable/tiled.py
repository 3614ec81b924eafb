"""Chooses the portable kernel's tile and grid (csrc/sm80/tile_kernel.cuh) by estimating its time.

Times are microseconds on an H100, and only their ratios matter.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..core.formats import ceil_div
from ..core.problems import Linear
from .target import Target

FLAG_BYTES = 128  # for each CTA; kPortableFlagBytes in csrc/sm80/linear_portable.h
RIVALS = 6  # configurations that `autotune` tries


class TileConfig(NamedTuple):
    tile_tokens: int
    tile_rows: int
    ctas: int
    spread: bool

    def workspace_bytes(self) -> int:
        return self.spread * self.ctas * (FLAG_BYTES + 4 * self.tile_tokens * self.tile_rows)


class Tile(NamedTuple):
    """One of csrc/sm80/tile_shapes.cuh."""

    tokens: int
    rows: int
    stage_k: int
    stage_time: float
    end_time: float
    ctas_per_sm: int = 1
    in_step: float = 1.0  # the slowdown when the CTAs that share tiles are all at the same few k

    def count(self, problem: Linear) -> int:
        token_tiles = ceil_div(problem.tokens, self.tokens)
        return problem.batches * token_tiles * ceil_div(problem.n, self.rows)


TILES = {
    (tile.tokens, tile.rows): tile
    for tile in (
        Tile(8, 32, 512, 0.43, 0.5),
        Tile(8, 64, 512, 0.79, 0.6),
        Tile(16, 32, 512, 0.72, 0.6),
        Tile(16, 128, 256, 0.90, 0.6, in_step=1.08),
        Tile(32, 64, 256, 0.70, 0.8),
        Tile(32, 128, 256, 1.20, 0.9, in_step=1.08),
        Tile(64, 128, 128, 0.89, 0.9, in_step=1.08),
        Tile(128, 128, 64, 1.42, 3.0, ctas_per_sm=2),
    )
}
GROUP_TILES = [TILES[size] for size in ((16, 128), (64, 128), (128, 128))]


def is_tiny(problem: Linear, target: Target) -> bool:
    """Whether the smallest tiles finish before Hopper's kernels have made up for their set-up."""
    tiles = TILES[8, 32].count(problem)
    # With so few rows, the others cannot reach most SMs.
    k_per_sm = 2048 if problem.n <= 256 else 1024
    return tiles <= target.sm_count and tiles * problem.k <= k_per_sm * target.sm_count


def _estimates(
    tile: Tile, problems: Sequence[Linear], target: Target
) -> Iterator[tuple[float, TileConfig]]:
    count, most = max(1, sum(map(tile.count, problems))), tile.ctas_per_sm * target.sm_count
    depths = {ceil_div(problem.k, tile.stage_k) for problem in problems}
    stages = max(depths, default=0)
    whole = ceil_div(count, most) * (stages * tile.stage_time + tile.end_time)
    yield whole, TileConfig(tile.tokens, tile.rows, most, False)
    if len(depths) != 1 or count % most == 0:
        return
    kilobytes = min(tile.tokens, max(x.tokens for x in problems)) * tile.rows / 256
    # With a whole number of CTAs for each tile, none has two segments.
    evenly = (count * ways for ways in (2, 3, 4, 6, 8, 12, 16) if ways <= stages)
    for ctas in {most, *(ctas for ctas in evenly if ctas <= most)}:
        segments, slowdown = (1, tile.in_step) if ctas % count == 0 else (count / ctas + 1, 1)
        senders = min(ceil_div(ctas, count), stages) - (ctas % count == 0)
        run = ceil_div(count * stages, ctas) * tile.stage_time
        time = slowdown * run + segments * tile.end_time
        handoff = 0.9 + kilobytes * (0.03 + 0.022 * senders) + 0.05 * senders
        yield time + handoff, TileConfig(tile.tokens, tile.rows, ctas, True)


def ranked_configs(
    tiles: Sequence[Tile], problems: Sequence[Linear], target: Target
) -> list[TileConfig]:
    estimates = sorted(x for tile in tiles for x in _estimates(tile, problems, target))
    return [config for _, config in estimates[:RIVALS]]
