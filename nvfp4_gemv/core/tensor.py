"""A quantised tensor in PyTorch's order."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils import _pytree

from .arguments import require_device, require_dtype, require_tensor, require_whole_blocks
from .conversions import dequantize_op
from .formats import (
    BLOCK,
    CODE_DTYPES,
    FLOAT_DTYPES,
    SCALE_DTYPES,
    as_bytes,
)

_FIELDS = ("data", "scales", "global_scale")


def checked_global_scale(
    global_scale: torch.Tensor | float, owner: str, like: torch.Tensor
) -> torch.Tensor:
    """A global scale as a float32 tensor that broadcasts against `like`'s rows."""
    if isinstance(global_scale, int | float):
        if not 0 < global_scale <= torch.finfo(torch.float32).max:
            raise ValueError(f"global_scale is {global_scale}; expected a positive, finite number")
        return torch.full((), global_scale, dtype=torch.float32, device=like.device)
    require_tensor("global_scale", global_scale)
    require_dtype("global_scale", global_scale.dtype, (torch.float32,))
    require_device("global_scale", global_scale.device, owner, like.device)
    rows = (*like.shape[:-1], 1)
    pairs = zip(reversed(global_scale.shape), reversed(rows), strict=False)
    if global_scale.dim() > len(rows) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(
            f"global_scale has shape {list(global_scale.shape)}; expected one that broadcasts "
            f"against {list(rows)}"
        )
    return global_scale


@dataclass(frozen=True, eq=False, repr=False)
class NVFP4Tensor:
    """Values [..., N, K], each `e2m1(code) * e4m3(scale) * global_scale`.

    `data` is [..., N, K/2], two codes a byte with the even k in the low nibble. `scales` is linear,
    [..., N, K/16]. `global_scale` is float32 and broadcasts against [..., N, 1]; None means 1.
    """

    data: torch.Tensor
    scales: torch.Tensor
    global_scale: torch.Tensor | None = None

    def __post_init__(self) -> None:
        require_tensor("data", self.data)
        require_tensor("scales", self.scales)
        require_dtype("data", self.data.dtype, CODE_DTYPES)
        require_dtype("scales", self.scales.dtype, SCALE_DTYPES)
        require_device("scales", self.scales.device, "data", self.data.device)
        if self.data.dim() == 0:
            raise ValueError("data has shape []; expected [..., K/2]")
        k = 2 * self.data.shape[-1]
        require_whole_blocks("data", k)
        expected = (*self.data.shape[:-1], k // BLOCK)
        if self.scales.shape != expected:
            raise ValueError(
                f"scales has shape {list(self.scales.shape)}; expected {list(expected)}, the "
                f"linear scales of data {list(self.data.shape)}"
            )
        if self.global_scale is not None:
            checked = checked_global_scale(self.global_scale, "data", self.data)
            object.__setattr__(self, "global_scale", checked)

    @classmethod
    def unchecked(
        cls, data: torch.Tensor, scales: torch.Tensor, global_scale: torch.Tensor | None = None
    ) -> NVFP4Tensor:
        """Skips the checks, which take microseconds, for tensors that have passed them before."""
        tensor = object.__new__(cls)
        object.__setattr__(tensor, "data", data)
        object.__setattr__(tensor, "scales", scales)
        object.__setattr__(tensor, "global_scale", global_scale)
        return tensor

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.data.shape[:-1], 2 * self.data.shape[-1]))

    @property
    def device(self) -> torch.device:
        return self.data.device

    def scale_or_one(self) -> torch.Tensor:
        """The global scale, as a tensor even where there is none."""
        if self.global_scale is None:
            return self.data.new_ones((), dtype=torch.float32)
        return self.global_scale

    def to(self, device: torch.device | str | int) -> NVFP4Tensor:
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device must be a device, got {device!r}; dequantize changes dtype")
        return NVFP4Tensor(
            as_bytes(self.data).to(device).view(self.data.dtype),
            self.scales.to(device),
            None if self.global_scale is None else self.global_scale.to(device),
        )

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values: computed in float32, then rounded to `dtype`."""
        require_dtype("dtype", dtype, (*FLOAT_DTYPES, torch.float64))
        global_scale = None if self.global_scale is None else self.global_scale.detach()
        values: torch.Tensor = dequantize_op(
            as_bytes(self.data), as_bytes(self.scales), global_scale, dtype
        )
        return values

    def columns(self, start: int, stop: int) -> NVFP4Tensor:
        """A view of the values [..., start:stop]. Both bounds are multiples of 16."""
        if start % BLOCK or stop % BLOCK:
            raise ValueError(f"the columns are {start}:{stop}; expected multiples of {BLOCK}")
        return NVFP4Tensor(
            self.data[..., start // 2 : stop // 2],
            self.scales[..., start // BLOCK : stop // BLOCK],
            self.global_scale,
        )

    def __repr__(self) -> str:
        return f"NVFP4Tensor(shape={list(self.shape)}, device='{self.device}')"


def require_nvfp4(name: str, value: object) -> None:
    if not isinstance(value, NVFP4Tensor):
        raise TypeError(f"{name} must be an NVFP4Tensor, got {type(value).__name__}")


def _flatten_with_keys(tensor: NVFP4Tensor) -> tuple[list[tuple[Any, Any]], list[str]]:
    names = [name for name in _FIELDS if getattr(tensor, name) is not None]
    return [(_pytree.GetAttrKey(name), getattr(tensor, name)) for name in names], names


def _flatten(tensor: NVFP4Tensor) -> tuple[list[Any], list[str]]:
    items, names = _flatten_with_keys(tensor)
    return [leaf for _, leaf in items], names


def _unflatten(leaves: Iterable[Any], names: list[str]) -> NVFP4Tensor:
    # Unchecked, since a tree's leaves may be mapped to anything.
    return NVFP4Tensor.unchecked(**dict(zip(names, leaves, strict=True)))


_pytree.register_pytree_node(
    NVFP4Tensor,
    _flatten,
    _unflatten,
    serialized_type_name="nvfp4_gemv.NVFP4Tensor",
    flatten_with_keys_fn=_flatten_with_keys,
)
