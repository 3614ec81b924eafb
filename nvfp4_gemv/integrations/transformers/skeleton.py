"""Builds transformers' model for a configuration, with no memory for its parameters."""

from __future__ import annotations

import copy
from typing import Any

import torch
import transformers
from transformers.initialization import meta_device_safe_creation_ops

_MOST_COMPUTED_VALUES = 1 << 28  # a causal mask for 16,384 tokens


def _model_class(config: Any) -> Any:
    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    # The name may be that of the checkpoint's own code, so the configuration decides.
    for classes in (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    ):
        if type(config) in classes:
            return classes[type(config)]
    raise ValueError(f"transformers has no language model for {config.model_type!r}")


def build(settings: dict[str, Any], dtype: torch.dtype) -> Any:
    """`settings` is the content of config.json. Only transformers' own classes are used."""
    config_class = transformers.CONFIG_MAPPING[settings["model_type"]]
    config = config_class.from_dict(config_class._decode_special_floats(copy.deepcopy(settings)))
    with torch.device("meta"), meta_device_safe_creation_ops():
        # A configuration could name a kernel on the hub for these, which is code too.
        model = _model_class(config)._from_config(
            config, dtype=dtype, attn_implementation=None, experts_implementation=None
        )
    compute_buffers(model)
    return model


def compute_buffers(model: Any) -> None:
    """Those that no checkpoint holds, for a model that was built on the meta device."""
    for path, module in model.named_modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_meta and name in module._non_persistent_buffers_set:
                if buffer.numel() > _MOST_COMPUTED_VALUES:
                    raise ValueError(
                        f"the configuration gives {path}.{name} the shape {list(buffer.shape)}; "
                        f"expected at most {_MOST_COMPUTED_VALUES:,} values"
                    )
                module._buffers[name] = torch.empty_like(buffer, device="cpu")
        # Initialising a parameter may take memory, even though the parameter has none.
        module._is_hf_initialized = not any(x._non_persistent_buffers_set for x in module.modules())
    model.initialize_weights()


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
