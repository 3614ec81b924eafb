"""Chooses each block's scale by its squared error.

csrc/sm80/convert/quantize.cu and csrc/cpu/quantize_loop.h do the same float32 operations in the
same order: change all three.
"""

from __future__ import annotations

import torch

from .formats import BLOCK, CHUNK_VALUES, E2M1_MAX

# Where a fitted global scale puts the largest block's scale: six bytes below the top.
SEARCH_TOP_SCALE = 256.0
# The search passes over its values many times, so they should stay in the cache.
SEARCH_CHUNK_VALUES = CHUNK_VALUES // 16
# Added to the nearest scale's byte. Of equal errors, the nearest scale wins, and then the first.
_OFFSETS = (-2, -1, 1, 2, 3, 4, 5, 6)
_EXPONENT_BITS = 0x7F800000


def _squared_errors(magnitudes: torch.Tensor, scale_bytes: torch.Tensor) -> torch.Tensor:
    """`magnitudes` is [16, blocks], in units of the global scale."""
    scales = scale_bytes.view(torch.float8_e4m3fn).float()
    y = (magnitudes * scales.reciprocal()).clamp_(max=E2M1_MAX)
    # A sum with this keeps as many of y's bits as e2m1 does, and rounds ties to even.
    shift = (y.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp_(min=1).mul_(2.0**22)
    errors = y.add_(shift).sub_(shift).mul_(scales).sub_(magnitudes)
    errors.mul_(errors)
    while (half := len(errors) // 2) > 0:  # the order of torch's own sum depends on the device
        errors = errors[:half].add_(errors[half:])
    return errors[0]


def best_scales(blocks: torch.Tensor, factors: torch.Tensor, nearest: torch.Tensor) -> torch.Tensor:
    """Scale bytes like `nearest`, for blocks [rows, K/16, 16] and global scales [rows, 1]."""
    magnitudes = (blocks / factors.unsqueeze(-1)).abs_().reshape(-1, BLOCK).T.contiguous()
    best = start = nearest.flatten()
    least = _squared_errors(magnitudes, start)
    for offset in _OFFSETS:
        candidate = (start.int() + offset).clamp_(0x01, 0x7E).to(torch.uint8)
        errors = _squared_errors(magnitudes, candidate)
        better = errors < least  # never for a block with a NaN or an infinity
        best, least = torch.where(better, candidate, best), torch.where(better, errors, least)
    return best.view(nearest.shape)
