"""vLLM's configurations of NVFP4 checkpoints, which give our methods to the layers we can serve."""

from __future__ import annotations

import functools
from typing import Any
from weakref import WeakKeyDictionary

import torch

from ..._native import has_kernels
from ...backends.target import target_of
from ...checkpoint.labels import refuse_stale_label
from ...checkpoint.marks import unusual_marks
from ...core.formats import BLOCK, HALF_DTYPES
from ...core.problems import MAX_EXPERTS
from . import environment, internals
from .methods import Nvfp4GemvExperts, Nvfp4GemvLinear, Nvfp4GemvModelOptExperts
from .parameters import COMPRESSED, MODELOPT

# ModelOpt's algorithm for a layer, the size of its blocks, and any compression of its scales.
_Recipe = tuple[str | None, int | None, str | None]
# For each configuration that has been asked about a layer.
_logged_reasons: WeakKeyDictionary[object, set[str]] = WeakKeyDictionary()


def _layer_refusal(layer: Any, name: str, is_w4a4: bool) -> str | None:
    device = internals.engine_device()
    if device.type != "cpu" and not has_kernels(torch.empty(0, device=device)):
        return "this build has no kernels for the device"
    if internals.engine_dtype() not in HALF_DTYPES:
        return f"the model's dtype is {internals.engine_dtype()}"
    if is_w4a4 and target_of(device).fp4_tensor_cores and not environment.chooses_activations():
        return (
            "they are W4A4, which it runs on this GPU's FP4 tensor cores; "
            f"set {environment.ACTIVATIONS} to take them"
        )
    if not isinstance(layer, internals.RoutedExperts):
        return internals.linear_refusal(layer, name, is_w4a4)
    if layer.moe_config.num_local_experts > MAX_EXPERTS:
        return f"a rank has more than {MAX_EXPERTS} experts"
    return internals.experts_refusal(layer)


def _require_readable_checkpoint() -> None:
    refuse_stale_label(internals.checkpoint_folder())
    if marks := unusual_marks(internals.checkpoint_settings()):
        raise ValueError(
            f"the checkpoint's configuration has {marks}, a layout that vLLM would "
            "misread; rewrite it with nvfp4_gemv.save_model(nvfp4_gemv.load_model(...), ...)"
        )


def _takes(config: Any, layer: Any, name: str, is_w4a4: bool, format_refusal: str | None) -> bool:
    """For a layer that the checkpoint has in NVFP4."""
    if config not in _logged_reasons:
        _require_readable_checkpoint()
    logged = _logged_reasons.setdefault(config, set())
    reason = (
        format_refusal or internals.engine_refusal(config) or _layer_refusal(layer, name, is_w4a4)
    )
    if reason and reason not in logged:
        logged.add(reason)
        line = "nvfp4_gemv leaves %s and layers like it to vLLM: %s"
        internals.logger.warning(line, name, reason)
    return not reason


def _common_recipe(config: Any) -> _Recipe:
    return config.quant_method, config.group_size, config.weight_scale_encoding


def _takes_by_recipe(config: Any, layer: Any, name: str, recipe: _Recipe) -> bool:
    algorithm, block, encoding = recipe
    refusal = None
    if block not in (None, BLOCK):
        refusal = f"their blocks hold {block} values"
    elif encoding:
        refusal = f"their scales are compressed ({encoding})"
    is_w4a4 = algorithm == "NVFP4"
    return (is_w4a4 or algorithm == "W4A16_NVFP4") and _takes(config, layer, name, is_w4a4, refusal)


class _TakesModelOptLayers:
    def recipe(self, name: str) -> _Recipe:
        raise NotImplementedError

    def get_quant_method(self: Any, layer: Any, prefix: str) -> Any:
        vllms_method = functools.partial(super().get_quant_method, layer, prefix)  # type: ignore[misc]
        takes = functools.partial(_takes_by_recipe, self, layer, prefix)
        if isinstance(layer, internals.RoutedExperts):
            if not self.is_layer_excluded(prefix) and takes(self.recipe(prefix)):
                return Nvfp4GemvModelOptExperts(prefix, layer.moe_config)
            return vllms_method()
        method = vllms_method()  # it knows which linear layers are in 16 bits
        if type(method) is internals.ModelOptLinearMethod and takes(self.recipe(prefix)):
            return Nvfp4GemvLinear(prefix, MODELOPT, may_have_input_scale=True)
        return method


class ModelOptConfig(_TakesModelOptLayers, internals.ModelOptNvFp4Config):
    def recipe(self, name: str) -> _Recipe:
        return _common_recipe(self)


class ModelOptMixedConfig(_TakesModelOptLayers, internals.ModelOptMixedPrecisionConfig):
    def recipe(self, name: str) -> _Recipe:
        field = functools.partial(self._resolve_layer_field, name)
        return field("quant_algo"), field("group_size"), field("weight_scale_encoding")


class CompressedConfig(internals.CompressedTensorsConfig):
    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        if isinstance(layer, internals.LinearBase | internals.ParallelLMHead):
            scheme = self.get_scheme_dict(layer, prefix) or {}
            if self._takes_by_schemes(layer, prefix, [scheme]):
                calibrated = scheme["input_activations"] is not None
                return Nvfp4GemvLinear(prefix, COMPRESSED, calibrated)
        elif isinstance(layer, internals.RoutedExperts):
            self._add_fused_moe_to_target_scheme_map()
            parts = (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name)
            schemes = [self.get_scheme_dict(layer, f"{prefix}.0.{x}") or {} for x in parts if x]
            if self._takes_by_schemes(layer, prefix, schemes):
                return Nvfp4GemvExperts(prefix, layer.moe_config)
        return super().get_quant_method(layer, prefix)

    def _takes_by_schemes(self, layer: Any, name: str, schemes: list[dict[str, Any]]) -> bool:
        is_rotated = self.transform_config is not None and self.transform_config.config_groups
        refusal = "the checkpoint's weights are rotated" if is_rotated else None
        is_nvfp4 = all(self._is_nvfp4_format(scheme.get("weights")) for scheme in schemes)
        is_w4a4 = all(self._is_nvfp4_format(x.get("input_activations")) for x in schemes)
        return is_nvfp4 and _takes(self, layer, name, is_w4a4, refusal)


BY_NAME = {
    "modelopt_fp4": ModelOptConfig,
    "modelopt_mixed": ModelOptMixedConfig,
    "compressed-tensors": CompressedConfig,
}


def experts_method(layer: Any, method: Any) -> Any:
    """A model's own configuration never consults ours, but may give its experts ModelOpt's method.

    A subclass of that method computes in a way of its own.
    """
    config, name = layer.quant_config, layer.layer_name
    if (
        type(method) is internals.ModelOptNvFp4FusedMoE
        and not isinstance(config, _TakesModelOptLayers)
        and _takes_by_recipe(config, layer, name, _common_recipe(method.quant_config))
    ):
        return Nvfp4GemvModelOptExperts(name, layer.moe_config)
    return method
