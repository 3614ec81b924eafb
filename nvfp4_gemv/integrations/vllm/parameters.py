"""The parameters that vLLM's loaders fill for a packed weight, and their checks."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from ...core.activations import Activations
from ...core.formats import BLOCK, as_bytes
from ...core.tensor import NVFP4Tensor
from . import internals

_LARGEST_SCALE = 0x7E


class Dialect(NamedTuple):
    """What a producer calls a layer's tensors."""

    codes: str
    global_scale: str
    input_scale: str
    divides: bool
    scales: str = "weight_scale"


MODELOPT = Dialect("weight", "weight_scale_2", "input_scale", divides=False)
COMPRESSED = Dialect("weight_packed", "weight_global_scale", "input_global_scale", divides=True)


class PackedWeight:
    """One weight of a layer: [N, K] or [E, N, K], whose N is the rows of its fused parts.

    The tensors are the layer's parameters, under names that start with `prefix`.
    """

    def __init__(
        self, layer_name: str, dialect: Dialect, activations: Activations, prefix: str = ""
    ) -> None:
        self.layer_name, self.dialect, self.prefix = layer_name, dialect, prefix
        self.activations = activations
        self.parts: list[int] = []
        self.has_input_scale = self.has_bias = False

    def create(
        self,
        layer: torch.nn.Module,
        experts: tuple[int, ...],
        parts: list[int],
        k: int,
        scalars: tuple[int, ...],
        loader: Any,
        may_have_input_scale: bool = True,
    ) -> None:
        """`scalars` is the shape in which the loader expects a number for each part."""
        if k % BLOCK:
            raise ValueError(
                f"{self.layer_name} has K = {k} on each rank; expected a multiple of {BLOCK}, the "
                "values that share a scale. Try another tensor-parallel size"
            )
        self.parts, rows = parts, (*experts, sum(parts))

        def matrix(data: torch.Tensor) -> Any:
            dims = {"output_dim": len(experts), "input_dim": len(experts) + 1}
            return internals.ModelWeightParameter(data=data, weight_loader=loader, **dims)

        def add_scales(name: str, parameter: Any, kind: str, dummy: float) -> None:
            parameter.data.fill_(math.nan)  # shows what no checkpoint has filled
            parameter.quant_method, parameter.dummy_weight_value = kind, dummy
            layer.register_parameter(self.prefix + name, parameter)

        codes = matrix(torch.empty(*rows, k // 2, dtype=torch.uint8))
        layer.register_parameter(self.prefix + self.dialect.codes, codes)
        scales = matrix(torch.empty(*rows, k // BLOCK, dtype=torch.float8_e4m3fn))
        add_scales(self.dialect.scales, scales, "group", 1.0)

        def add_numbers(name: str, shape: tuple[int, ...], load: Any) -> None:
            data = torch.empty(shape, dtype=torch.float32)
            numbers = internals.PerTensorScaleParameter(data=data, weight_loader=load)
            add_scales(name, numbers, "tensor", 100.0 if self.dialect.divides else 0.01)

        add_numbers(self.dialect.global_scale, scalars, loader)
        if may_have_input_scale:
            add_numbers(self.dialect.input_scale, scalars, loader)
        else:  # any that are stored are dropped, and a reload has nothing to wait for
            add_numbers(self.dialect.input_scale, (0,), lambda *arguments, **keywords: None)

    def create_bias(self, layer: torch.nn.Module, dtype: torch.dtype, loader: Any) -> None:
        """For experts. A linear layer makes its own."""
        shape = self._get(layer, self.dialect.codes).shape[:-1]
        bias: Any = torch.nn.Parameter(torch.full(shape, math.nan, dtype=dtype), False)
        bias.weight_loader = loader
        layer.register_parameter(self.prefix + "bias", bias)
        self.has_bias = True

    def prepare(self, layer: torch.nn.Module, alternate: bool, calibrated: bool = True) -> None:
        """Checks what was loaded, and lays it out for the kernels.

        With `alternate`, the two parts are a gate and its value, whose rows then take turns.
        Unless it is `calibrated`, the input scale is passed over.
        """
        codes, scales = (self._get(layer, x).data for x in (self.dialect.codes, "weight_scale"))
        if as_bytes(scales).max() > _LARGEST_SCALE:
            raise self._error(self.dialect.scales, "is missing, or has a NaN or negative scale")
        by_part = self._multipliers(layer, self.dialect.global_scale, codes)
        if not by_part.all():
            problem = "is missing for a part, or is not a positive, finite number"
            raise self._error(self.dialect.global_scale, problem)
        biases = [self._get(layer, "bias").data[..., None]] if self.has_bias else []
        if not all(bias.isfinite().all() for bias in biases):
            raise self._error("bias", "is missing for a part, or is not finite")
        row_scales = by_part[..., None]
        if len(self.parts) > 1:
            repeats = torch.tensor(self.parts, device=codes.device)
            row_scales = row_scales.repeat_interleave(repeats, dim=-2)
        if alternate:
            for tensor in (as_bytes(codes), as_bytes(scales), row_scales, *biases):
                alternate_rows(tensor)
        self._set(layer, "row_scales", row_scales)
        if self.activations == "nvfp4":
            stored = NVFP4Tensor(codes, scales, scale_layout="linear")
            self._set(layer, "weight_scale", stored.to_layout("blocked").scales)
            if calibrated:
                self._prepare_input_scale(layer, codes)
        if codes.is_cuda:
            torch.cuda.synchronize(codes.device)  # from here on, the weight is static

    def _prepare_input_scale(self, layer: torch.nn.Module, codes: torch.Tensor) -> None:
        """A part or an expert that calibration never reached takes the largest of the rest."""
        by_part = self._multipliers(layer, self.dialect.input_scale, codes)
        self.has_input_scale = bool(by_part.any())
        if self.has_input_scale:
            # The parts read one input, and the largest scale clips none of it.
            largest = by_part.amax(-1)
            self._set(layer, "activation_scale", largest.where(largest > 0, largest.max()))

    def _multipliers(self, layer: torch.nn.Module, name: str, codes: torch.Tensor) -> torch.Tensor:
        """[parts] or [E, parts], with 0 for each that is missing, or not positive and finite."""
        stored = self._get(layer, name).data.view(*codes.shape[:-2], -1)
        inverse = stored.reciprocal()
        is_usable = (stored > 0) & stored.isfinite() & inverse.isfinite()
        return (inverse if self.dialect.divides else stored).where(is_usable, 0)

    def operands(
        self, layer: torch.nn.Module
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """The codes, the block scales, the global scales and the input's scale."""
        return (
            self._get(layer, self.dialect.codes),
            self._get(layer, self.dialect.scales),
            self._get(layer, "row_scales"),
            self._get(layer, "activation_scale") if self.has_input_scale else None,
        )

    def bias(self, layer: torch.nn.Module) -> torch.Tensor | None:
        return self._get(layer, "bias") if self.has_bias else None

    def _get(self, layer: torch.nn.Module, name: str) -> torch.Tensor:
        tensor: torch.Tensor = getattr(layer, self.prefix + name)
        return tensor

    def _set(self, layer: torch.nn.Module, name: str, tensor: torch.Tensor) -> None:
        internals.replace_parameter(layer, self.prefix + name, tensor)

    def _error(self, name: str, problem: str) -> ValueError:
        return ValueError(f"{self.layer_name}: the checkpoint's {self.prefix}{name} {problem}")


def alternate_rows(tensor: torch.Tensor) -> None:
    """In place, from a gate's rows and then a value's to gate, value, gate, value."""
    for matrix in tensor.view(-1, *tensor.shape[-2:]):  # one at a time, to need little memory
        matrix.copy_(torch.stack(matrix.chunk(2), dim=1).flatten(0, 1))
