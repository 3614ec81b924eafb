"""Turns the operators that a function calls into a program for csrc/api/repeat.cpp."""

from __future__ import annotations

import enum
import struct
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
# A program keeps its scratch to the end, and the host is no limit for a longer one.
MOST_CALLS = 8
_ALLOCATIONS = (
    aten.empty.memory_format,
    aten.empty_strided.default,
    aten.empty_like.default,
    aten.new_empty.default,
)
Instruction = enum.IntEnum("Instruction", "EMPTY OFFSET LAYOUT VIEW CALL RESULT", start=0)


class _UnrepeatableError(Exception):
    """The function does something that a program cannot."""


def _same_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


class Recorder(TorchDispatchMode):
    """Takes allocations, views, this library's operators, and products of two tensors."""

    def __init__(self, inputs: Sequence[torch.Tensor | None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.is_whole = True
        self.program: list[int] = []
        self.layouts: list[torch.Tensor] = []
        self.names: list[str] = []
        self.arguments: list[int] = []  # as `Stack` in csrc/api/operators.h takes them
        self._tensors = list(inputs)  # by their numbers
        self._numbers = {id(x): number for number, x in enumerate(inputs)}
        self._bases: dict[int, int] = {}  # of the views
        self._views: list[torch.Tensor] = []  # or their ids could be used again

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if self.is_whole:
            try:
                self._note(func, args, kwargs or {}, result)
            except _UnrepeatableError:
                self.is_whole = False
        return result

    def finish(self, results: Sequence[torch.Tensor]) -> bool:
        """Whether the program gives these results."""
        try:
            for result in results:
                self._add(Instruction.RESULT, self._number(result))
        except _UnrepeatableError:
            return False
        return self.is_whole

    def _add(self, instruction: int, number: int) -> None:
        self.program += (int(instruction), number)

    def _new(self, tensor: torch.Tensor) -> None:
        self._numbers[id(tensor)] = len(self._tensors)
        self._tensors.append(tensor)

    def _layout(self, tensor: torch.Tensor) -> int:
        self.layouts.append(tensor)
        return len(self.layouts) - 1

    def _base(self, tensor: object) -> int:
        number = self._bases.get(id(tensor), self._numbers.get(id(tensor)))
        if number is None or tensor is None:
            raise _UnrepeatableError
        return number

    def _number(self, tensor: Any, takes_any_byte: bool = False) -> int:
        """A view is made only once it is needed, and straight from its base."""
        number = self._base(tensor)
        base: Any = self._tensors[number]
        are_bytes = takes_any_byte and base.itemsize == tensor.itemsize == 1
        if base.dtype != tensor.dtype and not are_bytes:
            raise _UnrepeatableError
        offset = tensor.storage_offset() - base.storage_offset()
        if (offset, tensor.shape, tensor.stride()) == (0, base.shape, base.stride()):
            return number
        self._add(Instruction.OFFSET, offset)
        self._add(Instruction.LAYOUT, self._layout(tensor))
        self._add(Instruction.VIEW, number)
        self._new(tensor)
        return len(self._tensors) - 1

    def _note(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        results = result if isinstance(result, list | tuple) else [result] * (result is not None)
        if func in _ALLOCATIONS:
            self._add(Instruction.EMPTY, self._layout(result))
            self._new(result)
        elif func.is_view and all(_same_memory(x, args[0]) for x in results):
            self._bases |= dict.fromkeys(map(id, results), self._base(args[0]))
            self._views += results
        elif func.namespace == "nvfp4_gemv" or func is aten.mul.Tensor:
            schema = func._schema
            returns_tensors = all(str(x.type) == "Tensor" for x in schema.returns)
            if not returns_tensors or len(self.names) == MOST_CALLS:
                raise _UnrepeatableError
            given = dict(zip((x.name for x in schema.arguments), args, strict=False)) | kwargs
            for x in schema.arguments:
                value = given.get(x.name, x.default_value)
                self.arguments += self._encoded(str(x.real_type), value, func.namespace != "aten")
            self._add(Instruction.CALL, len(self.names))
            self.names.append(schema.name.partition("::")[2])
            for returned in results:
                self._new(returned)
        else:
            raise _UnrepeatableError

    def _encoded(self, kind: str, value: Any, takes_any_byte: bool) -> Sequence[int]:
        match kind:
            case "int" | "bool":
                return [int(value)]
            case "float":
                return struct.unpack("q", struct.pack("d", value))
            case "Tensor" | "Optional[Tensor]":
                return [-1 if value is None else self._number(value, takes_any_byte)]
            case "List[Tensor]":
                return [len(value), *(self._number(item, takes_any_byte) for item in value)]
        raise _UnrepeatableError
