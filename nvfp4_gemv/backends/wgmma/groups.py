"""`grouped_gemm` on wgmma. Each group takes the smallest tile that cuts it no more often."""

from __future__ import annotations

from collections.abc import Sequence

from ...core.formats import ceil_div
from ...core.operands import Product
from ...core.problems import GroupedGemm
from ..cost import CACHED_BYTES, Step, layer_bytes
from ..dequantizing import dequantize_groups, dequantizing_step
from ..native import launch_groups
from ..target import Target
from .tiles import (
    NATURAL,
    SHUFFLED_ALREADY,
    SHUFFLED_RUN,
    STAGE_K,
    WIDE_TILES,
    WgmmaConfig,
    Wide,
    tile_count,
    tile_for,
)


class WideGroups(Wide):
    op = GroupedGemm.op

    def configs(self, problem: GroupedGemm, target: Target) -> list[WgmmaConfig]:
        tokens = {min(group.m, group.n) for group in problem.groups}
        tiles = sorted({max(tile_for(x, largest) for x in tokens) for largest in WIDE_TILES})
        shuffles = all(group.k % SHUFFLED_RUN == 0 for group in problem.groups)
        order = SHUFFLED_ALREADY if shuffles else NATURAL
        return [WgmmaConfig(x, 1, stream_k, order) for x in tiles for stream_k in (False, True)]

    def steps(self, problem: GroupedGemm, config: WgmmaConfig, target: Target) -> list[Step]:
        layers, sms = [group.as_linear() for group in problem.groups], target.sm_count
        sizes = [
            (tile_for(x.tokens, config.tile_tokens), ceil_div(x.k, STAGE_K), x) for x in layers
        ]
        tiles = stages = token_stages = wide_token_stages = mean_token_stages = 0.0
        dealt = 0
        # From the largest tile down, so the first CTA has the longest of every round.
        for tile, depth, layer in sorted(sizes, key=lambda size: size[:2], reverse=True):
            count = tile_count(layer, tile)
            own = (
                count / sms
                if config.stream_k
                else ceil_div(dealt + count, sms) - ceil_div(dealt, sms)
            )
            tiles, stages, dealt = tiles + own, stages + own * depth, dealt + count
            token_stages += own * depth * tile
            wide_token_stages += own * depth * max(0, tile - 128)
            mean_token_stages += count * depth * tile / sms
        token_bytes = sum(2 * x.batches * x.tokens * x.k for x in layers)
        senders = config.stream_k * min(sms / dealt, max(depth for _, depth, _ in sizes))
        streaming = {
            "stage": stages,
            "stage_in_natural_order": stages * (config.token_order == NATURAL),
            "stage_with_uncached_tokens": stages * (token_bytes > CACHED_BYTES),
            "stage_with_odd_scales": stages * any(x.k % 64 for x in layers),
            "token_of_stage": token_stages,
            "uncached_token_of_stage": token_stages * max(0, 1 - CACHED_BYTES / token_bytes),
            "token_of_stage_past_128": wide_token_stages,
            "token_of_stage_of_mean_sm": mean_token_stages,
        }
        serial = {
            "launch": 1,
            "tile_end": tiles,
            "token_of_largest_tile": config.tile_tokens,
            "sender": senders,
            "token_of_sender": senders * config.tile_tokens,
        }
        size = sum(layer_bytes(x.batches * x.tokens, x.n, x.k, x.batches) for x in layers)
        model = f"wgmma.groups{'.stream_k' * config.stream_k}"
        return [dequantizing_step(layers), Step(model, size, streaming, serial)]

    def launch(self, operands: Sequence[Product], config: WgmmaConfig) -> None:
        layers = dequantize_groups(operands, config.token_order == SHUFFLED_ALREADY)
        launch_groups(self.name, layers, config)
