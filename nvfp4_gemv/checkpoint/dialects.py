"""Reads ModelOpt's and compressed-tensors' layers as checked weights.

The tensors decide what is quantised, not the configuration's patterns.
"""

from __future__ import annotations

import math
import os
from typing import NamedTuple

import torch

from ..core.formats import BLOCK, CHUNK_VALUES, HALF_DTYPES, as_bytes, ceil_div
from ..core.tensor import NVFP4Tensor
from .files import CONFIG, MODELOPT_CONFIG, TensorFiles, locate, read_json
from .labels import quantization_settings

Weight = NVFP4Tensor | torch.Tensor

_LARGEST_SCALE = 0x7E
_FLOATS = ("F32", "BF16", "F16", "F64")
# Activations and the KV cache stay in 16 bits, so their scales have no use.
_UNUSED = {
    *("input_scale", "input_global_scale", "output_scale", "prob_scale"),
    *("q_scale", "k_scale", "v_scale", "kv_scale"),
}
_SCALES = {"weight_scale", "weight_scale_2", "weight_global_scale", "weight_scale_inv"}


class Stored(NamedTuple):
    """The names of the tensors that make up a weight."""

    values: str
    scales: str | None = None
    global_scale: str | None = None


class Checkpoint:
    def __init__(self, path_or_hub_id: str | os.PathLike[str]) -> None:
        self.files = TensorFiles(locate(path_or_hub_id))
        try:
            self.config = read_json(self.files.folder / CONFIG)
            self._settings = quantization_settings(self.files, self.config)
            self.names = self._find_weights()
        except BaseException:
            self.files.close()
            raise
        stated = self.config.get("dtype") or self.config.get("torch_dtype")
        self.dtype = next((x for x in HALF_DTYPES if str(x) == f"torch.{stated}"), torch.bfloat16)

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *unused: object) -> None:
        self.files.close()

    def _find_weights(self) -> dict[str, Stored]:
        weights, scales = {}, []
        for name in self.files.paths:
            module, _, last = name.rpartition(".")
            dtype = self.files.describe(name)[0]
            if last in _SCALES:
                scales.append(name)
            elif last == "weight_packed":
                if f"{module}.weight" in self.files:
                    raise self.files.error(name, f"is there beside {module}.weight; expected one")
                weights[f"{module}.weight"] = self._nvfp4(name, f"{module}.weight_global_scale")
            elif last == "weight" and dtype in ("U8", "F4"):
                weights[name] = self._nvfp4(name, f"{module}.weight_scale_2")
            elif last == "weight" and dtype.startswith("F8"):
                weights[name] = self._fp8(name)
            elif last not in _UNUSED:
                if dtype.startswith("F8") or (last == "weight" and dtype not in _FLOATS):
                    raise self.files.error(name, f"is {dtype}, in a format that is not supported")
                weights[name] = Stored(name)
        used = {name for stored in weights.values() for name in stored}
        for name in scales:
            if name not in used:
                raise self.files.error(name, "scales a packed weight that is missing")
        return weights

    def _nvfp4(self, values: str, global_scale: str) -> Stored:
        files, scales = self.files, f"{values.rpartition('.')[0]}.weight_scale"
        dtype, shape = files.describe(values)
        if dtype != "U8" or len(shape) != 2:
            raise files.error(values, f"is {dtype} {shape}; expected NVFP4 codes, U8 [N, K/2]")
        if 2 * shape[1] % BLOCK:
            raise files.error(values, f"has K = {2 * shape[1]}; expected a multiple of {BLOCK}")
        if scales not in files:
            raise files.error(scales, f"is missing; {values} needs it")
        expected, found = ("F8_E4M3", [shape[0], 2 * shape[1] // BLOCK]), files.describe(scales)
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
        method = str(self._settings.get("quant_method"))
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

    def read(self, name: str, fp8_dtype: torch.dtype | None = None) -> Weight:
        stored = self.names[name]
        values = self.files.read(stored.values)
        if stored.scales is None:
            return values
        if stored.global_scale is None:
            if any(part.bfloat16().isnan().any() for part in values.flatten().split(CHUNK_VALUES)):
                raise self.files.error(stored.values, "has a NaN")
            return self._decode_fp8(values, stored.scales, fp8_dtype or self.dtype)
        return NVFP4Tensor(
            values, self._block_scales(stored.scales), self._multiplier(stored.global_scale)
        )

    def _block_scales(self, name: str) -> torch.Tensor:
        scales = self.files.read(name)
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

    def _decode_fp8(self, values: torch.Tensor, name: str, dtype: torch.dtype) -> torch.Tensor:
        scales = self.files.read(name).float()
        if not bool((scales.isfinite() & (scales >= 0)).all()):
            raise self.files.error(name, "has a NaN, infinite or negative scale")
        scales = scales.reshape(-1, 1) if scales.dim() < 2 else scales
        places = []
        for size, count, block in zip(values.shape, scales.shape, self._fp8_block(), strict=False):
            step = size if count == 1 else 1 if count == size else block
            if scales.dim() != 2 or ceil_div(size, step) != count:
                problem = f"has shape {list(scales.shape)}, which does not fit {list(values.shape)}"
                raise self.files.error(name, problem)
            places.append(torch.arange(size) // step)
        decoded = torch.empty(values.shape, dtype=dtype)
        rows = max(1, CHUNK_VALUES // max(1, values.shape[1]))
        for out, part, own in zip(
            *(x.split(rows) for x in (decoded, values, places[0])), strict=True
        ):
            out.copy_(part.float().mul_(scales[own][:, places[1]]))
        return decoded

    def _fp8_block(self) -> list[int]:
        groups = (self._settings.get("config_groups") or {}).values()
        stated = [(group.get("weights") or {}).get("block_structure") for group in groups]
        return next(filter(None, [*stated, self._settings.get("weight_block_size")]), [128, 128])
