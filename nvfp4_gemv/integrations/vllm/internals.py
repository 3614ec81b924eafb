"""All that the plug-in imports from vLLM, and what it knows of vLLM's configuration objects.

Importing this checks that vLLM has each name, so that one without them fails before a model loads.
"""

from __future__ import annotations

import dataclasses
import importlib
import logging
import os
import traceback
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from ...checkpoint.files import MODELOPT_CONFIG, read_json
from .environment import SWITCH
from .expert_activation import ACTIVATION_OPTIONS, moe_activation

TESTED_VERSIONS = ("0.36.0",)
# Under vLLM's logger, whose handler and level then apply.
logger = logging.getLogger("vllm.nvfp4_gemv")
_version = importlib.import_module("vllm").__version__


def _find(module: str, name: str, members: str = "") -> Any:
    """`members` are those of a class that we call, read or override."""
    path = f"vllm.{module}.{name}"
    try:
        found = getattr(importlib.import_module(f"vllm.{module}"), name)
        for member in members.split():
            path = f"vllm.{module}.{name}.{member}"
            if member not in getattr(found, "__dataclass_fields__", ()):
                getattr(found, member)
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"nvfp4_gemv's plug-in needs {path}, which vLLM {_version} lacks. Install vLLM "
            f"{' or '.join(TESTED_VERSIONS)}, or unset {SWITCH}"
        ) from error
    return found


_LAYERS = "model_executor.layers"
_MODELOPT = f"{_LAYERS}.quantization.modelopt"

LinearBase = _find(f"{_LAYERS}.linear", "LinearBase")
LinearMethodBase = _find(f"{_LAYERS}.linear", "LinearMethodBase", "create_weights apply")
loads_sharded_parameters = _find(f"{_LAYERS}.linear", "register_weight_loader_v2_supported_method")
ParallelLMHead = _find(f"{_LAYERS}.vocab_parallel_embedding", "ParallelLMHead")
SiluAndMul = _find(f"{_LAYERS}.activation", "SiluAndMul")
RoutedExperts = _find(
    f"{_LAYERS}.fused_moe", "RoutedExperts", "expert_map weight_loader _get_quant_method"
)
FusedMoEMethodBase = _find(
    f"{_LAYERS}.fused_moe",
    "FusedMoEMethodBase",
    "create_weights apply maybe_roundup_sizes uses_weight_scale_2_pattern",
)
_find(
    f"{_LAYERS}.fused_moe",
    "FusedMoEConfig",
    "activation w13_num_shards tp_shard_with_padding tp_size has_bias qat_activation_key "
    + " ".join(ACTIVATION_OPTIONS),
)
_find(
    f"{_LAYERS}.fused_moe",
    "FusedMoEParallelConfig",
    "enable_eplb use_all2all_kernels use_ag_rs_all2all_kernels use_passthrough_all2all",
)
_SCALE_FOR_EACH_TOKEN = _find(f"{_LAYERS}.quantization.utils.quant_utils", "kNvfp4DynamicToken")

ModelOptLinearMethod = _find(_MODELOPT, "ModelOptLinearMethod")
ModelOptNvFp4FusedMoE = _find(_MODELOPT, "ModelOptNvFp4FusedMoE")
ModelOptNvFp4Config = _find(_MODELOPT, "ModelOptNvFp4Config", "is_layer_excluded")
ModelOptMixedPrecisionConfig = _find(
    _MODELOPT, "ModelOptMixedPrecisionConfig", "is_layer_excluded _resolve_layer_field"
)
CompressedTensorsConfig = _find(
    f"{_LAYERS}.quantization.compressed_tensors.compressed_tensors",
    "CompressedTensorsConfig",
    "get_scheme_dict _is_nvfp4_format _add_fused_moe_to_target_scheme_map",
)

ModelWeightParameter = _find("model_executor.parameter", "ModelWeightParameter")
PerTensorScaleParameter = _find("model_executor.parameter", "PerTensorScaleParameter")
# These keep a parameter's object and address, as reloading weights under CUDA graphs needs.
replace_parameter = _find("model_executor.utils", "replace_parameter")
move_parameter = _find("model_executor.utils", "move_parameter")
is_in_forward_pass = _find("forward_context", "is_forward_context_available")

_register_config = _find(f"{_LAYERS}.quantization", "register_quantization_config")
_engine_config = _find("config", "get_current_vllm_config")
_find(
    "config",
    "VllmConfig",
    "model_config device_config lora_config offload_config load_config model_share_config",
)
_find("config", "KernelConfig", "linear_backend linear_backend_per_quant monokernel")
_find("config", "OffloadConfig", "uva prefetch")
_find("envs", "compile_factors")
_variables = _find("envs", "environment_variables")
_collect_layer_backends = _find("model_inspection", "collect_layer_backends")

# These change what vLLM's own kernels compute.
_NUMERICS_VARIABLES = ("VLLM_BATCH_INVARIANT", "VLLM_HUMMING_INPUT_QUANT_CONFIG")
# These hand over weights that another process has already laid out for its kernels.
_SHARING_LOAD_FORMATS = ("ipc_cache", "modelexpress")
# These models build plain experts, and later reach into their kernel or their parameters.
_MODELS_THAT_ALTER_EXPERTS = ("vllm.models.ergo.", "vllm.models.inkling.")
# Other subclasses compute in ways of their own.
_PLAIN_EXPERTS = ("RoutedExperts", "TransformersRoutedExperts")
# Options of FusedMoEConfig that the experts' method follows, or that ask nothing of it. Any other
# must have its default, so that one which a later vLLM adds is never ignored.
_KNOWN_MOE_OPTIONS = {
    *(*ACTIVATION_OPTIONS, "has_bias", "qat_activation_key"),
    *("router_logits_dtype", "max_num_tokens", "max_capture_size", "elastic_ep_max_dp_size"),
    *("hidden_dim_unpadded", "intermediate_size_per_partition", "shared_expert_prefix"),
    *("intermediate_size_per_partition_unpadded", "skip_final_all_reduce", "has_hash_routing"),
    *("require_decomposed_backend", "require_routing_replay_capture"),
}


