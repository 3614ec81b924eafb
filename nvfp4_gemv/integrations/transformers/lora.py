"""peft's LoRA on packed layers. An adapter has the names that it would have on the 16-bit model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import peft
import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer, check_target_module_exists
from peft.utils import transformers_weight_conversion
from peft.utils.error import NoMatchingPeftModuleError
from transformers.integrations import PeftAdapterMixin

from ...nn import NVFP4Linear
from ..patching import wrap
from . import adapter_loading
from .experts import NVFP4Experts, expert_parts
from .fusion import Joined
from .names import NUMBERED_PARTS
from .save import guard_save_pretrained, has_packed_layers

_NO_MERGING = (
    "an adapter cannot be merged into NVFP4 layers: rounding to 4 bits would lose most of it. Keep "
    "it beside them, or merge it into the 16-bit model and call quantize_model"
)


class PackedLora(lora.Linear):  # type: ignore[misc]
    def _get_in_out_features(self, module: NVFP4Linear) -> tuple[int, int]:
        return module.in_features, module.out_features

    def update_layer(self, *arguments: Any, config: Any, **options: Any) -> None:
        if variant := self.resolve_lora_variant(config=config):
            raise ValueError(f"NVFP4 layers take plain LoRA, and not {type(variant).__name__}")
        super().update_layer(*arguments, config=config, **options)

    def merge(self, *arguments: Any, **options: Any) -> None:
        raise ValueError(_NO_MERGING)


def _linear_layers(model: Any) -> Iterator[str]:
    """What "all-linear" means: not the head, nor an earlier adapter's own layers."""
    head = getattr(model, "get_output_embeddings", lambda: None)()
    adapted: tuple[str, ...] = ()
    for name, module in model.named_modules():
        if name.startswith(adapted):
            continue
        layer = module
        if isinstance(module, BaseTunerLayer):
            layer, adapted = module.get_base_layer(), (*adapted, f"{name}.")
        is_linear = isinstance(layer, torch.nn.Linear | NVFP4Linear)
        if is_linear and module is not head and not isinstance(layer, Joined):
            yield name


def _require_no_experts(model: Any, config: Any) -> None:
    for path, module in model.named_modules():
        is_packed = isinstance(module, NVFP4Experts)
        if not is_packed and not expert_parts(module):
            continue
        # Not gate_proj: peft may shorten a shared expert's to that.
        parts = ("up_proj", "down_proj", *NUMBERED_PARTS)
        names = [f"{path}.{index}{part}" for part in parts for index in ("", "0.")]
        found = [
            x for x in names if config.target_modules and check_target_module_exists(config, x)
        ]
        for target in (config.target_parameters or ()) if is_packed else ():
            stacks = (f".{path}.{part}" for part in ("gate_up_proj", *parts))
            found += [x[1:] for x in stacks if x.endswith(f".{target}")]
        if found:
            raise ValueError(
                f"the adapter targets {found[0]}, but the experts of an NVFP4 model take no LoRA; "
                "name only other layers, or use 'all-linear'"
            )


def _require_adaptable(model: Any, config: Any) -> None:
    if getattr(model, "nvfp4_ranks", 1) > 1:
        raise ValueError("this rank holds only a part of the model; load it whole for an adapter")
    # Before any layer is adapted, since PiSSA and its like change the weights that are in 16 bits.
    if config.init_lora_weights not in (True, False, "gaussian"):
        raise ValueError(
            f"init_lora_weights is {config.init_lora_weights!r}, which needs a 16-bit weight; "
            "expected True, False or 'gaussian' for an NVFP4 model"
        )
    copied = tuple(f".{name}" for name in config.modules_to_save or ())
    for name, module in model.named_modules():
        if f".{name}".endswith(copied) and has_packed_layers(module):
            raise ValueError(
                f"modules_to_save matches {name}, but NVFP4 weights cannot be trained; "
                "adapt it with target_modules, or skip it in quantize_model"
            )
    has_bias = (isinstance(x, Joined) and x.bias is not None for x in model.modules())
    if config.bias != "none" and any(has_bias):
        raise ValueError(
            f"bias is {config.bias!r}, but fused layers' biases are frozen; use 'none'"
        )
    _require_no_experts(model, config)


def _inject(
    original: Any, tuner: Any, model: Any, adapter_name: str, *rest: Any, **options: Any
) -> Any:
    if not has_packed_layers(model):
        return original(tuner, model, adapter_name, *rest, **options)
    config = tuner.peft_config[adapter_name]
    if isinstance(config.target_modules, str) and config.target_modules.lower() == "all-linear":
        config.target_modules = set(_linear_layers(model))
    _require_adaptable(model, config)
    config._register_custom_module({NVFP4Linear: PackedLora} | (config._custom_modules or {}))
    # A pattern for a fused layer's parts may match the layer too.
    joined = {name for name, module in model.named_modules() if isinstance(module, Joined)}
    is_target = tuner._check_target_module_exists
    tuner._check_target_module_exists = lambda own, key: key not in joined and is_target(own, key)
    try:
        original(tuner, model, adapter_name, *rest, **options)
    except NoMatchingPeftModuleError as error:
        problem = f"the adapter targets no layer of the model. {error}"
        raise NoMatchingPeftModuleError(f"{problem} {adapter_loading.OTHER_CLASS}") from None
    finally:
        del tuner._check_target_module_exists
    guard_save_pretrained(model)


def _convert_targets(original: Any, config: Any, model: Any, **options: Any) -> None:
    """In an MoE model, peft takes any `up_proj` that is not an `nn.Linear` for the experts'."""
    if not has_packed_layers(model):
        original(config, model=model, **options)


def _check_merging(original: Any, tuner: Any) -> None:
    """Before any layer is merged, since those in 16 bits would be."""
    adapted = (x for x in tuner.model.modules() if isinstance(x, BaseTunerLayer))
    if any(isinstance(layer.get_base_layer(), NVFP4Linear) for layer in adapted):
        raise ValueError(_NO_MERGING)
    original(tuner)


def register() -> None:
    wrap(
        f"peft {peft.__version__}",
        (lora.LoraModel, "inject_adapter", _inject),
        (transformers_weight_conversion, "convert_peft_config_for_transformers", _convert_targets),
        (BaseTuner, "_check_merge_allowed", _check_merging),
        (lora.LoraModel, "_remap_adapter_state_dict_for_load", adapter_loading.remap_keys),
        (peft.PeftModel, "load_adapter", adapter_loading.load_into_peft_model),
        (PeftAdapterMixin, "load_adapter", adapter_loading.load_into_transformers_model),
    )
