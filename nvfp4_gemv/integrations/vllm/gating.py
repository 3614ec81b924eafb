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
        parts.get("gate_up_proj") is layer
        and type(parts.get(path)) is internals.SiluAndMul
        and _only_chains_its_parts(mlp, is_wrapped=path != "act_fn")
    )
    if is_plain:
        mlp.set_submodule(path, torch.nn.Identity())
    return is_plain


def _only_chains_its_parts(mlp: Any, is_wrapped: bool) -> bool:
    """Runs `forward` on objects that allow nothing but being passed on, in the right order.

    From `down_proj` on there are tensors, since what it does with the result is its own affair.
    Other parts, such as a shared expert's gate, may read the input.
    """
    x, projected, gated = (object() for _ in range(3))
    result = torch.zeros(1, 1)
    called = set()

    def step(part: object, expected: object, output: object) -> Callable[[object], object]:
        def call(given: object) -> object:
            if given is not expected:
                raise TypeError
            called.add(part)
            return (output, None) if getattr(part, "return_bias", False) else output

        return call

    def with_parts(module: Any, **parts: object) -> Callable[..., object]:
        absent = {name: None for name, value in vars(module).items() if value is None}
        others = {name: step(part, x, result) for name, part in module.named_children()}
        return functools.partial(
            module.forward.__func__, SimpleNamespace(**absent | others | parts)
        )

    try:
        activation = step(mlp.act_fn, projected, gated)
        forward = with_parts(
            mlp,
            gate_up_proj=step(mlp.gate_up_proj, x, projected),
            act_fn=with_parts(mlp.act_fn, act=activation) if is_wrapped else activation,
            down_proj=step(mlp.down_proj, gated, result),
        )
        return isinstance(forward(x), torch.Tensor) and mlp.down_proj in called
    except Exception:  # it does something more, whatever that is
        return False
