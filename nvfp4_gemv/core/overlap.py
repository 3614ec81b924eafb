"""Exact tests of whether strided tensors share memory. No element is ever read."""

from __future__ import annotations

from types import SimpleNamespace

import numpy as np
import torch


def _outline(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], item_bytes: int
) -> np.ndarray:
    """An array at the same addresses, for numpy's solver. They may be a GPU's: never read it."""
    interface = {
        "version": 3,
        "data": (address, True),
        "shape": tuple(shape),
        "strides": tuple(stride * item_bytes for stride in strides),
        "typestr": f"|V{item_bytes}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    if 0 in shape:
        return False
    outline = _outline(4096, shape, strides, 1)
    # Two elements that coincide first differ along some axis; shift one to index 0 there.
    for _ in shape:
        if np.shares_memory(outline[:1], outline[1:]):
            return True
        outline = outline[0, ...]
    return False


def byte_span(shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> int:
    """The distance from a tensor's first byte to just past its last."""
    if 0 in shape:
        return 0
    last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return (last + 1) * dtype.itemsize


def share_memory(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.numel() == 0 or second.numel() == 0:
        return False
    left, right = (
        _outline(x.data_ptr(), x.shape, x.stride(), x.element_size()) for x in (first, second)
    )
    return bool(np.shares_memory(left, right))


def require_apart(
    out: torch.Tensor, out_span: int, name: str, other: torch.Tensor, other_span: int
) -> None:
    """The spans, from `byte_span`, settle almost every call without the solver."""
    if -other_span < other.data_ptr() - out.data_ptr() < out_span and share_memory(out, other):
        raise ValueError(f"out shares memory with {name}; expected memory of its own")


def require_outputs_apart(
    outputs: dict[str, torch.Tensor], inputs: dict[str, torch.Tensor]
) -> None:
    """Sweeps over the tensors by address, so that many groups cost little."""
    tensors = outputs | inputs
    reaching: dict[str, int] = {}
    for start, name in sorted((tensor.data_ptr(), name) for name, tensor in tensors.items()):
        tensor = tensors[name]
        reaching = {other: end for other, end in reaching.items() if end > start}
        for other in reaching:
            if (name in outputs or other in outputs) and share_memory(tensor, tensors[other]):
                first, second = (name, other) if name in outputs else (other, name)
                raise ValueError(f"{first} shares memory with {second}; expected memory of its own")
        reaching[name] = start + byte_span(tensor.shape, tensor.stride(), tensor.dtype)
