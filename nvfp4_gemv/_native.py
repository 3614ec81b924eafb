"""Loads the compiled extension and the CPU library, where there are any."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

# The folder of a module from tests/emulation, which runs another GPU's code on Hopper.
EMULATED = os.environ.get("NVFP4_GEMV_EMULATED")
# The libraries hold operators, and are no Python modules, so one build serves every Python.
CUDA_LIBRARY = Path(EMULATED or Path(__file__).parent, "_C.so")
ops = torch.ops.nvfp4_gemv


def _load(library: Path) -> bool:
    if exists := library.is_file():
        torch.ops.load_library(str(library))
    return exists


ARCHITECTURES: tuple[str, ...] = ()
CUDA_VERSION: tuple[int, int] | None = None
if _load(CUDA_LIBRARY):
    ARCHITECTURES = tuple(ops.architectures().split("+"))
    CUDA_VERSION = divmod(ops.cuda_version() // 10, 100)
elif EMULATED:
    raise ImportError(f"NVFP4_GEMV_EMULATED is {EMULATED}, which holds no module")

# Those that this CPU has, the fastest first. There are none if the build had no C++ compiler.
INSTRUCTION_SETS: tuple[str, ...] = ()
if _load(Path(__file__).with_name("_cpu.so")):
    INSTRUCTION_SETS = tuple(ops.cpu_instruction_sets().split())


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
        return Gpu(*ops.describe_device(index))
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
    previous = ops.swap_capture_mode(2)  # cudaStreamCaptureModeRelaxed
    try:
        yield
    finally:
        ops.swap_capture_mode(previous)


def set_launch_overlap(enabled: bool) -> bool:
    """Whether a kernel may start, and prefetch, while the one before it in the stream finishes.

    It is on by default, never changes a result, and applies to the whole process. Returns the
    previous setting.

    Example:
        >>> import nvfp4_gemv as nv
        >>> previous = nv.set_launch_overlap(False)  # as for timing each kernel alone
        >>> nv.set_launch_overlap(previous)
        False
    """
    if not ARCHITECTURES:
        return False
    # A compiler would take the operator for a pure function, and drop the call.
    return bool(torch.compiler.disable(ops.swap_launch_overlap)(bool(enabled)))
