"""Quantises a model's layers to NVFP4, with no calibration."""

from __future__ import annotations

import fnmatch
import functools
import warnings
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
import transformers

from ...core.conversions import fitted_global_scale
from ...core.formats import BLOCK, HALF_DTYPES
from ...core.tensor import NVFP4Tensor
from ...core.weight_readers import is_written
from ...nn import NVFP4Linear, dequantize_weights_that_are_read
from ...ops.quantize import quantize
from .adapters import adapters_own_modules, enable_lora, is_adapted
from .experts import NVFP4Experts, expert_parts, require_packable_experts
from .fused_groups import sharing_an_input
from .fusion import GATE_UP, fuse
from .load import load
from .names import Names
from .save import guard_save_pretrained, has_packed_layers, savable_owners
from .skeleton import is_plain_linear, untie_head
from .spare import find_source, require_whole_source

# They run once a prompt, and other runtimes expect them in 16 bits.
_OTHER_MODALITIES = (
    "vision_tower",
    "vision_model",
    "visual",
    "audio_tower",
    "multi_modal_projector",
)


def _shared_scale(weights: Iterable[torch.Tensor], search: bool) -> torch.Tensor:
    """One scale for the parts of a fused layer, as other runtimes require.

    compressed-tensors stores its reciprocal, so this is a number that survives that round trip.
    """
    peaks = [peak for weight in weights for peak in torch.aminmax(weight.detach())]
    return fitted_global_scale(torch.stack(peaks), search).reciprocal().reciprocal()


def _weights(module: torch.nn.Module) -> list[torch.Tensor]:
    return [module.weight] if is_plain_linear(module) else [*expert_parts(module).values()]


