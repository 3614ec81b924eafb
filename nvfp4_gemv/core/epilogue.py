"""What turns a product's sums into its output."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from .layouts import batch_first


class Activation(IntEnum):
    """As in csrc/params.h. The first two are a gate's, and do nothing where there is none."""

    SILU = 0
    GELU_TANH = 1
    SQUARED_RELU = 2


def silu_mul(values: torch.Tensor) -> torch.Tensor:
    """Gating, of columns that alternate between a gate and its value."""
    return torch.nn.functional.silu(values[..., 0::2].float()) * values[..., 1::2]


def _gelu_mul(values: torch.Tensor) -> torch.Tensor:
    # As a sigmoid, since 1 + tanh cancels below zero.
    gate = values[..., 0::2]
    return gate * (gate * (1.5957691216 + 0.0713548163 * gate * gate)).sigmoid() * values[..., 1::2]


def _some(values: torch.Tensor | None, wanted: slice) -> torch.Tensor | None:
    return values if values is None or values.shape[:1] <= (1,) else values[wanted]


def _of_batch(values: torch.Tensor | None, batch: int) -> torch.Tensor | None:
    return values if values is None or values.dim() < 3 else values[..., batch % values.shape[2]]


def _by_batch(values: torch.Tensor, batches: slice) -> torch.Tensor:
    """[], [count], [count, 1] or [count, 1, batches] as [batches, count]. A size of 1 stays."""
    table = values.detach().float().view(*values.shape, *(1,) * (3 - values.dim()))[:, 0].T
    return table[batches] if len(table) > 1 else table


class Epilogue(NamedTuple):
    """out = alpha * row_scales * token_scales * sums + bias + beta * out, and then any activation.

    It is worked out in float32, and rounded once, to the dtype of `out`. Rows are the weight's.
    csrc/api/epilogue.h takes these fields in order.
    """

    out: torch.Tensor
    alpha: float = 1.0
    row_scales: torch.Tensor | None = None  # one, or one for each row; batches or experts last
    token_scales: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    beta: float = 0.0
    gated: bool = False
    activation: int = Activation.SILU
    clamp: float = math.inf  # before gating: a gate's greatest value, and a value's magnitude

    def only(self, *terms: str) -> list[Any]:
        """Those fields, for a kernel that has no others. Any other term is an error."""
        for name, default in self._field_defaults.items():
            value = getattr(self, name)
            if value is not default and name not in terms and (default is None or value != default):
                raise ValueError(f"this kernel cannot apply {name}")
        return [getattr(self, name) for name in terms]

    def as_product(self) -> tuple[torch.Tensor, torch.Tensor | None, float]:
        """As `only("out", "row_scales", "alpha")`, in a tenth of the time."""
        if self[3:] != _FURTHER_DEFAULTS:
            self.only("row_scales", "alpha")
        return self.out, self.row_scales, self.alpha

    def of_expert(self, expert: int, tokens: slice) -> Epilogue:
        """The epilogue of that expert's tokens alone."""
        return self._replace(
            out=self.out[tokens],
            row_scales=_of_batch(self.row_scales, expert),
            token_scales=_some(self.token_scales, tokens),
            bias=_of_batch(self.bias, expert),
        )

    def part(self, tokens: slice, rows: slice) -> Epilogue:
        """The epilogue of those sums alone."""
        return self._replace(
            out=self.out.detach()[tokens, rows.start >> self.gated : rows.stop >> self.gated],
            row_scales=_some(self.row_scales, rows),
            token_scales=_some(self.token_scales, tokens),
            bias=_some(self.bias, rows),
        )

    def store(self, sums: torch.Tensor, batches: slice) -> None:
        """In plain torch, for some batches' sums [batches, tokens, rows], which it overwrites."""
        out = batch_first(self.out)[batches]
        if self.token_scales is not None:
            sums *= _by_batch(self.token_scales, batches)[:, :, None]
        if self.row_scales is not None:
            sums *= _by_batch(self.row_scales, batches)[:, None]
        sums *= self.alpha
        if self.bias is not None:
            sums += _by_batch(self.bias, batches)[:, None]
        if self.beta != 0:
            sums += self.beta * out.float()
        if self.clamp < math.inf:
            sums[..., 0::2].clamp_(max=self.clamp)
            sums[..., 1::2].clamp_(-self.clamp, self.clamp)
        if self.activation == Activation.SQUARED_RELU:
            sums = sums.relu_().square_()
        elif self.gated:
            sums = _gelu_mul(sums) if self.activation == Activation.GELU_TANH else silu_mul(sums)
        out.copy_(sums)


_FURTHER_DEFAULTS = tuple(Epilogue._field_defaults.values())[2:]
