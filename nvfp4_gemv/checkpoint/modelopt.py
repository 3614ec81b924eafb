"""Writes ModelOpt's format, for the models that transformers would misread in the other."""

from __future__ import annotations

import re
from collections.abc import Mapping

import torch

from ..core.formats import BLOCK
from ..core.tensor import NVFP4Tensor
from .fp8 import USUAL_BLOCK, FP8Weight
from .writing import NVFP4, Label, Scheme, nvfp4_parts

_ALGORITHMS = {
    Scheme(NVFP4, True): "NVFP4",
    Scheme(NVFP4, False): "W4A16_NVFP4",
    Scheme("tensor", True): "FP8",
    Scheme("tensor", False): "W8A16_FP8",
    Scheme("channel", False): "FP8_PER_CHANNEL_PER_TOKEN",
    Scheme("block", False): "FP8_PB_WO",
}
_EXPERT = re.compile(r"(?<=experts)\.\d+\..*")
_PRODUCER = {"producer": {"name": "modelopt"}}  # by which runtimes know the format


def holds_fp8(name: str, weight: FP8Weight, has_input_scale: bool, block: list[int]) -> bool:
    """Whether the format has a form for this layer that vLLM reads."""
    algorithm = _ALGORITHMS.get(Scheme(weight.strategy, has_input_scale))
    if algorithm == "FP8_PB_WO":
        return block == USUAL_BLOCK and weight.codes.shape[1] % block[1] == 0
    return algorithm == "FP8" if _EXPERT.search(name) else algorithm is not None


def stored_tensors(
    name: str, weight: NVFP4Tensor | FP8Weight, input_scale: torch.Tensor | None
) -> dict[str, torch.Tensor]:
    """What a file holds for the weight `name`, such as "lm_head.weight"."""
    if isinstance(weight, NVFP4Tensor):
        codes, scales, scale = nvfp4_parts(name, weight, input_scale)
        parts = {"weight_scale": scales, "weight_scale_2": scale}
    elif weight.strategy != "block":
        codes, parts = weight.codes, {"weight_scale": weight.scales.squeeze()}
    elif _EXPERT.search(name):
        codes, parts = weight.codes, {"weight_scale_inv": weight.scales}
    else:
        codes, parts = weight.codes, {"weight_scale": weight.scales[:, None, :, None]}
    if input_scale is not None:
        parts["input_scale"] = input_scale.reshape(())
    return {name: codes} | {name.removesuffix("weight") + last: x for last, x in parts.items()}


def labels(
    ignored: list[str], layers: Mapping[Scheme, list[str]], cache: Label, must_refuse: bool
) -> tuple[Label, Label]:
    """config.json's label, and the content of hf_quant_config.json. `cache` is the KV cache's.

    With `must_refuse`, transformers stops at the label. Otherwise it stops at the codes' shapes.
    """
    table: dict[str, Label] = {}
    # A layer's experts have one entry, so any that lack an input scale come last and decide it.
    for scheme in sorted(layers, reverse=True):
        entry: Label = {"quant_algo": _ALGORITHMS[scheme]}
        entry |= {"group_size": BLOCK} if scheme.strategy == NVFP4 else {}
        table |= {_EXPERT.sub("", name): entry for name in layers[scheme]}
    modules = dict.fromkeys(_EXPERT.sub("", name) for name in ignored)
    # vLLM leaves out every layer whose name contains one of these. The table leaves out the rest.
    quantised = " ".join(table)
    excluded = [name for name in modules if name not in quantised]
    label: Label = {"quant_algo": _ALGORITHMS[next(iter(layers))], "group_size": BLOCK}
    if len(layers) > 1 or len(excluded) < len(modules) or must_refuse:
        label |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": table}
    own = label | {"kv_cache_quant_algo": None} | cache | {"exclude_modules": excluded}
    file = _PRODUCER | {"quantization": own}
    # Given no quant_method, transformers refuses a label, and vLLM reads the file's form of it.
    method = file if must_refuse else _PRODUCER | {"quant_method": "modelopt"}
    return method | label | cache | {"ignore": excluded}, file
