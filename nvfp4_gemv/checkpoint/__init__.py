"""Reads and writes checkpoints. It knows tensors and their names, and no model class.

The modules here need optional packages, and load on first use.
"""

from __future__ import annotations

import os

import torch

from .._extras import require_packages
from ..core.tensor import NVFP4Tensor
from ..packed.nvfp4 import NVFP4Weight
from ..packed.weight import PackedWeight


def load_weights(path: str | os.PathLike[str]) -> dict[str, NVFP4Tensor | torch.Tensor]:
    """A checkpoint's tensors, on the CPU, from a folder, a safetensors file or a hub id.

    A quantised layer is one item, "<module>.weight", in either dialect: NVFP4 as an `NVFP4Tensor`,
    and FP8 dequantised. Scales for activations are left out.

    Example:
        >>> import tempfile, nvfp4_gemv as nv
        >>> from transformers import LlamaConfig, LlamaForCausalLM
        >>> config = LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     nv.save_model(nv.quantize_model(LlamaForCausalLM(config)), folder)
        ...     weights = nv.load_weights(folder)
        >>> weights["model.layers.0.mlp.down_proj.weight"]
        NVFP4Tensor(shape=[64, 64], device='cpu')
    """
    require_packages("safetensors", "huggingface_hub")
    from .dialects import Checkpoint

    with Checkpoint(path) as checkpoint:
        checkpoint.require_supported()
        return {name: _unwrapped(checkpoint.read(name)) for name in checkpoint.names}


def _unwrapped(weight: torch.Tensor) -> NVFP4Tensor | torch.Tensor:
    if isinstance(weight, NVFP4Weight):
        return weight.packed
    return weight.dequantize() if isinstance(weight, PackedWeight) else weight