def _matches(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


def skipped_modules(model: Any, skip: Iterable[str]) -> set[str]:
    """The names of those that `skip` matches, and of those that are never quantised."""
    modules = dict(model.named_modules())
    is_transformers = isinstance(model, transformers.PreTrainedModel)
    stored = Names(model).in_checkpoint if is_transformers else str
    head = model.get_output_embeddings() if is_transformers else None
    aliases = {x: (x, stored(f"{x}.weight").removesuffix(".weight")) for x in modules}
    skipped = adapters_own_modules(model)
    for pattern in [skip] if isinstance(skip, str) else skip:
        found = {x for x in modules if any(_matches(alias, pattern) for alias in aliases[x])}
        if pattern == "lm_head":
            found |= {name for name, module in modules.items() if module is head}
        elif not found:
            raise ValueError(f"skip has {pattern!r}, which matches no module of the model")
        skipped |= found
    in_float32 = getattr(model, "_keep_in_fp32_modules", None) or ()
    # Like routers, sparse attention's indexers make choices, which a small error can tip.
    indexers = {name for name, x in modules.items() if type(x).__name__.endswith("Indexer")}
    fixed = (*_OTHER_MODALITIES, *in_float32, "indexer", *{x.rpartition(".")[2] for x in indexers})
    for name, module in modules.items():
        parent = modules[name.rpartition(".")[0]]
        routes = hasattr(parent, "experts") or type(parent).__name__.endswith("Router")
        stays = is_plain_linear(module) and (routes or is_written(model, name))
        if stays or any(_matches(name, x) for x in fixed):
            skipped.add(name)
    return skipped


def _chosen(model: Any, names: Iterable[str]) -> list[str]:
    """Checks them all before any is changed."""
    chosen, modules = [], dict(model.named_modules())
    for name in (name for name in names if name and name in modules):
        weights, module = _weights(modules[name]), modules[name]
        if not weights:
            if name.endswith("experts") and any(x.dim() == 3 for x in module.parameters(False)):
                _leave(f"{type(module).__name__} stays unquantised: its layout is not supported")
        elif ragged := [x.shape[-1] for x in weights if x.shape[-1] % BLOCK]:
            _leave(f"{name} stays unquantised: K = {ragged[0]} is not a multiple of {BLOCK}")
        elif weights[0].is_meta:
            raise ValueError(f"{name} is on the meta device; expected its weights in memory")
        elif not 0 < _shared_scale(weights, search=False) < torch.inf:
            raise ValueError(f"{name} has a NaN or infinite weight")
        else:
            require_packable_experts(name, module)
            chosen.append(name)
    return chosen


def _leave(message: str) -> None:
    warnings.warn(message, stacklevel=6)


def _quantize_experts(module: torch.nn.Module, search: bool) -> NVFP4Experts:
    parts = expert_parts(module)

    def weight_of(expert: int, part: str) -> NVFP4Tensor:
        together = [x for x in parts if (x in GATE_UP) == (part in GATE_UP)]
        scale = _shared_scale((parts[x][expert] for x in together), search)
        return quantize(parts[part][expert], scale, search=search)

    return NVFP4Experts(module, weight_of, parts["down_proj"].device)


def quantize_layers(model: Any, names: Iterable[str], search: bool) -> list[str]:
    """Returns the names of those that it quantised."""
    chosen = _chosen(model, names)
    scales: dict[str, torch.Tensor] = {}
    for name in chosen:
        module = model.get_submodule(name)
        if not is_plain_linear(module):
            model.set_submodule(name, _quantize_experts(module, search).train(module.training))
            continue
        if name not in scales:
            together = [x for x in sharing_an_input(model, name) if x in chosen]
            scale = _shared_scale((model.get_submodule(x).weight for x in together), search)
            scales |= {x: scale.clone() for x in together}
        if module is getattr(model, "get_output_embeddings", lambda: None)():
            untie_head(model)
        layer = NVFP4Linear(quantize(module.weight, scales[name], search=search), module.bias)
        model.set_submodule(name, layer.train(module.training))
    return chosen


def _nothing_to_do(model: torch.nn.Module) -> ValueError:
    return ValueError(f"{type(model).__name__} has no linear layer or expert left to quantise")


def load_quantized(source: str, device: str, skip: Sequence[str], search: bool) -> Any:
    """Quantises each layer as it is read, so that the whole is never held in 16 bits."""
    skipped_in = functools.cache(lambda model: skipped_modules(model, skip))

    def convert(model: Any, names: list[str]) -> None:
        quantize_layers(model, [name for name in names if name not in skipped_in(model)], search)

    model = load(source, device, None, False, True, convert)
    if not has_packed_layers(model):
        raise _nothing_to_do(model)
    return model


def quantize_in_place(model: torch.nn.Module, skip: Iterable[str], search: bool) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if any(is_adapted(x) and getattr(x, "merged_adapters", None) for x in model.modules()):
        raise ValueError(
            "model has a merged adapter; call merge_and_unload or unmerge_adapter first"
        )
    skipped = skipped_modules(model, skip)
    names = [name for name, _ in model.named_modules() if name not in skipped]
    wide = any(x.dtype == torch.float32 for module in model.modules() for x in _weights(module))
    narrow = next((x.dtype for x in model.parameters() if x.dtype in HALF_DTYPES), None)
    owners = savable_owners(model)
    for whole in (x for x in owners if isinstance(x, transformers.PreTrainedModel)):
        require_whole_source(whole)
        with suppress(ValueError):  # saving tries again, and refuses
            find_source(whole)
    if not quantize_layers(model, names, search):
        raise _nothing_to_do(model)
    if wide and not narrow:
        # Not .bfloat16(), which would round the buffers too: rotary frequencies need their bits.
        # LoRA's layers stay, since they cast their own inputs.
        kept = {name for name in adapters_own_modules(model) if ".lora_" in name}
        for name, parameter in model.named_parameters():
            if parameter.dtype == torch.float32 and name.rpartition(".")[0] not in kept:
                parameter.data = parameter.data.bfloat16()
    fuse(model)
    dequantize_weights_that_are_read(model, narrow or torch.bfloat16)
    for whole in (model, *owners):
        guard_save_pretrained(whole)
    enable_lora()
