"""Builds a stack of experts' weights from each expert's projections, and takes it apart again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...core.tensor import rows_of
from ...packed.fp8 import FP8Weight
from ...packed.nvfp4 import ALTERNATE_ROWS, NVFP4Weight, copy_rows, empty_rows, largest
from ...packed.weight import PackedWeight
from .experts import PARTS, is_gates_first, is_transposed

# Gives one expert's projection as [N, K], or its bias.
Reader = Callable[[int, str], Any]


def _parts(name: str) -> tuple[str, ...]:
    return PARTS[name.removesuffix("_bias")]


def _oriented(module: Any, stack: torch.Tensor) -> torch.Tensor:
    return stack.mT if stack.dim() == 3 and is_transposed(module) else stack


def part_shape(module: Any, name: str) -> tuple[int, ...]:
    _, rows, *rest = _oriented(module, module._parameters[name]).shape
    return (rows // len(_parts(name)), *rest)


def _rows(name: str, part: str, count: int, alternate: bool) -> slice:
    """Where a projection is among an expert's `count` rows."""
    index, size = _parts(name).index(part), count // len(_parts(name))
    if alternate and len(_parts(name)) == 2:
        return ALTERNATE_ROWS[index]
    return slice(index * size, (index + 1) * size)


def expert_of(module: Any, name: str, stack: Any, expert: int, part: str) -> Any:
    """A view. A packed `stack` is the module's own, or else [E, N, K] in its order of rows."""
    alternate = not is_gates_first(module)
    if isinstance(stack, NVFP4Weight):
        rows = _rows(name, part, stack.codes.shape[1], alternate or stack.gates_first)
        scale = None if stack.input_scale is None else stack.input_scale[expert]
        return NVFP4Weight.of(rows_of(rows_of(stack.packed, expert), rows), stack.dtype, scale)
    if isinstance(stack, FP8Weight):
        rows, first = _rows(name, part, stack.shape[1], alternate), expert * stack.shape[1]
        weight = stack.cut(0, first + rows.start, first + rows.stop)
        if stack.input_scale is not None and stack.input_scale.dim() == 2:
            weight.input_scale = stack.input_scale[expert, _parts(name).index(part)]
        return weight
    own = _oriented(module, stack)[expert]
    return own[_rows(name, part, len(own), alternate)]


def each_part(module: Any, name: str) -> Iterator[tuple[int, str]]:
    experts = range(len(module._parameters[name]))
    return ((expert, part) for expert in experts for part in _parts(name))


def nvfp4_stack(module: Any, name: str, read: Reader, device: torch.device) -> NVFP4Weight:
    """An expert that calibration never reached has no input scale, and takes the largest."""
    old, (n, k) = module._parameters[name], read(0, PARTS[name][0]).shape
    stack = empty_rows((len(old), len(PARTS[name]) * n, k), device)
    scales: list[Any] = [None] * len(old)
    for expert, part in each_part(module, name):
        weight = read(expert, part)
        rows = _rows(name, part, stack.data.shape[1], alternate=True)
        copy_rows(rows_of(rows_of(stack, expert), rows), weight.packed)
        scales[expert] = largest((scales[expert], weight.input_scale))
    if (widest := largest(scales)) is not None:
        widest = torch.stack([widest if scale is None else scale for scale in scales]).to(device)
    gates_first = name == "gate_up_proj" and is_gates_first(module)
    transposed = is_transposed(module)
    return NVFP4Weight.of(stack, old.dtype, widest, gates_first=gates_first, transposed=transposed)


def _fp8_stack(module: Any, name: str, read: Reader, device: torch.device) -> Any:
    """None unless the module has the usual order, and its experts one kind of scales."""
    if is_transposed(module) or not is_gates_first(module):
        return None
    weights = [read(*which) for which in each_part(module, name)]
    if (whole := FP8Weight.concatenated(weights)) is None:
        return None
    count, scales = len(module._parameters[name]), [x.input_scale for x in weights]
    scale = None if None in scales else torch.stack([x.view(()) for x in scales]).view(count, -1)
    codes = whole.codes.unflatten(0, (count, -1))
    return FP8Weight.of(codes, whole.scales, whole.form, whole.dtype, scale).to(device)


def packed_stack(module: Any, name: str, read: Reader, device: torch.device) -> Any:
    """In the format that the experts come in, or None if that cannot be stacked."""
    build = {NVFP4Weight: nvfp4_stack, FP8Weight: _fp8_stack}.get(type(read(0, _parts(name)[0])))
    return build and build(module, name, read, device)


def dense_stack(
    module: Any, name: str, read: Reader, device: torch.device, dtype: torch.dtype
) -> torch.Tensor:
    count, (rows, *rest) = len(module._parameters[name]), read(0, _parts(name)[0]).shape
    like = torch.empty((count, len(_parts(name)) * rows, *rest), device="meta")
    stack = torch.empty(_oriented(module, like).shape, dtype=dtype, device=device)
    for expert, part in each_part(module, name):
        weight = read(expert, part)
        values = weight.dequantize(dtype) if isinstance(weight, PackedWeight) else weight
        expert_of(module, name, stack, expert, part).copy_(values)
    return stack
