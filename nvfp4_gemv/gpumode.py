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
    """The `nvfp4_gemv` task: `data` is (a, b, sfa, sfb, sfa_6d, sfb_6d, c). Fills and returns c.

    Example:
        >>> import torch, nvfp4_gemv as nv
        >>> codes = torch.full((128, 32, 1), 0x22, dtype=torch.uint8)  # 128 rows of 64 ones
        >>> sf = torch.ones(128, 4, 1).to(torch.float8_e4m3fn)
        >>> sf_6d = nv.to_blocked(sf).view(1, 1, 1, 32, 4, 4).permute(3, 4, 1, 5, 2, 0)
        >>> c = torch.empty(128, 1, 1, dtype=torch.float16)
        >>> nv.gpumode.gemv((codes, codes, sf, sf, sf_6d, sf_6d, c)).unique().item()
        64.0
    """
    return product.gemv(*_operands(data), scale_layout="blocked")


def gemm(data: Sequence[torch.Tensor]) -> torch.Tensor:
    """The `nvfp4_gemm` task, whose `data` is as `gemv`'s.

    Example:
        >>> import torch, nvfp4_gemv as nv
        >>> codes = torch.full((128, 32, 1), 0x22, dtype=torch.uint8)  # 128 rows of 64 ones
        >>> sf = torch.ones(128, 4, 1).to(torch.float8_e4m3fn)
        >>> sf_6d = nv.to_blocked(sf).view(1, 1, 1, 32, 4, 4).permute(3, 4, 1, 5, 2, 0)
        >>> c = torch.empty(128, 128, 1, dtype=torch.float16)
        >>> nv.gpumode.gemm((codes, codes, sf, sf, sf_6d, sf_6d, c)).unique().item()
        64.0
    """
    return product.gemm(*_operands(data), scale_layout="blocked")


def group_gemm(data: Sequence[Sequence[Any]]) -> list[torch.Tensor]:
    """The `nvfp4_group_gemm` task. Fills and returns the list of c.

    `data` is ([(a, b, c)], [(sfa, sfb)], [(sfa_6d, sfb_6d)], [(m, n, k, l)]).

    Example:
        >>> import torch, nvfp4_gemv as nv
        >>> codes = torch.full((128, 32, 1), 0x22, dtype=torch.uint8)  # 128 rows of 64 ones
        >>> sf = torch.ones(128, 4, 1).to(torch.float8_e4m3fn)
        >>> sf_6d = nv.to_blocked(sf).view(1, 1, 1, 32, 4, 4).permute(3, 4, 1, 5, 2, 0)
        >>> c = torch.empty(128, 128, 1, dtype=torch.float16)
        >>> data = [(codes, codes, c)], [(sf, sf)], [(sf_6d, sf_6d)], [(128, 128, 64, 1)]
        >>> [y.unique().item() for y in nv.gpumode.group_gemm(data)]
        [64.0]
    """
    if len(data) != 4:
        raise ValueError(
            f"data has {len(data)} items; expected operands, scales, 6-D scales and sizes"
        )
    a, b, c = ([group[i] for group in data[0]] for i in range(3))
    sfa, sfb = ([group[i] for group in data[2]] for i in range(2))
    return grouped_gemm.grouped_gemm(a, b, sfa, sfb, c, scale_layout="blocked")
