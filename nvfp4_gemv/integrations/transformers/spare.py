"""Tensors that transformers does not load and other runtimes do, such as a draft layer's.

They stay in the source checkpoint until the model is saved.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import torch

from ...checkpoint.dialects import Checkpoint, Weight
from ...checkpoint.files import CONFIG
from ...core.tensor import NVFP4Tensor
from ...ops.quantize import quantize
from .fused_groups import fused_with
from .names import Names


def remember_source(model: Any, checkpoint: Checkpoint, names: Names, read: set[str]) -> None:
    """`read` has the stored names of the weights that the model took."""
    unused = [name for name in (*checkpoint.names, *checkpoint.refused) if name not in read]
    # Plain types, since a pickled model holds them.
    model.nvfp4_spare = (
        str(checkpoint.files.path.absolute()),
        list(filter(names.is_spare, unused)),
    )


def _find_in_source(model: Any, names: Names) -> tuple[str, list[str]]:
    """For a model of transformers' own loader, whose source may be anything or nothing."""
    with suppress(OSError, ValueError):
        source = model.name_or_path
        if not source or not Path(source).is_dir():
            revision = getattr(model.config, "_commit_hash", None)
            config = huggingface_hub.try_to_load_from_cache(source, CONFIG, revision=revision)
            source = Path(config).parent if isinstance(config, str) else None
        if source:
            with Checkpoint(Path(source)) as checkpoint:
                return str(source), list(filter(names.is_spare, checkpoint.names))
    return "", []


def _like_its_group(name: str, weight: Weight, stored: Mapping[str, Weight]) -> Weight:
    """Gemma 4 stores keys and values that it never uses, and vLLM fuses them with the queries."""
    for other in map(stored.get, fused_with(name)):
        if isinstance(other, NVFP4Tensor) and isinstance(weight, torch.Tensor):
            return quantize(weight, other.scale_or_one().flatten()[0].cpu())
    return weight


def spare_weights(
    model: Any, names: Names, stored: Mapping[str, Weight]
) -> tuple[dict[str, Weight], dict[str, torch.Tensor | None]]:
    """Those that `stored` lacks, and their input scales.

    Any that cannot be read are left out, with a warning.
    """
    source, spare = getattr(model, "nvfp4_spare", None) or _find_in_source(model, names)
    placed = set(map(names.in_model, stored)) if spare else set()
    spare = [name for name in spare if names.in_model(name) not in placed]
    weights: dict[str, Weight] = {}
    input_scales: dict[str, torch.Tensor | None] = {}
    if not spare:
        return weights, input_scales
    cause: object = "it is no longer there"
    try:
        with Checkpoint(Path(source)) as checkpoint:
            for name in spare:
                if name in checkpoint.names:
                    weights[name] = _like_its_group(name, checkpoint.read(name), stored)
                    input_scales[name] = checkpoint.input_scale(name)
            cause = next((checkpoint.refused[x] for x in spare if x in checkpoint.refused), cause)
    except (OSError, ValueError) as error:
        cause = error
    if lost := [name for name in spare if name not in weights]:
        others = f" and {len(lost) - 1} more" if len(lost) > 1 else ""
        warnings.warn(f"cannot copy {lost[0]}{others} from {source}: {cause}", stacklevel=5)
    return weights, input_scales
