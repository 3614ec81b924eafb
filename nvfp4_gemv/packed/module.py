"""A module that has packed weights: how it moves them, and how its state dict holds them."""

from __future__ import annotations

import copy
import traceback
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..core.formats import FLOAT_DTYPES
from .mixin import Mixin
from .offload import adapt_hook
from .weight import PackedWeight

Lookup = Callable[[str], torch.Tensor | None]
_ADAPTER_FILES = "peft.utils.save_and_load"


class PackedModule(Mixin):
    """The state dict has a weight's own tensors, so that any format for tensors can store it."""

    unpacks_to_load = True  # a state dict that has 16-bit values for its weights

    def packed_weights(self) -> dict[str, Any]:
        return {name: x for name, x in self._parameters.items() if isinstance(x, PackedWeight)}

    def state_prefix(self, name: str) -> str:
        """What stands ahead of the keys of the parameter `name`."""
        return "" if name == "weight" else f"{name}."

    def offloaded(self, name: str, lookup: Lookup, path: str) -> Any:
        """The parameter `name`, from the state dict of a model that has this module at `path`."""
        weight, whole = self._parameters.get(name), lookup(path + name)
        if not isinstance(weight, PackedWeight) or isinstance(whole, PackedWeight):
            return whole
        return read_weight(weight, lookup, path + self.state_prefix(name))

    def unpack(self, dtype: torch.dtype | None = None, requires_grad: bool = True) -> None:
        """Makes it the plain module, with ordinary parameters."""
        for name, weight in self.packed_weights().items():
            self._parameters[name] = torch.nn.Parameter(weight.dequantize(dtype), requires_grad)
        self.make_plain()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_hf_hook":
            adapt_hook(value, self)
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        clone: Any = memo.setdefault(id(self), object.__new__(type(self)))
        clone.__dict__.update(copy.deepcopy(self.__getstate__(), memo))
        if _is_called_by("peft.utils.other"):  # `modules_to_save` trains the copy
            clone.unpack()
        return clone

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        weights = self.packed_weights()
        self._parameters.update(dict.fromkeys(weights))  # torch passes over None
        try:
            super()._apply(fn, recurse)
            for name, weight in weights.items():
                weights[name] = _converted(weight, fn)
        finally:
            self._parameters.update(weights)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # An adapter takes along the head that it adapts, and a 16-bit model would misread this one.
        is_for_adapter = _is_called_by(_ADAPTER_FILES)
        for name, weight in self.packed_weights().items():
            del destination[prefix + name]
            own, state = prefix + self.state_prefix(name), {} if is_for_adapter else weight.state()
            destination.update({own + key: x for key, x in state.items()})

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, strict: bool, *report: list[str]
    ) -> None:
        weights, assign = self.packed_weights(), metadata.get("assign_to_params_buffers", False)
        if all(_has_values(state_dict.get(prefix + x)) for x in weights) and (
            self.unpacks_to_load or _is_called_by(_ADAPTER_FILES, "transformers.integrations.peft")
        ):
            self.unpack(requires_grad=False)
            self._load_from_state_dict(state_dict, prefix, metadata, strict, *report)
            return
        for name, weight in weights.items():
            if isinstance(state_dict.get(prefix + name), type(weight)):
                if (given := state_dict.pop(prefix + name)) is weight:
                    continue
                own = prefix + self.state_prefix(name)
                state_dict.update({own + key: x for key, x in given.state().items()})
            own = prefix + self.state_prefix(name)
            weights[name] = load_weight(weight, state_dict, own, assign, report[0], report[-1])
        self._parameters.update(dict.fromkeys(weights))
        try:
            if not any(error.startswith(prefix) for error in report[-1]):
                super()._load_from_state_dict(state_dict, prefix, metadata, strict, *report)
        finally:
            self._parameters.update(weights)


def _is_called_by(*modules: str) -> bool:
    """peft does not tell a module why it copies, saves or loads it."""
    return any(x.f_globals.get("__name__") in modules for x, _ in traceback.walk_stack(None))


def _has_values(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.dtype in FLOAT_DTYPES


def _converted(weight: PackedWeight, fn: Callable[[torch.Tensor], torch.Tensor]) -> PackedWeight:
    def keeping_dtype(tensor: torch.Tensor) -> torch.Tensor:
        # Casts pass over integers, and moves do not.
        kind = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()]
        bits = tensor if tensor.dtype == kind else tensor.view(kind)
        moved = fn(bits)
        moved = moved if moved.dtype == kind else bits.to(moved.device)
        return tensor if moved is bits else moved.view(tensor.dtype)

    like = fn(torch.empty(0, dtype=weight.dtype, device=weight.device))
    source = weight if like.device == weight.device else weight.alone()
    result = source.mapped(keeping_dtype, like.dtype)
    if not torch._has_compatible_shallow_copy_type(weight, result):
        return result
    weight.data = result  # so that tied weights stay one
    return weight


def read_weight(like: PackedWeight, lookup: Lookup, prefix: str) -> Any:
    """The weight that a state dict holds at `prefix`, or None."""
    found = {key: lookup(prefix + key) for key in like.state_dtypes}
    state = {key: tensor for key, tensor in found.items() if tensor is not None}
    return like.from_state(state) if "weight" in state else None


def _require_dtypes(weight: PackedWeight, state: Mapping[str, Any]) -> None:
    """torch would convert the values, which turns packed bits into nonsense."""
    for key, tensor in state.items():
        if (dtype := getattr(tensor, "dtype", type(tensor))) not in weight.state_dtypes[key]:
            expected = " or ".join(map(str, weight.state_dtypes[key]))
            raise ValueError(f"{key} is {dtype}; expected {expected}")


def load_weight(
    weight: PackedWeight,
    state_dict: dict[str, Any],
    prefix: str,
    assign: bool,
    missing: list[str],
    errors: list[str],
) -> Any:
    """Takes its tensors out of `state_dict`, and returns the weight, which may be a new one.

    An error leaves it as it was.
    """
    keys = [key for key in weight.state_dtypes if prefix + key in state_dict]
    state = {key: state_dict.pop(prefix + key) for key in keys}
    missing += [prefix + x for x in weight.state_dtypes if x not in keys and x != "input_scale"]
    if not state:
        return weight
    try:
        _require_dtypes(weight, state)
        loaded = weight.from_state(state)
    except ValueError as error:
        errors.append(f"{prefix}{error}")
        return weight
    if assign:
        return loaded
    old, new = weight.tensors(), loaded.tensors()
    kinds = [{name: (x.shape, x.dtype) for name, x in own.items()} for own in (old, new)]
    if weight.form != loaded.form or kinds[0] != kinds[1]:
        return loaded.mapped(lambda tensor: tensor.to(weight.device, copy=True))
    for name, tensor in old.items():  # in place, since a CUDA graph may read them
        tensor.copy_(new[name])
    return weight


def has_packed_layers(model: torch.nn.Module) -> bool:
    return any(isinstance(module, PackedModule) for module in model.modules())


def in_16_bits(x: torch.Tensor) -> torch.Tensor:
    """The kernels take no float32. Under autocast, they convert it themselves."""
    if x.dtype == torch.float32 and not torch.is_autocast_enabled(x.device.type):
        return x.bfloat16()
    return x
