"""What we need to know of peft, which may not be installed, and a check of the adapters it loads."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch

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


def _refuse(model: Any, strays: Collection[str], unfilled: Collection[str], is_new: bool) -> None:
    """Takes out an adapter that was being loaded on its own, so that no part of it acts."""
    if is_new and len(model.peft_config) == 1:
        for name, module in reversed(list(model.named_modules())):
            if is_adapted(module):
                inner = module._modules.get("base_layer", module._modules.get("original_module"))
                model.set_submodule(name, inner)
        del model.peft_config
        model._hf_peft_config_loaded = False
    if not strays:
        raise ValueError(
            f"the adapter lacks {len(unfilled)} of the tensors that its configuration implies for "
            f"this model, such as {min(unfilled)}. If it is whole, narrow its target_modules"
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
    newest, loaded = list(configs)[-1], vars(model).setdefault("nvfp4_adapters", set())
    is_new = configs[newest].inference_mode and newest not in loaded
    strays = given.difference(*(_lora_keys(model, name) for name in configs))
    # Part of an adapter may be loaded over one that is there, but never as the whole.
    own = _lora_keys(model, newest)
    unfilled = own - given if strays or (own & given and newest not in loaded) else set()
    if strays or unfilled:
        _refuse(model, strays, unfilled, is_new)
    loaded.update([newest] if own <= given else [])


def load_checked_adapter(model: Any, *arguments: Any, **options: Any) -> Any:
    """Stands for one model's `_load_pretrained_model`, through which `load_adapter` loads."""
    report, index = type(model)._load_pretrained_model(model, *arguments, **options)
    if report.unexpected_keys or report.missing_keys.intersection(options["expected_keys"]):
        unfilled = report.missing_keys.intersection(options["expected_keys"])
        _refuse(model, report.unexpected_keys, unfilled, is_new=True)
    return report, index
