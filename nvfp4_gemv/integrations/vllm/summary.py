"""Tells the user which layers of a model the plug-in took."""

from __future__ import annotations

from collections import Counter
from weakref import WeakKeyDictionary

import torch

from . import environment
from .internals import logger

# The kind of layer that each of our methods serves, in the order in which they were built.
_kinds: WeakKeyDictionary[object, str] = WeakKeyDictionary()


def note(method: object, layer_name: str) -> None:
    _kinds[method] = layer_name.rpartition(".")[2]


def log(model: torch.nn.Module) -> None:
    """From the model itself, since one with a configuration of its own never consults ours."""
    methods = {getattr(layer, "quant_method", None) for layer in model.modules()} - {None}
    if kinds := Counter(kind for method, kind in _kinds.items() if method in methods):
        logger.info(
            "nvfp4_gemv serves %d layers, with %s activations: %s",
            kinds.total(),
            environment.activations() or "16-bit",
            ", ".join(f"{count} {kind}" for kind, count in kinds.items()),
        )
    else:
        logger.info(
            "nvfp4_gemv serves no layers of %s, which has only vLLM's methods: %s",
            type(model).__name__,
            ", ".join(sorted({type(method).__name__ for method in methods})),
        )
