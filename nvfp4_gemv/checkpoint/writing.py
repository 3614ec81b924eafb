"""Writes compressed-tensors' NVFP4 format, which is NVFP4A16 where there are no input scales."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from tqdm.auto import tqdm

from ..core.formats import BLOCK, as_bytes
from ..packed.fp8 import FP8Weight
from ..packed.nvfp4 import NVFP4Weight
from .files import CONFIG, INDEX
from .gaps import note_of_zeros
from .labels import block_of, is_compressed

Label = dict[str, Any]

SHARD_BYTES = 5_000_000_000
NVFP4, MX_GROUP = "tensor_group", 32
FP8_ARGUMENTS: Label = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
FP8_ARGUMENTS |= {"strategy": "tensor"}
_FORMAT = "nvfp4-pack-quantized"


class Scheme(NamedTuple):
    """A layer's format. The strategies are compressed-tensors', and all but NVFP4's are FP8."""

    strategy: str = NVFP4
    has_input_scale: bool = False


def scheme_of(weight: torch.Tensor, block: list[int]) -> Scheme | None:
    """None unless it is packed, and a format holds its scales. `block` is the one for FP8."""
    if not isinstance(weight, NVFP4Weight | FP8Weight):
        return None
    strategy: str | None = NVFP4
    if isinstance(weight, FP8Weight):
        n, k = weight.shape
        blocks = {"tensor": (n, k), "channel": (1, k), "block": block, "group": (1, MX_GROUP)}
        if weight.scales.dtype == torch.float8_e8m0fnu:  # so that a short row is still a group
            del blocks["channel"]
        fitting = (x for x, own in blocks.items() if weight.form == tuple(map(min, own, (n, k))))
        strategy = next(fitting, None)
    return Scheme(strategy, weight.input_scale is not None) if strategy else None


