"""Each function is the `custom_kernel` of one of GPU MODE's NVFP4 tasks."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .ops.gemv import gemv as _gemv


def gemv(data: Sequence[torch.Tensor]) -> torch.Tensor:
    """The `nvfp4_gemv` task: `data` is (a, b, sfa, sfb, sfa_6d, sfb_6d, c). Fills and returns c."""
    if len(data) != 7:
        raise ValueError(
            f"data has {len(data)} items; expected (a, b, sfa, sfb, sfa_6d, sfb_6d, c)"
        )
    # Only the blocked scales are sure to be on the operands' device.
    a, b, _, _, sfa, sfb, c = data
    return _gemv(a, b, sfa, sfb, c)
