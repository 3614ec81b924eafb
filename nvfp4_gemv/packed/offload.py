"""Lets accelerate offload a packed module.

Its hook fetches each parameter from the model's state dict, by name. That has a packed weight's
tensors under their own keys, so the hook of such a module gets a map that puts them together.
"""

from __future__ import annotations

from typing import Any

import torch


class _Parameters:
    def __init__(self, weights_map: Any, module: Any) -> None:
        # peft reads these two, which accelerate's own map has.
        self.dataset = getattr(weights_map, "dataset", weights_map)
        self.prefix = getattr(weights_map, "prefix", "")
        self.module = module

    def get(self, name: str, default: Any = None) -> Any:
        found = self.module.offloaded(name, self.dataset.get, self.prefix)
        return default if found is None else found

    def __getitem__(self, name: str) -> torch.Tensor:
        found: torch.Tensor | None = self.get(name)
        if found is None:
            raise KeyError(self.prefix + name)
        return found


def adapt_hook(hook: Any, module: torch.nn.Module) -> None:
    for own in getattr(hook, "hooks", [hook]):
        if getattr(own, "weights_map", None) is not None:
            own.weights_map = _Parameters(own.weights_map, module)


def parameters_of(module: Any) -> dict[str, torch.Tensor]:
    """Its own, fetched from where they are offloaded."""
    hook = getattr(module, "_hf_hook", None)
    maps = (getattr(own, "weights_map", None) for own in getattr(hook, "hooks", [hook]))
    stored = next((x for x in maps if x is not None), None)
    own = module.named_parameters(recurse=False, remove_duplicate=False)
    return {name: stored[name] if x.is_meta and stored is not None else x for name, x in own}
