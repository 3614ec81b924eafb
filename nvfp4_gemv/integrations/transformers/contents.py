"""Gathers a model's tensors under their checkpoint names, and chooses their format and label."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping

from ...checkpoint import kv_cache, modelopt, writing
from ...checkpoint.dialects import Weight
from ...checkpoint.finite import dense_problem
from ...checkpoint.fp8 import FP8Weight, block_of, encoded
from ...checkpoint.writing import NVFP4, Label, Scheme
from ...nn import NVFP4Linear
from .experts import NVFP4Experts, expert_parts
from .fused_groups import check_groups, fused_with
from .fusion import Joined
from .names import EXPERT_WEIGHT, Names
from .spare import WAY_OUT, Source, spare_weights

# Such as "model.layers.0.self_attn".
_PART_OF_A_LAYER = re.compile(r".*?\.\d+\.\w+(?=\.)|")


class Contents(NamedTuple):
    tensors: dict[str, torch.Tensor]
    label: Label  # for config.json
    modelopt_file: Label | None = None


def _weights(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, Weight]]:
    """Under the names that they had before fusing."""
    if isinstance(module, NVFP4Experts):
        for expert, part, weight in module.weights():
            yield f"{prefix}{expert}.{part}.weight", weight
    elif parts := expert_parts(module):
        for part, stack in parts.items():
            yield from ((f"{prefix}{i}.{part}.weight", weight) for i, weight in enumerate(stack))
    elif isinstance(module, NVFP4Linear) and not isinstance(module, Joined):
        yield f"{prefix}weight", module.packed
        if module.bias is not None:
            yield f"{prefix}bias", module.bias
    elif not isinstance(module, Joined):
        yield from module.named_parameters(prefix.rstrip("."), recurse=False)
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                yield prefix + name, buffer
        for name, child in module.named_children():
            yield from _weights(child, f"{prefix}{name}.")


def _input_scale(modules: Mapping[str, torch.nn.Module], name: str) -> torch.Tensor | None:
    """That of the weight `name`, as `_weights` calls it."""
    expert = EXPERT_WEIGHT.fullmatch(name)
    if expert and isinstance(experts := modules.get(expert["module"]), NVFP4Experts):
        scales = experts.layer_of(expert["part"]).input_scale
        return None if scales is None else scales[int(expert["index"])]
    layer = modules.get(name.removesuffix(".weight"))
    return layer.input_scale if isinstance(layer, NVFP4Linear) else None


class _Layers:
    """A model's weights and its spare ones, by their names in the checkpoint."""

    def __init__(self, model: Any, source: Source) -> None:
        self.names, self.source = Names(model), source
        self.weights: dict[str, Weight] = {}
        self.input_scales: dict[str, torch.Tensor | None] = {}
        self.fp8: dict[str, FP8Weight] = {}
        self.aliases: dict[str, list[str]] = {}  # of the weights that a runtime might quantise
        self.head: str | None = None
        # A list, so that no two of the views can have one id.
        modules, weights, seen = dict(model.named_modules()), list(_weights(model)), set()
        for name, weight in weights:
            own, module = self.names.in_checkpoint(name), modules.get(name.removesuffix(".weight"))
            if not isinstance(module, torch.nn.Embedding):
                self._name(own, weight, name)
            if module is not None and module is model.get_output_embeddings():
                self.head = own
            if id(weight) not in seen:  # a tied weight is stored once
                self.weights[own], self.input_scales[own] = weight, _input_scale(modules, name)
            seen.add(id(weight))
        spare, scales = spare_weights(source, self.names, self.weights)
        self.weights |= spare
        for name, weight in spare.items():  # vLLM needs one format for a whole group
            self._name(name, weight, name)
            group = (scales[name], *map(self.input_scales.get, fused_with(name)))
            self.input_scales[name] = next((x for x in group if x is not None), None)

    def _name(self, name: str, weight: Weight, alias: str) -> None:
        if len(weight.shape) == 2:
            self.aliases[name] = [x.removesuffix(".weight") for x in dict.fromkeys((name, alias))]

    def renamed(self, name: str) -> str:
        """What we call the source's tensor `name`."""
        if self.names.is_spare(name) or name in self.weights:
            return name
        return self.names.in_checkpoint(self.names.in_model(name))

    def extras(self) -> dict[str, torch.Tensor]:
        extras = {self.renamed(name): x for name, x in self.source.get("extras", {}).items()}
        parts = {_part_of_a_layer(name) for name in self.weights} if extras else set()
        for name in extras:
            if _part_of_a_layer(name) not in parts:
                raise ValueError(f"cannot keep {name}: the model has no such module. {WAY_OUT}")
        return {name: x for name, x in extras.items() if name not in self.weights}

    def restore_fp8(self, is_modelopt: bool) -> None:
        """Layers that came in FP8 go back to it, with all that vLLM joins them with."""
        block = block_of(self.source.get("label", {}))
        found: dict[str, tuple[FP8Weight, torch.Tensor | None]] = {}
        for stored, (scales, input_scale) in self.source.get("fp8", {}).items():
            weight = self.weights.get(name := self.renamed(stored))
            if isinstance(weight, torch.Tensor) and name in self.aliases:
                fp8, is_static = encoded(weight, scales, block), input_scale is not None
                if fp8 and (not is_modelopt or modelopt.holds_fp8(name, fp8, is_static, block)):
                    found[name] = fp8, input_scale
        dense = (x for x, weight in self.weights.items() if isinstance(weight, torch.Tensor))
        broken = {_joined_as(name) for name in dense if name not in found} if found else set()
        for name in (name for name in found if _joined_as(name) not in broken):
            self.fp8[name], self.input_scales[name] = found[name]


