"""vLLM's configurations of NVFP4 checkpoints, which give our methods to the layers we can serve."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..._native import has_kernels
from ...backends.target import target_of
from ...checkpoint.marks import unusual_marks
from ...core.formats import BLOCK, HALF_DTYPES
from ...core.problems import MAX_EXPERTS
from . import environment, internals
from .methods import Nvfp4GemvExperts, Nvfp4GemvLinear, Nvfp4GemvModelOptExperts
from .parameters import COMPRESSED, MODELOPT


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


class _TakesLayers:
    @functools.cached_property
    def _logged_reasons(self) -> set[str]:
        return set()

    @functools.cached_property
    def _marks(self) -> dict[str, Any]:
        return unusual_marks(internals.checkpoint_settings())

    def takes(self, layer: Any, name: str, is_w4a4: bool, format_refusal: str | None) -> bool:
        """For a layer that the checkpoint has in NVFP4."""
        if self._marks:
            raise ValueError(
                f"the checkpoint's configuration has {self._marks}, a layout that vLLM would "
                "misread; rewrite it with nvfp4_gemv.save_model(nvfp4_gemv.load_model(...), ...)"
            )
        reason = (
            format_refusal or internals.engine_refusal(self) or _layer_refusal(layer, name, is_w4a4)
        )
        if reason and reason not in self._logged_reasons:
            self._logged_reasons.add(reason)
            line = "nvfp4_gemv leaves %s and layers like it to vLLM: %s"
            internals.logger.warning(line, name, reason)
        return not reason


class _TakesModelOptLayers(_TakesLayers):
    def recipe(self, name: str) -> tuple[str | None, int | None, str | None]:
        """A layer's algorithm, the size of its blocks, and any compression of its scales."""
        raise NotImplementedError

    def get_quant_method(self: Any, layer: Any, prefix: str) -> Any:
        vllms_method = functools.partial(super().get_quant_method, layer, prefix)  # type: ignore[misc]
        if isinstance(layer, internals.RoutedExperts):
            if not self.is_layer_excluded(prefix) and self._takes_by_recipe(layer, prefix):
                return Nvfp4GemvModelOptExperts(prefix, layer.moe_config)
            return vllms_method()
        method = vllms_method()  # it knows which linear layers are in 16 bits
        if type(method) is internals.ModelOptLinearMethod and self._takes_by_recipe(layer, prefix):
            return Nvfp4GemvLinear(prefix, MODELOPT, may_have_input_scale=True)
        return method

    def _takes_by_recipe(self, layer: torch.nn.Module, name: str) -> bool:
        algorithm, block, encoding = self.recipe(name)
        refusal = None
        if block not in (None, BLOCK):
            refusal = f"their blocks hold {block} values"
        elif encoding:
            refusal = f"their scales are compressed ({encoding})"
        is_w4a4 = algorithm == "NVFP4"
        return (is_w4a4 or algorithm == "W4A16_NVFP4") and self.takes(layer, name, is_w4a4, refusal)


class ModelOptConfig(_TakesModelOptLayers, internals.ModelOptNvFp4Config):
    def recipe(self, name: str) -> tuple[str | None, int | None, str | None]:
        return self.quant_method, self.group_size, self.weight_scale_encoding


class ModelOptMixedConfig(_TakesModelOptLayers, internals.ModelOptMixedPrecisionConfig):
    def recipe(self, name: str) -> tuple[str | None, int | None, str | None]:
        field = functools.partial(self._resolve_layer_field, name)
        return field("quant_algo"), field("group_size"), field("weight_scale_encoding")


class CompressedConfig(_TakesLayers, internals.CompressedTensorsConfig):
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
        return is_nvfp4 and self.takes(layer, name, is_w4a4, refusal)


BY_NAME = {
    "modelopt_fp4": ModelOptConfig,
    "modelopt_mixed": ModelOptMixedConfig,
    "compressed-tensors": CompressedConfig,
}
