"""What a model's checkpoint has and the model does not, and saving must keep.

The model holds the small parts, such as the KV cache's scales. Weights that transformers does not
load, such as a draft layer's, stay in the checkpoint, and the model holds their digests.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

import huggingface_hub
import torch

from ...checkpoint.dialects import Checkpoint
from ...checkpoint.files import CONFIG, folder_of
from ...checkpoint.labels import quantization_settings
from ...checkpoint.replacing import marks_of
from ...core.formats import as_bytes
from ...ops.quantize import quantize
from ...packed.nvfp4 import NVFP4Weight
from ...packed.weight import PackedWeight
from .fused_groups import fused_with
from .names import EXPERT_WEIGHT, Names

WAY_OUT = "To save only what the model itself holds, set model.nvfp4_source = {}"
_KEPT_SETTINGS = ("quant_method", "config_groups", "weight_block_size", "kv_cache")
_SAMPLE_STEP = 128  # two samples fall in any sector of 16-bit values


class Source(TypedDict, total=False):
    """`model.nvfp4_source`. Plain types, since a pickled model holds them."""

    path: str
    label: dict[str, Any]
    spare: dict[str, list[str]]  # the digests that each may have
    extras: dict[str, torch.Tensor]  # the tensors that are no part of a layer's weight or input
    packed: list[str]  # the linear layers that came in NVFP4


def _digest(weight: torch.Tensor) -> str:
    """The same in either format, so that saving in place does not change it."""
    digest = hashlib.sha256(f"{list(weight.shape)} {isinstance(weight, NVFP4Weight)}".encode())
    if isinstance(weight, NVFP4Weight):
        parts = [weight.codes, weight.scales, weight.global_scale.reciprocal()]
    else:
        parts = [weight.dequantize() if isinstance(weight, PackedWeight) else weight]
    for part in parts:
        digest.update(as_bytes(part.reshape(-1)).numpy().data)
    return digest.hexdigest()


def _describe(checkpoint: Checkpoint, names: Names, unused: Iterable[str]) -> Source:
    files, spare = checkpoint.files, {name: list[str]() for name in filter(names.is_spare, unused)}
    for name in spare.keys() & checkpoint.names.keys():
        with suppress(ValueError):  # the model runs without it, and saving names the cause
            spare[name].append(_digest(checkpoint.read(name, torch.bfloat16)))
    taken = {*checkpoint.refused, *(x for stored in checkpoint.names.values() for x in stored)}
    in_nvfp4 = (name for name, stored in checkpoint.names.items() if stored.global_scale)
    settings = quantization_settings(files, checkpoint.config)
    return Source(
        path=str(files.path.absolute()),
        label={key: x for key, x in settings.items() if key.startswith(_KEPT_SETTINGS)},
        spare=spare,
        extras={name: files.read(name) for name in files.paths if name not in taken},
        packed=[name for name in in_nvfp4 if not EXPERT_WEIGHT.fullmatch(name)],
    )


def remember_source(model: Any, checkpoint: Checkpoint, names: Names, read: set[str]) -> None:
    """`read` has the stored names of the weights that the model took."""
    unused = [name for name in (*checkpoint.names, *checkpoint.refused) if name not in read]
    model.nvfp4_source = _describe(checkpoint, names, unused)
    model.nvfp4_marks = marks_of(checkpoint.files.folder)


def _folder_named_by(model: Any) -> Path:
    if Path(model.name_or_path).exists():
        return Path(model.name_or_path)
    revision = getattr(model.config, "_commit_hash", None)
    config = huggingface_hub.try_to_load_from_cache(model.name_or_path, CONFIG, revision=revision)
    if not isinstance(config, str):
        raise FileNotFoundError("it is no longer there")
    return Path(config).parent


def _is_packed(weight: torch.Tensor) -> bool:
    return isinstance(weight, PackedWeight)


def _holds(checkpoint: Checkpoint, model: Any, names: Names) -> bool:
    """Training moves a weight far less than the distance to another model's."""
    parameters = dict(model.named_parameters())
    for name in checkpoint.names:
        own = parameters.get(names.in_model(name))
        if own is not None and own.dim() == 2 and not own.is_meta and not _is_packed(own):
            stored = checkpoint.read(name)
            if not _is_packed(stored) and stored.shape[1:] == own.shape[1:]:
                rows = min(len(own), len(stored), 1024)  # tokens may have been added
                ours, theirs = (x.detach()[:rows].cpu().float() for x in (own, stored))
                return bool((ours - theirs).norm() <= ours.norm() / 2)
            break
    return False


