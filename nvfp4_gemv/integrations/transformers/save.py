"""Saves a model with its settings, and keeps `save_pretrained` from writing packed layers."""

from __future__ import annotations

import copy
import functools
import gc
import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

from ...checkpoint.files import GENERATION_CONFIG, MODELOPT_CONFIG, PROCESSOR_FILES
from ...checkpoint.marks import remove_marks
from ...checkpoint.replacing import TOKENIZER_FILES, marks_of, real_folder
from ...checkpoint.staging import staged_checkpoint
from ...checkpoint.writing import Label, write_shards
from ...core.formats import HALF_DTYPES
from ...nn import PackedModule
from .adapters import is_adapted
from .contents import gather
from .spare import find_source
from .tokenizer import save_tokenizer

# What a save with a `processor_folder` writes or removes, beside the model.
COPIED_FILES = [*TOKENIZER_FILES, *PROCESSOR_FILES]


def _refuse_save_pretrained(*args: object, **kwargs: object) -> None:
    raise ValueError(
        "save_pretrained cannot write NVFP4 layers; use nvfp4_gemv.save_model, or torch.save for a "
        "model that is not transformers'"
    )


def _save_only_adapters(model: Any, *arguments: Any, **options: Any) -> Any:
    """After `add_adapter` or `load_adapter`, transformers writes no weight of the model's."""
    if not model._hf_peft_config_loaded:
        _refuse_save_pretrained()
    return type(model).save_pretrained(model, *arguments, **options)


def has_packed_layers(model: torch.nn.Module) -> bool:
    return any(isinstance(module, PackedModule) for module in model.modules())


def guard_save_pretrained(model: torch.nn.Module) -> None:
    """Any library's would write the packed buffers under names that nothing reads back."""
    for module in model.modules():
        is_pefts = hasattr(type(module), "get_base_model")  # it writes only its adapter
        if hasattr(type(module), "save_pretrained") and not is_pefts and has_packed_layers(module):
            # Only where it is needed, since the reference cycle delays freeing the weights.
            is_transformers = isinstance(module, transformers.PreTrainedModel)
            allow = is_transformers and any(map(is_adapted, module.modules()))
            only_adapters = functools.partial(_save_only_adapters, module)
            vars(module)["save_pretrained"] = only_adapters if allow else _refuse_save_pretrained


def savable_owners(part: torch.nn.Module) -> list[torch.nn.Module]:
    """The models that have `save_pretrained` and hold `part`. A module knows no parent."""
    modules = (x for x in gc.get_objects() if issubclass(type(x), torch.nn.Module))
    # Another thread may still be building one.
    models = (x for x in modules if hasattr(type(x), "save_pretrained") and "_modules" in vars(x))
    return [model for model in models if any(x is part for x in model.modules())]


def _settle(config: Any, dtype: torch.dtype) -> None:
    """transformers may build a part of the model from its own configuration alone."""
    config.dtype = dtype
    vars(config).pop("quantization_config", None)
    remove_marks(vars(config))
    for part in (getattr(config, key, None) for key in config.sub_configs):
        if isinstance(part, transformers.PreTrainedConfig):
            _settle(part, dtype)


def _save_settings(model: Any, label: Label, folder: Path) -> None:
    config = copy.deepcopy(model.config)
    # The model's own dtype is its first parameter's, which may be a tower's that stays in float32.
    narrow = (x.dtype for x in model.parameters() if x.dtype in HALF_DTYPES)
    _settle(config, next(narrow, model.dtype))
    config.architectures, config.quantization_config = [type(model).__name__], label
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.to_json_file(folder / GENERATION_CONFIG)


def save(
    model: Any,
    path: str | os.PathLike[str],
    tokenizer: Any,
    progress: bool,
    force: bool,
    processor_folder: Path | None = None,
) -> None:
    """With a `processor_folder`, its processor's files replace those at `path`."""
    if not isinstance(model, transformers.PreTrainedModel):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    if getattr(model, "nvfp4_ranks", 1) > 1:
        raise ValueError("this rank holds only a part of the model; load it whole to save it")
    if any(map(is_adapted, model.modules())):
        raise ValueError(
            "model has an adapter, which a checkpoint cannot hold; save that with save_pretrained, "
            "and the model once it is unloaded"
        )
    if not has_packed_layers(model):
        raise ValueError("model has no NVFP4 layer; call quantize_model first")
    stale = COPIED_FILES if processor_folder else () if tokenizer is None else TOKENIZER_FILES
    find_source(model)
    marks = vars(model).setdefault("nvfp4_marks", [])  # of the folders that hold this model
    with staged_checkpoint(real_folder(path), force, stale, marks) as folder:
        tensors, label, modelopt_file = gather(model, model.nvfp4_source)
        _save_settings(model, label, folder)
        if modelopt_file:
            (folder / MODELOPT_CONFIG).write_text(json.dumps(modelopt_file, indent=2) + "\n")
        if tokenizer is not None:
            save_tokenizer(tokenizer, folder)
        for file in [processor_folder / x for x in PROCESSOR_FILES] if processor_folder else []:
            if file.is_file():
                shutil.copyfile(file, folder / file.name)
        write_shards(tensors, folder, progress)
        marks += marks_of(folder)
