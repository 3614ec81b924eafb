"""Quantises a model's layers to the nearest NVFP4 values, with no calibration."""

from __future__ import annotations

import fnmatch
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..formats import BLOCK
from ..nn import NVFP4Linear
from ..quantization import fitted_global_scale, quantize
from ..tensor import NVFP4Tensor
from .experts import NVFP4Experts, expert_parts
from .fusion import GATE_UP, QKV, fuse
from .save import guard_save_pretrained
from .skeleton import untie_head


def _shared_scale(weights: Iterable[torch.Tensor]) -> torch.Tensor:
    """One scale for the parts of a fused layer, as other runtimes require.

    compressed-tensors stores its reciprocal, so this is a number that survives that round trip.
    """
    peaks = [peak for weight in weights for peak in torch.aminmax(weight.detach())]
    return fitted_global_scale(torch.stack(peaks)).reciprocal().reciprocal()


def _weights(module: torch.nn.Module) -> list[torch.Tensor]:
    # A subclass of Linear may compute anything.
    return [module.weight] if type(module) is torch.nn.Linear else [*expert_parts(module).values()]


def _is_skipped(model: Any, name: str, skip: Sequence[str]) -> bool:
    module, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    if type(module) is torch.nn.Linear and (
        hasattr(parent, "experts") or type(parent).__name__.endswith("Router")
    ):
        return True
    if "lm_head" in skip and module is getattr(model, "get_output_embeddings", lambda: None)():
        return True
    return any(fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*") for pattern in skip)


def _chosen(model: Any, names: Iterable[str], skip: Sequence[str]) -> list[str]:
    """Checks them all before any is changed."""
    chosen, modules = [], dict(model.named_modules())
    for name in names:
        weights = _weights(modules[name]) if name and name in modules else []
        if not weights or _is_skipped(model, name, skip):
            continue
        if ragged := [x.shape[-1] for x in weights if x.shape[-1] % BLOCK]:
            message = f"{name} stays unquantised: K = {ragged[0]} is not a multiple of {BLOCK}"
            warnings.warn(message, stacklevel=5)
        elif weights[0].is_meta:
            raise ValueError(f"{name} is on the meta device; expected its weights in memory")
        elif not 0 < _shared_scale(weights) < torch.inf:
            raise ValueError(f"{name} has a NaN or infinite weight")
        else:
            chosen.append(name)
    return chosen


def _quantize_experts(module: torch.nn.Module) -> NVFP4Experts:
    parts = expert_parts(module)

    def weight_of(expert: int, part: str) -> NVFP4Tensor:
        together = [x for x in parts if (x in GATE_UP) == (part in GATE_UP)]
        return quantize(parts[part][expert], _shared_scale(parts[x][expert] for x in together))

    return NVFP4Experts(module, weight_of, parts["down_proj"].device)


def quantize_layers(model: Any, names: Iterable[str], skip: Sequence[str]) -> list[str]:
    """Returns the names of those that it quantised."""
    chosen = _chosen(model, names, skip)
    scales: dict[str, torch.Tensor] = {}
    for name in chosen:
        module = model.get_submodule(name)
        if type(module) is not torch.nn.Linear:
            model.set_submodule(name, _quantize_experts(module).train(module.training))
            continue
        if name not in scales:
            last = name.rpartition(".")[2]
            group = next((group for group in (QKV, GATE_UP) if last in group), (last,))
            together = [x for own in group if (x := name.removesuffix(last) + own) in chosen]
            scale = _shared_scale(model.get_submodule(x).weight for x in together)
            scales |= {x: scale.clone() for x in together}
        if module is getattr(model, "get_output_embeddings", lambda: None)():
            untie_head(model)
        layer = NVFP4Linear(quantize(module.weight, scales[name]), module.bias)
        model.set_submodule(name, layer.train(module.training))
    return chosen


def quantize_in_place(model: torch.nn.Module, skip: Iterable[str]) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    patterns = [skip] if isinstance(skip, str) else list(skip)
    names = [name for name, _ in model.named_modules()]
    wide = any(x.dtype == torch.float32 for module in model.modules() for x in _weights(module))
    narrow = any(x.dtype in (torch.bfloat16, torch.float16) for x in model.parameters())
    if not quantize_layers(model, names, patterns):
        raise ValueError(f"{type(model).__name__} has no linear layer or expert left to quantise")
    if wide and not narrow:
        # Not .bfloat16(), which would round the buffers too: rotary frequencies need their bits.
        for parameter in model.parameters():
            if parameter.dtype == torch.float32:
                parameter.data = parameter.data.bfloat16()
    fuse(model)
    guard_save_pretrained(model)
