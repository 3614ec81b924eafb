"""Humming, the peer, if the optional `humming-kernels` package is installed."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core.tensor import NVFP4Tensor
from ..testing.reference import Expected
from . import timing

# Peers round more often than this library, so they are held only to being the same product.
DISTANCE = 0.02


def require_near(
    what: str, expected: Expected, result: torch.Tensor, limit: float = DISTANCE
) -> None:
    distance = (result - expected.values).norm() / expected.values.norm()
    if not distance < limit:
        raise RuntimeError(f"{what}'s result is off by {float(distance):.3g}")


def humming_layers(weights: Sequence[NVFP4Tensor]) -> list[Any]:
    """Humming's repacked form of each weight; none where it is not installed."""
    if importlib.util.find_spec("humming") is None:
        return []
    layers = []
    for weight in weights:
        *experts, n, k = weight.shape
        with weight.device:
            layer = importlib.import_module("humming.layer").HummingLayer(
                shape_n=n,
                shape_k=k,
                num_experts=experts[0] if experts else None,
                torch_dtype=torch.bfloat16,
                weight_config={"quant_method": "modelopt", "quant_algo": "nvfp4"},
                pad_n_to_multiple=256,
                pad_k_to_multiple=128,
            )
        layer.load_from_tensors(
            {
                "weight": weight.data,
                "weight_scale": weight.scales.view(torch.float8_e4m3fn),
                "weight_scale_2": weight.scale_or_one().repeat(math.prod(experts)),
            }
        )
        layer.transform()
        layers.append(layer)
    return layers


def humming_config(layer: Any, rows: int, gemm_type: str = "dense") -> dict[str, Any]:
    """Its own choice for this many rows."""
    choose = importlib.import_module("humming.tune").get_heuristics_config
    table = choose(layer.humming_config, gemm_type=gemm_type)
    return next(dict(config) for low, high, config in table if low < rows <= high)


def humming_settings(layer: Any, tokens: int) -> list[str]:
    """Its own choice, and the same with dependent launch."""
    config = humming_config(layer, tokens)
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
        require_near("Humming", expected, calls[0]())
        times.append(timer(calls))
    return min(times)
