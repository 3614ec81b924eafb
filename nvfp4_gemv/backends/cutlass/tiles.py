"""CUTLASS's tiles, and what a launch of them does."""

from __future__ import annotations

from typing import NamedTuple

from ...core.formats import BLOCK, ceil_div
from ..cost import Step, pass_over
from ..target import Target

SM_ROWS = 128  # a taller tile takes two SMs
STAGE_K = 256


class CutlassTile(NamedTuple):
    tile_rows: int
    tile_tokens: int
    splits: int = 1

    def tiles_of(self, tokens: int, n: int) -> int:
        return ceil_div(n, self.tile_rows) * ceil_div(tokens, self.tile_tokens)

    def step(self, family: str, count: float, k: int, size: float, target: Target) -> Step:
        sms = round(count) * self.splits * self.tile_rows // SM_ROWS
        tiles = ceil_div(sms, target.sm_count)
        streaming = {"stage": tiles * k / (self.splits * STAGE_K)}
        serial = {"launch": 1.0, "tile_end": tiles, "sender": self.splits - 1}
        return Step(f"{family}.{self.tile_rows}x{self.tile_tokens}", size, streaming, serial)


def relayouts(*operands: tuple[int, int]) -> list[Step]:
    """A launch that blocks the scales of each, given its rows and its K."""
    return [pass_over("copy", 2 * rows * k / BLOCK) for rows, k in operands]
