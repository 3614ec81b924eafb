"""Saves a model with its settings."""

from __future__ import annotations

import copy
import json
import os
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

from ...checkpoint.files import GENERATION_CONFIG, MODELOPT_CONFIG, PROCESSOR_FILES
from ...checkpoint.gaps import note_of_zeros
from ...checkpoint.marks import remove_marks
from ...checkpoint.replacing import TOKENIZER_FILES, marks_of, real_folder
from ...checkpoint.staging import staged_checkpoint
from ...checkpoint.writing import Label, storable, write_shards
from ...core.formats import HALF_DTYPES
from ...packed.module import has_packed_layers
from .adapters import is_adapted
from .contents import gather
from .spare import find_source
from .tokenizer import save_tokenizer

# What a save with a `processor_folder` writes or removes, beside the model.
COPIED_FILES = [*TOKENIZER_FILES, *PROCESSOR_FILES]


def _settle(config: Any, dtype: torch.dtype) -> None:
    """transformers may build a part of the model from its own configuration alone."""
    config.dtype = dtype
    vars(config).pop("quantization_config", None)
    remove_marks(vars(config))
    for part in (getattr(config, key, None) for key in config.sub_configs):
        if isinstance(part, transformers.PreTrainedConfig):
            _settle(part, dtype)


def _describe(model: Any, config: Any, label: Label) -> None:
    # The model's own dtype is its first parameter's, which may be a tower's that stays in float32.
    narrow = (x.dtype for x in model.parameters() if x.dtype in HALF_DTYPES)
    _settle(config, next(narrow, model.dtype))
    config.architectures, config.quantization_config = [type(model).__name__], label


def _write_modelopt_file(content: Label | None, folder: Path) -> None:
    if content:
        (folder / MODELOPT_CONFIG).write_text(json.dumps(content, indent=2) + "\n")
    else:  # an earlier model's would describe this one wrongly
        (folder / MODELOPT_CONFIG).unlink(missing_ok=True)


def _require_savable(model: Any) -> None:
    if getattr(model, "nvfp4_ranks", 1) > 1:
        raise ValueError("this rank holds only a part of the model; load it whole to save it")
    if any(map(is_adapted, model.modules())):
        raise ValueError(
            "model has an adapter, which a checkpoint cannot hold; save that with save_pretrained, "
            "and the model once it is unloaded"
        )
    if not has_packed_layers(model):
        raise ValueError("model has no NVFP4 layer; call quantize_model first")
    find_source(model)


def for_save_pretrained(model: Any, folder: Path | None) -> tuple[Any, dict[str, str]]:
    """The tensors and the metadata. transformers writes them, and the model's settings."""
    _require_savable(model)
    tensors, label, modelopt_file = gather(model, model.nvfp4_source)
    _describe(model, model.config, label)
    model._weight_conversions = []  # the tensors have the checkpoint's names already
    tensors = {name: storable(tensor) for name, tensor in tensors.items()}
    if folder:
        _write_modelopt_file(modelopt_file, folder)
    return tensors, note_of_zeros(tensors)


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
    _require_savable(model)
    stale = COPIED_FILES if processor_folder else () if tokenizer is None else TOKENIZER_FILES
    marks = vars(model).setdefault("nvfp4_marks", [])  # of the folders that hold this model
    with staged_checkpoint(real_folder(path), force, stale, marks) as folder:
        tensors, label, modelopt_file = gather(model, model.nvfp4_source)
        _describe(model, config := copy.deepcopy(model.config), label)
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.to_json_file(folder / GENERATION_CONFIG)
        _write_modelopt_file(modelopt_file, folder)
        if tokenizer is not None:
            save_tokenizer(tokenizer, folder)
        for file in [processor_folder / x for x in PROCESSOR_FILES] if processor_folder else []:
            if file.is_file():
                shutil.copyfile(file, folder / file.name)
        write_shards(tensors, folder, progress)
        marks += marks_of(folder)
