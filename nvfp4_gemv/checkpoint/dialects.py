"""Reads ModelOpt's and compressed-tensors' layers as checked weights.

The tensors decide what is quantised, not the configuration's patterns.
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..core.formats import BLOCK, CHUNK_VALUES, HALF_DTYPES, as_bytes, ceil_div
from ..core.layouts import from_blocked, padded_shapes
from ..core.tensor import NVFP4Tensor
from .files import CONFIG, MODELOPT_CONFIG, TensorFiles, locate, read_json
from .finite import dense_problem, nvfp4_problem
from .fp8 import block_of
from .gaps import GapWatch
from .labels import foreign_variant, has_nvfp4_tensors, quantization_settings
from .marks import SCALE_LAYOUT, Layout, stated_layout

Weight = NVFP4Tensor | torch.Tensor

_LARGEST_SCALE = 0x7E
_FLOATS = ("F32", "BF16", "F16", "F64")
# Scales for activations and the KV cache, which are no part of a weight.
_NOT_WEIGHTS = re.compile(
    r"(^|\.)((input|input_global|output|prob|q|k|v|kv)_scale|(input|output|q|k|v)_zero_point"
    r"|k_proj\.k_bias|v_proj\.v_bias|\w+_quantizer\._amax)$"
)
_SCALES = {"weight_scale", "weight_scale_2", "weight_global_scale", "weight_scale_inv"}


class Stored(NamedTuple):
    """The names of the tensors that make up a weight."""

    values: str
    scales: str | None = None
    global_scale: str | None = None


class Checkpoint:
    """Use it in a `with` block, whose end checks for gaps that span the tensors that were read."""

    def __init__(self, path_or_hub_id: str | os.PathLike[str]) -> None:
        self.files = TensorFiles(locate(path_or_hub_id))
        self.refused: dict[str, ValueError] = {}
        try:
            self.config = read_json(self.files.folder / CONFIG)
            self._settings = quantization_settings(self.files, self.config)
            is_packed = has_nvfp4_tensors(self.files.paths)
            self._layout = stated_layout(self.files) if is_packed else Layout()
            self.names = self._find_weights()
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

    def _find_weights(self) -> dict[str, Stored]:
        weights = {}
        for name in self.files.paths:
            if variant := foreign_variant(name):
                problem = f"belongs to {variant}, which is not supported"
                self.refused[name] = self.files.error(name, problem)
        for name in self.files.paths:
            if name.rpartition(".")[2] not in _SCALES and not _NOT_WEIGHTS.search(name):
                try:
                    weights[re.sub(r"\.weight_packed$", ".weight", name)] = self._stored(name)
                except ValueError as error:
                    self.refused.setdefault(name, error)
        used = {name for stored in weights.values() for name in stored}
        for name in self.files.paths:
            if name.rpartition(".")[2] in _SCALES and name not in used:
                self.refused[name] = self.files.error(
                    name, "scales a packed weight that is missing"
                )
        modules = {name.rpartition(".")[0] for name in self.refused}
        return {name: x for name, x in weights.items() if name.rpartition(".")[0] not in modules}

    def _stored(self, name: str) -> Stored:
        module, _, last = name.rpartition(".")
        dtype = self.files.describe(name)[0]
        if last == "weight_packed":
            if f"{module}.weight" in self.files:
                raise self.files.error(name, f"is there beside {module}.weight; expected one")
            return self._nvfp4(name, f"{module}.weight_global_scale")
        if last == "weight" and dtype in ("U8", "F4"):
            return self._nvfp4(name, f"{module}.weight_scale_2")
        if last == "weight" and dtype.startswith("F8"):
            return self._fp8(name)
        if dtype.startswith("F8") or (last == "weight" and dtype not in _FLOATS):
            raise self.files.error(name, f"is {dtype}, in a format that is not supported")
        return Stored(name)

    def _nvfp4(self, values: str, global_scale: str) -> Stored:
        files, scales = self.files, f"{values.rpartition('.')[0]}.weight_scale"
        dtype, shape = files.describe(values)
        if dtype != "U8" or len(shape) != 2:
            raise files.error(values, f"is {dtype} {shape}; expected NVFP4 codes, U8 [N, K/2]")
        if 2 * shape[1] % BLOCK:
            raise files.error(values, f"has K = {2 * shape[1]}; expected a multiple of {BLOCK}")
        if scales not in files:
            raise files.error(scales, f"is missing; {values} needs it")
        linear = [shape[0], 2 * shape[1] // BLOCK]
        blocked = list(padded_shapes(linear[0], linear[1], ())[1])
        expected = ("F8_E4M3", blocked if self._layout.has_blocked_scales else linear)
        found = files.describe(scales)
        if self._layout.may_be_swizzled and found[1] == blocked:
            raise files.error(
                scales,
                "may be swizzled: its shape fits, and the file's metadata is that of ModelOpt's "
                f'export for diffusion models, which does not say. Add "{SCALE_LAYOUT}": "linear" '
                f'or "swizzled" to the quantization_config in {CONFIG}',
            )
        if found != expected:
            hint = "MXFP4" if found[0] in ("U8", "F8_E8M0") else "ComfyUI's blocked layout"
            raise files.error(
                scales,
                "is {} {}; expected {} {}. ".format(*found, *expected)
                + f"Other forms, such as {hint}, are not supported",
            )
        if global_scale not in files:
            raise files.error(global_scale, f"is missing; {values} needs it")
        dtype, shape = files.describe(global_scale)
        if dtype not in _FLOATS or math.prod(shape) != 1:
            raise files.error(global_scale, f"is {dtype} {shape}; expected one float")
        method = str(self._settings.get("quant_method")).lower()
        if global_scale.endswith("_2") and not method.startswith("modelopt"):
            raise files.error(
                values,
                f"has ModelOpt's names, but neither {MODELOPT_CONFIG} nor {CONFIG} says that "
                "ModelOpt wrote it. ComfyUI's dialect looks the same, and is not supported",
            )
        return Stored(values, scales, global_scale)

    def _fp8(self, values: str) -> Stored:
        # Whatever its name says, weight_scale_inv multiplies too.
        scales = f"{values}_scale_inv" if f"{values}_scale_inv" in self.files else f"{values}_scale"
        if scales not in self.files:
            raise self.files.error(scales, f"is missing; the FP8 weight {values} needs it")
        if (dtype := self.files.describe(scales)[0]) not in _FLOATS:
            raise self.files.error(scales, f"is {dtype}; expected floats. MXFP8 is not supported")
        if len(shape := self.files.describe(values)[1]) != 2:
            raise self.files.error(values, f"has shape {shape}; expected [N, K]")
        return Stored(values, scales)

    def read(self, name: str, dtype: torch.dtype | None = None) -> Weight:
        """The values must fit `dtype`, if it is given. Only FP8 ones are converted to it."""
        stored = self.names[name]
        values = self.files.read(stored.values)
        weight: Weight = values
        if stored.scales and stored.global_scale:
            weight = self._packed(values, stored.scales, stored.global_scale)
            self._gaps.see_nvfp4(stored.values, stored.scales, weight)
            problem = nvfp4_problem(weight, dtype or torch.float32)
        elif stored.scales:
            self._gaps.see_dense(stored.values, values)
            return self._dequantize_fp8(stored.values, values, stored.scales, dtype or self.dtype)
        else:
            self._gaps.see_dense(stored.values, values)
            problem = dense_problem(name, values, dtype or values.dtype)
        if problem:
            raise self.files.error(stored.values, problem)
        return weight

    def _packed(self, codes: torch.Tensor, scales_name: str, global_scale: str) -> NVFP4Tensor:
        scales = self._block_scales(scales_name, len(codes), 2 * codes.shape[1] // BLOCK)
        if self._layout.has_swapped_nibbles:
            for part in codes.flatten().split(CHUNK_VALUES):
                part.copy_(part << 4 | part >> 4)
        return NVFP4Tensor(codes, scales, self._multiplier(global_scale), scale_layout="linear")

    def input_scale(self, name: str) -> torch.Tensor | None:
        """The calibrated global scale for the input of the NVFP4 weight `name`. It multiplies.

        Producers write 0 or infinity for a layer that no sample reached, which counts as none.
        """
        module = name.rpartition(".")[0]
        for last, divides in (("input_scale", False), ("input_global_scale", True)):
            if self.names[name].global_scale and (stored := f"{module}.{last}") in self.files:
                dtype, shape = self.files.describe(stored)
                if dtype in _FLOATS and math.prod(shape) == 1:
                    scale = self.files.read(stored).float().reshape(())
                    if 0 < scale < math.inf and scale.reciprocal() < math.inf:
                        return scale.reciprocal() if divides else scale
        return None

    def _block_scales(self, name: str, rows: int, columns: int) -> torch.Tensor:
        scales = self.files.read(name)
        if self._layout.has_blocked_scales:
            scales = from_blocked(scales, rows, columns)
        if self._layout.may_be_padded and not (
            as_bytes(scales)[-1:].any() and as_bytes(scales)[:, -1:].any()
        ):
            problem = "ends in zeros, as in ModelOpt's padded and swizzled export"
            raise self.files.error(name, f"{problem}, which hides the layer's true shape")
        if scales.numel() and as_bytes(scales).max() > _LARGEST_SCALE:
            place = (as_bytes(scales) > _LARGEST_SCALE).nonzero()[0].tolist()
            byte = int(as_bytes(scales)[tuple(place)])
            kind = "NaN" if byte & 0x7F == 0x7F else "negative"
            raise self.files.error(name, f"has a {kind} scale, 0x{byte:02X}, at {place}")
        return scales

    def _multiplier(self, name: str) -> torch.Tensor:
        stored = self.files.read(name).float().reshape(())
        multiplier = stored if name.endswith("_2") else stored.reciprocal()
        if not 0 < multiplier < math.inf:
            raise self.files.error(name, f"is {float(stored)}; expected a positive, finite number")
        return multiplier

    def _dequantize_fp8(
        self, values_name: str, values: torch.Tensor, name: str, dtype: torch.dtype
    ) -> torch.Tensor:
        scales = self.files.read(name).float()
        if not bool((scales.isfinite() & (scales >= 0)).all()):
            raise self.files.error(name, "has a NaN, infinite or negative scale")
        scales = scales.reshape(-1, 1) if scales.dim() < 2 else scales
        blocks = block_of(self._settings)
        if scales.dim() == 4 and scales.shape[1::2] == (1, 1):  # ModelOpt's, for whole blocks
            scales = scales[:, 0, :, 0]
            pairs = list(zip(values.shape, scales.shape, blocks, strict=True))
            if any(ceil_div(size, block) != count for size, count, block in pairs):
                blocks = [max(1, size // max(1, count)) for size, count, _ in pairs]
        places = []
        for size, count, block in zip(values.shape, scales.shape, blocks, strict=False):
            step = size if count == 1 else 1 if count == size else block
            if scales.dim() != 2 or ceil_div(size, step) != count:
                problem = f"has shape {list(scales.shape)}, which does not fit {list(values.shape)}"
                raise self.files.error(name, problem)
            places.append(torch.arange(size) // step)
        dense = torch.empty(values.shape, dtype=dtype)
        rows = max(1, CHUNK_VALUES // max(1, values.shape[1]))
        for out, part, own in zip(
            *(x.split(rows) for x in (dense, values, places[0])), strict=True
        ):
            exact, factors = part.float(), scales[own][:, places[1]]
            if not scales.all() and exact[factors == 0].any():
                raise self._gaps.error(name)
            if fault := dense_problem(values_name, exact.mul_(factors), dtype):
                raise self.files.error(values_name, fault)
            out.copy_(exact)
        return dense
