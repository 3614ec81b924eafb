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
    owner = _owners[layer]() if layer in _owners else None
    if owner is None or not _is_plain_mlp(owner, layer):
        return False
    owner.act_fn = torch.nn.Identity()
    return True


def _is_plain_mlp(owner: Any, layer: torch.nn.Module) -> bool:
    children = dict(owner.named_children())
    return (
        children.keys() == {"gate_up_proj", "act_fn", "down_proj"}
        and children["gate_up_proj"] is layer
        and type(children["act_fn"]) is internals.SiluAndMul
        and _only_chains_its_children(type(owner))
    )


@functools.cache
def _only_chains_its_children(kind: Any) -> bool:
    """Runs `forward` on objects that allow nothing but being passed on, in the right order."""
    x, projected, gated, result = (object() for _ in range(4))

    def step(expected: object, output: object) -> Callable[[object], object]:
        return lambda given: output if given is expected else None

    stand_in = SimpleNamespace(
        gate_up_proj=step(x, (projected, None)),
        act_fn=step(projected, gated),
        down_proj=step(gated, (result, None)),
    )
    try:
        return kind.forward(stand_in, x) is result
    except Exception:  # it does something more, whatever that is
        return False
