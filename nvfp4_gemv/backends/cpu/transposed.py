"""Experts' weights transposed, in plain torch."""

from __future__ import annotations

import torch

from ...core.formats import CHUNK_VALUES
from ...core.operands import Matrix
from .in_torch import _dequantized_part, _exact_matmul_dtype, _parts


def transposed_experts(
    x: torch.Tensor,
    weight: Matrix,
    row_scales: torch.Tensor,
    offsets: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """[T, N] times each expert's [N, K], whose `row_scales` are [E, N, 1]."""
    info, dtype = weight.info, _exact_matmul_dtype()
    step = max(1, CHUNK_VALUES // max(info.rows, info.k))
    begin = 0
    for expert, end in enumerate(offsets.clamp(max=len(x)).tolist()):
        for first in range(begin, end, step):
            tokens = slice(first, min(first + step, end))
            sums = torch.zeros_like(out[tokens], dtype=dtype)
            for _, rows in _parts(info._replace(batches=1), info.k):
                values = _dequantized_part(weight, slice(expert, expert + 1), rows)[0]
                values *= row_scales[expert, rows]
                sums.addmm_(x[tokens, rows].to(dtype), values.to(dtype))
            out[tokens] = sums
        begin = max(begin, end)
    out[begin:] = 0
