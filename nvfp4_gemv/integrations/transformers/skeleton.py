"""Builds transformers' model for a configuration, with no memory for its parameters."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard

import torch
import transformers


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Unlike `torch.device("meta")`, this lets modules compute buffers that no checkpoint holds."""
    thread = threading.get_ident()

    def to_meta(module: torch.nn.Module, name: str, parameter: Any) -> Any:
        if threading.get_ident() != thread or parameter.is_meta:
            return parameter
        return torch.nn.Parameter(parameter.to("meta"), requires_grad=False)

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def _model_class(config: Any) -> Any:
    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"transformers has no language model for {config.model_type!r}")
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def build(settings: dict[str, Any], dtype: torch.dtype) -> Any:
    """`settings` is the content of config.json. Only transformers' own classes are used."""
    config_class = transformers.CONFIG_MAPPING[settings["model_type"]]
    config = config_class.from_dict(config_class._decode_special_floats(copy.deepcopy(settings)))
    with _parameters_on_meta():
        # A configuration could name a kernel on the hub for these, which is code too.
        model = _model_class(config)._from_config(
            config, dtype=dtype, attn_implementation=None, experts_implementation=None
        )
    # Some tables, such as GPT-J's rotary one, were just computed in `dtype` and not in float32.
    for module in model.modules():
        if module._non_persistent_buffers_set:
            module._is_hf_initialized = False
    model.initialize_weights()
    return model


def is_plain_linear(module: object) -> TypeGuard[torch.nn.Linear]:
    """A subclass of Linear may compute anything. Falcon's is known not to."""
    return type(module) is torch.nn.Linear or type(module).__name__ == "FalconLinear"


def blocks(model: torch.nn.Module) -> list[str]:
    """The names of the model's repeated layers, which are loaded and quantised one at a time."""
    names: list[str] = []
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.ModuleList) and not (
            names and name.startswith(f"{names[-1].rpartition('.')[0]}.")
        ):
            names += [f"{name}.{index}" for index in range(len(module))]
    return names


def untie_head(model: Any) -> None:
    """Records that the head has a weight of its own, so that nothing ties it again."""
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = False
    model.all_tied_weights_keys = {}
