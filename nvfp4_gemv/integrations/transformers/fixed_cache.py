"""Gives a growing cache fixed addresses for a while, so that a graph can write to it.

The cache that `generate` holds stays whole after every step: its keys and values are views of ours.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from transformers import cache_utils

from ...core.formats import ceil_div

_GROWING = (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)
_IN_PLACE = ("LinearAttentionLayer", "DummyLayer")
_LENGTH_STEP = 16  # keeps rows of scores aligned


def can_be_fixed(cache: Any) -> bool:
    if type(cache) is not cache_utils.DynamicCache or cache.offloading:
        return False
    growing = [x for x in cache.layers if type(x) in _GROWING and x.is_initialized]
    others = [x for x in cache.layers if x not in growing]
    return (
        bool(growing)
        and all(x.keys.dim() == 4 and x.keys.shape[2] for x in growing)
        and all(type(x) in _GROWING or type(x).__name__ in _IN_PLACE for x in others)
        and not any(getattr(x, "record_past", False) for x in cache.layers)
    )


class _FixedLayer(cache_utils.StaticLayer):  # type: ignore[misc]
    """Holds the tokens from `offset` on. The mask hides those that a window has passed."""

    def __init__(self, growing: Any, room: int, places: dict[int, torch.Tensor]) -> None:
        kept, self.growing, self.is_sliding = growing.keys.shape[2], growing, growing.is_sliding
        super().__init__(ceil_div(kept + room, _LENGTH_STEP) * _LENGTH_STEP)
        self.offset = growing.get_seq_length() - kept
        # Layers share their counters, which saves each of them three small kernels.
        if self.offset not in places:
            places[self.offset] = places[0] - self.offset
        self.place, self.cumulative_length = places[self.offset], places[0][0]
        self.keys, self.values = (
            torch.nn.functional.pad(x, (0, 0, 0, self.max_cache_len - kept)).contiguous()
            for x in (growing.keys, growing.values)
        )
        self.is_initialized = True

    def update(self, key_states: Any, value_states: Any, *unused: Any, **options: Any) -> Any:
        self.keys.index_copy_(2, self.place, key_states)
        self.values.index_copy_(2, self.place, value_states)
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.max_cache_len, self.offset

    def publish(self, length: int) -> None:
        growing, first = self.growing, 0
        if self.is_sliding:
            growing.cumulative_length = length
            first = max(0, length - growing.sliding_window + 1 - self.offset)
        count = length - self.offset - first
        growing.keys = self.shown = self.keys.narrow(2, first, count)
        growing.values = self.values.narrow(2, first, count)


class FixedCache:
    def __init__(self, growing: Any, room: int) -> None:
        """It takes at least `room` more tokens. A layer's old memory goes as its new is filled."""
        self.growing, self.cache = growing, copy.copy(growing)
        is_growing = [type(x) in _GROWING and x.is_initialized for x in growing.layers]
        first = growing.layers[is_growing.index(True)]
        self.length: int = first.get_seq_length()
        self._places = {0: torch.full((1,), self.length, device=first.keys.device)}
        self._layers, self._others, self.cache.layers = [], [], []
        for layer, grows in zip(growing.layers, is_growing, strict=True):
            if grows:
                self._layers.append(layer := _FixedLayer(layer, room, self._places))
                layer.publish(self.length)
            else:
                self._others.append(layer)
            self.cache.layers.append(layer)
        self.end = min(x.offset + x.max_cache_len for x in self._layers)

    def states(self) -> list[Any]:
        """All that the other layers hold, such as recurrent states, which they update in place."""
        leaves: list[Any] = tree_leaves([vars(layer) for layer in self._others])
        return leaves

    def count_on_device(self) -> None:
        for place in self._places.values():
            place += 1

    def count_on_host(self) -> None:
        self.length += 1
        for layer in self._layers:
            layer.publish(self.length)

    def serves(self, cache: Any) -> bool:
        """Whether it has room, and nothing else has changed `cache`."""
        is_untouched = all(layer.growing.keys is layer.shown for layer in self._layers)
        return cache is self.growing and is_untouched and self.length < self.end
