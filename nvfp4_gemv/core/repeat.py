"""The short way from Python to a launch.

Checks and the choice of a kernel read only a call's options, and its tensors' shapes, strides,
dtypes, devices and alignments. So a call that comes again is recorded, and C++ then repeats its
allocations and launches for any tensors like those. What cannot be recorded stays in Python.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from .._native import INSTRUCTION_SETS, ops
from .recorder import Recorder

Inputs = Sequence[torch.Tensor | None]

_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_transformed = torch._C._are_functorch_transforms_active
_PLAIN = (torch.Tensor, torch.nn.Parameter, type(None))
_numbers = itertools.count()
_pauses = [] if INSTRUCTION_SETS else ["there is no compiled library"]


def _refuse_lazy_values(*_: object) -> NoReturn:
    raise TypeError("a plan would read this tensor's memory, which does not hold its values")


if INSTRUCTION_SETS:
    _repeat = ops.repeat.default.op
    _library = torch.library.Library("nvfp4_gemv", "IMPL")
    _library.impl("repeat", torch.library.fallthrough_kernel, "Autograd")
    # The dispatcher makes such tensors real ahead of an operator, but not in a `Tensor?[]`.
    for _key in ("Negative", "ZeroTensor"):
        _library.impl("repeat", _refuse_lazy_values, _key)


@functools.lru_cache(maxsize=4096, typed=True)
def _number(function: Callable[..., Any], *options: object) -> int:
    return next(_numbers)


def forget() -> None:
    """For when the choice of kernels has changed."""
    _number.cache_clear()


@contextmanager
def paused(reason: str) -> Iterator[None]:
    """Inside it, every thread's calls go through Python."""
    _pauses.append(reason)
    try:
        yield
    finally:
        forget()
        _pauses.remove(reason)


def do_not_repeat() -> None:
    """For work that does not pass torch's dispatcher, which a recording would miss."""
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(mode, Recorder):
            mode.is_whole = False


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether a compiler, a subclass, a mode or `torch.func` needs to see whole operators."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in _PLAIN
        or _dispatch_modes() > 0
        or _is_transformed()
    )


def repeated(function: Callable[..., Any], inputs: Inputs, *options: object) -> Any:
    """`function(*inputs, *options)`, which returns new tensors, and writes to no input."""
    if _pauses or _dispatch_modes():
        return function(*inputs, *options)
    try:
        number = _number(function, *options)
        results = _repeat(number, inputs)
    except (RuntimeError, TypeError):  # the function has the better words for it
        results = None
    if results:
        return results[0] if len(results) == 1 else tuple(results)
    if results is None or not ops.is_time_to_record.default.op(number, inputs):
        return function(*inputs, *options)
    return _record(function, inputs, options, number)


def _record(function: Callable[..., Any], inputs: Inputs, options: Any, number: int) -> Any:
    if any(type(x) not in _PLAIN for x in inputs):
        return function(*inputs, *options)
    # A tensor that is passed twice must not be taken for one input.
    apart = [None if x is None else x.detach() for x in inputs]
    with Recorder(apart) as recorder:
        result = function(*apart, *options)
    if recorder.finish(result if isinstance(result, tuple) else [result]):
        parts = recorder.program, recorder.layouts, recorder.names, recorder.arguments
        ops.keep_plan.default(number, inputs, *parts)
    return result
