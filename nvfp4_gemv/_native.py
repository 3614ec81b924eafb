"""Loads the compiled extension, where there is one."""

from __future__ import annotations

import importlib
import importlib.util

import torch  # the extension links libtorch, so this comes first

_NAME = "nvfp4_gemv._C"
_module = importlib.import_module(_NAME) if importlib.util.find_spec(_NAME) else None

ARCHITECTURES: tuple[str, ...] = tuple(_module.architectures.split("+")) if _module else ()
CUDA_VERSION: tuple[int, int] | None = (
    (_module.cuda_version // 1000, _module.cuda_version % 1000 // 10) if _module else None
)
ops = torch.ops.nvfp4_gemv


def set_launch_overlap(enabled: bool) -> bool:
    """Whether a kernel may start, and prefetch, while the one before it in the stream finishes.

    It is on by default, never changes a result, and applies to the whole process. Returns the
    previous setting.
    """
    return bool(_module.set_launch_overlap(bool(enabled))) if _module else False
