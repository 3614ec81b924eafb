"""A one-token step's rotary embedding as one product."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

import torch

_ROTARY = "apply_rotary_pos_emb"
_PARAMETERS = ["q", "k", "cos", "sin"]


class _RotaryAsMatrix:
    """Stands in for a model's `apply_rotary_pos_emb`, which is ten kernels a layer.

    At one position it is a linear map, so its result for the identity is a matrix that does the
    same in one product. All of a step's layers share that matrix.
    """

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original
        self.known: list[tuple[torch.Tensor, torch.Tensor, Any]] = []

    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, cos: Any, sin: Any, *more: Any, **named: Any
    ) -> Any:
        one_token = q.dim() == 4 and q.shape[2] == 1 and cos.shape[:-1] == (len(q), 1)
        if more or named or not one_token or (k.shape[2:], k.dtype) != (q.shape[2:], q.dtype):
            return self.original(q, k, cos, sin, *more, **named)
        matrices = next((x for c, s, x in self.known if c is cos and s is sin), None)
        if matrices is None:
            identity = torch.eye(q.shape[-1], dtype=q.dtype, device=q.device)[None, :, None]
            identity = identity.expand(len(q), -1, -1, -1)
            matrices = self.original(identity, identity, cos, sin)
            self.known = [*self.known[-3:], (cos, sin, matrices)]
        return tuple(
            (x[:, :, 0].to(matrix.dtype) @ matrix[:, :, 0])[:, :, None]
            for x, matrix in zip((q, k), matrices, strict=True)
        )


def _rotary_called_by(forward: Callable[..., Any]) -> Any:
    """The `apply_rotary_pos_emb` that it calls, if there is one and it has the usual parameters."""
    body = inspect.unwrap(forward)
    if not isinstance(body, FunctionType) or _ROTARY not in body.__code__.co_names:
        return None
    rotary = body.__globals__.get(_ROTARY)
    function: Any = getattr(rotary, "forward", rotary)  # some releases wrap it in a module
    if inspect.isroutine(function) and [*inspect.signature(function).parameters][:4] == _PARAMETERS:
        return rotary
    return None


def _copy_calling(function: Any, rotary: _RotaryAsMatrix) -> FunctionType:
    """A copy of `function`, decorators included, that finds `rotary` in globals of its own."""
    names, cells = function.__globals__, function.__closure__ or ()
    if wrapped := getattr(function, "__wrapped__", None):
        inner = CellType(_copy_calling(wrapped, rotary))
        cells = tuple(inner if cell.cell_contents is wrapped else cell for cell in cells)
    else:
        names = names | {_ROTARY: rotary}
    copy = FunctionType(function.__code__, names, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def use_matrix_rotary(model: Any) -> None:
    """Gives each module that rotates a `forward` that does so with `_RotaryAsMatrix`.

    transformers calls the rotation by a global name and has no hook for it. Replacing that global
    would reach every model of the architecture, in every thread.
    """

    @functools.cache
    def forward_for(kind: Any) -> FunctionType | None:
        rotary = _rotary_called_by(kind.forward)
        return rotary and _copy_calling(kind.forward, _RotaryAsMatrix(rotary))

    for module in model.modules():
        if forward := forward_for(module.__class__):
            # A bound method would be a cycle, and delay freeing the weights.
            vars(module)["forward"] = functools.partial(forward, weakref.proxy(module))
