"""Whole models. The work is in `models`, which needs optional packages and loads on first use."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Iterable
from typing import Any, TypeVar

import torch

from .core.tensor import NVFP4Tensor

Model = TypeVar("Model", bound=torch.nn.Module)


def require_models_extra() -> None:
    for package in ("safetensors", "huggingface_hub", "transformers"):
        if importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(
                f"checkpoints need {package}; in nvfp4_gemv's folder, pip install '.[models]'",
                name=package,
            )


def load_weights(path: str | os.PathLike[str]) -> dict[str, NVFP4Tensor | torch.Tensor]:
    """A checkpoint's tensors, on the CPU, from a folder, a safetensors file or a hub id.

    A quantised layer is one item, "<module>.weight", in either dialect: NVFP4 as an `NVFP4Tensor`,
    and FP8 decoded. Scales for activations are left out.
    """
    require_models_extra()
    from .models.dialects import Checkpoint

    with Checkpoint(path) as checkpoint:
        return {name: checkpoint.read(name) for name in checkpoint.names}


def load_model(
    path_or_hub_id: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    tensor_parallel: bool | None = None,
    progress: bool = False,
) -> Any:
    """A transformers model for inference, whose NVFP4 weights stay packed.

    Args:
        path_or_hub_id: A ModelOpt, compressed-tensors or unquantised checkpoint.
        device: By default a GPU if there is one; under torchrun, that of the local rank.
        dtype: bfloat16 or float16. By default the checkpoint's if it is one of them, else bfloat16.
        tensor_parallel: Whether the ranks of `torch.distributed` each load a part. By default they
            do if there are several.
        progress: Whether to show a progress bar.
    """
    require_models_extra()
    from .models.load import load

    return load(path_or_hub_id, device, dtype, tensor_parallel, progress)


def quantize_model(model: Model, *, skip: Iterable[str] = ("lm_head",)) -> Model:
    """Quantises a model's linear layers and experts in place, and returns it.

    `skip` holds globs for modules to leave, with all that is in them. Each matches a whole name or
    its last parts. Routers, and vision and audio towers, are always left. A float32 model
    becomes bfloat16.
    """
    require_models_extra()
    from .models.quantize import quantize_in_place

    quantize_in_place(model, skip)
    return model


def save_model(
    model: Any, path: str | os.PathLike[str], *, tokenizer: Any = None, progress: bool = False
) -> None:
    """Writes a folder in compressed-tensors' NVFP4A16 format.

    A checkpoint that is there already is replaced only once the new one is complete. Other files
    in the folder stay.
    """
    require_models_extra()
    from .models.save import save

    save(model, path, tokenizer, progress)
