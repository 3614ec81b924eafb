"""Whole transformers models. The modules here need optional packages, and load on first use."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeVar

import torch

from ..._extras import require_packages
from ...core.activations import Activations, require_activations
from ...core.arguments import require_dtype
from ...core.formats import FLOAT_DTYPES

if TYPE_CHECKING:
    from transformers import (
        GenerationMixin,
        PreTrainedModel,
        PreTrainedTokenizerBase,
        ProcessorMixin,
    )

    class PreTrainedModelWithGenerate(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
        """A type checker would refuse `generate` on a plain `PreTrainedModel`."""


Model = TypeVar("Model", bound=torch.nn.Module)


def require_models_extra() -> None:
    require_packages("safetensors", "huggingface_hub", "transformers")


def _require_module(model: object) -> None:
    require_models_extra()
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")


def load_model(
    path_or_hub_id: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    tensor_parallel: bool | None = None,
    progress: bool = False,
    activations: Activations = None,
) -> PreTrainedModelWithGenerate:
    """A transformers model for inference, whose NVFP4 weights stay packed.

    Args:
        path_or_hub_id: A ModelOpt, compressed-tensors or unquantised checkpoint.
        device: By default a GPU if there is one; under torchrun, that of the local rank.
        dtype: bfloat16 or float16. By default the checkpoint's if it is one of them, else bfloat16.
        tensor_parallel: Whether the ranks of `torch.distributed` each load a part. By default they
            do if there are several.
        progress: Whether to show a progress bar.
        activations: "nvfp4" or "fp8" to quantise the inputs of packed layers, in calls of more than
            16 tokens. "nvfp4" uses the checkpoint's input scales, or fits them where it has none.

    Example:
        >>> import tempfile, torch, nvfp4_gemv as nv
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> config = LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     nv.save_model(nv.quantize_model(LlamaForCausalLM(config)), folder)
        ...     model = nv.load_model(folder, device="cpu")
        >>> model(torch.tensor([[1, 2, 3]])).logits.shape
        torch.Size([1, 3, 32000])
    """
    require_models_extra()
    from .load import load

    model: PreTrainedModelWithGenerate = load(
        path_or_hub_id, device, dtype, tensor_parallel, progress, activations=activations
    )
    return model


def register_transformers(*, activations: Activations = None) -> None:
    """Makes `from_pretrained` and `pipeline` load NVFP4 checkpoints as `load_model` does.

    It holds for the process, and a later call replaces `activations`, which is `load_model`'s.

    Example:
        >>> import tempfile, nvfp4_gemv as nv
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> config = LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1)
        >>> nv.register_transformers()
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     nv.save_model(nv.quantize_model(LlamaForCausalLM(config)), folder)
        ...     model = LlamaForCausalLM.from_pretrained(folder)
        >>> model.model.layers[0].mlp.down_proj.packed
        NVFP4Tensor(shape=[64, 64], device='cpu')
    """
    require_activations(activations)
    require_models_extra()
    from .pretrained import register

    register(activations)


def quantize_model(
    model: Model, *, skip: Iterable[str] = ("lm_head",), search: bool = True
) -> Model:
    """Quantises a model's linear layers and experts in place, and returns it.

    `skip` holds globs for modules to leave, with all that is in them. Each matches a whole name or
    its last parts. Routers, indexers, adapters, and vision and audio towers are always left. A
    float32 model becomes bfloat16. `search` is that of `quantize`.

    Example:
        >>> import nvfp4_gemv as nv
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> config = LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1)
        >>> model = nv.quantize_model(LlamaForCausalLM(config), skip=("lm_head", "o_proj"))
        >>> layer = model.model.layers[0]
        >>> layer.mlp.down_proj.weight.nbytes, layer.self_attn.o_proj.weight.nbytes  # both 64 x 64
        (2308, 8192)
    """
    _require_module(model)
    from .quantize import quantize_in_place

    quantize_in_place(model, skip, search)
    return model


def dequantize_model(model: Model, *, dtype: torch.dtype | None = None) -> Model:
    """Makes a packed model the plain one, in place, and returns it. An adapter stays, to be merged.

    The weights take `dtype`, which by default is that of the rest of the model.

    Example:
        >>> import nvfp4_gemv as nv
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> config = LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1)
        >>> model = nv.quantize_model(LlamaForCausalLM(config))
        >>> type(nv.dequantize_model(model).model.layers[0].mlp.down_proj)
        <class 'torch.nn.modules.linear.Linear'>
    """
    _require_module(model)
    if dtype is not None:
        require_dtype("dtype", dtype, FLOAT_DTYPES)
    from .quantizer import dequantize_in_place

    dequantize_in_place(model, dtype)
    return model


def save_model(
    model: PreTrainedModel,
    path: str | os.PathLike[str],
    *,
    tokenizer: PreTrainedTokenizerBase | ProcessorMixin | None = None,
    progress: bool = False,
    force: bool = False,
) -> None:
    """Writes a folder in compressed-tensors' format, or a mixture of experts in ModelOpt's.

    No file is replaced or removed without `force`. With it, the model that is there goes, once the
    new one is complete. Files that belong to no model stay.

    Example:
        >>> import os, tempfile, nvfp4_gemv as nv
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> config = LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1)
        >>> model = nv.quantize_model(LlamaForCausalLM(config))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     nv.save_model(model, folder)
        ...     sorted(os.listdir(folder))
        ['config.json', 'generation_config.json', 'model.safetensors']
    """
    require_models_extra()
    from .saving import save

    save(model, path, tokenizer, progress, force)
