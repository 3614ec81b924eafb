"""Finds the tensors that make up each weight of a checkpoint, and checks their form.

The tensors decide what is quantised, not the configuration's patterns.
"""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

from ..core.formats import BLOCK
from ..core.layouts import padded_shapes
from .files import CONFIG, MODELOPT_CONFIG, TensorFiles
from .labels import foreign_variant
from .marks import SCALE_LAYOUT, Layout

FLOATS = ("F32", "BF16", "F16", "F64")
# Scales for activations and the KV cache, which are no part of a weight.
_NOT_WEIGHTS = re.compile(
    r"(^|\.)((output|prob|q|k|v|kv)_scale|(input|output|q|k|v)_zero_point"
    r"|k_proj\.k_bias|v_proj\.v_bias|\w+_quantizer\._amax|(\w+_proj_)?input(_global)?_scale(_2)?)$"
)
_SCALE = re.compile(r"(\.|_proj_)weight_(scale(_2|_inv)?|global_scale)$")
_VALUES_ENDING = re.compile(r"([._]weight)?(_packed)?$")
_INPUT_SCALES = ("input_scale", "input_scale_2", "input_global_scale")


class Stored(NamedTuple):
    """The names of a weight's tensors. Of the scales, those that are called global divide."""

    values: str
    scales: str | None = None
    global_scale: str | None = None
    input_scale: str | None = None


class Finder:
    def __init__(self, files: TensorFiles, layout: Layout, has_label: bool) -> None:
        self.files, self.layout, self.has_label = files, layout, has_label
        self.refused: dict[str, ValueError] = {}

    def weights(self) -> dict[str, Stored]:
        """Fills `refused` with the tensors that cannot be read, which matter only if needed."""
        files, weights = self.files, {}
        for name in files.paths:
            if variant := foreign_variant(name):
                problem = f"belongs to {variant}, which is not supported"
                self.refused[name] = files.error(name, problem)
            elif not _SCALE.search(name) and not _NOT_WEIGHTS.search(name):
                try:
                    weights[name.removesuffix("_packed")] = self._stored(name)
                except ValueError as error:
                    self.refused[name] = error
        scales = {name for stored in weights.values() for name in stored[1:]}
        for name in files.paths:
            if name in scales:  # under a name that an ordinary tensor might have
                self.refused.pop(name, None)
            elif _SCALE.search(name):
                self.refused[name] = files.error(name, "scales a packed weight that is missing")
        modules = {name.rpartition(".")[0] for name in self.refused}
        is_usable = (x for x in weights if x not in scales and x.rpartition(".")[0] not in modules)
        return {name: weights[name] for name in is_usable}

    def _beside(self, values: str, *roles: str) -> str | None:
        """A module's tensors follow a dot, and those of a stack of experts an underscore."""
        stem = _VALUES_ENDING.sub("", values, count=1)
        names = (f"{stem}{x}{role}" for role in roles for x in (".weight_", "_weight_", ".", "_"))
        return next((name for name in names if name in self.files), None)

    def _needed(self, values: str, *roles: str) -> str:
        if (name := self._beside(values, *roles)) is None:
            usual = f"{_VALUES_ENDING.sub('', values, count=1)}.weight_{roles[-1]}"
            raise self.files.error(usual, f"is missing; {values} needs it")
        return name

    def _stored(self, name: str) -> Stored:
        dtype, is_weight = self.files.describe(name)[0], name.endswith(".weight")
        if name.endswith("_packed") and (plain := name.removesuffix("_packed")) in self.files:
            raise self.files.error(name, f"is there beside {plain}; expected one")
        has_codes = dtype in ("U8", "F4") and (is_weight or self._beside(name, "scale"))
        if has_codes or name.endswith(".weight_packed"):
            stored = self._nvfp4(name)
        elif dtype == "F8_E4M3" and is_weight:
            stored = self._fp8(name)
        elif dtype.startswith("F8") or (is_weight and dtype not in FLOATS):
            raise self.files.error(name, f"is {dtype}, in a format that is not supported")
        else:
            return Stored(name)
        return stored._replace(input_scale=self._beside(name, *_INPUT_SCALES))

    def _nvfp4(self, values: str) -> Stored:
        files = self.files
        dtype, shape = files.describe(values)
        if dtype != "U8" or len(shape) not in (2, 3):
            raise files.error(values, f"is {dtype} {shape}; expected NVFP4 codes, U8 [N, K/2]")
        if len(shape) == 2 and 2 * shape[1] % BLOCK:
            raise files.error(values, f"has K = {2 * shape[1]}; expected a multiple of {BLOCK}")
        scales = self._needed(values, "scale")
        self._check_block_scales(scales, shape)
        global_scale = self._needed(values, "global_scale" if "_packed" in values else "scale_2")
        dtype, own = files.describe(global_scale)
        if dtype not in FLOATS or math.prod(own) not in (1, *shape[:-2]):
            each = ", or one for each expert" * (len(shape) == 3)
            raise files.error(global_scale, f"is {dtype} {own}; expected one float{each}")
        if global_scale.endswith("_2") and not self.has_label:
            raise files.error(
                values,
                f"has ModelOpt's names, but neither {MODELOPT_CONFIG} nor {CONFIG} says that "
                "ModelOpt wrote it. ComfyUI's dialect looks the same, and is not supported",
            )
        return Stored(values, scales, global_scale)

    def _check_block_scales(self, name: str, codes: list[int]) -> None:
        *stack, rows, half = codes
        found = self.files.describe(name)
        forms: list[Any] = [[*stack, rows, 2 * half / BLOCK]]
        blocked = list(padded_shapes(rows, 2 * half // BLOCK, stack)[-1])
        if self.layout.has_blocked_scales:
            forms = [blocked]
        elif stack:  # ModelOpt's stacks are [E, K/2, N]
            forms.append([*stack, 2 * rows / BLOCK, half])
        if self.layout.may_be_swizzled and found[1] == blocked:
            raise self.files.error(
                name,
                "may be swizzled: its shape fits, and the file's metadata is that of ModelOpt's "
                f'export for diffusion models, which does not say. Add "{SCALE_LAYOUT}": "linear" '
                f'or "swizzled" to the quantization_config in {CONFIG}',
            )
        if found[0] != "F8_E4M3" or found[1] not in forms:
            hint = "MXFP4" if found[0] in ("U8", "F8_E8M0") else "ComfyUI's blocked layout"
            raise self.files.error(
                name,
                "is {} {}; expected F8_E4M3 {}. ".format(*found, [int(x) for x in forms[0]])
                + f"Other forms, such as {hint}, are not supported",
            )

    def _fp8(self, values: str) -> Stored:
        scales = self._needed(values, "scale_inv", "scale")  # whatever its name, it multiplies
        if (dtype := self.files.describe(scales)[0]) not in (*FLOATS, "F8_E8M0", "U8"):
            raise self.files.error(scales, f"is {dtype}; expected floats, or powers of two")
        if len(shape := self.files.describe(values)[1]) != 2:
            raise self.files.error(values, f"has shape {shape}; expected [N, K]")
        return Stored(values, scales)
