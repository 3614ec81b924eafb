"""Gives each module of an empty model its tensors from a checkpoint. Each is accounted for."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...checkpoint.dialects import Checkpoint
from ...checkpoint.files import CONFIG
from ...core.activations import Activations
from ...packed.nvfp4 import NVFP4Weight
from ...packed.weight import PackedWeight
from . import parallel
from .conversions import Conversion
from .experts import PARTS, PackedExperts, require_packable_experts, stack_names
from .layers import is_changed_by_its_model, pack_layer
from .modalities import Absent, other_modalities
from .names import Names, lookalikes
from .skeleton import untie_head
from .stacks import dense_stack, each_part, expert_of, packed_stack, part_shape


@dataclass
class Wishes:
    device_of: Callable[[str], torch.device]  # by a tensor's name
    dtype: torch.dtype
    activations: Activations = None
    dequantize: bool = False
    cuts: dict[str, parallel.Cut] = field(default_factory=dict)
    mapping: Sequence[Any] | None = None  # of names, as transformers has it
    may_resize_head: bool = False


def _values(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return weight.dequantize(dtype) if isinstance(weight, PackedWeight) else weight.to(dtype)


class Loader:
    def __init__(self, checkpoint: Checkpoint, model: Any, wishes: Wishes) -> None:
        self.checkpoint, self.model, self.wishes = checkpoint, model, wishes
        self.names = Names(model, wishes.mapping)
        self.origins, self.strays = self.names.match(checkpoint.names)
        checkpoint.require_supported(lambda name: not self.names.may_be_left_over(name))
        self.read: set[str] = set()
        self.new: set[str] = set()  # the parameters of a head that the checkpoint lacks
        self._converted: dict[str, torch.Tensor] = {}
        self._in_float32 = list(model._get_dtype_plan(wishes.dtype))
        self._has_other_head = type(model).__name__ not in (model.config.architectures or ())
        self._filled: set[str] = set()
        self._remove_absent_towers()
        for path, module in model.named_modules():
            if self._is_stored_packed(f"{path}.0.down_proj.weight", f"{path}.down_proj"):
                require_packable_experts(path, module)
        names: dict[int, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            names.setdefault(id(parameter), []).append(name)
        self._tied = [group for group in names.values() if len(group) > 1]

    def _remove_absent_towers(self) -> None:
        """Unless some tensors have no place, which may be theirs."""
        for path in other_modalities(self.model) if not self.strays else ():
            names = [name for name, _ in self.model.get_submodule(path).named_parameters(path)]
            if names and not any(x in self.origins or self._is_new(x) for x in names):
                self.model.set_submodule(path, Absent())

    def _is_new(self, name: str) -> bool:
        """Whether it is in a head for another task than the checkpoint's."""
        model, path = self.model, name.rpartition(".")[0]
        if model.base_model is model or name.startswith(f"{model.base_model_prefix}."):
            return False
        is_free = self._has_other_head or self.wishes.may_resize_head
        return is_free and not model.can_generate() and bool(path)

    def _missing(self, name: str) -> ValueError:
        stored = self.names.in_checkpoint(name)
        module = stored.rpartition(".")[0]
        for other, error in self.checkpoint.refused.items():
            if other.rpartition(".")[0] == module:
                return error
        problem = "is missing, and the model needs it"
        if others := lookalikes(stored, self.strays):
            problem += f". The checkpoint has {' and '.join(others)}, with no clear place"
        return self.checkpoint.files.error(stored, problem)

    def _sources(self, name: str) -> list[str]:
        origin = self.origins.get(name)
        return [origin] if isinstance(origin, str) else list(origin.sources) if origin else []

    def _is_stored_packed(self, *names: str) -> bool:
        sources = [x for name in names for x in self._sources(name)]
        is_packed = all(self.checkpoint.names[x].scales for x in sources)
        return bool(sources) and is_packed and not self.wishes.dequantize

    def _convert(self, conversion: Conversion, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        weights = [self.checkpoint.read(name, dtype) for name in conversion.sources]
        if isinstance(weights[0], NVFP4Weight) and conversion.targets() == [conversion.target]:
            steps = conversion.converter.operations  # a packed stack's scales show its transposing
            if len(weights) == 1 and all(getattr(x, "check_dims", False) for x in steps):
                return {conversion.target: weights[0]}
        try:
            packed = conversion.of_packed(self.model, weights)
            return packed or conversion.of_values(self.model, weights)
        except Exception as error:  # transformers' operations raise what they like
            problem = f"cannot be rearranged into {conversion.target}: {error}"
            raise self.checkpoint.files.error(min(conversion.sources), problem) from error

    def _read(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        if (origin := self.origins.get(name)) is None:
            raise self._missing(name)
        self.read.update(self._sources(name))
        if isinstance(origin, str):
            return self.checkpoint.read(origin, dtype)
        if name not in self._converted:
            self._converted |= self._convert(origin, dtype)
        return self._converted.pop(name)

    def _fitted(self, name: str, weight: torch.Tensor, shape: Sequence[int]) -> Any:
        if list(weight.shape) != list(shape):
            problem = f"has shape {list(weight.shape)}; {CONFIG} implies {list(shape)}"
            raise self.checkpoint.files.error(self._sources(name)[0], problem)
        return weight

    def _dtype_of(self, name: str, like: torch.Tensor) -> torch.dtype:
        is_wide = like.is_floating_point() and any(re.search(x, name) for x in self._in_float32)
        return torch.float32 if is_wide else like.dtype

    def fill(self, path: str) -> None:
        """Loads a module's own tensors, and packs it if they are stored so."""
        module, prefix = self.model.get_submodule(path), f"{path}." if path else ""
        self._filled.add(path)
        stacks = stack_names(module)
        for name, empty in list(module.named_parameters(recurse=False)):
            if name.removesuffix("_bias") not in stacks:
                self._fill_parameter(module, prefix, name, empty)
        for name, buffer in list(module.named_buffers(recurse=False)):
            if name not in module._non_persistent_buffers_set:
                dtype = self._dtype_of(prefix + name, buffer)
                stored = self._fitted(prefix + name, self._read(prefix + name, dtype), buffer.shape)
                buffer = _values(stored, dtype)
            if not buffer.is_meta:  # transformers computes the others
                module._buffers[name] = buffer.to(self.wishes.device_of(prefix + name))
        if stacks:
            self._fill_experts(path, module, stacks)
        elif isinstance(module._parameters.get("weight"), PackedWeight):
            pack_layer(module, self.wishes.activations)
        if path in self.wishes.cuts and not module.weight.is_meta:
            module.out_features, module.in_features = module.weight.shape

    def _fill_parameter(self, module: Any, prefix: str, name: str, empty: torch.Tensor) -> None:
        own, dtype = prefix + name, self._dtype_of(prefix + name, empty)
        if own not in self.origins and any(own in group for group in self._tied):
            return
        is_lacking = own not in self.origins and self._is_new(own)
        weight = empty if is_lacking else self._read(own, dtype)
        if is_lacking or (
            weight.shape != empty.shape and self.wishes.may_resize_head and self._is_new(own)
        ):
            self.new.add(own)
            return
        weight, cut = self._fitted(own, weight, empty.shape), self.wishes.cuts.get(prefix[:-1])
        weight = (cut.of(weight) if cut else weight).to(self.wishes.device_of(own))
        stays_packed = (
            isinstance(weight, PackedWeight)
            and isinstance(module, torch.nn.Linear | torch.nn.Embedding)
            and (name, dtype, self.wishes.dequantize) == ("weight", self.wishes.dtype, False)
            and not is_changed_by_its_model(self.model, prefix[:-1])
        )
        values = weight if stays_packed else _values(weight, dtype)
        module._parameters[name] = torch.nn.Parameter(values, requires_grad=False)

    def _experts_of(self, path: str, module: Any, name: str) -> Callable[[int, str], Any]:
        """Reads one expert's projection of the stack or bias `name`, however that is stored."""
        own, last = f"{path}.{name}", "bias" if name.endswith("_bias") else "weight"
        like, dtype = module._parameters[name], self._dtype_of(own, module._parameters[name])
        shape, whole = part_shape(module, name), None
        if own in self.origins:
            whole, rows = self._read(own, dtype), len(PARTS[name.removesuffix("_bias")]) * shape[0]
            if isinstance(whole, PackedWeight) and whole.shape == (len(like) * rows, shape[1]):
                whole = whole.with_rows(torch.arange(len(whole)).view(len(like), rows))
            is_packed = isinstance(whole, PackedWeight)
            self._fitted(own, whole, (len(like), rows, shape[1]) if is_packed else like.shape)

        def read(expert: int, part: str) -> torch.Tensor:
            if whole is None:
                single = f"{path}.{expert}.{part}.{last}"
                weight = self._fitted(single, self._read(single, dtype), shape)
            else:
                weight = expert_of(module, name, whole, expert, part)
            cut = self.wishes.cuts.get(f"{path}.{part}")
            return cut.of(weight) if cut else weight

        return read

    def _fill_experts(self, path: str, module: Any, stacks: Sequence[str]) -> None:
        """They stay packed if all are in one format."""
        names = [f"{path}.{i}.{x}.weight" for name in stacks for i, x in each_part(module, name)]
        names += [f"{path}.{name}" for name in stacks]
        stored = [self.checkpoint.names[x] for name in names for x in self._sources(name)]
        is_packed = (
            self._is_stored_packed(*names) and len({not x.global_scale for x in stored}) == 1
        )
        for name in [x for x in module._parameters if x.removesuffix("_bias") in stacks]:
            read, own = self._experts_of(path, module, name), f"{path}.{name}"
            device, dtype = self.wishes.device_of(own), self._dtype_of(own, getattr(module, name))
            stack = packed_stack(module, name, read, device) if is_packed else None
            stack = dense_stack(module, name, read, device, dtype) if stack is None else stack
            module._parameters[name] = torch.nn.Parameter(stack, requires_grad=False)
        if any(isinstance(stack, PackedWeight) for stack in module.parameters()):
            PackedExperts.pack(module, self.wishes.activations)

    def require_all_read(self) -> None:
        for name in sorted(self.checkpoint.names.keys() - self.read):
            is_old_head = self._has_other_head and not re.search(r"\.\d+\.", name)
            is_old_head = is_old_head and not self.model.can_generate()
            if not is_old_head and not self.names.may_be_left_over(name):
                kind = type(self.model).__name__
                raise self.checkpoint.files.error(name, f"has no place in {kind}")

    def tie(self) -> None:
        """Whichever of some tied parameters is stored serves the rest, unless they differ."""
        for group in [x for x in self._tied if {n.rpartition(".")[0] for n in x} <= self._filled]:
            self._tied.remove(group)
            loaded = [self.model.get_parameter(x) for x in group if x in self.origins]
            if not loaded:
                raise self._missing(group[0])
            for name in group:
                path, _, last = name.rpartition(".")
                module, first = self.model.get_submodule(path), loaded[0]
                own = module._parameters[last]
                is_plain = not any(isinstance(x, PackedWeight) for x in (own, first))
                if own.is_meta or (is_plain and torch.equal(own, first.to(own.device))):
                    module._parameters[last] = first
                    if isinstance(first, PackedWeight):
                        pack_layer(module, None)
                        module.unpacks_to_load = True  # as the embeddings do
                elif own is not first:
                    untie_head(self.model)
