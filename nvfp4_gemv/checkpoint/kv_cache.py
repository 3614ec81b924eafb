"""The KV cache's label and scales in the two formats. We never use them, and other runtimes do."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

import torch

from .labels import is_compressed
from .writing import FP8_ARGUMENTS, Label

_MODELOPTS_SCALE = re.compile(r"\.[kv]_proj(?=\.[kv]_scale$)")


def _label(source: Label) -> Label:
    cache = {key: x for key, x in source.items() if key.startswith("kv_cache")}
    return {key: x for key, x in cache.items() if str(x).lower() != "none"}


def _is_plain_fp8(cache: Label) -> bool:
    scheme = cache.get("kv_cache_scheme") or cache.get("kv_cache_quant_algo")
    if isinstance(scheme, dict):
        return all(scheme.get(key) in (x, None) for key, x in FP8_ARGUMENTS.items())
    return str(scheme).upper() == "FP8"


def modelopt_label(source: Label) -> Label:
    """`source` is the label of the checkpoint. vLLM reads the scales under either's names."""
    cache = _label(source)
    if _is_plain_fp8(cache):
        return cache | {"kv_cache_quant_algo": "FP8", "kv_cache_scheme": FP8_ARGUMENTS}
    if cache and is_compressed(source):
        raise ValueError(
            f"the model's checkpoint has {cache}, which ModelOpt's format cannot hold, and "
            "transformers would misread this model in compressed-tensors'"
        )
    return cache


def in_compressed_form(
    source: Label, extras: Mapping[str, torch.Tensor], weights: Collection[str]
) -> tuple[Label, dict[str, torch.Tensor]] | None:
    """The label and the tensors that are no weights, if compressed-tensors' format can hold them.

    It needs both scales of every layer: transformers would leave a missing one uninitialised.
    """
    if is_compressed(source) or not (cache := _label(source)):
        return source, dict(extras)
    renamed = {_MODELOPTS_SCALE.sub("", name): x for name, x in extras.items()}
    layers = [x.removesuffix("k_proj.weight") for x in weights if x.endswith(".k_proj.weight")]
    scales = {f"{layer}{part}_scale" for layer in layers for part in "kv"}
    if not _is_plain_fp8(cache) or not scales or scales != renamed.keys():
        return None
    label = source | {"kv_cache_scheme": FP8_ARGUMENTS}
    return label, {name: x.reshape(-1) for name, x in renamed.items()}
