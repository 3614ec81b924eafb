"""Humming, the peer, if the optional `humming-kernels` package is installed."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core.tensor import NVFP4Tensor
from ..testing.reference import Expected
from . import timing


def humming_layers(weights: Sequence[NVFP4Tensor]) -> list[Any]:
    """Humming's repacked form of each weight; none where it is not installed."""
    if importlib.util.find_spec("humming") is None:
        return []
    layers = []
    for weight in weights:
        layer = (
            importlib.import_module("humming.layer")
            .HummingLayer(
                shape_n=weight.shape[0],
                shape_k=weight.shape[1],
                torch_dtype=torch.bfloat16,
                weight_config={"quant_method": "modelopt", "quant_algo": "nvfp4"},
                pad_n_to_multiple=256,
                pad_k_to_multiple=128,
            )
            .to(weight.device)
        )
        layer.load_from_tensors(
            {
                "weight": weight.data,
                "weight_scale": weight.scales.view(torch.float8_e4m3fn),
                "weight_scale_2": weight.scale_or_one().view(1),
            }
        )
        layer.transform()
        layers.append(layer)
    return layers


def humming_settings(layer: Any, tokens: int) -> list[str]:
    """Its own choice for this many tokens, and the same with dependent launch."""
    table = importlib.import_module("humming.tune").get_heuristics_config(layer.humming_config)
    config = next(config for low, high, config in table if low < tokens <= high)
    return list(dict.fromkeys(json.dumps(c) for c in (config, config | {"use_pdl": True})))


def ampere_settings(layer: Any, tokens: int) -> list[str]:
    """Its choice for an A100, on mma.sync."""
    heuristics = importlib.import_module("humming.tune.sm8x").Sm80Heuristics
    return [json.dumps(heuristics.get_config(layer.humming_config, tokens) | {"mma_type": "mma"})]


def humming_time(
    layers: list[Any],
    x: torch.Tensor,
    expected: Expected,
    settings: Callable[[Any, int], list[str]] = humming_settings,
    timer: Callable[[Sequence[timing.Call]], float] = timing.graph_time,
) -> float | None:
    """Microseconds a call, at the better of its settings."""
    if not layers:
        return None
    times = []
    for setting in settings(layers[0], len(x)):
        calls = [functools.partial(layer.forward, x, tuning_config=setting) for layer in layers]
        # It rounds more often than this library, so it is held only to being the same product.
        distance = (calls[0]() - expected.values).norm() / expected.values.norm()
        if not distance < 0.02:
            raise RuntimeError(f"Humming's result is off by {float(distance):.3g}")
        times.append(timer(calls))
    return min(times)
