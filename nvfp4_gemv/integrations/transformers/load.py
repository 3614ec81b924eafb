"""Fills an empty model from a checkpoint, one layer at a time. Every tensor is accounted for."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from tqdm.auto import tqdm

from ...backends.target import target_of
from ...checkpoint.dialects import Checkpoint, Weight
from ...checkpoint.files import CONFIG, locate, whole_checkpoint
from ...core.activations import Activations, require_activations
from ...core.arguments import require_dtype
from ...core.formats import HALF_DTYPES
from ...core.tensor import NVFP4Tensor
from ...core.weight_readers import is_written
from ...nn import NVFP4Linear, PackedModule, dequantize_weights_that_are_read
from . import parallel
from .adapters import enable_lora
from .experts import NVFP4Experts, expert_parts, require_packable_experts
from .fusion import fuse
from .names import Names, lookalikes
from .save import guard_save_pretrained
from .settings import empty_model, generation_settings
from .skeleton import blocks, is_plain_linear, untie_head
from .spare import remember_source


def chosen_device(device: torch.device | str | int | None) -> torch.device:
    if device is None:
        gpu = f"cuda:{os.environ['LOCAL_RANK']}" if "LOCAL_RANK" in os.environ else "cuda"
        device = gpu if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device is {device!r}: {error}") from None
    target_of(device).require_built()
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _return_freed_memory() -> None:
    """glibc keeps the holes that a layer's copies leave, and they add up to more than a layer."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def load(
    source: str | os.PathLike[str],
    device: torch.device | str | int | None,
    dtype: torch.dtype | None,
    tensor_parallel: bool | None,
    progress: bool,
    convert: Callable[[Any, list[str]], object] = lambda model, names: None,
    activations: Activations = None,
) -> Any:
    """`convert` is given the names of each layer's modules, before the next layer is read."""
    if dtype is not None:
        require_dtype("dtype", dtype, HALF_DTYPES)
    require_activations(activations)
    device = chosen_device(device)
    ranks = 1 if tensor_parallel is False else parallel.world_size()
    if ranks > 1:
        parallel.join_ranks(device)
    with Checkpoint(whole_checkpoint(locate(source))) as checkpoint:
        dtype = dtype or checkpoint.dtype
        model = empty_model(checkpoint.config, os.fspath(source), dtype)
        if settings := generation_settings(checkpoint.files.folder):
            model.generation_config = settings
        fill_model(
            model, checkpoint, lambda name: device, dtype, ranks, progress, convert, activations
        )
    return model


@torch.no_grad()
def fill_model(
    model: Any,
    checkpoint: Checkpoint,
    device_of: Callable[[str], torch.device],
    dtype: torch.dtype,
    ranks: int = 1,
    progress: bool = False,
    convert: Callable[[Any, list[str]], object] = lambda model, names: None,
    activations: Activations = None,
    dequantize: bool = False,
) -> None:
    """`model` has its parameters on the meta device. `device_of` takes a tensor's name."""
    sharding = parallel.Sharding(model, torch.distributed.get_rank() if ranks > 1 else 0, ranks)
    loader = Loader(checkpoint, model, sharding, device_of, dtype, dequantize)
    layers = blocks(model)
    modules: dict[str, list[str]] = {layer: [] for layer in ("", *layers)}
    for name, _ in model.named_modules():
        owners = (name[: dot.start()] for dot in re.finditer(r"\.|$", name))
        modules[next((owner for owner in owners if owner in modules), "")].append(name)
    # The embeddings come first: they are the largest, and converting one takes twice its room.
    for layer, names in tqdm(modules.items(), "Loading", unit="layer", disable=not progress):
        for name in names:
            loader.fill(name)
        loader.tie()
        convert(model, names)
        for name in sharding.hooks.keys() & names:
            model.get_submodule(name).register_forward_hook(sharding.hooks[name])
        if layer:
            fuse(model.get_submodule(layer))
        _return_freed_memory()
    loader.require_all_read()
    remember_source(model, checkpoint, loader.names, loader.read)
    dequantize_weights_that_are_read(model, dtype)
    for module in model.modules():
        if isinstance(module, PackedModule):
            module.activations = activations
    model.nvfp4_ranks = ranks
    guard_save_pretrained(model)
    enable_lora()
    model.eval().requires_grad_(False)