def find_source(model: Any) -> None:
    """transformers' own loader notes nothing, and older pickles only a path and some names."""
    if hasattr(model, "nvfp4_source"):
        return
    path, spare = getattr(model, "nvfp4_spare", ("", []))
    if path or model.name_or_path:
        names = Names(model)
        try:
            found = Path(path) if path else _folder_named_by(model)
            model.nvfp4_marks = marks_of(folder_of(found))  # its weights may be pickles
            with Checkpoint(found) as checkpoint:
                if not _holds(checkpoint, model, names):
                    model.nvfp4_marks = []
                    raise ValueError("it now holds another model")
                unused = spare if path else [*checkpoint.names, *checkpoint.refused]
                model.nvfp4_source = _describe(checkpoint, names, unused)
                return
        except (OSError, ValueError) as error:
            depth = getattr(model.config.get_text_config(), "num_hidden_layers", 0)
            if spare or (not path and names.is_spare(f"model.layers.{depth}.mlp")):
                what = spare[0] if spare else "the layers for multi-token prediction"
                raise _cannot_copy(what, path or model.name_or_path, error) from error
    model.nvfp4_source = Source() if path else Source(packed=[])


def _has_a_run_of_zeros(weight: torch.Tensor) -> bool:
    is_zero = weight.detach().flatten()[::_SAMPLE_STEP] == 0
    return bool((is_zero[1:] & is_zero[:-1]).any())


def require_whole_source(model: Any, weights: Iterable[torch.Tensor]) -> None:
    """transformers' own loader takes an unfinished download, and quantising would hide its gaps."""
    if hasattr(model, "nvfp4_ranks") or not model.name_or_path:
        return
    matrices = (x for x in weights if x.dim() > 1 and not x.is_meta and not _is_packed(x))
    if not any(map(_has_a_run_of_zeros, matrices)):
        return
    try:
        checkpoint = Checkpoint(_folder_named_by(model))
    except (OSError, ValueError):  # it is gone, or in a format that only transformers reads
        return
    with checkpoint:
        for name in checkpoint.names:
            checkpoint.read(name)


def _cannot_copy(name: str, path: str, cause: object) -> ValueError:
    return ValueError(
        f"cannot copy {name}, which transformers does not load, from {path}: {cause}. {WAY_OUT}"
    )


def _like_its_group(name: str, weight: Any, stored: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Gemma 4 stores keys and values that it never uses, and vLLM fuses them with the queries."""
    for other in map(stored.get, fused_with(name)):
        if isinstance(other, NVFP4Weight) and not isinstance(weight, NVFP4Weight):
            packed = quantize(weight, other.packed.scale_or_one().flatten()[0].cpu())
            scale = None if other.input_scale is None else other.input_scale.cpu()
            return NVFP4Weight.of(packed, weight.dtype, scale)
    return weight  # type: ignore[no-any-return]


def spare_weights(
    source: Source, names: Names, stored: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Those that `stored` lacks."""
    digests = source.get("spare", {})
    placed = set(map(names.in_model, stored)) if digests else set()
    spare = [name for name in digests if names.in_model(name) not in placed]
    weights: dict[str, torch.Tensor] = {}
    if not spare:
        return weights
    name = spare[0]
    try:
        with Checkpoint(Path(source["path"])) as checkpoint:
            checkpoint.require_supported(digests.__contains__)
            for name in spare:
                weight = checkpoint.read(name, torch.bfloat16) if name in checkpoint.names else None
                if weight is None or _digest(weight) not in digests[name]:
                    raise ValueError("that checkpoint has changed since the model was loaded")
                weights[name] = _like_its_group(name, weight, stored)
                if weights[name] is not weight:  # which a save in place leaves there
                    digests[name].append(_digest(weights[name]))
    except (OSError, ValueError) as error:
        raise _cannot_copy(name, source["path"], error) from error
    return weights
