"""Gathers a model's tensors under their checkpoint names, and chooses their format and label."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from transformers.conversion_mapping import get_model_conversion_mapping

from ...checkpoint import kv_cache, modelopt, writing
from ...checkpoint.finite import dense_problem
from ...checkpoint.labels import USUAL_BLOCK, block_of
from ...checkpoint.writing import Label, Scheme
from ...packed.fp8 import FP8Weight
from ...packed.nvfp4 import NVFP4Weight
from ...packed.offload import parameters_of
from ...packed.weight import PackedWeight
from .experts import is_transposed, stack_names
from .fused_groups import check_groups
from .names import EXPERT_WEIGHT, Names
from .spare import WAY_OUT, Source, spare_weights
from .stacks import each_part, expert_of

# Such as "model.layers.0.self_attn".
_PART_OF_A_LAYER = re.compile(r".*?\.\d+\.\w+(?=\.)|")


class Contents(NamedTuple):
    tensors: dict[str, torch.Tensor]
    label: Label  # for config.json
    modelopt_file: Label | None = None


def _has_one_scale(weight: torch.Tensor) -> bool:
    return not isinstance(weight, NVFP4Weight) or len(weight.packed.scale_or_one().unique()) == 1


def _stays_stacked(module: Any, stack: torch.Tensor) -> bool:
    """Producers give each expert a module, but for transposed stacks, which are NVFP4 or plain."""
    return is_transposed(module) and _has_one_scale(stack)


def _weights(model: Any) -> Iterator[tuple[str, torch.Tensor]]:
    for path, module in model.named_modules(remove_duplicate=False):
        prefix = f"{path}." if path else ""
        for name, weight in parameters_of(module).items():
            if name in stack_names(module) and not _stays_stacked(module, weight):
                stack = weight.laid_out_for(None) if isinstance(weight, PackedWeight) else weight
                for expert, part in each_part(module, name):
                    own = expert_of(module, name, stack, expert, part)
                    yield f"{prefix}{expert}.{part}.weight", own
            else:
                yield prefix + name, weight
        for name, buffer in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                yield prefix + name, buffer


def _in_stored_order(stack: NVFP4Weight) -> NVFP4Weight:
    """As [E, N, K], with the rows in the order of the model's own. A copy is on the CPU."""
    weight = NVFP4Weight.of(stack.packed, stack.dtype, stack.input_scale)
    if not stack.gates_first:
        return weight
    rows = torch.arange(weight.shape[:2].numel()).view(len(weight), -1, 2).mT.flatten(1)
    matrix = NVFP4Weight.concatenated([weight.cpu()])
    assert matrix is not None
    return matrix.with_rows(rows)


def _names_as_saved(model: Any) -> Names:
    """A model may have come under another type's name, and its settings are saved under its own."""
    loaded_as, model.config.model_type = model.config.model_type, type(model.config).model_type
    try:
        return Names(model)
    finally:
        model.config.model_type = loaded_as


class _Layers:
    """A model's weights and its spare ones, by their names in the checkpoint."""

    def __init__(self, model: Any, source: Source) -> None:
        self.names, self.source = _names_as_saved(model), source
        self.weights: dict[str, Any] = {}
        self.aliases: dict[str, list[str]] = {}  # of the weights that a runtime might quantise
        self.embeddings: list[str] = []  # those that are packed
        self.head: str | None = None
        modules, seen = dict(model.named_modules()), set()
        # A dict, so that no two of the views can have one id.
        for name, weight in self._converted(model, dict(_weights(model))).items():
            own, module = self.names.in_checkpoint(name), modules.get(name.removesuffix(".weight"))
            if isinstance(module, torch.nn.Embedding) and isinstance(weight, PackedWeight):
                self.embeddings.append(own.removesuffix(".weight"))
            if not isinstance(module, torch.nn.Embedding) or isinstance(weight, PackedWeight):
                self._name(own, weight, name)
            if module is not None and module is model.get_output_embeddings():
                self.head = own
            if id(weight) not in seen:  # a tied weight is stored once
                self.weights[own] = weight
            seen.add(id(weight))
        for name, weight in spare_weights(source, self.names, self.weights).items():
            self.weights[name] = weight
            self._name(name, weight, name)

    def _converted(self, model: Any, weights: dict[str, Any]) -> dict[str, Any]:
        """In the form of the model's release, wherever packed weights can take it."""
        whole = (name for name in weights if not EXPERT_WEIGHT.fullmatch(name))
        for conversion in self.names.reverse_conversions(whole):
            sources = [weights[name] for name in conversion.sources]
            if any(isinstance(x, PackedWeight) for x in sources):
                results = conversion.of_packed(model, sources)
            else:
                results = conversion.of_values(model, [x.detach() for x in sources])
            if results and all(map(_has_one_scale, results.values())):
                for name in conversion.sources:
                    del weights[name]
                weights |= results
        return weights

    def _name(self, name: str, weight: torch.Tensor, alias: str) -> None:
        if weight.dim() == 2 or isinstance(weight, PackedWeight):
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


