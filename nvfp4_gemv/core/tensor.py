"""A quantised tensor in PyTorch's order."""

# Annotations are not postponed: `get_type_hints` would look for their names in ../tensor.py.
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils import _pytree

from .arguments import require_device, require_dtype, require_tensor, require_whole_blocks
from .conversions import dequantize_op, dequantize_rows
from .foreign import torchao_scales, vllm_scales
from .formats import (
    BLOCK,
    CODE_DTYPES,
    FLOAT_DTYPES,
    SCALE_DTYPES,
    as_bytes,
)
from .layout_choice import ScaleLayout as ScaleLayout
from .layout_choice import layout_of, require_layout
from .layouts import from_blocked, padded_shapes, to_blocked
from .repeat import is_traced, repeated
from .tangents import refuse_tangents

_LEAVES = ("data", "scales", "global_scale")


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


@dataclass(frozen=True, init=False, eq=False, repr=False)
class NVFP4Tensor:
    """Values [..., N, K], each `e2m1(code) * e4m3(scale) * global_scale`.

    `data` is [..., N, K/2], two codes a byte with the even k in the low nibble. `global_scale` is
    float32 and broadcasts against [..., N, 1]; None means 1.

    Linear `scales` are [..., N, K/16]. Blocked ones hold each matrix [N, K] as a batch, and are
    flat or in vLLM's form, with N padded to 128 and K/16 to 4. Where that pads nothing, the shape
    fits both layouts, and `scale_layout` must say which they have.

    Example:
        >>> import torch, nvfp4_gemv as nv
        >>> codes = torch.full((1, 8), 0x72, dtype=torch.uint8)  # code 2 is 1, and code 7 is 6
        >>> scales = torch.tensor([[2.0]]).to(torch.float8_e4m3fn)
        >>> nv.NVFP4Tensor(codes, scales, global_scale=10.0).dequantize()[0, :4]
        tensor([ 20., 120.,  20., 120.])
    """

    data: torch.Tensor
    scales: torch.Tensor
    global_scale: torch.Tensor | None = None
    # A pickle that lacks the field finds this default on the class.
    scale_layout: ScaleLayout = field(default="linear", kw_only=True)

    def __init__(
        self,
        data: torch.Tensor,
        scales: torch.Tensor,
        global_scale: torch.Tensor | float | None = None,
        *,
        scale_layout: ScaleLayout | None = None,
    ) -> None:
        require_tensor("data", data)
        require_tensor("scales", scales)
        require_dtype("data", data.dtype, CODE_DTYPES)
        require_dtype("scales", scales.dtype, SCALE_DTYPES)
        require_device("scales", scales.device, "data", data.device)
        if data.dim() == 0:
            raise ValueError("data has shape []; expected [..., K/2]")
        require_whole_blocks("data", 2 * data.shape[-1])
        object.__setattr__(self, "data", data)
        layout = self._layout_of(scales, scale_layout)
        if layout == "linear" and scales.dim() != data.dim():
            scales = scales.reshape(self._linear_shape())
        if global_scale is not None:
            global_scale = checked_global_scale(global_scale, "data", data)
        object.__setattr__(self, "scales", scales)
        object.__setattr__(self, "global_scale", global_scale)
        object.__setattr__(self, "scale_layout", layout)

    def _linear_shape(self) -> tuple[int, ...]:
        return (*self.data.shape[:-1], 2 * self.data.shape[-1] // BLOCK)

    def _scale_matrices(self) -> tuple[int, ...]:
        """The linear shape, with a 1-D tensor as one row."""
        return self._linear_shape() if self.data.dim() > 1 else (1, *self._linear_shape())

    def _layout_of(self, scales: torch.Tensor, stated: ScaleLayout | None) -> ScaleLayout:
        if stated is not None:
            require_layout("scale_layout", stated)
        *leading, rows, cols = self._scale_matrices()
        stacked = math.prod(leading) * rows
        linear = [self._linear_shape(), (stacked * cols,)] + [(stacked, cols)] * bool(leading)
        blocked = padded_shapes(rows, cols, leading)
        return layout_of("scales", tuple(scales.shape), linear, blocked, stated)

    @classmethod
    def unchecked(
        cls,
        data: torch.Tensor,
        scales: torch.Tensor,
        global_scale: torch.Tensor | None = None,
        *,
        scale_layout: ScaleLayout,
    ) -> "NVFP4Tensor":
        """Skips the checks, which take microseconds, for tensors that have passed them before."""
        tensor = object.__new__(cls)
        fields = tensor.__dict__
        fields["data"], fields["scales"] = data, scales
        fields["global_scale"], fields["scale_layout"] = global_scale, scale_layout
        return tensor

    @classmethod
    def from_torchao(cls, tensor: torch.Tensor) -> "NVFP4Tensor":
        """The values of torchao's `NVFP4Tensor`, which share its codes."""
        theirs: Any = tensor
        scales, layout = torchao_scales(theirs)
        return cls(theirs.qdata, scales, theirs.per_tensor_scale, scale_layout=layout)

    @classmethod
    def from_vllm(
        cls,
        codes: torch.Tensor,
        scales: torch.Tensor,
        global_scale: torch.Tensor | float,
        *,
        scale_layout: ScaleLayout = "blocked",
    ) -> "NVFP4Tensor":
        """What vLLM's `scaled_fp4_quant` or FlashInfer's `fp4_quantize` made with `global_scale`.

        That scale divides: it is 2688 / amax. Experts may have one each, as [E]. Both functions
        swizzle their scales by default. If yours was told not to, pass `scale_layout="linear"`.
        """
        require_layout("scale_layout", scale_layout)
        scales = vllm_scales(codes, scales, scale_layout)
        if isinstance(global_scale, torch.Tensor) and (global_scale.dim(), codes.dim()) == (1, 3):
            global_scale = global_scale[:, None, None]
        divisor = checked_global_scale(global_scale, "codes", codes)
        return cls(codes, scales, divisor.reciprocal(), scale_layout=scale_layout)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.data.shape[:-1], 2 * self.data.shape[-1]))

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (self.data, self.scales, self.global_scale) if x is not None)

    def scale_or_one(self) -> torch.Tensor:
        """The global scale, as a tensor even where there is none."""
        if self.global_scale is None:
            return self.data.new_ones((), dtype=torch.float32)
        return self.global_scale

    def to(self, device: torch.device | str | int) -> "NVFP4Tensor":
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device must be a device, got {device!r}; dequantize changes dtype")
        return NVFP4Tensor(
            as_bytes(self.data).to(device).view(self.data.dtype),
            self.scales.to(device),
            None if self.global_scale is None else self.global_scale.to(device),
            scale_layout=self.scale_layout,
        )

    def cpu(self) -> "NVFP4Tensor":
        return self.to("cpu")

    def __getitem__(self, rows: int | slice) -> "NVFP4Tensor":
        """Along the first dimension, as a view but for blocked scales, which are copied."""
        if not isinstance(rows, int | slice):
            raise TypeError(f"rows must be an integer or a slice, got {type(rows).__name__}")
        if self.data.dim() == 1:
            raise IndexError("a 1-D NVFP4Tensor has no rows; `columns` cuts it")
        return rows_of(self, rows).to_layout(self.scale_layout)

    def to_layout(self, layout: ScaleLayout) -> "NVFP4Tensor":
        """This tensor if it has `layout`, or else one with new scales. Blocked ones are flat."""
        require_layout("layout", layout)
        if layout == self.scale_layout:
            return self
        *leading, rows, cols = self._scale_matrices()
        batches = math.prod(leading)
        if layout == "blocked":
            scales = to_blocked(self.scales.reshape(batches, rows, cols).permute(1, 2, 0))
        else:
            batch_last = from_blocked(self.scales.reshape(-1), rows, cols, batches)
            scales = batch_last.permute(2, 0, 1).reshape(self._linear_shape())
        return NVFP4Tensor(self.data, scales, self.global_scale, scale_layout=layout)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values: computed in float32, then rounded to `dtype`."""
        if forward_ad._current_level >= 0:
            refuse_tangents(vars(self))
        require_dtype("dtype", dtype, (*FLOAT_DTYPES, torch.float64))
        global_scale = None if self.global_scale is None else self.global_scale.detach()
        scales = as_bytes(self.to_layout("linear").scales)
        parts = as_bytes(self.data), scales, global_scale
        values: torch.Tensor = (
            dequantize_op(*parts, dtype)
            if is_traced(self.data) or self.data.is_meta
            else repeated(dequantize_rows, parts, dtype)
        )
        return values

    def columns(self, start: int, stop: int) -> "NVFP4Tensor":
        """The values [..., start:stop], as a view but for blocked scales, which are copied.

        Both bounds are multiples of 16.
        """
        if start % BLOCK or stop % BLOCK:
            raise ValueError(f"the columns are {start}:{stop}; expected multiples of {BLOCK}")
        return NVFP4Tensor(
            self.data[..., start // 2 : stop // 2],
            self.to_layout("linear").scales[..., start // BLOCK : stop // BLOCK],
            self.global_scale,
            scale_layout="linear",
        ).to_layout(self.scale_layout)

    def __repr__(self) -> str:
        layout = ", scale_layout='blocked'" if self.scale_layout == "blocked" else ""
        return f"NVFP4Tensor(shape={list(self.shape)}, device='{self.device}'{layout})"


def rows_of(tensor: NVFP4Tensor, rows: Any) -> NVFP4Tensor:
    """Along the first dimension, with linear scales. An integer or a slice gives views."""
    scale, scales = tensor.global_scale, tensor.to_layout("linear").scales
    if scale is not None and scale.dim():
        scale = scale.expand(*tensor.shape[:-1], 1)[rows]
    return NVFP4Tensor.unchecked(tensor.data[rows], scales[rows], scale, scale_layout="linear")


def require_nvfp4(name: str, value: object) -> None:
    if not isinstance(value, NVFP4Tensor):
        kind, module = type(value).__name__, type(value).__module__
        if module.partition(".")[0] not in ("builtins", "torch"):  # other libraries use our name
            kind = f"{module}.{kind}, which is not nvfp4_gemv's"
        if module.startswith("torchao."):
            kind += "; NVFP4Tensor.from_torchao converts it"
        raise TypeError(f"{name} must be an NVFP4Tensor, got {kind}")


def _flatten_with_keys(tensor: NVFP4Tensor) -> tuple[list[tuple[Any, Any]], list[str]]:
    """The context is the leaves' names, and then "blocked" if so. Exported programs store it."""
    names = [name for name in _LEAVES if getattr(tensor, name) is not None]
    context = [*names, "blocked"] if tensor.scale_layout == "blocked" else names
    return [(_pytree.GetAttrKey(name), getattr(tensor, name)) for name in names], context


def _flatten(tensor: NVFP4Tensor) -> tuple[list[Any], list[str]]:
    items, context = _flatten_with_keys(tensor)
    return [leaf for _, leaf in items], context


def _unflatten(leaves: Iterable[Any], context: list[str]) -> NVFP4Tensor:
    named = dict(zip([name for name in context if name in _LEAVES], leaves, strict=True))
    layout: ScaleLayout = "blocked" if "blocked" in context else "linear"
    # Unchecked, since a tree's leaves may be mapped to anything.
    return NVFP4Tensor.unchecked(**named, scale_layout=layout)


_pytree.register_pytree_node(
    NVFP4Tensor,
    _flatten,
    _unflatten,
    serialized_type_name="nvfp4_gemv.NVFP4Tensor",
    flatten_with_keys_fn=_flatten_with_keys,
)
