"""What earlier versions stored: the names in their pickles, and how each becomes today's object."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

import torch

from .core import tensor
from .core.swiglu import flattened, nonlinearity
from .integrations.transformers import experts, fusion
from .nn import NVFP4Linear
from .packed import weight
from .packed.fp8 import FP8Weight
from .packed.mixin import Module
from .packed.nvfp4 import NVFP4Weight

_TRANSFORMERS = f"{__package__}.integrations.transformers"


def _taken_weight(state: dict[str, Any], gates_first: bool = False) -> NVFP4Weight:
    """Up to 0.7.0, a weight's tensors were buffers."""
    buffers, state["_buffers"] = state["_buffers"], {}
    codes, scales, scale = (buffers[x] for x in ("weight", "weight_scale", "weight_scale_2"))
    layout: Any = "blocked" if scales.dim() == 1 else "linear"
    packed = tensor.NVFP4Tensor.unchecked(codes, scales, scale, scale_layout=layout)
    like = buffers.get("_decoded_like", state["_parameters"].get("bias"))
    dtype = torch.bfloat16 if like is None else like.dtype
    return NVFP4Weight.of(packed, dtype, buffers.get("input_scale"), gates_first=gates_first)


def upgrade_layer(state: dict[str, Any]) -> dict[str, Any]:
    if "weight" in state["_buffers"]:
        state["_parameters"] = {"weight": _taken_weight(state), **state["_parameters"]}
    return state


class Joined(Module):  # type: ignore[misc]
    """Held a fused layer's weight. Its parts take that, and its parent then drops it."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        state |= upgrade_layer(state)["_parameters"]
        super().__setstate__(state | {"_parameters": {}})


class Part(Module):  # type: ignore[misc]
    def __setstate__(self, state: dict[str, Any]) -> None:
        whole, rows = state.pop("whole"), state.pop("rows")
        bias = None if whole.bias is None else torch.nn.Parameter(whole.bias[rows].clone(), False)
        state["_parameters"] = {"weight": whole.weight.part(rows), "bias": bias}
        state |= {x: vars(whole).get(x) for x in ("static_weight", "_activations")}
        super().__setstate__(state)
        self.__class__ = NVFP4Linear


def _fuse_again(kind: Any, module: torch.nn.Module) -> None:
    del module._modules[kind.whole_name]
    layers = [getattr(module, name) for name in kind.part_names]
    layers = [getattr(layer, "base_layer", layer) for layer in layers]
    if all(type(layer) is NVFP4Linear for layer in layers):
        with torch.inference_mode(False):
            fusion.fuse_as(kind, module, layers)


class GatedMLP(Module):  # type: ignore[misc]
    """Stood in place of the architecture's own class, which the pickle does not name."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "gate_up_proj" in self._modules:
            _fuse_again(fusion.FusedMLP, self)

    def forward(self: Any, x: torch.Tensor) -> Any:
        return self.down_proj(torch.nn.functional.silu(self.gate_proj(x)) * self.up_proj(x))


def _start_sharing(attention: Any, *unused: object) -> None:
    """A hook. Nothing of ours runs when transformers' attention is unpickled, so this fuses it."""
    if torch.compiler.is_compiling():
        return
    for hooks in (attention._forward_pre_hooks, attention._forward_hooks):
        for key in [key for key, x in hooks.items() if x in (_start_sharing, _stop_sharing)]:
            del hooks[key]
            attention._forward_hooks_always_called.pop(key, None)
    _fuse_again(fusion.FusedAttention, attention)


def _stop_sharing(*unused: object) -> None:
    """The hook that paired with it."""