class Loader:
    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Any,
        sharding: parallel.Sharding,
        device_of: Callable[[str], torch.device],
        dtype: torch.dtype,
        dequantize: bool,
    ) -> None:
        self.checkpoint, self.model, self.cuts = checkpoint, model, sharding.cuts
        self.device_of, self.dtype, self.dequantize = device_of, dtype, dequantize
        self.names = Names(model)
        self.stored, self.strays = self.names.match(checkpoint.names)
        checkpoint.require_supported(lambda name: not self.names.may_be_left_over(name))
        for name in filter(self.names.needs_converting, (*self.stored.values(), *self.strays)):
            raise checkpoint.files.error(
                name, "needs rearranging for this architecture, which is not supported"
            )
        for path, module in model.named_modules():
            if self._stays_packed(f"{path}.0.down_proj.weight"):
                require_packable_experts(path, module)
        self.read: set[str] = set()
        self.in_float32 = list(model._get_dtype_plan(dtype))
        self.filled: set[str] = set()
        names: dict[int, list[str]] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            names.setdefault(id(parameter), []).append(name)
        self.tied = [group for group in names.values() if len(group) > 1]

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

    def _read(
        self,
        name: str,
        shape: torch.Size,
        cut: parallel.Cut | None,
        dtype: torch.dtype | None = None,
    ) -> Weight:
        if name not in self.stored:
            raise self._missing(name)
        stored = self.stored[name]
        self.read.add(stored)
        weight = self.checkpoint.read(stored, dtype or self.dtype)
        if weight.shape != shape:
            problem = f"has shape {list(weight.shape)}; {CONFIG} implies {list(shape)}"
            raise self.checkpoint.files.error(stored, problem)
        return weight if cut is None else cut.of(weight)

    def _stays_packed(self, name: str) -> bool:
        if self.dequantize or name not in self.stored:
            return False
        return bool(self.checkpoint.names[self.stored[name]].global_scale)

    def _input_scale(self, name: str) -> torch.Tensor | None:
        return self.checkpoint.input_scale(self.stored[name])

    def _dense(self, name: str, like: torch.Tensor, cut: parallel.Cut | None) -> torch.Tensor:
        wide = like.is_floating_point() and any(re.search(x, name) for x in self.in_float32)
        dtype = torch.float32 if wide else like.dtype
        weight = self._read(name, like.shape, cut, dtype).to(self.device_of(name))
        return weight.dequantize(dtype) if isinstance(weight, NVFP4Tensor) else weight.to(dtype)

    def fill(self, path: str) -> None:
        """Loads a module's own tensors, and replaces it if they are packed."""
        try:
            module = self.model.get_submodule(path)
        except AttributeError:  # the activation of experts that were just replaced
            return
        self.filled.add(path)
        prefix, cut = f"{path}." if path else "", self.cuts.get(path)
        if expert_parts(module) and f"{prefix}down_proj" not in self.stored:
            self._fill_experts(path, module)
        elif (
            is_plain_linear(module)
            and self._stays_packed(f"{prefix}weight")
            and not is_written(self.model, path)
        ):
            weight: Any = self._read(f"{prefix}weight", module.weight.shape, cut)
            bias = None if module.bias is None else self._dense(f"{prefix}bias", module.bias, cut)
            scale, device = self._input_scale(f"{prefix}weight"), self.device_of(f"{prefix}weight")
            scale = None if scale is None else scale.to(device)
            layer = NVFP4Linear(weight.to(device), bias, input_scale=scale)
            self.model.set_submodule(path, layer)
        else:
            for name, empty in list(module.named_parameters(recurse=False)):
                if prefix + name in self.stored or not any(prefix + name in x for x in self.tied):
                    value = self._dense(prefix + name, empty, cut)
                    setattr(module, name, torch.nn.Parameter(value, requires_grad=False))
            for name, buffer in list(module.named_buffers(recurse=False)):
                computed = name in module._non_persistent_buffers_set
                value = buffer if computed else self._dense(prefix + name, buffer, None)
                module._buffers[name] = value.to(self.device_of(prefix + name))
            if cut is not None and not module.weight.is_meta:
                module.out_features, module.in_features = module.weight.shape

    def _fill_experts(self, path: str, module: Any) -> None:
        parts = expert_parts(module)
        experts = range(len(parts["down_proj"]))

        def place(expert: int, part: str) -> tuple[str, torch.Tensor, parallel.Cut | None]:
            return f"{path}.{expert}.{part}.weight", parts[part][0], self.cuts.get(f"{path}.{part}")

        def packed(expert: int, part: str) -> Any:
            name, like, cut = place(expert, part)
            return self._read(name, like.shape, cut)

        if all(self._stays_packed(place(expert, part)[0]) for expert in experts for part in parts):
            replacement = NVFP4Experts(module, packed, self.device_of(f"{path}.down_proj"))
            replacement.set_input_scales(lambda *which: self._input_scale(place(*which)[0]))
            self.model.set_submodule(path, replacement)
            return
        for name in list(module._parameters):
            own = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
            stack: Any = None
            for expert in experts:
                weight = torch.cat([self._dense(*place(expert, part)) for part in own])
                stack = weight.new_empty(len(experts), *weight.shape) if stack is None else stack
                stack[expert] = weight
            setattr(module, name, torch.nn.Parameter(stack, requires_grad=False))

    def require_all_read(self) -> None:
        for name in sorted(self.checkpoint.names.keys() - self.read):
            if not self.names.may_be_left_over(name):
                kind = type(self.model).__name__
                raise self.checkpoint.files.error(name, f"has no place in {kind}")

    def tie(self) -> None:
        """Whichever of some tied parameters is stored serves the rest, unless they differ."""
        for group in [x for x in self.tied if {n.rpartition(".")[0] for n in x} <= self.filled]:
            self.tied.remove(group)
            parameters = dict(self.model.named_parameters(remove_duplicate=False))
            loaded = [parameters[x] for x in group if x in parameters and x in self.stored]
            for name in group:
                own = parameters.get(name)
                if own is not None and not loaded:
                    raise self._missing(name)
                if own is not None and (own.is_meta or torch.equal(own, loaded[0].to(own.device))):
                    path, _, last = name.rpartition(".")
                    setattr(self.model.get_submodule(path), last, loaded[0])
                else:
                    untie_head(self.model)
