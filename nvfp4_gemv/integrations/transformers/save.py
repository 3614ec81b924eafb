"""Gathers a model's weights under their checkpoint names, and saves them with its settings."""

from __future__ import annotations

import copy
import os
import shutil
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from ...checkpoint.dialects import Weight
from ...checkpoint.files import GENERATION_CONFIG
from ...checkpoint.replacing import real_folder, require_replaceable
from ...checkpoint.staging import staged_checkpoint
from ...checkpoint.writing import quantization_config, stored_tensors, write_shards
from ...core.tensor import NVFP4Tensor
from ...nn import NVFP4Linear, PackedModule
from .experts import NVFP4Experts, expert_parts
from .fusion import Joined
from .names import Names


def _refuse_save_pretrained(*args: object, **kwargs: object) -> None:
    raise ValueError("save_pretrained cannot write NVFP4 layers; use nvfp4_gemv.save_model")


def has_packed_layers(model: torch.nn.Module) -> bool:
    return any(isinstance(module, PackedModule) for module in model.modules())


def guard_save_pretrained(model: Any) -> None:
    """transformers would write the packed buffers under names that nothing reads back."""
    if has_packed_layers(model) and isinstance(model, transformers.PreTrainedModel):
        vars(model)["save_pretrained"] = _refuse_save_pretrained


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


def save(
    model: Any,
    path: str | os.PathLike[str],
    tokenizer: Any,
    progress: bool,
    force: bool,
    extras: Iterable[Path] = (),
) -> None:
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    if getattr(model, "nvfp4_ranks", 1) > 1:
        raise ValueError("this rank holds only a part of the model; load it whole to save it")
    names, weights = Names(model), dict(_weights(model))
    if not any(isinstance(weight, NVFP4Tensor) for weight in weights.values()):
        raise ValueError("model has no NVFP4 layer; call quantize_model first")
    target = real_folder(path)
    require_replaceable(target, force)
    if any(isinstance(module, NVFP4Experts) for module in model.modules()):
        warnings.warn(
            "transformers' own loader drops the global scales of experts (seen in 5.27), in any "
            "compressed-tensors checkpoint; load this one with nvfp4_gemv.load_model",
            stacklevel=3,
        )
    embeddings = {name for name, x in model.named_modules() if isinstance(x, torch.nn.Embedding)}
    tensors: dict[str, torch.Tensor] = {}
    ignored, seen = [], set()
    for name, weight in weights.items():
        stored, module = names.in_checkpoint(name), name.removesuffix(".weight")
        if isinstance(weight, torch.Tensor) and weight.dim() == 2 and module not in embeddings:
            ignored += [module, stored.removesuffix(".weight")]
        if id(weight) not in seen:  # a tied weight is stored once
            tensors |= stored_tensors(stored, weight)
        seen.add(id(weight))

    config: Any = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    config.quantization_config = quantization_config(list(dict.fromkeys(ignored)))
    with staged_checkpoint(target) as folder:
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.to_json_file(folder / GENERATION_CONFIG)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        for file in extras:
            shutil.copyfile(file, folder / file.name)
        write_shards(tensors, folder, progress)
