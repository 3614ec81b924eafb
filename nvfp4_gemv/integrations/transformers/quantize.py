"""Quantises a model's layers to NVFP4, with no calibration."""

from __future__ import annotations

import fnmatch
import functools
import re
import warnings
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
import transformers

from ...core.conversions import fitted_global_scale
from ...core.formats import BLOCK, HALF_DTYPES
from ...ops.quantize import quantize
from ...packed.module import PackedModule, has_packed_layers
from ...packed.nvfp4 import NVFP4Weight
from .adapters import adapters_own_modules, is_adapted
from .experts import PackedExperts, is_transposed, require_packable_experts, stack_names
from .fused_groups import sharing_an_input
from .fusion import fuse
from .layers import is_changed_by_its_model, is_plain_linear, pack_layer
from .load import load
from .modalities import other_modalities
from .names import Names
from .quantizer import mark_as_packed, savable_owners
from .skeleton import untie_head
from .spare import find_source, require_whole_source
from .stacks import expert_of, nvfp4_stack, part_shape


def _shared_scale(weights: Iterable[torch.Tensor], search: bool) -> torch.Tensor:
    """One scale for the parts of a fused layer, as other runtimes require.

    compressed-tensors stores its reciprocal, so this is a number that survives that round trip.
    """
    peaks = [peak for weight in weights for peak in torch.aminmax(weight.detach())]
    return fitted_global_scale(torch.stack(peaks), search).reciprocal().reciprocal()


def weight_names(module: Any) -> Sequence[str]:
    """Those of its parameters that are to be quantised."""
    names = ("weight",) if is_plain_linear(module) else stack_names(module)
    return () if any(isinstance(getattr(module, x), NVFP4Weight) for x in names) else names


def _matching(names: Iterable[str], *patterns: str) -> set[str]:
    matches = re.compile("|".join(fnmatch.translate(f"*.{x}.*") for x in patterns)).match
    return {name for name in names if matches(f".{name}.")}


def skipped_modules(model: Any, skip: Iterable[str]) -> set[str]:
    """The names of those that `skip` matches, and of those that are never quantised."""
    modules = dict(model.named_modules())
    is_transformers = isinstance(model, transformers.PreTrainedModel)
    stored = Names(model).in_checkpoint if is_transformers else str
    head = model.get_output_embeddings() if is_transformers else None
    aliases = {stored(f"{name}.weight").removesuffix(".weight"): name for name in modules}
    skipped = adapters_own_modules(model)
    for pattern in [skip] if isinstance(skip, str) else skip:
        found = _matching(modules, pattern) | {aliases[x] for x in _matching(aliases, pattern)}
        if pattern == "lm_head":
            found |= {name for name, module in modules.items() if module is head}
        elif not found:
            raise ValueError(f"skip has {pattern!r}, which matches no module of the model")
        skipped |= found
    in_float32 = getattr(model, "_keep_in_fp32_modules", None) or ()
    # Like routers, sparse attention's indexers make choices, which a small error can tip.
    indexers = {name for name, x in modules.items() if type(x).__name__.endswith("Indexer")}
    skipped |= _matching(modules, *in_float32, "indexer", *{x.rpartition(".")[2] for x in indexers})
    # Towers run once a prompt, and other runtimes expect them in 16 bits.
    skipped |= {
        x for path in other_modalities(model) for x, _ in modules[path].named_modules(prefix=path)
    }
    for name, module in modules.items():
        parent = modules[name.rpartition(".")[0]]
        routes = "experts" in parent._modules or type(parent).__name__.endswith("Router")
        if is_plain_linear(module) and (routes or is_changed_by_its_model(model, name)):
            skipped.add(name)
    return skipped


def packable(model: Any, names: Iterable[str]) -> list[str]:
    """Those of the modules that can be quantised, by their shapes."""
    chosen = []
    for name in filter(None, names):
        module = model.get_submodule(name)
        stacks = stack_names(module)
        depths = [part_shape(module, x)[1] for x in stacks] or [getattr(module, "in_features", 0)]
        if not weight_names(module):
            has_stacks = any(x.dim() == 3 for x in module.parameters(False))
            if name.endswith("experts") and has_stacks and not stacks:
                _leave(f"{type(module).__name__} stays unquantised: its layout is not supported")
        elif ragged := [k for k in depths if k % BLOCK]:
            _leave(f"{name} stays unquantised: K = {ragged[0]} is not a multiple of {BLOCK}")
        else:
            require_packable_experts(name, module)
            chosen.append(name)
    return chosen


