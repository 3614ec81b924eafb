"""Gathers a model's weights under their checkpoint names, and saves them with its settings."""

from __future__ import annotations

import copy
import functools
import os
import re
import shutil
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from ...checkpoint.dialects import Weight
from ...checkpoint.files import (
    CHAT_TEMPLATES,
    GENERATION_CONFIG,
    PROCESSOR_FILES,
    TOKENIZER_CONFIGS,
    VOCABULARIES,
)
from ...checkpoint.replacing import real_folder, require_replaceable
from ...checkpoint.staging import staged_checkpoint
from ...checkpoint.writing import quantization_config, stored_tensors, write_shards
from ...core.tensor import NVFP4Tensor
from ...nn import NVFP4Linear, PackedModule
from .adapters import is_adapted
from .experts import NVFP4Experts, expert_parts
from .fused_groups import fused_with, fusing_problems
from .fusion import Joined
from .names import EXPERT_WEIGHT, Names
from .spare import spare_weights
from .tokenizer import save_tokenizer


def _refuse_save_pretrained(*args: object, **kwargs: object) -> None:
    raise ValueError("save_pretrained cannot write NVFP4 layers; use nvfp4_gemv.save_model")


def _save_only_adapters(model: Any, *arguments: Any, **options: Any) -> Any:
    """After `add_adapter` or `load_adapter`, transformers writes no weight of the model's."""
    if not model._hf_peft_config_loaded:
        _refuse_save_pretrained()
    return type(model).save_pretrained(model, *arguments, **options)


def has_packed_layers(model: torch.nn.Module) -> bool:
    return any(isinstance(module, PackedModule) for module in model.modules())


def guard_save_pretrained(model: Any) -> None:
    """transformers would write the packed buffers under names that nothing reads back."""
    model = next((x for x in model.modules() if isinstance(x, transformers.PreTrainedModel)), None)
    if model is None or not has_packed_layers(model):
        return
    # Only where it is needed, since the reference cycle delays freeing the weights.
    allow = any(map(is_adapted, model.modules()))
    guard = functools.partial(_save_only_adapters, model) if allow else _refuse_save_pretrained
    vars(model)["save_pretrained"] = guard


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


def _ignored(weights: Iterable[tuple[str, Weight]]) -> list[str]:
    """The layers that are not quantised."""
    dense = (name for name, x in weights if isinstance(x, torch.Tensor) and x.dim() == 2)
    return [name.removesuffix(".weight") for name in dense]


def _contents(model: Any) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The tensors to store, and the label for them."""
    names, weights = Names(model), dict(_weights(model))
    if not any(isinstance(weight, NVFP4Tensor) for weight in weights.values()):
        raise ValueError("model has no NVFP4 layer; call quantize_model first")
    modules = dict(model.named_modules())
    stored: dict[str, Weight] = {}
    input_scales: dict[str, torch.Tensor | None] = {}
    ignored, seen, head = [], set(), None
    for name, weight in weights.items():
        own, module = names.in_checkpoint(name), modules.get(name.removesuffix(".weight"))
        if not isinstance(module, torch.nn.Embedding):
            ignored += _ignored([(name, weight), (own, weight)])
        if isinstance(module, NVFP4Linear) and module is model.get_output_embeddings():
            head = own.removesuffix(".weight")
        if id(weight) not in seen:  # a tied weight is stored once
            stored[own], input_scales[own] = weight, _input_scale(modules, name)
        seen.add(id(weight))
    spare, spare_scales = spare_weights(model, names, stored)
    ignored += _ignored(spare.items())
    # Stacked experts, which vLLM asks about one by one.
    stacks = (x for x, weight in spare.items() if len(weight.shape) == 3 and ".experts." in x)
    ignored += [rf"re:{re.escape(name.rpartition('.')[0])}\..*" for name in stacks]
    stored |= spare
    for name, scale in spare_scales.items():  # vLLM needs one format for a whole group
        scales = (scale, *map(input_scales.get, fused_with(name)))
        input_scales[name] = next((x for x in scales if x is not None), None)
    tensors: dict[str, torch.Tensor] = {}
    calibrated: list[str] = []
    uncalibrated: list[str] = []
    for name, weight in stored.items():
        tensors |= stored_tensors(name, weight, scale := input_scales[name])
        if isinstance(weight, NVFP4Tensor):
            aliases = dict.fromkeys(x.removesuffix(".weight") for x in (name, names.in_model(name)))
            (uncalibrated if scale is None else calibrated).extend(aliases)
    for problem in fusing_problems(stored):
        warnings.warn(problem, stacklevel=4)
    return tensors, quantization_config(
        list(dict.fromkeys(ignored)), head, calibrated, uncalibrated
    )


def save(
    model: Any,
    path: str | os.PathLike[str],
    tokenizer: Any,
    progress: bool,
    force: bool,
    source: Path | None = None,
) -> None:
    """With the model's `source` folder, its processor's files replace those at `path`."""
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    if getattr(model, "nvfp4_ranks", 1) > 1:
        raise ValueError("this rank holds only a part of the model; load it whole to save it")
    if any(map(is_adapted, model.modules())):
        raise ValueError(
            "model has an adapter, which a checkpoint cannot hold; save that with save_pretrained, "
            "and the model once it is unloaded"
        )
    target = real_folder(path)
    require_replaceable(target, force)
    config: Any = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    tensors, config.quantization_config = _contents(model)
    if any(isinstance(module, NVFP4Experts) for module in model.modules()):
        warnings.warn(
            "transformers' own loader drops the global scales of experts (seen in 5.27), in any "
            "compressed-tensors checkpoint; load this one with nvfp4_gemv.load_model, or after "
            "nvfp4_gemv.register_transformers()",
            stacklevel=3,
        )
    stale = [*PROCESSOR_FILES] if source else []
    if source or tokenizer is not None:
        stale += [*VOCABULARIES, *TOKENIZER_CONFIGS, *CHAT_TEMPLATES]
    with staged_checkpoint(target, stale) as folder:
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.to_json_file(folder / GENERATION_CONFIG)
        if tokenizer is not None:
            save_tokenizer(tokenizer, folder)
        for file in [source / name for name in PROCESSOR_FILES] if source else []:
            if file.is_file():
                shutil.copyfile(file, folder / file.name)
        write_shards(tensors, folder, progress)
