"""Random weights in FP8, and their products in float64."""

from __future__ import annotations

import math

import torch

from ..core.formats import ceil_div
from .reference import Expected, _tables, random_values

Weight = tuple[torch.Tensor, torch.Tensor, tuple[int, int]]  # codes, scales and the block


def random_fp8_weight(
    n: int,
    k: int,
    block: tuple[int, int],
    device: torch.device | str,
    scale_dtype: torch.dtype = torch.float32,
    seed: int = 0,
) -> Weight:
    """Every finite code, under scales that keep products near 1."""
    generator = torch.Generator(device).manual_seed(seed)
    codes = torch.randint(0xFE, (n, k), dtype=torch.uint8, device=device, generator=generator)
    codes += codes >= 0x7F
    shape = ceil_div(n, block[0]), ceil_div(k, block[1])
    scales = random_values(shape, torch.float32, device, seed).exp2() / (100 * math.sqrt(k + 1))
    return codes.view(torch.float8_e4m3fn), scales.to(scale_dtype), block


def exact_fp8_values(
    codes: torch.Tensor, scales: torch.Tensor, block: tuple[int, int]
) -> torch.Tensor:
    bits, (n, k) = codes.view(torch.uint8).int(), codes.shape
    values = _tables(codes.device)[1][bits & 0x7F] * (1 - 2 * (bits >> 7))
    rows, columns = (torch.arange(x, device=codes.device) for x in (n, k))
    return values * scales.double()[rows // block[0]][:, columns // block[1]]


def exact_dense(
    x: torch.Tensor, values: torch.Tensor, bias: torch.Tensor | None = None
) -> Expected:
    x, values = x.detach().double(), values.double()
    expected = Expected(x @ values.T, x.abs() @ values.abs().T)
    return expected if bias is None else expected.plus(bias.detach().double())
