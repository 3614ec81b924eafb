"""A packed weight in NVFP4."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch

from ..core.activations import Activations
from ..core.arguments import require_device, require_dtype, require_tensor
from ..core.formats import BLOCK, CODE_DTYPES, SCALE_DTYPES, as_bytes
from ..core.tensor import NVFP4Tensor, ScaleLayout, checked_global_scale, rows_of
from ..ops.linear import linear
from .weight import PackedWeight, State

# Up to here reading the weight takes all the time, so narrower activations would only add error.
MAX_EXACT_TOKENS = 16
ALTERNATE_ROWS = (slice(0, None, 2), slice(1, None, 2))


class NVFP4Weight(PackedWeight):
    """Its tensors are in the order that the kernels read, and `form` says how it differs from them.

    - `rows`: it is only these rows, as a start, a stop and a step, of a fused layer's tensors.
    - `gates_first`: the tensors' rows alternate between gates and values, and its own do not.
    - `transposed`: its last two dimensions are [K, N].
    """

    tensor_names = ("codes", "scales", "global_scale", "input_scale")
    state_dtypes: ClassVar = {
        "weight": CODE_DTYPES,
        "weight_scale": SCALE_DTYPES,
        "weight_scale_2": (torch.float32,),
        "input_scale": (torch.float32,),
    }
    codes: torch.Tensor
    scales: torch.Tensor  # blocked ones are flat, so that their rank tells their layout
    global_scale: torch.Tensor
    input_scale: torch.Tensor | None

    @classmethod
    def of(
        cls,
        packed: NVFP4Tensor,
        dtype: torch.dtype,
        input_scale: torch.Tensor | float | None = None,
        *,
        gates_first: bool = False,
        transposed: bool = False,
    ) -> NVFP4Weight:
        scales = packed.scales.view(torch.float8_e4m3fn)
        tensors = {
            "codes": as_bytes(packed.data),
            "scales": scales.reshape(-1) if packed.scale_layout == "blocked" else scales,
            "global_scale": packed.scale_or_one().detach(),
            "input_scale": _checked_input_scale(input_scale, packed.data),
        }
        *stack, n, k = packed.shape
        shape = (*stack, k, n) if transposed else (*stack, n, k)
        return cls.build(tensors, (None, gates_first, transposed), shape, dtype)

    @property
    def rows(self) -> Any:
        return self.form[0]

    @property
    def gates_first(self) -> Any:
        return self.form[1]

    @property
    def whole(self) -> NVFP4Tensor:
        """With the rows of the other weights that share its tensors."""
        layout: ScaleLayout = "blocked" if self.scales.dim() == 1 else "linear"
        return NVFP4Tensor.unchecked(
            self.codes, self.scales, self.global_scale, scale_layout=layout
        )

    @property
    def packed(self) -> NVFP4Tensor:
        """It shares the weight's memory, but for a fused layer's blocked scales."""
        return packed_of(self)

    def like(self, packed: NVFP4Tensor, input_scale: torch.Tensor | float | None) -> NVFP4Weight:
        _, gates_first, transposed = self.form
        return self.of(
            packed, self.dtype, input_scale, gates_first=gates_first, transposed=transposed
        )

    def part(self, rows: slice) -> NVFP4Weight:
        """Some rows, which keep all of this weight's tensors."""
        bounds = rows.indices(len(self))
        shape = (len(range(*bounds)), self.shape[1])
        return self.build(self.tensors(), (bounds, False, False), shape, self.dtype)

    def alone(self) -> NVFP4Weight:
        if self.rows is None:
            return self
        own = self.like(self.packed.to_layout(self.whole.scale_layout), self.input_scale)
        return own.mapped(torch.Tensor.contiguous)

    @classmethod
    def concatenated(cls, weights: Sequence[Any]) -> NVFP4Weight | None:
        if len({x.shape[-1] for x in weights}) > 1:
            return None
        sizes, first = [x.shape[:-1].numel() for x in weights], weights[0]
        whole = empty_rows((sum(sizes), first.shape[-1]), first.device)
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        for weight, own in zip(weights, bounds, strict=True):
            copy_rows(rows_of(whole, slice(*own)), weight.packed)
        scale = largest(None if x.input_scale is None else x.input_scale.max() for x in weights)
        return cls.of(whole, first.dtype, scale)

    def with_rows(self, rows: torch.Tensor) -> NVFP4Weight:
        packed, scale = rows_of(self.packed, rows), self.input_scale
        if len(scales := packed.scale_or_one().unique()) == 1:
            packed = dataclasses.replace(packed, global_scale=scales[0])
        return self.like(packed, None if scale is None else scale.expand(rows.shape[:-1]).clone())

    def cut(self, dim: int, start: int, stop: int) -> NVFP4Weight:
        own = self.packed.columns(start, stop) if dim else rows_of(self.packed, slice(start, stop))
        return self.like(own, self.input_scale)

    def laid_out_for(self, activations: Activations) -> NVFP4Weight:
        """FP4 tensor cores read only blocked scales, and the other kernels read both."""
        layout: ScaleLayout = "blocked" if activations == "nvfp4" else "linear"
        if layout == self.whole.scale_layout:
            return self
        return self.like(self.packed.to_layout(layout), self.input_scale)

    def dequantize(self, dtype: torch.dtype | None = None, index: Any = None) -> torch.Tensor:
        _, gates_first, transposed = self.form
        packed = self.packed if index is None else rows_of(self.packed, index)
        values = packed.dequantize(dtype or self.dtype)
        if gates_first:
            values = torch.cat([values[:, rows] for rows in ALTERNATE_ROWS], 1)
        return values.mT.contiguous() if transposed else values

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return linear(x, packed_of(self), bias)

    def state(self) -> dict[str, torch.Tensor]:
        """ModelOpt's keys, and linear scales."""
        packed = self.packed.to_layout("linear")
        tensors = (packed.data, packed.scales, packed.global_scale, self.input_scale)
        pairs = zip(self.state_dtypes, tensors, strict=True)
        return {key: tensor for key, tensor in pairs if tensor is not None}

    def from_state(self, state: State) -> NVFP4Weight:
        own = self.state()
        if "weight" in state:
            own.pop("input_scale", None)  # it was calibrated for other weights
        self.require_shapes(state, {key: own[key] for key in ("weight", "weight_scale")})
        device = state.get("weight", self.codes).device
        codes, scales, scale, *input_scale = (x.to(device) for x in _in_order(own | dict(state)))
        try:
            checked_global_scale(scale, "weight", codes)
        except ValueError as error:
            raise ValueError(f"weight_scale_2: {error}") from None
        packed = NVFP4Tensor(codes, scales, scale, scale_layout="linear")
        return self.like(packed.to_layout(self.whole.scale_layout), next(iter(input_scale), None))