def _leave(message: str) -> None:
    warnings.warn(message, stacklevel=5)


def _require_values(model: Any, name: str) -> None:
    module = model.get_submodule(name)
    weights = [getattr(module, own) for own in weight_names(module)]
    if weights[0].is_meta:
        raise ValueError(f"{name} is on the meta device; expected its weights in memory")
    if not 0 < _shared_scale(weights, search=False) < torch.inf:
        raise ValueError(f"{name} has a NaN or infinite weight")


def _quantize_stack(module: Any, name: str, search: bool) -> NVFP4Weight:
    """An expert has a global scale of its own, but in a stack that is stored as one tensor."""
    stack = module._parameters[name].detach()
    whole = _shared_scale([stack], search) if is_transposed(module) else None

    def quantized(expert: int, part: str) -> NVFP4Weight:
        scale = _shared_scale([stack[expert]], search) if whole is None else whole
        packed = quantize(expert_of(module, name, stack, expert, part), scale, search=search)
        return NVFP4Weight.of(packed, stack.dtype)

    return nvfp4_stack(module, name, quantized, stack.device)


def quantize_layers(model: Any, chosen: Collection[str], search: bool) -> None:
    """Checks them all before any is changed."""
    for name in chosen:
        _require_values(model, name)
    scales: dict[str, torch.Tensor] = {}
    waiting, head = set(chosen), getattr(model, "get_output_embeddings", lambda: None)()
    for name in chosen:
        module = model.get_submodule(name)
        if isinstance(module, PackedModule):  # it is in FP8
            module.unpack()
        if stacks := stack_names(module):
            module._parameters |= {x: _quantize_stack(module, x, search) for x in stacks}
            PackedExperts.pack(module.requires_grad_(False))
            continue
        if name not in scales:
            together = [x for x in sharing_an_input(model, name) if x in waiting]
            scale = _shared_scale((model.get_submodule(x).weight for x in together), search)
            scales |= {x: scale.clone() for x in together}
        if module is head:
            untie_head(model)
        packed = quantize(module.weight, scales[name], search=search)
        module.weight = NVFP4Weight.of(packed, module.weight.dtype)
        pack_layer(module.requires_grad_(False), None)


def nothing_to_do(model: torch.nn.Module) -> ValueError:
    return ValueError(f"{type(model).__name__} has no linear layer or expert left to quantise")


def load_quantized(source: str, device: str, skip: Sequence[str], search: bool) -> Any:
    """Quantises each layer as it is read, so that the whole is never held in 16 bits."""
    skipped_in = functools.cache(lambda model: skipped_modules(model, skip))

    def convert(model: Any, layer: str, names: list[str]) -> None:
        quantize_layers(
            model, packable(model, [x for x in names if x not in skipped_in(model)]), search
        )

    model = load(source, device, None, False, True, convert)
    if not has_packed_layers(model):
        raise nothing_to_do(model)
    return model


def narrow_if_wide(model: torch.nn.Module) -> None:
    """A float32 model becomes bfloat16. LoRA's layers stay, since they cast their own inputs."""
    if any(x.dtype in HALF_DTYPES for x in model.parameters()):
        return
    kept = {name for name in adapters_own_modules(model) if ".lora_" in name}
    # Not .bfloat16(), which would round the buffers too: rotary frequencies need their bits.
    for name, parameter in model.named_parameters():
        if parameter.dtype == torch.float32 and name.rpartition(".")[0] not in kept:
            parameter.data = parameter.data.bfloat16()


def quantize_in_place(model: torch.nn.Module, skip: Iterable[str], search: bool) -> None:
    if any(is_adapted(x) and getattr(x, "merged_adapters", None) for x in model.modules()):
        raise ValueError(
            "model has a merged adapter; call merge_and_unload or unmerge_adapter first"
        )
    skipped = skipped_modules(model, skip)
    chosen = packable(model, (name for name, _ in model.named_modules() if name not in skipped))
    owners = savable_owners(model)
    for whole in (x for x in owners if isinstance(x, transformers.PreTrainedModel)):
        require_whole_source(whole, whole.parameters())
        with suppress(ValueError):  # saving tries again, and refuses
            find_source(whole)
    if not chosen:
        raise nothing_to_do(model)
    quantize_layers(model, chosen, search)
    narrow_if_wide(model)
    fuse(model)
    for whole in (model, *owners):
        mark_as_packed(whole)