class NVFP4Experts(Module):  # type: ignore[misc]
    """Stood in place of the architecture's own class, and kept that only for its activation."""

    is_concatenated, is_transposed = True, False

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "down_proj" not in self._modules:
            return
        up, down = (vars(self._modules.pop(name)) for name in ("up_proj", "down_proj"))
        if (original := self._modules.pop("original", None)) is not None:
            self.__class__ = type(original)
            self.__dict__.update(vars(original))
        first = "gate_up_proj" if state["has_gate"] else "up_proj"
        stacks = {first: _taken_weight(up, state["has_gate"]), "down_proj": _taken_weight(down)}
        self._parameters.update(stacks)
        self.activation = "silu" if state.get("gated_epilogue") else state.get("activation")
        own = {"stacks": tuple(stacks), "activations": up.get("_activations")}
        self.__dict__.update(own, moe_activation=self.activation)
        experts.PackedExperts.add_to(self)

    def forward(self: Any, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Any:
        """In 16 bits, as after `dequantize_model`."""
        result, activate = torch.zeros_like(x), nonlinearity(*flattened(self.activation)).apply
        for expert in ids.unique():
            tokens, slots = torch.where(ids == expert)
            y = x[tokens] @ (self.gate_up_proj if self.has_gate else self.up_proj)[expert].T
            y = torch.stack(y.chunk(2, 1), 2).flatten(1) if self.has_gate else y
            y = activate(y.float()).to(x.dtype) @ self.down_proj[expert].T
            result.index_add_(0, tokens, (y * weights[tokens, slots, None]).to(x.dtype))
        return result


def _save_only_adapters(model: Any, *arguments: Any, **options: Any) -> Any:
    del model.save_pretrained
    importlib.import_module(f"{_TRANSFORMERS}.quantizer").mark_as_packed(model)
    return model.save_pretrained(*arguments, **options)


def upgrade_adapter(folder: str | os.PathLike[str]) -> None:
    """Makes an adapter's configuration name only the layers that it has tensors for.

    Up to 0.7.0, a name such as "gate_proj" or "all-linear" passed over a mixture's packed experts.

    Example:
        >>> import tempfile, peft, nvfp4_gemv as nv
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> config = LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1)
        >>> model = nv.quantize_model(LlamaForCausalLM(config))
        >>> model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["down_proj"]))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     model.save_pretrained(folder)
        ...     nv.upgrade_adapter(folder)
        ...     peft.LoraConfig.from_pretrained(folder).target_modules
        {'model.layers.0.mlp.down_proj'}
    """
    import peft

    tensors, file = (
        peft.load_peft_weights(os.fspath(folder), "cpu"),
        Path(folder, "adapter_config.json"),
    )
    layers = {
        x.removeprefix("base_model.model.").split(".lora_")[0] for x in tensors if ".lora_" in x
    }
    config, parameters = json.loads(file.read_bytes()), []
    for name in config.get("target_parameters") or ():
        owner = "." + (name.rpartition(".")[0] or "experts")
        if owners := {x for x in layers if f".{x}".removesuffix(".base_layer").endswith(owner)}:
            parameters.append((name, owners))
    config["target_modules"] = sorted(layers.difference(*(owners for _, owners in parameters)))
    config["target_parameters"] = [name for name, _ in parameters] or None
    file.with_suffix(".new").write_text(json.dumps(config, indent=2))
    file.with_suffix(".new").replace(file)


def _add_module(old: str, **names: str) -> None:
    """Each name's place is "module:name". It is imported on use, since it may be optional."""

    def find(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {old!r} has no attribute {name!r}")
        module, _, new = names[name].partition(":")
        return getattr(importlib.import_module(module), new or name)

    sys.modules[old] = importlib.util.module_from_spec(ModuleSpec(old, None, is_package=True))
    vars(sys.modules[old])["__getattr__"] = find


def register() -> None:
    for module, own in (
        (fusion, (Joined, Part, GatedMLP, _start_sharing, _stop_sharing)),
        (experts, (NVFP4Experts,)),
    ):
        vars(module).update({x.__name__: x for x in own})
        old = f"nvfp4_gemv.models.{module.__name__.rpartition('.')[2]}"
        _add_module(old, **{x.__name__: __name__ for x in own})
    _add_module("nvfp4_gemv.models")
    parallel, refusal = (
        f"{_TRANSFORMERS}.parallel",
        f"{_TRANSFORMERS}.quantizer:refuse_save_pretrained",
    )
    _add_module("nvfp4_gemv.models.parallel", _Gather=parallel, _sum_over_ranks=parallel)
    for old in ("nvfp4_gemv.models.save", f"{_TRANSFORMERS}.save"):
        _add_module(old, _refuse_save_pretrained=refusal, _save_only_adapters=__name__)
    _add_module(f"{_TRANSFORMERS}.lora", PackedLora="peft.tuners.lora:Linear")
    # `torch.load` compares the name in a file with the allowed class's own.
    tensor.NVFP4Tensor.__module__ = "nvfp4_gemv.tensor"
    sys.modules["nvfp4_gemv.tensor"] = tensor
    vars(sys.modules["nvfp4_gemv"])["tensor"] = tensor
    torch.serialization.add_safe_globals(
        [tensor.NVFP4Tensor, weight.rebuild, NVFP4Weight, FP8Weight]
    )
