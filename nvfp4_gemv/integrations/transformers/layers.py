"""Which linear layers and embeddings can be packed, and how."""

from __future__ import annotations

from typing import Any, TypeGuard

import torch

from ...core.activations import Activations
from ...nn import NVFP4Linear
from ...packed.fp8 import LinearInFP8
from ...packed.mixin import change_class
from ...packed.module import PackedModule
from ...packed.nvfp4 import NVFP4Weight


def is_plain_linear(module: object) -> TypeGuard[torch.nn.Linear]:
    """A subclass of Linear may compute anything. Falcon's is known not to."""
    return type(module) in (torch.nn.Linear, LinearInFP8) or type(module).__name__ == "FalconLinear"


def is_changed_by_its_model(model: Any, path: str) -> bool:
    """RWKV rescales these weights in place, whenever it turns to inference."""
    rescales = getattr(getattr(model, "config", None), "rescale_every", 0)
    return bool(rescales) and path.endswith(("attention.output", "feed_forward.value"))


def pack_layer(module: Any, activations: Activations) -> None:
    """For one whose `weight` is now packed. Any but a plain linear layer keeps its own code."""
    if not is_plain_linear(module):
        PackedModule.add_to(module)
    else:
        change_class(module, NVFP4Linear if isinstance(module.weight, NVFP4Weight) else LinearInFP8)
    if isinstance(module, NVFP4Linear):
        module.activations = activations
