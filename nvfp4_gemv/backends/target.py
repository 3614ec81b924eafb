"""What a device can run."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass

import torch

from .. import _native


@dataclass(frozen=True)
class Target:
    """A device, and the build that is to run on it. The CPU has no capability."""

    capability: tuple[int, int] | None = None
    sm_count: int = 0
    shared_bytes: int = 0  # the most that a CTA may have
    memory_rate: float = 0  # at its peak, in bytes a microsecond
    tma: bool = False
    clusters: bool = False
    wgmma: bool = False
    fp8_tensor_cores: bool = False
    fp4_tensor_cores: bool = False  # and with them, instructions that convert e2m1
    cluster_capacity: tuple[int, ...] = ()  # how many clusters of 1 to 8 SMs fit, where it is known
    architectures: tuple[str, ...] = _native.ARCHITECTURES

    @staticmethod
    def of_gpu(gpu: _native.Gpu) -> Target:
        capability = (gpu.major, gpu.minor)
        arch = _native.ARCH_BY_MAJOR.get(gpu.major)
        features = dict.fromkeys(_native.TARGETS[arch]["features"] if arch else (), True)
        features["fp8_tensor_cores"] = capability >= (8, 9)
        return Target(capability, gpu.sm_count, gpu.shared_bytes, gpu.memory_rate, **features)  # type: ignore[arg-type]

    @property
    def is_gpu(self) -> bool:
        return self.capability is not None

    @property
    def arch(self) -> str | None:
        """The build target whose code runs here."""
        return _native.ARCH_BY_MAJOR.get(self.capability[0]) if self.capability else None

    def clusters_of(self, size: int) -> int:
        """How many run at once, with an SM for each CTA."""
        return self.cluster_capacity[size - 1] if self.cluster_capacity else self.sm_count // size

    def runs_folder(self, folder: str) -> bool:
        """Whether that folder of csrc is compiled for this device."""
        return self.arch is not None and folder in _native.TARGETS[self.arch]["folders"]

    def __str__(self) -> str:
        if self.capability is None:
            return "the CPU"
        return "compute capability {}.{}".format(*self.capability)

    def require_built(self) -> None:
        if self.is_gpu and self.arch is None:
            known = f"{min(_native.ARCH_BY_MAJOR)}.0 to {max(_native.ARCH_BY_MAJOR)}.x"
            raise ValueError(f"the device has {self}; expected {known}, or CPU tensors")
        if self.is_gpu and self.arch not in self.architectures:
            built = ", ".join(f"sm_{name}" for name in self.architectures) or "the CPU only"
            raise ValueError(
                f"the device has {self}, but nvfp4_gemv was built for {built}; "
                f"reinstall it with nvcc on PATH and NVFP4_GEMV_ARCHS={self.arch}"
            )


CPU = Target()


def target_of(device: torch.device) -> Target:
    if device.type == "cpu":
        return CPU
    if device.type != "cuda":
        raise ValueError(f"the device is {device}; expected a CUDA device or the CPU")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"the device is {device}; torch sees {torch.cuda.device_count()} GPUs")
    return _gpu_target(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _gpu_target(index: int) -> Target:
    target = Target.of_gpu(_native.describe_gpu(index))
    if not target.wgmma or target.arch not in target.architectures:
        return target
    capacity = tuple(_native.ops.cluster_capacity(index, size) for size in range(1, 9))
    return dataclasses.replace(target, cluster_capacity=capacity)