def packed_of(weight: NVFP4Weight) -> NVFP4Tensor:
    """torch.compile traces this. It would guard on a property's views, which are always new."""
    rows = weight.form[0]
    return weight.whole if rows is None else rows_of(weight.whole, slice(*rows))


def activation_options(weight: NVFP4Weight, activations: Activations, x: torch.Tensor) -> Any:
    """The arguments with which a product quantises `x`. Empty where it stays in 16 bits."""
    if activations is None or math.prod(x.shape[:-1]) <= MAX_EXACT_TOKENS:
        return {}
    scale = weight.input_scale if activations == "nvfp4" else None
    return {"activations": activations, "input_scale": scale}


def _in_order(state: State) -> list[torch.Tensor]:
    return [state[key] for key in NVFP4Weight.state_dtypes if key in state]


def _checked_input_scale(scale: torch.Tensor | float | None, codes: torch.Tensor) -> Any:
    """float32, with one value for each matrix of `codes`."""
    if scale is None:
        return None
    shape = codes.shape[:-2]
    if isinstance(scale, int | float):
        if not torch.finfo(torch.float32).tiny <= scale <= torch.finfo(torch.float32).max:
            raise ValueError(f"input_scale is {scale}; expected a positive, finite number")
        return codes.new_full(shape, scale, dtype=torch.float32)
    require_tensor("input_scale", scale)
    require_dtype("input_scale", scale.dtype, (torch.float32,))
    require_device("input_scale", scale.device, "weight", codes.device)
    if scale.numel() != shape.numel():
        raise ValueError(f"input_scale has shape {list(scale.shape)}; expected {list(shape)}")
    return scale.detach().reshape(shape)


def empty_rows(shape: Sequence[int], device: torch.device) -> NVFP4Tensor:
    """With a global scale for each row."""
    *rows, k = shape
    return NVFP4Tensor(
        torch.empty((*rows, k // 2), dtype=torch.uint8, device=device),
        torch.empty((*rows, k // BLOCK), dtype=torch.uint8, device=device),
        torch.empty((*rows, 1), dtype=torch.float32, device=device),
        scale_layout="linear",
    )


def copy_rows(place: NVFP4Tensor, weight: NVFP4Tensor) -> None:
    """A stack's rows are taken as one matrix."""
    rows = weight.shape[:-1]
    place.data.unflatten(0, rows).copy_(as_bytes(weight.data))
    as_bytes(place.scales).unflatten(0, rows).copy_(as_bytes(weight.to_layout("linear").scales))
    place.scale_or_one().unflatten(0, rows).copy_(weight.scale_or_one())


def largest(input_scales: Iterable[torch.Tensor | None]) -> torch.Tensor | None:
    """One scale for layers that read one input. A smaller one would clip it for some of them."""
    known = [scale for scale in input_scales if scale is not None]
    return torch.stack(known).amax(0) if known else None
