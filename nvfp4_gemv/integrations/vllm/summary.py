"""Tells the user which layers of a model the plug-in took."""

from __future__ import annotations

from collections import Counter

import torch

from . import environment
from .internals import logger
from .methods import Nvfp4GemvExperts, Nvfp4GemvLinear


def log(model: torch.nn.Module) -> None:
    """From the model itself, since one with a configuration of its own never consults ours."""
    methods = [x.quant_method for x in model.modules() if getattr(x, "quant_method", None)]
    names = dict.fromkeys(
        x.name for x in methods if isinstance(x, Nvfp4GemvLinear | Nvfp4GemvExperts)
    )
    if kinds := Counter(name.rpartition(".")[2] for name in names):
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
