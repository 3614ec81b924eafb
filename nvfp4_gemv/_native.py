"""Loads the compiled extension, where there is one."""

from __future__ import annotations

import functools
import importlib
from importlib.machinery import PathFinder
from pathlib import Path

import torch  # the extension links libtorch, so this comes first

_NAME = "nvfp4_gemv._C"
# Only beside this file: an editable install elsewhere would offer its own binary.
_is_built = PathFinder.find_spec(_NAME, [str(Path(__file__).parent)]) is not None
_module = importlib.import_module(_NAME) if _is_built else None

ARCHITECTURES: tuple[str, ...] = tuple(_module.architectures.split("+")) if _module else ()
CUDA_VERSION: tuple[int, int] | None = (
    (_module.cuda_version // 1000, _module.cuda_version % 1000 // 10) if _module else None
)
ops = torch.ops.nvfp4_gemv


# Each target's code runs on every GPU of one major compute capability, and on no other.
ARCH_BY_MAJOR = {8: "80", 9: "90a", 10: "100f", 11: "110f", 12: "120f"}


@functools.cache
def _is_built_for(device: torch.device) -> bool:
    return ARCH_BY_MAJOR.get(torch.cuda.get_device_capability(device)[0]) in ARCHITECTURES


def has_kernels(tensor: torch.Tensor) -> bool:
    """Whether the extension has code for this tensor's device."""
    return tensor.is_cuda and _is_built_for(tensor.device)


def set_launch_overlap(enabled: bool) -> bool:
    """Whether a kernel may start, and prefetch, while the one before it in the stream finishes.

    It is on by default, never changes a result, and applies to the whole process. Returns the
    previous setting.
    """
    return bool(_module.set_launch_overlap(bool(enabled))) if _module else False
