"""Refuses the formats that look like NVFP4, and would be misread as it."""

from __future__ import annotations

from typing import Any

from .files import CONFIG, MODELOPT_CONFIG, TensorFiles, read_json

_COMFY = "ComfyUI's dialect (swapped nibbles, blocked scales)"
# By the ending of a tensor's name.
_FOREIGN_TENSORS = {
    ".comfy_quant": _COMFY,
    ".pre_quant_scale": "the AWQ variant",
    ".svdquant_lora_a": "the SVDQuant variant",
    ".svdquant_lora_b": "the SVDQuant variant",
    ".qweight": "AWQ or GPTQ integer quantisation",
    ".weight_zero_point": "asymmetric quantisation",
    ".weight_g_idx": "reordered columns",
    "_proj_blocks": "MXFP4",
    "_proj_weight_scale": "experts stored as one transposed tensor (Llama 4, gpt-oss)",
}
_MODELOPT_ALGORITHMS = {
    "NVFP4",
    "W4A16_NVFP4",
    "MIXED_PRECISION",
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
}
_COMPRESSED_FORMATS = {"nvfp4-pack-quantized", "mixed-precision", "float-quantized", "dense"}


def quantization_settings(files: TensorFiles, config: dict[str, Any]) -> dict[str, Any]:
    """What the configuration files say of the quantisation, once it is known to be supported."""
    folder = files.folder
    if "_quantization_metadata" in files.metadata:
        raise ValueError(f"{folder} is in {_COMFY}, which is not supported")
    for ending, variant in _FOREIGN_TENSORS.items():
        for name in files.paths:
            if name.endswith(ending):
                raise files.error(name, f"belongs to {variant}, which is not supported")

    own = (config.get("text_config") or {}) | config
    settings: dict[str, Any] = {}
    for file, part in (
        (MODELOPT_CONFIG, read_json(folder / MODELOPT_CONFIG).get("quantization")),
        (CONFIG, own.get("quantization_config")),
    ):
        if part is None:
            continue
        if not isinstance(part, dict):
            raise ValueError(
                f"{folder / file} has {part!r} for its quantisation; expected an object"
            )
        if "quant_algo" in part:
            part = {"quant_method": "modelopt"} | part
        if unsupported := _unsupported(part):
            raise ValueError(f"{folder / file} has {unsupported}, which is not supported")
        settings |= part
    return settings


def _unsupported(settings: dict[str, Any]) -> str | None:
    method = settings.get("quant_method")
    if method in ("modelopt", "modelopt_fp4"):
        layers = (settings.get("quantized_layers") or {}).values()
        for algorithm in (part.get("quant_algo") for part in (settings, *layers)):
            if algorithm is not None and str(algorithm).upper() not in _MODELOPT_ALGORITHMS:
                return f"quant_algo {algorithm}"
    elif method == "compressed-tensors":
        for part in (settings, *(settings.get("config_groups") or {}).values()):
            if isinstance(part, dict) and part.get("format") not in (None, *_COMPRESSED_FORMATS):
                return f"format {part['format']}"
        if settings.get("transform_config"):
            return "a transform_config (rotated weights)"
    elif method != "fp8":
        return f"quant_method {method}"
    return None
