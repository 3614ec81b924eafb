"""Finds the layers whose `weight` the code of a module around them reads or changes."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple, cast

import torch

_ANY_LAYER = "*"


def _bodies(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _bodies(constant)


def _functions_named(name: str, kind: type, caller: FunctionType | None) -> Iterator[FunctionType]:
    """The class's methods of that name, and a function in the caller's file."""
    found = [vars(base).get(name) for base in kind.__mro__ if base is not torch.nn.Module]
    helper = caller.__globals__.get(name) if caller else None
    if caller and isinstance(helper, FunctionType) and helper.__module__ == caller.__module__:
        found.append(helper)
    for member in found:
        function: Any = member.fget if isinstance(member, property) else member
        if isinstance(function, FunctionType | staticmethod | classmethod):
            yield from filter(inspect.isfunction, (function, inspect.unwrap(cast(Any, function))))


def _code_of_forward(kind: type) -> set[CodeType]:
    """`forward`, and all that it may call. Code that initialises weights does not count."""
    reached: set[CodeType] = set()
    waiting = list(_functions_named("forward", kind, None))
    while waiting:
        function = waiting.pop()
        for body in set(_bodies(function.__code__)) - reached:
            reached.add(body)
            waiting += [x for name in body.co_names for x in _functions_named(name, kind, function)]
    return reached


def _owner(before: dis.Instruction, step: dis.Instruction) -> str | None:
    """`name` if `step` ends `.name.weight`. In `layer.weight` or a `getattr`, it could be any."""
    if step.argval != "weight" or step.opname not in ("LOAD_ATTR", "LOAD_CONST"):
        return None
    if before.opname == step.opname == "LOAD_ATTR":
        return str(before.argval)
    # One instruction may load two variables.
    variable = before.argval[-1:] if isinstance(before.argval, tuple) else (before.argval,)
    return None if variable == ("self",) else _ANY_LAYER


class _Uses(NamedTuple):
    read: set[str]
    written: set[str]


@functools.cache
def _uses(kind: type) -> _Uses:
    uses = _Uses(set(), set())
    for code in _code_of_forward(kind):
        steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
        steps = [x for x in steps if (x.opname, x.argval) != ("LOAD_ATTR", "data")]
        for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
            member = after.argval if after.opname in ("LOAD_ATTR", "LOAD_METHOD") else ""
            # Packed bytes have the right device.
            if (owner := _owner(before, step)) and member not in ("device", "is_cuda"):
                uses.read.add(owner)
                if member.endswith("_") and not member.startswith("_"):  # an in-place method
                    uses.written.add(owner)
    return uses


def _is_among(path: str, owners: set[str]) -> bool:
    return _ANY_LAYER in owners or path.rpartition(".")[2] in owners


def _uses_around(model: torch.nn.Module, path: str) -> Iterator[_Uses]:
    parts = path.split(".")
    for depth in range(len(parts)):
        kind: type = type(model.get_submodule(".".join(parts[:depth])))
        yield _uses(kind)


def is_read(model: torch.nn.Module, path: str) -> bool:
    """Whether `model`, or a module in it, may read the weight of the layer at `path`."""
    return any(_is_among(path, uses.read) for uses in _uses_around(model, path))


def is_written(model: torch.nn.Module, path: str) -> bool:
    """Whether it may change that weight in place, as RWKV does. Such a layer cannot be packed."""
    return any(_is_among(path, uses.written) for uses in _uses_around(model, path))
