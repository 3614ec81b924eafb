"""The modules that stored pickles name, where the code is now elsewhere."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from typing import Any

from .core import tensor

# Of nvfp4_gemv.models, in whole models of format version 1.
_IN_TRANSFORMERS = {
    "experts": ("NVFP4Experts",),
    "fusion": ("GatedMLP", "Joined", "Part", "_start_sharing", "_stop_sharing"),
    "parallel": ("_Gather", "_sum_over_ranks"),
    "save": ("_refuse_save_pretrained",),
}


def _add_module(old: str, new: str = "", names: tuple[str, ...] = ()) -> None:
    """It imports the new one only when asked for a name, since transformers is optional."""

    def find(name: str) -> Any:
        if name not in names:
            raise AttributeError(f"module {old!r} has no attribute {name!r}")
        return getattr(importlib.import_module(new), name)

    sys.modules[old] = importlib.util.module_from_spec(ModuleSpec(old, None, is_package=True))
    vars(sys.modules[old])["__getattr__"] = find


def register() -> None:
    _add_module("nvfp4_gemv.models")
    for part, names in _IN_TRANSFORMERS.items():
        _add_module(
            f"nvfp4_gemv.models.{part}", f"{__package__}.integrations.transformers.{part}", names
        )
    # `torch.load(weights_only=True)` compares the name in a file with the allowed class's own.
    tensor.NVFP4Tensor.__module__ = "nvfp4_gemv.tensor"
    sys.modules["nvfp4_gemv.tensor"] = tensor
    vars(sys.modules["nvfp4_gemv"])["tensor"] = tensor