def replace_configs(by_name: Mapping[str, type]) -> None:
    """Under vLLM's own names, so that its checks on those names go on working."""
    if _version.partition("+")[0] not in TESTED_VERSIONS:
        tested = ", ".join(TESTED_VERSIONS)
        logger.warning("nvfp4_gemv is tested with vLLM %s, and this is %s", tested, _version)
    for name, config in by_name.items():
        _register_config(name)(config)


@cache
def reconsider_experts_methods(choose: Callable[[Any, Any], Any]) -> None:
    """`choose` gets each layer of experts and its configuration's method, and has the last word."""
    configured = RoutedExperts._get_quant_method

    def chosen(layer: Any, *arguments: Any, **keywords: Any) -> Any:
        return choose(layer, configured(layer, *arguments, **keywords))

    RoutedExperts._get_quant_method = chosen


def key_compiled_graphs_on(*variables: str) -> None:
    """Or else vLLM's cache would offer a graph that was traced through other methods."""
    _variables.update({name: partial(os.environ.get, name) for name in variables})


@cache
def after_each_load(report: Callable[[torch.nn.Module], None]) -> None:
    """vLLM has no hook for this, but lists the back ends of every model and draft that it loads."""

    def collect(model: torch.nn.Module) -> Any:
        report(model)
        return _collect_layer_backends(model)

    vars(importlib.import_module("vllm.model_inspection"))["collect_layer_backends"] = collect


def _is_built_by(*packages: str) -> bool:
    """Whether their code is building the layer, which neither it nor any configuration says."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_globals.get("__name__", "").startswith(packages) for frame in frames)


def engine_device() -> torch.device:
    return torch.device(_engine_config().device_config.device)


def engine_dtype() -> torch.dtype:
    dtype: torch.dtype = _engine_config().model_config.dtype
    return dtype


def checkpoint_folder() -> Path:
    return Path(_engine_config().model_config.model)


def checkpoint_settings() -> list[dict[str, Any]]:
    """vLLM passes over ModelOpt's own file where config.json has a label."""
    config = _engine_config().model_config.hf_config
    return [config.to_dict(), read_json(checkpoint_folder() / MODELOPT_CONFIG)]


def engine_has_lora() -> bool:
    return _engine_config().lora_config is not None


def engine_refusal(quant_config: Any) -> str | None:
    """What the engine was asked for that only vLLM's own methods give."""
    config = _engine_config()
    offload = config.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        return "weights are offloaded"
    if quant_config.online_quantization_config is not None:
        return "vLLM is asked to quantise the checkpoint further"
    if config.kernel_config.monokernel:
        return "the model's specialised decoding is chosen"
    if (
        config.load_config.load_format in _SHARING_LOAD_FORMATS
        or config.model_share_config is not None
        or _is_built_by("vllm.preload.")
    ):
        return "weights are shared between processes"
    return next((f"{name} is set" for name in _NUMERICS_VARIABLES if _variables[name]()), None)


def linear_refusal(layer: Any, name: str, is_w4a4: bool) -> str | None:
    kernels = _engine_config().kernel_config
    scheme = "nvfp4_w4a4" if is_w4a4 else "nvfp4_w4a16"
    backend = (kernels.linear_backend_per_quant or {}).get(scheme, kernels.linear_backend)
    if backend != "auto":
        return f"they have linear_backend={backend}"
    if isinstance(layer, LinearBase) and getattr(layer, "padding_size", None):
        return "the model pads their rows"
    if name.endswith("markov_w2"):
        return "the draft model gathers their rows"
    return None


def scales_each_token(moe_config: Any) -> bool:
    """Whether the experts were trained so. The first input scale is then a placeholder."""
    return bool(moe_config.qat_activation_key == _SCALE_FOR_EACH_TOKEN)


def experts_refusal(layer: Any) -> str | None:
    config, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    if type(layer).__name__ not in _PLAIN_EXPERTS:
        return f"they are the model's own {type(layer).__name__}"
    if _is_built_by(*_MODELS_THAT_ALTER_EXPERTS):
        return "the model alters them, and expects vLLM's method"
    if moe_activation(config) is None:
        given = [x for x in ACTIVATION_OPTIONS if getattr(config, x) is not None]
        options = "".join(f", {name}={getattr(config, name)}" for name in given)
        return f"their activation is {config.activation.value}{options}"
    if config.qat_activation_key is not None and not scales_each_token(config):
        return f"they were trained for activations in {config.qat_activation_key}"
    if layer.apply_router_weight_on_input:
        return "the router weighs their input"
    if parallel.enable_eplb:
        return "their load is balanced (EPLB)"
    if parallel.use_passthrough_all2all or (
        parallel.use_all2all_kernels and not parallel.use_ag_rs_all2all_kernels
    ):
        return f"the all-to-all backend is {parallel.all2all_backend}"
    for option in dataclasses.fields(config):
        value = getattr(config, option.name)
        is_set = option.default is not dataclasses.MISSING and value not in (option.default, None)
        if is_set and option.name not in _KNOWN_MOE_OPTIONS:
            return f"they have {option.name}={value}"
    return None
