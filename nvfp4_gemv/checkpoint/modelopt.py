"""Writes ModelOpt's format, for the models that transformers would misread in the other."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch

from ..core.formats import BLOCK
from .writing import NVFP4, Label, Scheme, fp8_scales, nvfp4_parts

# By the strategy: without an input scale, and with one.
_ALGORITHMS = {
    NVFP4: ("W4A16_NVFP4", "NVFP4"),
    "tensor": ("W8A16_FP8", "FP8"),
    "channel": ("FP8_PER_CHANNEL_PER_TOKEN",) * 2,
    "block": ("FP8_PB_WO",) * 2,
    "group": ("MXFP8",) * 2,
}
_EXPERT = re.compile(r"(?<=experts)\.(\d+\..*|\w+_proj$)")
_PRODUCER = {"producer": {"name": "modelopt"}}  # by which runtimes know the format


def _algorithm(scheme: Scheme) -> str:
    return _ALGORITHMS[scheme.strategy][scheme.has_input_scale]


def stored_tensors(name: str, weight: Any, strategy: str = NVFP4) -> dict[str, torch.Tensor]:
    """What a file holds for the packed weight `name`. A stack of experts is [E, K/2, N] there."""
    if strategy == NVFP4:
        codes, scales, scale = nvfp4_parts(name, weight)
        codes, scales = (codes.mT, scales.mT) if weight.dim() == 3 else (codes, scales)
        parts = {"weight_scale": scales, "weight_scale_2": scale}
    else:
        codes, scales = weight.codes, fp8_scales(weight, strategy)
        if strategy != "block":
            parts = {"weight_scale": scales if strategy == "group" else scales.squeeze()}
        elif _EXPERT.search(name):
            parts = {"weight_scale_inv": scales}
        else:
            parts = {"weight_scale": scales[:, None, :, None]}
    if weight.input_scale is not None:
        parts["input_scale"] = weight.input_scale.max()
    prefix = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
    return {name: codes} | {prefix + last: x for last, x in parts.items()}


def labels(
    ignored: list[str], layers: Mapping[Scheme, list[str]], cache: Label, must_refuse: bool
) -> tuple[Label, Label]:
    """config.json's label, and the content of hf_quant_config.json. `cache` is the rest.

    With `must_refuse`, transformers stops at the label. Otherwise it stops at the codes' shapes.
    """
    table: dict[str, Label] = {}
    # A layer's experts have one entry, so any that lack an input scale come last and decide it.
    for scheme in sorted(layers, reverse=True):
        entry: Label = {"quant_algo": _algorithm(scheme)}
        entry |= {"group_size": BLOCK} if scheme.strategy == NVFP4 else {}
        # vLLM would take such experts for unquantised. Under this name it refuses them.
        for_experts = {"quant_algo": "W8A16_FP8"} if scheme.strategy == "channel" else entry
        for name in layers[scheme]:
            table[_EXPERT.sub("", name)] = for_experts if _EXPERT.search(name) else entry
    modules = dict.fromkeys(_EXPERT.sub("", name) for name in ignored)
    # vLLM leaves out every layer whose name contains one of these. The table leaves out the rest.
    quantised = " ".join(table)
    excluded = [name for name in modules if name not in quantised]
    label: Label = {"quant_algo": _algorithm(next(iter(layers))), "group_size": BLOCK}
    if len(layers) > 1 or len(excluded) < len(modules) or must_refuse:
        label |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": table}
    own = label | {"kv_cache_quant_algo": None} | cache | {"exclude_modules": excluded}
    file = _PRODUCER | {"quantization": own}
    # Given no quant_method, transformers refuses a label, and vLLM reads the file's form of it.
    method = file if must_refuse else _PRODUCER | {"quant_method": "modelopt"}
    return method | label | cache | {"ignore": excluded}, file
