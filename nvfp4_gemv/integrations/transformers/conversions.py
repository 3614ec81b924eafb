"""Runs transformers' rearrangements of tensors, such as splitting a layer, on packed weights."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from ...packed.weight import PackedWeight

_PROBE_COLUMNS = 6


@dataclass
class Conversion:
    """One use of a `WeightConverter`. `target` is the name of its first result."""

    converter: Any
    target: str
    sources: dict[str, str] = field(default_factory=dict)  # the pattern that each matched

    def targets(self) -> list[str]:
        patterns = self.converter.target_patterns
        return [pattern.join(self.target.rsplit(patterns[0], 1)) for pattern in patterns]

    def of_values(self, model: Any, weights: Sequence[torch.Tensor]) -> dict[str, torch.Tensor]:
        converter = copy.deepcopy(self.converter)
        for (name, pattern), x in zip(self.sources.items(), weights, strict=True):
            values = x.dequantize() if isinstance(x, PackedWeight) else x
            converter.add_tensor(self.target, name, pattern, values)
        results = converter.convert(self.target, model=model, config=model.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}

    def of_packed(self, model: Any, weights: Sequence[Any]) -> dict[str, torch.Tensor] | None:
        """None unless they are packed alike, and it moves only whole rows.

        It runs on a few columns that number each row, which shows where the rows go.
        """
        if {type(x) for x in weights} != {type(weights[0])} or not isinstance(
            weights[0], PackedWeight
        ):
            return None
        sizes = [x.shape[:-1].numel() for x in weights]
        numbers = torch.arange(sum(sizes) * _PROBE_COLUMNS).view(-1, _PROBE_COLUMNS)
        probes = [
            x.view(*y.shape[:-1], -1) for x, y in zip(numbers.split(sizes), weights, strict=True)
        ]
        with suppress(Exception):  # one that moves columns may fail on so few
            moved = self.of_values(model, probes)
            rows = {name: x[..., 0] // _PROBE_COLUMNS for name, x in moved.items()}
            if all(torch.equal(numbers[rows[name]], x) for name, x in moved.items()):
                whole = type(weights[0]).concatenated(weights)
                return None if whole is None else {x: whole.with_rows(rows[x]) for x in rows}
        return None
