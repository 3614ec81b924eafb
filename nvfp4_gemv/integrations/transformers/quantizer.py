"""Tells transformers and peft that a model is packed, and gives the plain model back."""

from __future__ import annotations

import gc
import inspect
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.quantizers import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...core.formats import HALF_DTYPES, as_bytes
from ...packed.mixin import Mixin
from ...packed.module import PackedModule, has_packed_layers
from ...packed.weight import PackedWeight
from . import generating
from .adapters import check_adapter_state, load_checked_adapter
from .saving import for_save_pretrained

_MARKS: tuple[str, ...] = (
    "hf_quantizer",
    "hqq_quantized",
    "_load_pretrained_model",
    "save_pretrained",
)
_MARKS += ("quantization_method", "_weight_conversions", *generating.METHODS)


class Label(QuantizationConfigMixin):  # type: ignore[misc]
    """config.json's `quantization_config` as it is, which needs no producer's package."""

    dequantize = False

    def __init__(self, **fields: Any) -> None:
        self.__dict__.update({"quant_method": "modelopt"} | fields)


class Quantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        if model._hf_peft_config_loaded:  # transformers then writes only the adapter
            return None, {}
        # ModelOpt's format has a file of its own, and transformers passes no hook the folder.
        call = inspect.stack(0)[1].frame.f_locals
        folder = Path(call["save_directory"]) if call["is_main_process"] else None
        if (given := call["state_dict"]) is not None and not _is_its_own(given, model):
            raise ValueError("a packed model saves only its own state_dict; load that one first")
        return for_save_pretrained(model, folder)

    def postprocess_model(self, model: Any, **unused: Any) -> None:
        """Without transformers' marks, which forbid casts, and make Jamba less exact."""
        model.is_quantized = False
        mark_as_packed(model)
        if not has_packed_layers(model):
            self.remove_quantization_config(model)

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        dequantize_in_place(model, dtype)
        return model


def _is_its_own(state: dict[str, torch.Tensor], model: torch.nn.Module) -> bool:
    own = model.state_dict()
    pairs = ((as_bytes(own[key].flatten()), as_bytes(x.flatten())) for key, x in state.items())
    return own.keys() == state.keys() and all(torch.equal(a.to(b.device), b) for a, b in pairs)


def refuse_save_pretrained(*arguments: object, **options: object) -> None:
    raise ValueError(
        "save_pretrained cannot write this model's NVFP4 layers; use nvfp4_gemv.save_model, or "
        "torch.save for a model that is not transformers'"
    )


def mark_as_packed(model: torch.nn.Module) -> None:
    for module in model.modules():
        can_save = hasattr(type(module), "save_pretrained")
        is_pefts = hasattr(type(module), "get_base_model")  # it writes only its adapter
        if not can_save or is_pefts or not has_packed_layers(module):
            continue
        if not isinstance(module, transformers.PreTrainedModel):
            # Its library would write the packed tensors, and could not read them back.
            vars(module)["save_pretrained"] = refuse_save_pretrained
            continue
        vars(module).update(
            hf_quantizer=Quantizer(Label()),
            # prepare_model_for_kbit_training turns checkpointing on only for methods that it
            # knows, and this is the one mark of them that nothing else reads.
            hqq_quantized=True,
            _load_pretrained_model=load_checked_adapter,
        )
        if module.can_generate():
            generating.replay_when_generating(module)
        if not _adapter_hooks(module):
            module.register_load_state_dict_pre_hook(check_adapter_state)


def _adapter_hooks(module: torch.nn.Module) -> list[int]:
    hooks = module._load_state_dict_pre_hooks.items()
    return [key for key, x in hooks if getattr(x, "hook", None) is check_adapter_state]


def savable_owners(part: torch.nn.Module) -> list[torch.nn.Module]:
    """The models that have `save_pretrained` and hold `part`. A module knows no parent."""
    modules = (x for x in gc.get_objects() if issubclass(type(x), torch.nn.Module))
    # Another thread may still be building one.
    models = (x for x in modules if hasattr(type(x), "save_pretrained") and "_modules" in vars(x))
    return [model for model in models if any(x is part for x in model.modules())]


def dequantize_in_place(model: torch.nn.Module, dtype: torch.dtype | None) -> None:
    parameters = list(model.parameters())
    if any(x.is_meta for x in parameters if isinstance(x, PackedWeight)):
        raise ValueError("model has offloaded layers; load it with all of them in memory")
    plain = (x.dtype for x in parameters if not isinstance(x, PackedWeight))
    dtype = dtype or next((x for x in plain if x in HALF_DTYPES), None)
    del parameters, plain  # so that each packed weight goes as its values come
    places: dict[int, list[tuple[Any, str]]] = {}  # several for a tied weight
    for module in model.modules():
        for name in module.packed_weights() if isinstance(module, PackedModule) else ():
            places.setdefault(id(module._parameters[name]), []).append((module, name))
    for module in model.modules():
        if isinstance(module, PackedModule):
            module.unpack(dtype, requires_grad=False)
        elif isinstance(module, Mixin):
            module.make_plain()
        if "hqq_quantized" in vars(module) or "save_pretrained" in vars(module):
            for key in _adapter_hooks(module):
                del module._load_state_dict_pre_hooks[key]
            for mark in _MARKS:
                vars(module).pop(mark, None)
        if isinstance(module, transformers.PreTrainedModel):
            vars(module.config).pop("quantization_config", None)
    # Not `tie_weights`, which goes by names, and so would tie an adapter's own copies.
    for (first, own), *others in places.values():
        for module, name in others:
            module._parameters[name] = first._parameters[own]
