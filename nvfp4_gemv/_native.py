"""Loads the compiled extension and the CPU library, where there are any."""

from __future__ import annotations

import functools
import importlib.util
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

import torch  # the extension links libtorch, so this comes first

# The folder of a module from tests/emulation, which runs another GPU's code on Hopper.
EMULATED = os.environ.get("NVFP4_GEMV_EMULATED")


def _load() -> Any:
    # Only from that one folder: an editable install elsewhere would offer its own binary.
    spec = PathFinder.find_spec("nvfp4_gemv._C", [EMULATED or str(Path(__file__).parent)])
    if spec is None or spec.loader is None:
        if EMULATED:
            raise ImportError(f"NVFP4_GEMV_EMULATED is {EMULATED}, which holds no module")
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


_module = _load()

ARCHITECTURES: tuple[str, ...] = tuple(_module.architectures.split("+")) if _module else ()
CUDA_VERSION: tuple[int, int] | None = (
    (_module.cuda_version // 1000, _module.cuda_version % 1000 // 10) if _module else None
)
ops = torch.ops.nvfp4_gemv


def _load_cpu_library() -> tuple[str, ...]:
    spec = PathFinder.find_spec("nvfp4_gemv._cpu", [str(Path(__file__).parent)])
    if spec is None:
        return ()
    torch.ops.load_library(spec.origin)
    return tuple(ops.cpu_instruction_sets().split())


# Those that this CPU has, the fastest first. There are none if the build had no C++ compiler.
INSTRUCTION_SETS = _load_cpu_library()


# What can be built. Each target's code runs on one major compute capability, and on no other.
TARGETS: dict[str, dict[str, Any]] = json.loads(
    Path(__file__).with_name("targets.json").read_bytes()
)
ARCH_BY_MAJOR = {target["major"]: arch for arch, target in TARGETS.items()}


class Gpu(NamedTuple):
    major: int
    minor: int
    sm_count: int
    shared_bytes: int  # the most that a CTA may have
    memory_rate: float  # at its peak, in bytes a microsecond


def describe_gpu(index: int) -> Gpu:
    """The GPU as this module's launches see it."""
    if EMULATED:
        return Gpu(*_module.describe_device(index))
    gpu: Any = torch.cuda.get_device_properties(index)  # its stub lacks some fields
    transfers = 2e-3 * gpu.memory_clock_rate  # two a cycle, from kHz
    # A GPU that shares the host's memory may report no clock. This is a DGX Spark's rate.
    rate = transfers * gpu.memory_bus_width / 8 or 273e3
    return Gpu(
        gpu.major, gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_block_optin, rate
    )


def require_real_timings(command: str) -> None:
    if EMULATED:
        raise ValueError(
            f"{command} would time an emulation, which says nothing of the real GPU; "
            "unset NVFP4_GEMV_EMULATED"
        )


@functools.cache
def _is_built_for(device: torch.device) -> bool:
    return ARCH_BY_MAJOR.get(describe_gpu(device.index).major) in ARCHITECTURES


def has_kernels(tensor: torch.Tensor) -> bool:
    """Whether the extension has code for this tensor's device."""
    return tensor.is_cuda and _is_built_for(tensor.device)


def is_real(tensor: torch.Tensor) -> bool:
    # A backward pass is traced with stand-in tensors, while is_compiling() is false.
    return not torch.compiler.is_compiling() and type(tensor) is torch.Tensor


def launches_directly(tensor: torch.Tensor) -> bool:
    """`has_kernels`, outside an operator. A compiler traces torch's path there, and may fuse it."""
    return is_real(tensor) and has_kernels(tensor)


@contextmanager
def relaxed_capture() -> Iterator[None]:
    """Inside it, this thread may allocate device memory while a CUDA graph is being captured."""
    previous = _module.swap_capture_mode(2)  # cudaStreamCaptureModeRelaxed
    try:
        yield
    finally:
        _module.swap_capture_mode(previous)


def set_launch_overlap(enabled: bool) -> bool:
    """Whether a kernel may start, and prefetch, while the one before it in the stream finishes.

    It is on by default, never changes a result, and applies to the whole process. Returns the
    previous setting.
    """
    return bool(_module.set_launch_overlap(bool(enabled))) if _module else False
