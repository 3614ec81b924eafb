"""Reads each producer's layers as checked weights, which stay as they are stored."""

from __future__ import annotations

import math
import os
from collections.abc import Callable

import torch

from ..core.formats import CHUNK_VALUES, HALF_DTYPES, as_bytes
from ..core.tensor import NVFP4Tensor
from ..packed.fp8 import FP8Weight, block_for
from ..packed.nvfp4 import NVFP4Weight
from .files import CONFIG, TensorFiles, locate, read_json
from .finite import dense_problem, fp8_problem, nvfp4_problem
from .gaps import GapWatch
from .labels import block_of, has_nvfp4_tensors, quantization_settings
from .marks import Layout, stated_layout
from .stored import FLOATS, Finder, Stored

_LARGEST_SCALE = 0x7E


class Checkpoint:
    """Use it in a `with` block, whose end checks for gaps that span the tensors that were read."""

    def __init__(self, path_or_hub_id: str | os.PathLike[str]) -> None:
        self.files = TensorFiles(locate(path_or_hub_id))
        try:
            self.config = read_json(self.files.folder / CONFIG)
            self._settings = quantization_settings(self.files, self.config)
            is_packed = has_nvfp4_tensors(self.files.paths)
            self._layout = stated_layout(self.files) if is_packed else Layout()
            finder = Finder(self.files, self._layout, bool(self._settings))
            self.names, self.refused = finder.weights(), finder.refused
        except BaseException:
            self.files.close()
            raise
        self._gaps = GapWatch(self.files)
        stated = self.config.get("dtype") or self.config.get("torch_dtype")
        self.dtype = next((x for x in HALF_DTYPES if str(x) == f"torch.{stated}"), torch.bfloat16)

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, error: object, *unused: object) -> None:
        self.files.close()
        if error is None:
            self._gaps.finish()

    def require_supported(self, is_needed: Callable[[str], bool] = lambda name: True) -> None:
        """A tensor that cannot be dequantised matters only if it is needed."""
        for name in filter(is_needed, self.refused):
            raise self.refused[name]

    def read(self, name: str, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The values must fit `dtype`, if it is given. Only a packed weight takes that dtype.

        A stack of NVFP4 experts comes as [E, N, K], however it is stored.
        """
        stored = self.names[name]
        weight = self.files.read(stored.values)
        if stored.global_scale:
            weight = self._nvfp4(weight, stored, dtype or self.dtype)
            problem = nvfp4_problem(weight.packed, dtype or torch.float32)
        else:
            self._gaps.see_dense(stored.values, weight)
            if stored.scales:
                weight = self._fp8(weight, stored, dtype or self.dtype)
                problem = fp8_problem(weight)
            else:
                problem = dense_problem(name, weight, dtype or weight.dtype)
        if problem:
            raise self.files.error(stored.values, problem)
        return weight

    def _nvfp4(self, codes: torch.Tensor, stored: Stored, dtype: torch.dtype) -> NVFP4Weight:
        assert stored.scales and stored.global_scale
        scales = self.files.read(stored.scales)
        if self._layout.has_swapped_nibbles:
            for part in codes.flatten().split(CHUNK_VALUES):
                part.copy_(part << 4 | part >> 4)
        if not self._layout.has_blocked_scales and scales.shape[-2] != codes.shape[-2]:
            codes, scales = codes.mT.contiguous(), scales.mT.contiguous()
        multiplier = self._multiplier(stored.global_scale)
        if not bool(((multiplier > 0) & (multiplier < math.inf)).all()):
            shown = self.files.read(stored.global_scale).squeeze().tolist()
            problem = f"is {shown}; expected a positive, finite number"
            raise self.files.error(stored.global_scale, problem)
        multiplier = multiplier.view(-1, 1, 1) if multiplier.numel() > 1 else multiplier.view(())
        layout = "blocked" if self._layout.has_blocked_scales else "linear"
        packed = NVFP4Tensor(codes, scales, multiplier, scale_layout=layout)  # type: ignore[arg-type]
        packed = packed.to_layout("linear")
        if self._layout.may_be_padded and not (
            as_bytes(packed.scales)[-1:].any() and as_bytes(packed.scales)[:, -1:].any()
        ):
            problem = "ends in zeros, as in ModelOpt's padded and swizzled export"
            raise self.files.error(stored.scales, f"{problem}, which hides the layer's true shape")
        self._require_unsigned(stored.scales, packed.scales)
        self._gaps.see_nvfp4(stored.values, stored.scales, packed)
        return NVFP4Weight.of(packed, dtype, self._input_scale(stored.input_scale, codes))

    def _multiplier(self, name: str) -> torch.Tensor:
        scale = self.files.read(name).float()
        return scale.reciprocal() if name.endswith("global_scale") else scale

    def _input_scale(self, name: str | None, codes: torch.Tensor) -> torch.Tensor | None:
        """Producers write 0 or infinity for a layer that no sample reached, which counts as none.

        In a stack, such an expert takes the largest of the others'.
        """
        dtype, shape = self.files.describe(name) if name else ("", [])
        if not name or dtype not in FLOATS or math.prod(shape) not in (1, *codes.shape[:-2]):
            return None
        scale = self._multiplier(name).flatten()
        is_usable = (scale > 0) & (scale < math.inf) & (scale.reciprocal() < math.inf)
        if not is_usable.any():
            return None
        scale = scale.where(is_usable, scale[is_usable].max())
        return scale.expand(len(codes)).clone() if codes.dim() == 3 else scale

    def _require_unsigned(self, name: str, scales: torch.Tensor) -> None:
        if scales.numel() and as_bytes(scales).max() > _LARGEST_SCALE:
            place = (as_bytes(scales) > _LARGEST_SCALE).nonzero()[0].tolist()
            byte = int(as_bytes(scales)[tuple(place)])
            kind = "NaN" if byte & 0x7F == 0x7F else "negative"
            raise self.files.error(name, f"has a {kind} scale, 0x{byte:02X}, at {place}")

    def _fp8(self, codes: torch.Tensor, stored: Stored, dtype: torch.dtype) -> FP8Weight:
        assert stored.scales
        scales = self.files.read(stored.scales)
        scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
        scales = scales.float() if scales.dtype == torch.float64 else scales
        if not bool((scales.float().isfinite() & (scales.float() >= 0)).all()):
            raise self.files.error(stored.scales, "has a NaN, infinite or negative scale")
        if scales.dim() == 4 and scales.shape[1::2] == (1, 1):  # ModelOpt's blocks
            scales = scales[:, 0, :, 0]
        scales = scales.reshape(-1, 1) if scales.dim() < 2 else scales
        block = scales.dim() == 2 and block_for(codes.shape, scales.shape, block_of(self._settings))
        if not block:
            problem = f"has shape {list(scales.shape)}, which does not fit {list(codes.shape)}"
            raise self.files.error(stored.scales, problem)
        self._gaps.see_fp8_scales(stored.scales, codes, scales, block)
        input_scale = self.files.read(stored.input_scale) if stored.input_scale else None
        input_scale = None if input_scale is None or input_scale.numel() != 1 else input_scale
        return FP8Weight.of(codes, scales.contiguous(), block, dtype, input_scale)
