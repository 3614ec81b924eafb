"""What turns a product's sums into its output."""

from __future__ import annotations

from typing import NamedTuple

import torch

from .layouts import batch_first


def silu_mul(values: torch.Tensor) -> torch.Tensor:
    """Gating, of columns that alternate between a gate and its value."""
    return torch.nn.functional.silu(values[..., 0::2].float()) * values[..., 1::2]


def _part(values: torch.Tensor, batches: slice, rows: slice) -> torch.Tensor:
    """Some of [rows], [rows, 1] or [rows, 1, batches], as [batches, rows]. A size of 1 stays."""
    table = values.detach().float().view(*values.shape, *(1,) * (3 - values.dim()))[:, 0].T
    whole = slice(None)
    return table[batches if len(table) > 1 else whole, rows if table.shape[1] > 1 else whole]


class Epilogue(NamedTuple):
    """out = alpha * row_scales * token_scales * sums + bias + beta * out, and then any gating.

    It is worked out in float32, and rounded once, to the dtype of `out`. Rows are the weight's.
    csrc/params.h has the same value for kernels, and the operator takes these fields in order.
    """

    out: torch.Tensor
    alpha: float = 1.0
    row_scales: torch.Tensor | None = None  # one, or one for each row
    token_scales: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    beta: float = 0.0
    gated: bool = False

    def store(self, sums: torch.Tensor, batches: slice, tokens: slice, rows: slice) -> None:
        """In plain torch, for a part [batches, tokens, rows] of the sums, which it overwrites."""
        out = batch_first(self.out.detach())[batches, tokens]
        if self.token_scales is not None:
            sums *= _part(self.token_scales, batches, tokens)[:, :, None]
        if self.row_scales is not None:
            sums *= _part(self.row_scales, batches, rows)[:, None]
        sums *= self.alpha
        if self.bias is not None:
            sums += _part(self.bias, batches, rows)[:, None]
        if self.beta != 0:
            sums += self.beta * out[..., rows].float()
        if self.gated:
            out[..., rows.start // 2 : rows.stop // 2] = silu_mul(sums)
        else:
            out[..., rows] = sums
