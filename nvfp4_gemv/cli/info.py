"""Show the build, the GPUs and the kernels that each can run."""

from __future__ import annotations

import argparse
import platform

import torch

from .. import _native
from .._version import VERSION
from ..backends.target import target_of
from ..core.problems import OPERATIONS
from ..dispatch import kernels


def configure(parser: argparse.ArgumentParser) -> None:
    """There are no options."""


def describe_build() -> str:
    versions = (
        f"nvfp4_gemv {VERSION}, torch {torch.__version__}, Python {platform.python_version()}"
    )
    if _native.CUDA_VERSION is None:
        return f"{versions}\nbuilt with no CUDA kernels: only CPU tensors work"
    targets = ", ".join(f"sm_{arch}" for arch in _native.ARCHITECTURES)
    return "{}\nbuilt with CUDA {}.{} for {}".format(versions, *_native.CUDA_VERSION, targets)


def describe_device(device: torch.device) -> str:
    if device.type == "cpu":
        return f"CPU ({platform.machine()}, {torch.get_num_threads()} threads)"
    target = target_of(device)
    emulating = "emulating " if _native.EMULATED else ""
    return f"{torch.cuda.get_device_name(device)} ({emulating}{target}, {target.sm_count} SMs)"


def parse_device(text: str) -> torch.device:
    try:
        return torch.device(text)
    except RuntimeError:
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda or cuda:N") from None


def run(args: argparse.Namespace) -> int:
    print(describe_build())
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in (*gpus, torch.device("cpu")):
        print(f"{device}: {describe_device(device)}")
        try:
            for op in OPERATIONS:
                print(f"  {op}: {', '.join(kernels(op, device))}")
        except ValueError as error:
            print(f"  unusable: {error}")
    if not gpus:
        print("torch sees no GPU")
    return 0
