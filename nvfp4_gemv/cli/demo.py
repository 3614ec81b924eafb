"""Quantise a matrix and a vector, multiply them, and show the error and the speed."""

from __future__ import annotations

import argparse
import functools

import torch

from .. import _native
from ..bench import timing
from ..dispatch import kernels
from ..ops.product import gemv, kernel_for
from ..ops.quantize import quantize
from ..testing.reference import Operands
from .info import describe_device


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", type=_positive, default=7168, help="rows (default: %(default)s)")
    parser.add_argument("-k", type=_positive, default=4096, help="columns (default: %(default)s)")


def _best_device() -> torch.device:
    if torch.cuda.is_available():
        try:
            kernels("gemv", "cuda")
        except ValueError as error:
            print(f"Using the CPU, since {error}.")
        else:
            return torch.device("cuda")
    return torch.device("cpu")


def _microseconds(operands: Operands, alpha: torch.Tensor, size: int) -> float:
    if operands.a.is_cpu:
        call = functools.partial(gemv, *operands, alpha=alpha)
        return timing.host_time(call, lambda: None, calls=1, rounds=5)
    copies = [[tensor.clone() for tensor in operands] for _ in range(timing.copies_for(size))]
    return timing.graph_time([functools.partial(gemv, *copy, alpha=alpha) for copy in copies])


def run(args: argparse.Namespace) -> int:
    device = _best_device()
    generator = torch.Generator(device).manual_seed(0)
    matrix = torch.randn(args.m, args.k, device=device, generator=generator)
    vector = torch.randn(1, args.k, device=device, generator=generator)
    a, b = quantize(matrix), quantize(vector)
    alpha = a.scale_or_one() * b.scale_or_one()
    operands = Operands(*(x.unsqueeze(-1) for x in (a.data, b.data, a.scales, b.scales)))
    result = gemv(*operands, alpha=alpha)

    expected = operands.expected(float(alpha))
    error = expected.error(result)
    size = a.data.nbytes + a.scales.nbytes

    def distance(reference: torch.Tensor) -> float:
        return float((result.flatten() - reference.flatten()).norm() / reference.norm())

    print(f"device   {describe_device(device)}")
    print(f"problem  [{args.m}, {args.k}] x [{args.k}], {size / 1e6:.1f} MB in NVFP4")
    print(f"kernel   {kernel_for(*operands)}")
    print(f"error    {distance(expected.values):.1e} against float64 ({error:.2f} of the bound)")
    print(f"         {distance(matrix @ vector[0]):.1e} against the values before quantising")
    if _native.EMULATED:
        print("speed    not timed in emulation")
    else:
        time = _microseconds(operands, alpha, size)
        print(f"speed    {time:,.1f} µs, {size / time / 1e3:,.2f} GB/s")
    return 0 if error <= 1 else 1