def _part_of_a_layer(name: str) -> str:
    return _PART_OF_A_LAYER.match(name)[0]  # type: ignore[index]


def _escapes_transformers(model: Any) -> bool:
    """Whether it would find no tensor of a wrong shape, and make up the experts that it misses."""
    conversions = get_model_conversion_mapping(model, add_legacy=False)
    joins_experts = any(
        "experts.*" in pattern for x in conversions for pattern in x.source_patterns
    )
    return not joins_experts and not any(
        isinstance(x, NVFP4Weight) and x.dim() == 2 for x in model.parameters()
    )


def gather(model: Any, source: Source) -> Contents:
    layers, label = _Layers(model, source), source.get("label", {})
    extras = layers.extras()
    # In compressed-tensors' format, transformers drops experts' global scales, or their weights.
    is_moe = any(name.endswith("experts") for name, _ in model.named_modules())
    compressed = None if is_moe else kv_cache.in_compressed_form(label, extras, layers.weights)
    stored_tensors = writing.stored_tensors if compressed else modelopt.stored_tensors
    tensors: dict[str, torch.Tensor] = {}
    schemes: dict[Scheme, list[str]] = {}
    ignored, block = dict(layers.aliases), block_of(label)
    for name, weight in layers.weights.items():
        if isinstance(weight, FP8Weight) and not writing.scheme_of(weight, block):
            weight = weight.in_blocks_of(block[0])
        elif isinstance(weight, NVFP4Weight) and weight.dim() == 3:
            weight = _in_stored_order(weight)
        if scheme := writing.scheme_of(weight, block):
            tensors |= stored_tensors(name, weight, scheme.strategy)
            schemes.setdefault(scheme, []).extend(ignored.pop(name))
            continue
        tensors[name] = weight.dequantize() if isinstance(weight, PackedWeight) else weight.detach()
        if problem := dense_problem(name, tensors[name], weight.dtype):
            raise ValueError(f"{name} {problem}, so the saved model would not load")
    inherited = {*map(layers.renamed, source.get("packed", ()))}
    check_groups(layers.weights, inherited if "packed" in source else layers.weights)
    is_tied = {*layers.aliases} - {*layers.weights} if layers.embeddings else ()
    names = [alias for name, aliases in ignored.items() if name not in is_tied for alias in aliases]
    # Stacked experts, which vLLM asks about one by one.
    dense = (name for name, x in tensors.items() if x.dim() == 3 and x.element_size() > 1)
    stacks = (name for name in dense if ".experts." in name)
    modules = dict.fromkeys(name.rpartition(".")[0] for name in stacks)
    if compressed:
        names += [rf"re:{re.escape(name)}\..*" for name in modules]
        is_quantised = layers.head in layers.aliases.keys() - ignored.keys()
        head = layers.head.removesuffix(".weight") if layers.head and is_quantised else None
        label, extras = compressed
        config = writing.quantization_config(names, head, schemes, label, layers.embeddings)
        return Contents(tensors | extras, config)
    cache, must_refuse = kv_cache.modelopt_label(label), _escapes_transformers(model)
    cache |= {} if block == USUAL_BLOCK else {"weight_block_size": block}
    labels = modelopt.labels([*names, *modules], schemes, cache, must_refuse)
    return Contents(tensors | extras, *labels)