def _part_of_a_layer(name: str) -> str:
    return _PART_OF_A_LAYER.match(name)[0]  # type: ignore[index]


def _joined_as(name: str) -> str:
    expert = EXPERT_WEIGHT.fullmatch(name)
    is_expert = expert and expert["module"].endswith("experts")
    return expert["module"] if expert and is_expert else min(fused_with(name), default=name)


def _escapes_transformers(model: Any) -> bool:
    """Whether it would find no tensor of a wrong shape, and make up the experts that it misses."""
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    joins_experts = any(
        "experts.*" in pattern for x in conversions for pattern in x.source_patterns
    )
    return not joins_experts and not any(isinstance(x, NVFP4Linear) for x in model.modules())


def gather(model: Any, source: Source) -> Contents:
    layers, label = _Layers(model, source), source.get("label", {})
    extras = layers.extras()
    # In compressed-tensors' format, transformers drops experts' global scales, or their weights.
    is_moe = any(name.endswith("experts") for name, _ in model.named_modules())
    compressed = None if is_moe else kv_cache.in_compressed_form(label, extras, layers.weights)
    layers.restore_fp8(is_modelopt=not compressed)

    stored_tensors = writing.stored_tensors if compressed else modelopt.stored_tensors
    tensors: dict[str, torch.Tensor] = {}
    schemes: dict[Scheme, list[str]] = {}
    ignored = dict(layers.aliases)
    for name, weight in (layers.weights | layers.fp8).items():
        if isinstance(weight, torch.Tensor):
            tensors[name] = weight.detach()
            if problem := dense_problem(name, tensors[name], weight.dtype):
                raise ValueError(f"{name} {problem}, so the saved model would not load")
            continue
        tensors |= stored_tensors(name, weight, scale := layers.input_scales[name])
        strategy = weight.strategy if isinstance(weight, FP8Weight) else NVFP4
        schemes.setdefault(Scheme(strategy, scale is not None), []).extend(ignored.pop(name))
    inherited = {*map(layers.renamed, source.get("packed", ()))}
    check_groups(layers.weights, inherited if "packed" in source else layers.weights)
    names = [alias for aliases in ignored.values() for alias in aliases]
    # Stacked experts, which vLLM asks about one by one.
    stacks = (name for name, x in tensors.items() if x.dim() == 3 and ".experts." in name)
    modules = dict.fromkeys(name.rpartition(".")[0] for name in stacks)
    if compressed:
        names += [rf"re:{re.escape(name)}\..*" for name in modules]
        is_quantised = layers.head in layers.aliases.keys() - ignored.keys()
        head = layers.head.removesuffix(".weight") if layers.head and is_quantised else None
        label, extras = compressed
        return Contents(tensors | extras, writing.quantization_config(names, head, schemes, label))
    cache, must_refuse = kv_cache.modelopt_label(label), _escapes_transformers(model)
    labels = modelopt.labels([*names, *modules], schemes, cache, must_refuse)
    return Contents(tensors | extras, *labels)