def nvfp4_parts(name: str, weight: NVFP4Weight) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The codes, the block scales and the one global scale, once they are known to be storable."""
    packed, input_scale = weight.packed.to_layout("linear"), weight.input_scale
    scales = packed.scale_or_one().unique()
    if len(scales) != 1 or not 0 < scales.reciprocal() < torch.inf:
        raise ValueError(
            f"{name} has the global scales {scales[:4].tolist()}; the format holds one positive, "
            "finite scale for each layer"
        )
    if input_scale is not None and not 0 < input_scale.max().reciprocal() < torch.inf:
        problem = f"has the input scale {float(input_scale.max())}"
        raise ValueError(f"{name} {problem}; expected a positive, finite number")
    return packed.data, packed.scales, scales[0]


def fp8_scales(weight: FP8Weight, strategy: str) -> torch.Tensor:
    """MXFP8 stores its powers of two as bytes."""
    is_mx = strategy == "group" and weight.scales.dtype == torch.float8_e8m0fnu
    return as_bytes(weight.scales) if is_mx else weight.scales


def stored_tensors(name: str, weight: Any, strategy: str = NVFP4) -> dict[str, torch.Tensor]:
    """What a file holds for the packed weight `name`, such as "lm_head.weight"."""
    if strategy == NVFP4:
        codes, scales, scale = nvfp4_parts(name, weight)
        parts = {"weight_packed": codes, "weight_scale": scales}
        parts["weight_global_scale"] = scale.reciprocal()[None]
        if weight.input_scale is not None:
            parts["input_global_scale"] = weight.input_scale.reciprocal()[None]
    else:
        scales = fp8_scales(weight, strategy)
        scales = scales.flatten() if strategy == "tensor" else scales
        parts = {"weight": weight.codes, "weight_scale": scales}
        if weight.input_scale is not None:
            parts["input_scale"] = weight.input_scale.reshape(1)
    return {name.removesuffix("weight") + last: x for last, x in parts.items()}


def _source_groups(source: Label) -> list[Label]:
    groups = (source.get("config_groups") or {}).values() if is_compressed(source) else ()
    return [group for group in groups if isinstance(group, dict)]


def _group(scheme: Scheme, source: Label) -> Label:
    if scheme.strategy == NVFP4:
        weights = FP8_ARGUMENTS | {"num_bits": 4, "strategy": NVFP4, "group_size": BLOCK}
        weights |= {"scale_dtype": str(torch.float8_e4m3fn)}
        inputs = weights | {"dynamic": "local"} if scheme.has_input_scale else None
        return {"format": _FORMAT, "weights": weights, "input_activations": inputs}
    weights, dynamic = FP8_ARGUMENTS | {"strategy": scheme.strategy}, {"dynamic": True}
    inputs = FP8_ARGUMENTS | dynamic | {"strategy": "token"}
    if scheme.strategy == "block":
        weights["block_structure"] = block = block_of(source)
        inputs |= {"strategy": "group", "group_size": block[1]}
    elif scheme.strategy == "group":
        weights |= {"group_size": MX_GROUP, "scale_dtype": str(torch.uint8)}
        inputs = weights | dynamic
    for group in _source_groups(source):  # no tensor shows whether dynamic inputs are rounded
        own = group.get("input_activations")
        is_like = (group.get("weights") or {}).get("strategy") == scheme.strategy
        inputs = own if is_like and (not own or own.get("dynamic")) else inputs
    inputs = FP8_ARGUMENTS if scheme.has_input_scale else inputs
    form = "mxfp8-quantized" if scheme.strategy == "group" else "float-quantized"
    return {"format": form, "weights": weights, "input_activations": inputs}


def quantization_config(
    ignored: list[str],
    head: str | None = None,
    layers: Mapping[Scheme, list[str]] | None = None,
    source: Label | None = None,
    embeddings: Collection[str] = (),
) -> Label:
    """config.json's label. `ignored` names the layers in 16 bits, and `head` a quantised head.

    `layers` names the others, and `source` is the label of the checkpoint that they came from.
    `embeddings` names those of them that are not linear.
    """
    layers, source = layers or {Scheme(): []}, source or {}
    # vLLM's head is not a Linear, and in a multimodal model it has a prefix of vLLM's own.
    heads = [head, rf"re:.*\.{re.escape(head.rpartition('.')[2])}$"] if head else []
    groups = []
    for scheme, names in layers.items():
        # Runtimes disagree on whether a name or a class comes first.
        targets = [*names, *(heads[1:] if head in names else ())]
        targets = targets if len(layers) > 1 else ["Linear", *heads, *embeddings]
        groups.append({"targets": targets} | _group(scheme, source))
    groups += [x for x in _source_groups(source) if not x.get("weights")]  # attention's own
    return {
        "quant_method": "compressed-tensors",
        "format": _FORMAT if all(x.strategy == NVFP4 for x in layers) else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": ignored,
    } | {key: x for key, x in source.items() if key == "kv_cache_scheme" and x}


def write_shards(tensors: dict[str, torch.Tensor], folder: Path, progress: bool = False) -> None:
    """`folder` has its config.json already, whose permissions the shards take."""
    # The splitter for torch would count whole storages, and keep all of a layer's experts together.
    split = huggingface_hub.split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )
    shards = split.filename_to_tensors.items()
    for file, names in tqdm(shards, "Saving", unit="file", disable=not progress):
        _write_shard({name: storable(tensors[name]) for name in names}, folder / file)
        shutil.copymode(folder / CONFIG, folder / file)  # it writes for the owner alone
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _write_shard(tensors: dict[str, torch.Tensor], file: Path) -> None:
    try:
        save_file(tensors, file, {"format": "pt"} | note_of_zeros(tensors))
    except SafetensorError as error:
        raise OSError(str(error)) from error


def storable(tensor: torch.Tensor) -> torch.Tensor:
    """safetensors takes neither strides nor views of one storage."""
    is_view = tensor.nbytes != tensor.untyped_storage().nbytes() or not tensor.is_contiguous()
    # Several layers may share one small scale.
    copy = is_view or tensor.numel() == 1
    return tensor.to("cpu", copy=copy, memory_format=torch.contiguous_format)
