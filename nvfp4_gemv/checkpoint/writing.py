"""Writes compressed-tensors' NVFP4 format, which is NVFP4A16 where there are no input scales."""

from __future__ import annotations

import json
import re
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from tqdm.auto import tqdm

from ..core.formats import BLOCK, as_bytes
from ..core.tensor import NVFP4Tensor
from .dialects import Weight
from .files import CONFIG, INDEX

SHARD_BYTES = 5_000_000_000
_FORMAT = "nvfp4-pack-quantized"


def stored_tensors(
    name: str, weight: Weight, input_scale: torch.Tensor | None = None
) -> dict[str, torch.Tensor]:
    """What a file holds for the weight `name`, such as "lm_head.weight"."""
    if not isinstance(weight, NVFP4Tensor):
        return {name: weight.detach()}
    scales = weight.scale_or_one().unique()
    if len(scales) != 1 or not 0 < scales.reciprocal() < torch.inf:
        raise ValueError(
            f"{name} has the global scales {scales[:4].tolist()}; the format holds one positive, "
            "finite scale for each layer"
        )
    tensors = {
        f"{name}_packed": as_bytes(weight.data),
        f"{name}_scale": weight.to_layout("linear").scales.view(torch.float8_e4m3fn),
        f"{name}_global_scale": scales.reciprocal(),
    }
    if input_scale is not None:
        if not 0 < input_scale.reciprocal() < torch.inf:
            problem = f"has the input scale {float(input_scale)}"
            raise ValueError(f"{name} {problem}; expected a positive, finite number")
        tensors[f"{name.removesuffix('weight')}input_global_scale"] = input_scale.reciprocal()[None]
    return tensors


def quantization_config(
    ignored: list[str],
    head: str | None = None,
    calibrated: Sequence[str] = (),
    uncalibrated: Sequence[str] = (),
) -> dict[str, Any]:
    """config.json's label. `ignored` names the layers in 16 bits, and `head` a packed head.

    The last two name the packed layers that have an input scale, and those that have none.
    """
    # vLLM's head is not a Linear, and in a multimodal model it has a prefix of vLLM's own.
    heads = [head, rf"re:.*\.{re.escape(head.rpartition('.')[2])}$"] if head else []
    weights = {"num_bits": 4, "type": "float", "symmetric": True, "dynamic": False}
    weights |= {"strategy": "tensor_group", "group_size": BLOCK}
    weights |= {"scale_dtype": str(torch.float8_e4m3fn)}
    inputs = weights | {"dynamic": "local"}
    kinds = [(["Linear", *heads], inputs if calibrated else None)]
    if calibrated and uncalibrated:  # runtimes disagree on whether a name or a class comes first
        kinds = [
            ([*names, *(heads[1:] if head in names else ())], own)
            for names, own in ((calibrated, inputs), (uncalibrated, None))
        ]
    groups = [
        {"format": _FORMAT, "targets": targets, "weights": weights, "input_activations": own}
        for targets, own in kinds
    ]
    return {
        "quant_method": "compressed-tensors",
        "format": _FORMAT,
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": ignored,
    }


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
        try:
            save_file({x: _own_copy(tensors[x]) for x in names}, folder / file, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        shutil.copymode(folder / CONFIG, folder / file)  # it writes for the owner alone
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _own_copy(tensor: torch.Tensor) -> torch.Tensor:
    """safetensors takes neither strides nor views of one storage."""
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
