"""Wraps a framework's functions, where it has no hook for what we need."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any


def wrap(framework: str, *wrappers: tuple[Any, str, Callable[..., Any]]) -> None:
    """Each is a class or module, a name in it, and a function that takes the original first.

    All are wrapped or none. Wrapping a name again replaces its wrapper.
    """
    for owner, name, _ in wrappers:
        if not hasattr(owner, name):
            raise ImportError(f"nvfp4_gemv needs {owner.__name__}.{name}, which {framework} lacks")
    for owner, name, wrapper in wrappers:
        stored = inspect.getattr_static(owner, name)
        is_decorated = isinstance(stored, staticmethod | classmethod)
        current = stored.__func__ if is_decorated else stored
        # Another library's wrapper may have copied the attributes of ours.
        ours, original = getattr(current, "nvfp4_wrapping", (None, None))
        call = _around(original if ours is current else current, wrapper)
        setattr(owner, name, type(stored)(call) if is_decorated else call)


def _around(original: Any, wrapper: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def call(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    vars(call)["nvfp4_wrapping"] = (call, original)
    return call
