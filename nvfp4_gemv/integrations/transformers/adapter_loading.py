"""Refuses an adapter whose tensors and layers do not pair up, of which peft only warns."""

from __future__ import annotations

import inspect
from collections.abc import Collection
from typing import Any

from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper

from .names import lookalikes
from .save import guard_save_pretrained, has_packed_layers

OTHER_CLASS = (
    "Load the model with the class that the adapter was trained on: AutoModelForCausalLM builds "
    "only the text part of a multimodal model, and load_model the whole, under other names"
)


class _MisfitError(ValueError):
    pass


def _misfit(strays: Collection[str], unfilled: Collection[str]) -> _MisfitError:
    if not strays:
        return _MisfitError(
            f"the adapter lacks {len(unfilled)} of the tensors that its configuration implies for "
            f"this model, such as {min(unfilled)}. If it is whole, narrow its target_modules"
        )
    similar = "".join(f" (the model has {x})" for x in lookalikes(min(strays), unfilled)[:1])
    return _MisfitError(
        f"the model has no layer for {len(strays)} of the adapter's tensors, such as "
        f"{min(strays)}{similar}. {OTHER_CLASS}"
    )


def _unwrap_unused(model: Any) -> None:
    """peft leaves its layers in the model when their last adapter is deleted."""
    for name, module in list(model.named_modules()):
        if isinstance(module, BaseTunerLayer):
            model.set_submodule(name, module.get_base_layer())
        elif isinstance(module, AuxiliaryTrainingWrapper):
            model.set_submodule(name, module.original_module)
    guard_save_pretrained(model)


def _discard(model: Any, adapter_name: str) -> None:
    """So that no part of a refused adapter acts."""
    model.delete_adapter(adapter_name)
    if not getattr(model, "peft_config", None):
        _unwrap_unused(model)


def remap_keys(original: Any, cls: type, model: Any, *arguments: Any, **options: Any) -> Any:
    """Each of peft's ways to load LoRA's tensors passes here, before it changes any."""
    tensors = original(cls, model, *arguments, **options)
    if has_packed_layers(model):
        own = {name.removeprefix("base_model.model.") for name in model.state_dict()}
        given = {name.removeprefix("base_model.model.") for name in tensors}
        if strays := given - own:
            raise _misfit(strays, {name for name in own - given if ".lora_" in name})
    return tensors


def load_into_peft_model(
    original: Any, model: Any, model_id: Any, adapter_name: str, *arguments: Any, **options: Any
) -> Any:
    if not has_packed_layers(model):
        return original(model, model_id, adapter_name, *arguments, **options)
    options["strict_adapter_check"] = "ignore"
    try:
        try:
            report = original(model, model_id, adapter_name, *arguments, **options)
        except KeyError as error:  # how peft reports a module of modules_to_save
            raise _misfit((), error.args) from error
        if report.unexpected_keys or report.missing_keys:
            raise _misfit(report.unexpected_keys, report.missing_keys)
    except _MisfitError:
        _discard(model, adapter_name)
        raise
    return report


def load_into_transformers_model(original: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    if not has_packed_layers(model):
        return original(model, *arguments, **options)
    active = model._hf_peft_config_loaded and model.active_adapters()
    report = original(model, *arguments, **options)
    given = inspect.signature(original).bind(model, *arguments, **options).arguments
    name = given.get("adapter_name") or "default"
    # Older transformers also lists the tensors of other adapters.
    unfilled = [key for key in report.missing_keys if name in key.split(".")]
    if report.unexpected_keys or unfilled:
        if active:
            model.set_adapter(active)
        _discard(model, name)
        raise _misfit(report.unexpected_keys, unfilled)
    return report
