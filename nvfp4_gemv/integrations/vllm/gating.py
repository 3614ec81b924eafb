"""Moves an MLP's `silu(gate) * value` into the epilogue of its `gate_up_proj`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from . import internals

_owners: weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[torch.nn.Module]] = (
    weakref.WeakKeyDictionary()
)


@functools.cache
def watch_for_mlps() -> None:
    """vLLM shows a method its layer alone, so this notes which module each is put into."""

    def note(owner: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
        if name == "gate_up_proj" and child is not None:
            _owners[child] = weakref.ref(owner)

    torch.nn.modules.module.register_module_module_registration_hook(note)


def take_over_gating(layer: torch.nn.Module) -> bool:
    """If `layer` starts a plain SwiGLU MLP, removes that MLP's activation and returns True."""
    mlp = _owners[layer]() if layer in _owners else None
    if mlp is None:
        return False
    parts = dict(mlp.named_modules())
    # In a model that vLLM takes from transformers, the activation has a wrapper.
    path = "act_fn.act" if "act_fn.act" in parts else "act_fn"
    is_plain = (
        parts.keys() == {"", "gate_up_proj", "act_fn", path, "down_proj"}
        and parts["gate_up_proj"] is layer
        and type(parts[path]) is internals.SiluAndMul
        and _only_chains_its_parts(mlp, is_wrapped=path != "act_fn")
    )
    if is_plain:
        mlp.set_submodule(path, torch.nn.Identity())
    return is_plain


def _only_chains_its_parts(mlp: Any, is_wrapped: bool) -> bool:
    """Runs `forward` on objects that allow nothing but being passed on, in the right order."""
    x, projected, gated, result = (object() for _ in range(4))

    def step(part: object, expected: object, output: object) -> Callable[[object], object]:
        returned = (output, None) if getattr(part, "return_bias", False) else output
        return lambda given: returned if given is expected else None

    def with_parts(module: Any, **parts: object) -> Callable[..., object]:
        return functools.partial(module.forward.__func__, SimpleNamespace(**parts))

    try:
        activation = step(mlp.act_fn, projected, gated)
        forward = with_parts(
            mlp,
            gate_up_proj=step(mlp.gate_up_proj, x, projected),
            act_fn=with_parts(mlp.act_fn, act=activation) if is_wrapped else activation,
            down_proj=step(mlp.down_proj, gated, result),
        )
        return forward(x) is result
    except Exception:  # it does something more, whatever that is
        return False
