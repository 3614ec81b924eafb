"""The `custom_kernel` of GPU MODE's tasks `nvfp4_gemv`, `nvfp4_gemm` and `nvfp4_group_gemm`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .ops import grouped_gemm, product


def _operands(
    data: Sequence[torch.Tensor],
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    if len(data) != 7:
        raise ValueError(
            f"data has {len(data)} items; expected (a, b, sfa, sfb, sfa_6d, sfb_6d, c)"
        )
    # Only the blocked scales are sure to be on the operands' device.
    a, b, _, _, sfa, sfb, c = data
    return a, b, sfa, sfb, c


def gemv(data: Sequence[torch.Tensor]) -> torch.Tensor:
    """The `nvfp4_gemv` task: `data` is (a, b, sfa, sfb, sfa_6d, sfb_6d, c). Fills and returns c."""
    return product.gemv(*_operands(data), scale_layout="blocked")


def gemm(data: Sequence[torch.Tensor]) -> torch.Tensor:
    """The `nvfp4_gemm` task, whose `data` is as `gemv`'s."""
    return product.gemm(*_operands(data), scale_layout="blocked")


def group_gemm(data: Sequence[Sequence[Any]]) -> list[torch.Tensor]:
    """The `nvfp4_group_gemm` task. Fills and returns the list of c.

    `data` is ([(a, b, c)], [(sfa, sfb)], [(sfa_6d, sfb_6d)], [(m, n, k, l)]).
    """
    if len(data) != 4:
        raise ValueError(
            f"data has {len(data)} items; expected operands, scales, 6-D scales and sizes"
        )
    a, b, c = ([group[i] for group in data[0]] for i in range(3))
    sfa, sfb = ([group[i] for group in data[2]] for i in range(2))
    return grouped_gemm.grouped_gemm(a, b, sfa, sfb, c, scale_layout="blocked")
