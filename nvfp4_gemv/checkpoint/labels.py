"""Refuses the formats that look like NVFP4, and would be misread as it.

A label that only names a number format refuses nothing, since the tensors show theirs.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from .files import CONFIG, INDEX, MODELOPT_CONFIG, TensorFiles, read_json, read_weight_map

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
    ".bitmask": "a sparse format",
    "_proj_blocks": "MXFP4",
}
# Other producers may mean something else by the same names.
_KNOWN_PRODUCERS = re.compile(r"modelopt\w*|compressed[-_]tensors|fp8|auto[-_]round|quark", re.I)
# Said of a whole checkpoint, these give its 4-bit codes another meaning.
_OTHER_MEANINGS = re.compile(r"awq|svd|mxfp4|int4", re.IGNORECASE)
_NAMES_NVFP4 = re.compile(r"nv_?fp|'fp4'[^}]*'group_size': 16\b", re.IGNORECASE)
USUAL_BLOCK = [128, 128]


def foreign_variant(name: str) -> str | None:
    """The unsupported format that a tensor of this name belongs to, if any."""
    return next((x for ending, x in _FOREIGN_TENSORS.items() if name.endswith(ending)), None)


def _object(parent: dict[str, Any], key: str, file: Path) -> dict[str, Any]:
    if not isinstance(value := parent.get(key) or {}, dict):
        raise ValueError(f"{file} has {value!r} for {key}; expected an object")
    return value


def quantization_settings(files: TensorFiles, config: dict[str, Any]) -> dict[str, Any]:
    """What the configuration files say of the quantisation, once it is known to be supported."""
    folder = files.folder
    if any("_quantization_metadata" in own for own in files.metadata.values()):
        raise ValueError(f"{folder} is in {_COMFY}, which is not supported")
    settings: dict[str, Any] = {}
    for file, content, key in (
        (folder / MODELOPT_CONFIG, read_json(folder / MODELOPT_CONFIG), "quantization"),
        (
            folder / CONFIG,
            _object(config, "text_config", folder / CONFIG) | config,
            "quantization_config",
        ),
    ):
        if not (part := _object(content, key, file)):
            continue
        if "quant_algo" in part:
            part = {"quant_method": "modelopt"} | part
        if unsupported := _unsupported(part):
            raise ValueError(f"{file} has {unsupported}, which is not supported")
        settings |= part | _fp8_block(part, file)
    return settings


def block_of(label: Mapping[str, Any]) -> list[int]:
    """The rows and columns of an FP8 layer that share a scale, if it has blocks."""
    return label.get("weight_block_size") or USUAL_BLOCK


def is_compressed(label: dict[str, Any]) -> bool:
    return "compressed" in str(label.get("quant_method"))


def describes_nvfp4(label: dict[str, Any]) -> bool:
    """Whether a `quantization_config` says that some layers are stored as NVFP4."""
    if not is_compressed(label):
        is_known = "quant_algo" in label or _KNOWN_PRODUCERS.fullmatch(
            str(label.get("quant_method"))
        )
        return bool(is_known and _NAMES_NVFP4.search(str(label)))
    groups = _object(label, "config_groups", Path(CONFIG)).values()
    weights = [_object(x, "weights", Path(CONFIG)) for x in groups if isinstance(x, dict)]
    kinds = [(x.get("type"), x.get("num_bits"), x.get("group_size")) for x in weights]
    return label.get("format") == "nvfp4-pack-quantized" or (
        label.get("format") == "mixed-precision" and ("float", 4, 16) in kinds
    )


def has_nvfp4_tensors(names: Collection[str]) -> bool:
    """Only NVFP4 has a global scale beside its packed codes."""
    return any(
        name.endswith("weight_scale_2")
        or (name.endswith("_packed") and f"{name.removesuffix('packed')}global_scale" in names)
        for name in names
    )


def refuse_stale_label(folder: Path) -> None:
    """`save_pretrained` of a 16-bit model leaves ModelOpt's file, and vLLM believes it."""
    if not _NAMES_NVFP4.search(str(read_json(folder / MODELOPT_CONFIG))):
        return
    dtypes: set[str] = set()
    with suppress(ValueError), closing(TensorFiles(folder)) as files:  # vLLM reads other forms too
        dtypes = {files.describe(name)[0] for name in files.paths}
    if dtypes and not dtypes & {"U8", "I8", "F4", "F8_E4M3"}:
        raise ValueError(
            f"{folder / MODELOPT_CONFIG} describes NVFP4 layers, but no tensor beside it is "
            "quantised. If a 16-bit model was saved over a packed one, remove that file"
        )


def refuse_stale_weights(file: Path) -> None:
    """For NVFP4 tensors. Saving in shards leaves a single file, and transformers prefers it."""
    shards = read_weight_map(file.parent) if file.is_file() else {}
    is_whole = shards and all((file.parent / x).is_file() for x in set(shards.values()))
    if is_whole and not has_nvfp4_tensors(shards):
        raise ValueError(
            f"{file} holds a packed model, but {INDEX} beside it names the shards of another. If "
            f"a 16-bit model was saved over the packed one, remove {file.name}"
        )


def _unsupported(settings: dict[str, Any]) -> str | None:
    if not _KNOWN_PRODUCERS.fullmatch(str(method := settings.get("quant_method"))):
        return f"quant_method {method}"
    for key in ("quant_algo", "format", "packing_format"):
        if _OTHER_MEANINGS.search(str(settings.get(key))):
            return f"{key} {settings[key]}"
    for key in ("transform_config", "rotation_config", "hadamard_config"):
        if settings.get(key) not in (None, {}, {"config_groups": {}}):
            return f"a {key} (rotated weights)"
    return None


def _fp8_block(settings: dict[str, Any], file: Path) -> dict[str, list[int]]:
    """The size of FP8 blocks under one key, wherever it is stated."""
    groups = _object(settings, "config_groups", file).values()
    weights = [_object(group, "weights", file) for group in groups if isinstance(group, dict)]
    stated = [*(x.get("block_structure") for x in weights), settings.get("weight_block_size")]
    match next(filter(None, stated), None):
        case None:
            return {}
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return {"weight_block_size": [rows, columns]}
        case other:
            raise ValueError(f"{file} has {other!r} for an FP8 block; expected [rows, columns]")
