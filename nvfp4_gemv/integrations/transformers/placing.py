"""Follows `from_pretrained`'s `device_map`."""

from __future__ import annotations

import os
from typing import Any

import torch
from transformers.integrations.accelerate import offload_weight

from ...checkpoint.writing import storable
from ...core.formats import BLOCK
from .fusion import fuse
from .load import chosen_device

PACKED_BYTES = 1 / 2 + 1 / BLOCK  # for each value


class Placement:
    def __init__(self, model: Any, device_map: dict[str, Any] | None, folder: str | None) -> None:
        self.places, self.folder = device_map or {"": "cpu"}, folder
        self.index: dict[str, Any] | None = None  # of the tensors on the disk, for accelerate
        for name, _ in model.named_parameters():
            if self._place_of(name) is None:
                raise ValueError(f"the device_map has no device for {name}")
        if "disk" in self.places.values():
            if folder is None:
                raise ValueError("the device_map has layers on the disk; pass an offload_folder")
            os.makedirs(folder, exist_ok=True)
            self.index = {}
        places = self.places.values()
        self._devices = {x: chosen_device("cpu" if x == "disk" else x) for x in places}

    def _place_of(self, name: str) -> Any:
        while name and name not in self.places:
            name = name.rpartition(".")[0]
        return self.places.get(name)

    def device_of(self, name: str) -> torch.device:
        return self._devices.get(self._place_of(name), next(iter(self._devices.values())))

    def settle(self, model: Any, layer: str, names: list[str]) -> None:
        """Fuses a layer that is in one place, and writes out the modules that go to the disk."""
        if layer and not any(name.startswith(f"{layer}.") for name in self.places):
            fuse(model.get_submodule(layer))
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        is_tie_on_disk = all(self._place_of(name) == "disk" for name in tied)
        for path in (name for name in names if self.index is not None):
            module, prefix = model.get_submodule(path), f"{path}." if path else ""
            own = [name for name, _ in module.named_parameters(recurse=False)]
            if "disk" not in map(self._place_of, (path, *(prefix + name for name in own))):
                continue
            state: dict[str, torch.Tensor] = {}
            module._save_to_state_dict(state, prefix, False)
            for name, tensor in state.items():
                offload_weight(storable(tensor), name, self.folder, self.index)
            for name in (x for x in own if is_tie_on_disk or prefix + x not in tied):
                if self._place_of(prefix + name) == "disk":
                    empty = module._parameters[name].to("meta")
                    module._parameters[name] = torch.nn.Parameter(empty, requires_grad=False)
