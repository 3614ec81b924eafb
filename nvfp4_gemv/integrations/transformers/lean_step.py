"""Cuts the small kernels from a one-token step. Beside NVFP4 layers, they take half the time."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import transformers

from ...nn import NVFP4Linear
from ...ops.norm import rms_norm
from .attention import ATTENTION
from .fusion import Sharing
from .rotary import use_matrix_rotary


def _as_one_kernel(norm: Any, verdicts: dict[object, bool]) -> Callable[..., Any] | None:
    """A plain RMS norm, if `norm` computes the same. Many that have the name do not."""
    if not type(norm).__name__.endswith("RMSNorm"):
        return None
    weight, own = getattr(norm, "weight", None), vars(norm)
    eps = own.get("variance_epsilon", own.get("eps"))
    if weight is None or eps is None or weight.element_size() != 2:
        return None
    fused = functools.partial(rms_norm, weight=weight, eps=eps)
    # One trial, which syncs, serves all the norms of a kind.
    kind = (
        type(norm),
        weight.shape,
        *(x for x in own.values() if isinstance(x, int | float | str)),
    )
    if kind not in verdicts:
        probe = torch.linspace(-1, 3, weight.numel()).view(1, 1, *weight.shape).to(weight)
        takes_one = len(inspect.signature(norm.forward).parameters) == 1
        verdicts[kind] = takes_one and torch.allclose(fused(probe), norm(probe), rtol=0.02, atol=0)
    return fused if verdicts[kind] else None


def _shallow_copy(thing: Any, copies: dict[int, Any]) -> Any:
    """New modules and configurations around the same tensors."""
    if isinstance(thing, transformers.PreTrainedConfig | Sharing) and id(thing) not in copies:
        copies[id(thing)] = copied = copy.copy(thing)
        # The mask may be made by an outer configuration's `text_config`.
        for name in vars(copied).keys() & getattr(thing, "sub_configs", {}).keys():
            vars(copied)[name] = _shallow_copy(vars(copied)[name], copies)
    elif isinstance(thing, torch.nn.Module) and id(thing) not in copies:
        own = vars(thing) | {"_parameters": dict(thing._parameters)}
        own |= {
            name: _shallow_copy(own[name], copies) for name in own.keys() & {"config", "sharing"}
        }
        own["_modules"] = {name: _shallow_copy(x, copies) for name, x in thing._modules.items()}
        copies[id(thing)] = object.__new__(type(thing))
        copies[id(thing)].__dict__.update(own)
    return copies.get(id(thing), thing)


def lean_copy(model: Any, has_gaps: bool) -> Any:
    """For one-token steps, while nothing writes the weights. The model itself is unchanged."""
    lean, can_choose = _shallow_copy(model, {}), model._can_set_attn_implementation()
    verdicts: dict[object, bool] = {}
    for module in lean.modules():
        if isinstance(module, NVFP4Linear):
            module.static_weight = True
        elif fused := _as_one_kernel(module, verdicts):
            vars(module)["forward"] = fused
        config = vars(module).get("config")
        if getattr(config, "_attn_implementation", None) == "sdpa" and can_choose:
            config._attn_implementation_internal = ATTENTION[has_gaps]
    use_matrix_rotary(lean)
    return lean
