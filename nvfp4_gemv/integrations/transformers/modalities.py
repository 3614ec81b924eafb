"""Finds the parts of a model that read images or sound, and not text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers

_MODALITY = re.compile(r"vis|image|video|audio|speech|sound")


def _text_modules(model: Any, towers: set[type]) -> set[torch.nn.Module]:
    """The head, and the smallest model that holds the decoder's layers, less any tower in it."""
    kind = type(model.config.get_text_config(decoder=True))
    models = (x for x in model.modules() if isinstance(x, transformers.PreTrainedModel))
    language = next((x for x in models if type(x.config) is kind), model)
    text = {model.get_output_embeddings()}
    for part in (language, language.base_model):
        for child in part.children():
            configs = {type(getattr(x, "config", None)) for x in child.modules()}
            text.update(child.modules() if towers.isdisjoint(configs) else ())
    return text


def _apart_from(text: set[torch.nn.Module], module: torch.nn.Module, prefix: str) -> Iterator[str]:
    for name, child in module.named_children():
        if text.isdisjoint(child.modules()):
            yield prefix + name
        elif child not in text:
            yield from _apart_from(text, child, f"{prefix}{name}.")


def other_modalities(model: Any, prefix: str = "") -> list[str]:
    """The names of the largest modules that hold no part of the language model."""
    if not isinstance(model, transformers.PreTrainedModel):
        children = model.named_children()
        return [x for name, child in children for x in other_modalities(child, f"{prefix}{name}.")]
    parts = (getattr(model.config, key) for key in model.config.sub_configs if _MODALITY.match(key))
    towers = {type(config) for config in parts if config is not None}
    return list(_apart_from(_text_modules(model, towers), model, prefix)) if towers else []


class Absent(torch.nn.Module):
    """Stands for a tower that was removed from the checkpoint."""

    def __getattr__(self, name: str) -> Any:
        if name == "dtype":  # which models read ahead of the call
            self.forward()
        return super().__getattr__(name)

    def forward(self, *arguments: object, **options: object) -> None:
        raise ValueError("the checkpoint has no weights for this kind of input; give it only text")
