"""Knows peft's wrappers without importing it, and refuses an adapter that fits only in part."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from transformers.modeling_utils import load_state_dict

from ...packed.module import PackedModule
from .names import lookalikes


def is_adapted(module: torch.nn.Module) -> bool:
    """Whether it is one of peft's wrappers around a module of the model."""
    return hasattr(type(module), "adapter_layer_names")


def adapters_own_modules(model: torch.nn.Module) -> set[str]:
    """The names of all that is in peft's wrappers, but for the layers that they adapt."""
    own: set[str] = set()
    for path, module in model.named_modules():
        for name, child in module.named_children():
            if (is_adapted(module) and name != "base_layer") or name == "prompt_encoder":
                own |= {x for x, _ in child.named_modules(prefix=f"{path}.{name}".lstrip("."))}
    return own


def _newest(model: Any) -> tuple[str, bool]:
    """The adapter that was added last, and whether that was only in order to load it."""
    name = list(model.peft_config)[-1]
    is_loaded = name in vars(model).setdefault("nvfp4_adapters", set())
    return name, model.peft_config[name].inference_mode and not is_loaded


def _discard(model: Any) -> None:
    """So that no part of a refused adapter acts."""
    name, is_new = _newest(model)
    if is_new and len(model.peft_config) == 1:
        for path, module in reversed(list(model.named_modules())):
            if is_adapted(module):
                inner = module._modules.get("base_layer", module._modules.get("original_module"))
                model.set_submodule(path, inner)
        del model.peft_config
        model._hf_peft_config_loaded = False
    elif is_new and model._hf_peft_config_loaded:  # transformers has made it the active one
        model.set_adapter(list(model.peft_config)[-2])
        model.delete_adapter(name)


def _refuse(model: Any, strays: Collection[str], unfilled: Collection[str]) -> None:
    _discard(model)
    if not strays:
        raise ValueError(
            f"the adapter lacks {len(unfilled)} of the tensors that its configuration implies for "
            f"this model, such as {min(unfilled)}. If it is whole, "
            "nvfp4_gemv.upgrade_adapter(folder) narrows that configuration"
        )
    similar = "".join(f" (the model has {x})" for x in lookalikes(min(strays), unfilled)[:1])
    raise ValueError(
        f"the model has no layer for {len(strays)} of the adapter's tensors, such as {min(strays)}"
        f"{similar}. Load the model with the class that the adapter was trained on: "
        "AutoModelForCausalLM builds only the text part of a multimodal model, and load_model the "
        "whole, under other names"
    )


def _lora_keys(model: Any, adapter: str) -> set[str]:
    names = (name for name, _ in model.named_parameters(remove_duplicate=False))
    return {name for name in names if ".lora_" in name and adapter in name.split(".")}


def check_adapter_state(model: Any, state_dict: Any, prefix: str, *unused: object) -> None:
    """A hook on `load_state_dict`, through which peft loads. It would only warn of a misfit."""
    given = {name.removeprefix(prefix) for name in state_dict if ".lora_" in name}
    if not given or not (configs := getattr(model, "peft_config", None)):
        return
    newest = _newest(model)[0]
    own, strays = (
        _lora_keys(model, newest),
        given.difference(*(_lora_keys(model, x) for x in configs)),
    )
    # Part of an adapter may be loaded over one that is there, but never as the whole.
    if strays or (own & given and own - given and newest not in model.nvfp4_adapters):
        _refuse(model, strays, own - given)
    model.nvfp4_adapters.update([newest] if own <= given else [])


def _load_packed_layers(model: Any, state: dict[str, torch.Tensor]) -> None:
    """Takes them out of `state`. An adapter may hold the head or the embeddings, which transformers
    would cast to the dtype of the packed codes."""
    for path, module in model.named_modules():
        for prefix in (f"{path}.", f"base_model.model.{path}."):
            if isinstance(module, PackedModule) and f"{prefix}weight" in state:
                own = [name for name in state if name.startswith(prefix)]
                module.load_state_dict({x.removeprefix(prefix): state.pop(x) for x in own})


def load_checked_adapter(model: Any, expected_keys: Collection[str], **options: Any) -> Any:
    """Stands for one model's `_load_pretrained_model`, through which `load_adapter` loads."""
    state = options["state_dict"] = dict(options["state_dict"] or {})
    for file in options["checkpoint_files"]:
        state |= load_state_dict(file)
    _load_packed_layers(model, state)
    report, index = type(model)._load_pretrained_model(
        model, expected_keys=expected_keys, **options
    )
    newest = _newest(model)[0]  # transformers 5.17 expects the other adapters' tensors too
    unfilled = {x for x in report.missing_keys & {*expected_keys} if newest in x.split(".")}
    if report.unexpected_keys or unfilled:
        _refuse(model, report.unexpected_keys, unfilled)
    model.nvfp4_adapters.add(newest)
    return report, index
