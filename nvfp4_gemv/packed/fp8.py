"""A packed weight in FP8, as some layers of NVFP4 checkpoints are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from ..core.formats import FLOAT_DTYPES, as_bytes, ceil_div
from ..ops.fp8_linear import FP8_SCALE_DTYPES, dequantize_fp8, fp8_linear
from .module import PackedModule, in_16_bits
from .weight import PackedWeight, State

Block = tuple[int, int]


class FP8Weight(PackedWeight):
    """`form` is the rows and columns that share a scale. `codes` is a matrix, even for a stack."""

    tensor_names = ("codes", "scales", "input_scale")
    state_dtypes: ClassVar = {
        "weight": (torch.float8_e4m3fn,),
        "weight_scale": FP8_SCALE_DTYPES,
        "input_scale": FLOAT_DTYPES,
    }
    codes: torch.Tensor
    scales: torch.Tensor
    input_scale: torch.Tensor | None  # we never use it, and other runtimes do
    form: Block

    @classmethod
    def of(
        cls,
        codes: torch.Tensor,
        scales: torch.Tensor,
        block: Sequence[int],
        dtype: torch.dtype,
        input_scale: torch.Tensor | None = None,
    ) -> FP8Weight:
        matrix = codes.flatten(0, -2)
        tensors = {"codes": matrix, "scales": scales, "input_scale": input_scale}
        return cls.build(tensors, tuple(map(min, block, matrix.shape)), codes.shape, dtype)

    @classmethod
    def concatenated(cls, weights: Sequence[Any]) -> FP8Weight | None:
        first = weights[0]
        if len({(x.form[1], x.codes.shape[1], x.scales.dtype) for x in weights}) > 1:
            return None
        rows = math.gcd(*(size for x in weights for size in (x.form[0], len(x.codes))))
        starts = [torch.arange(0, len(x.codes), rows) // x.form[0] for x in weights]
        scales = torch.cat(
            [as_bytes(x.scales)[own] for x, own in zip(weights, starts, strict=True)]
        )
        codes = torch.cat([x.codes for x in weights])
        block = (rows, first.form[1])
        return cls.of(codes, scales.view(first.scales.dtype), block, first.dtype, first.input_scale)

    def with_rows(self, rows: torch.Tensor) -> FP8Weight:
        codes = as_bytes(self.codes)[rows].view(self.codes.dtype)
        scales = as_bytes(self.scales)[rows.flatten() // self.form[0]].view(self.scales.dtype)
        return self.of(codes, scales, (1, self.form[1]), self.dtype, self.input_scale)

    def cut(self, dim: int, start: int, stop: int) -> FP8Weight:
        """Views of the codes. Along `dim`, blocks shrink until one begins at `start`."""
        block, size = list(self.form), self.codes.shape[dim]
        block[dim] = stop - start if self.form[dim] == size else math.gcd(block[dim], start)
        own = torch.arange(start, stop, block[dim]) // self.form[dim]
        bits = self.scales.view(torch.uint8).unflatten(1, (self.scales.shape[1], -1))
        scales = bits.index_select(dim, own.to(bits.device)).flatten(1).view(self.scales.dtype)
        codes = self.codes.narrow(dim, start, stop - start)
        return self.of(codes, scales, block, self.dtype, self.input_scale)

    def in_blocks_of(self, rows: int) -> FP8Weight:
        """With a scale for so many rows, if its scales show that joining layers split those up."""
        each = as_bytes(self.scales)[torch.arange(len(self.codes)) // self.form[0]]
        if not torch.equal(each[::rows].repeat_interleave(rows, 0)[: len(each)], each):
            return self
        scales = each[::rows].contiguous().view(self.scales.dtype)
        return self.of(self.codes, scales, (rows, self.form[1]), self.dtype, self.input_scale)

    def dequantize(self, dtype: torch.dtype | None = None, index: Any = None) -> torch.Tensor:
        weight = self
        if index is not None:
            rows = torch.arange(len(self.codes), device=self.device).view(self.shape[:-1])
            weight = self.with_rows(rows[index])
        values = dequantize_fp8(weight.codes, weight.scales, weight.form, dtype or self.dtype)
        return values.view(weight.shape)

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        return fp8_linear(x, self.codes, self.scales, self.form, bias)

    def state(self) -> dict[str, torch.Tensor]:
        return {key: getattr(self, name) for key, name in self._keys() if name in self.tensors()}

    def from_state(self, state: State) -> FP8Weight:
        own, state, scales = self.state(), dict(state), state.get("weight_scale")
        if scales is not None and scales.squeeze().shape == self.scales.squeeze().shape:
            state["weight_scale"] = scales.reshape(self.scales.shape)  # Trainer resumes from files
        self.require_shapes(state, {key: own[key] for key in ("weight", "weight_scale")})
        if "weight" in state:
            own.pop("input_scale", None)
        given = own | state
        tensors = {name: given[key] for key, name in self._keys() if key in given}
        return self.build(tensors, self.form, self.shape, self.dtype)

    def _keys(self) -> list[tuple[str, str]]:
        return list(zip(self.state_dtypes, self.tensor_names, strict=True))


class LinearInFP8(PackedModule, torch.nn.Linear):
    plain_class = torch.nn.Linear

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not isinstance(weight := self.weight, FP8Weight):
            return super().forward(x)
        narrow = in_16_bits(x)
        y = fp8_linear(narrow, weight.codes, weight.scales, weight.form, self.bias)
        return y if narrow is x else y.to(x.dtype)


def block_for(shape: Sequence[int], scales: Sequence[int], usual: Sequence[int]) -> Block | None:
    """The block that gives so many scales. Only the usual one need not divide the weight."""
    block = []
    for size, count, stated in zip(shape, scales, usual, strict=True):
        fitting = (size, 1, stated, size // max(1, count) if size % max(1, count) == 0 else 1)
        block += [x for x in fitting if x and ceil_div(size, x) == count][:1]
    return (block[0], block[1]) if len(block) == 2 else None
