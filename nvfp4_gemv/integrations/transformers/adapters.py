"""What loading, quantising and saving need to know of peft, which may not be installed."""

from __future__ import annotations

import functools
from contextlib import suppress

import torch


@functools.cache
def enable_lora() -> None:
    """Without a peft that has what we need, models still load, and peft refuses their layers."""
    with suppress(Exception):  # a broken install may raise anything
        from .lora import register

        register()


def is_adapted(module: torch.nn.Module) -> bool:
    """Whether it is one of peft's wrappers around a module of the model."""
    return hasattr(type(module), "adapter_layer_names")


def adapters_own_modules(model: torch.nn.Module) -> set[str]:
    """The names of all that is in peft's wrappers, but for the layers that they adapt."""
    own: set[str] = set()
    for path, module in model.named_modules():
        for name, child in module.named_children():
            if (is_adapted(module) and name != "base_layer") or name == "prompt_encoder":
                own |= {x for x, _ in child.named_modules(prefix=f"{path}.{name}".lstrip("."))}
    return own
