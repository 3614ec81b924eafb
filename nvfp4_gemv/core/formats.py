"""The number formats, and their dequantising in plain torch."""

from __future__ import annotations

import functools

import torch

BLOCK = 16  # values that share one scale
E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_MAX = 6.0
E4M3_MAX = 448.0
E4M3_MIN = 2.0**-9

CODE_DTYPES = (torch.float4_e2m1fn_x2, torch.uint8)
SCALE_DTYPES = (torch.float8_e4m3fn, torch.uint8)
HALF_DTYPES = (torch.float16, torch.bfloat16)
FLOAT_DTYPES = (torch.float32, *HALF_DTYPES)

# How many values the torch paths hold in float32 at a time.
CHUNK_VALUES = 1 << 22


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Many torch operators refuse the FP4 and FP8 dtypes."""
    return tensor if tensor.dtype == torch.uint8 else tensor.view(torch.uint8)


@functools.cache
def _pair_table(device: torch.device) -> torch.Tensor:
    """Each byte's two float32 values, as one int64 so that a single look-up fetches both."""
    values = [*E2M1_MAGNITUDES, *(-magnitude for magnitude in E2M1_MAGNITUDES)]
    pairs = [(values[byte & 15], values[byte >> 4]) for byte in range(256)]
    return torch.tensor(pairs, dtype=torch.float32, device=device).view(torch.int64).flatten()


def dequantize_blocks(codes: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Codes [..., K/2] and linear scales [..., K/16] as exact float32 values [..., K]."""
    pairs = _pair_table(codes.device).index_select(0, as_bytes(codes).flatten().int())
    blocks = pairs.view(torch.float32).view(*scales.shape, BLOCK)
    blocks *= scales.view(torch.float8_e4m3fn).float().unsqueeze(-1)
    return blocks.flatten(-2)
