"""Adds behaviour to one module, which stays an instance of its own class."""

from __future__ import annotations

import functools
from typing import Any, ClassVar

import torch


class Mixin(torch.nn.Module):
    plain_class: ClassVar[type[torch.nn.Module]]

    @classmethod
    def add_to(cls, module: torch.nn.Module) -> Any:
        module.__class__ = _combined(cls, type(module))
        return module

    def make_plain(self) -> None:
        self.__class__ = self.plain_class  # type: ignore[assignment]
        if "_old_forward" in vars(self):  # accelerate's hook holds the method that it wrapped
            vars(self)["_old_forward"] = self.plain_class.forward.__get__(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if "mixin_class" not in vars(type(self)):
            return super().__reduce_ex__(protocol)
        return empty_module, (self.mixin_class, self.plain_class), self.__getstate__()


@functools.cache
def _combined(mixin: type[Mixin], plain: type[torch.nn.Module]) -> Any:
    """It keeps the plain class's name, by which frameworks know a module."""
    return type(plain.__name__, (mixin, plain), {"mixin_class": mixin, "plain_class": plain})


def empty_module(mixin: type[Mixin], plain: type[torch.nn.Module]) -> Any:
    """Pickles name this function, since they could not find a combined class by its name."""
    return object.__new__(_combined(mixin, plain))
