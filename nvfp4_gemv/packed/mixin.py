"""Adds behaviour to one module, which stays an instance of its own class."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any, ClassVar

import torch

if TYPE_CHECKING:  # a mixin also has the members of the class that it is added to
    Module = Any
else:
    Module = torch.nn.Module


def change_class(module: Any, kind: Any) -> None:
    module.__class__ = kind
    if "_old_forward" in vars(module):  # accelerate's hook holds the method that it wrapped
        module._old_forward = kind.forward.__get__(module)


class Mixin(Module):  # type: ignore[misc]
    plain_class: ClassVar[Any]

    @classmethod
    def add_to(cls: Any, module: Any) -> Any:
        change_class(module, _combined(cls, module.__class__))
        return module

    def make_plain(self) -> None:
        change_class(self, self.plain_class)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if "mixin_class" not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        return empty_module, (self.mixin_class, self.plain_class), self.__getstate__()


@functools.cache
def _combined(mixin: Any, plain: Any) -> Any:
    """It keeps the plain class's name, by which frameworks know a module."""
    return type(plain.__name__, (mixin, plain), {"mixin_class": mixin, "plain_class": plain})


def empty_module(mixin: Any, plain: Any) -> Any:
    """Pickles name this function, since they could not find a combined class by its name."""
    return object.__new__(_combined(mixin, plain))
