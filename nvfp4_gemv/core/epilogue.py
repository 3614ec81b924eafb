"""What turns a product's sums into its output."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from .layouts import batch_first


class Activation(IntEnum):
    """As in csrc/params.h. All but squared ReLU are a gate's."""

    SILU = 0
    GELU_TANH = 1
    SQUARED_RELU = 2
    SOFT_CAPPED = 3  # SiLU, but a clamp is `limit * tanh(x / limit)`, which the sigmoid never sees


def silu_mul(values: torch.Tensor) -> torch.Tensor:
    """Gating, of columns that alternate between a gate and its value."""
    return torch.nn.functional.silu(values[..., 0::2].float()) * values[..., 1::2]


def _soft_capped(values: torch.Tensor, limit: float) -> torch.Tensor:
    return values if limit == math.inf else limit * (values / limit).tanh()


class Nonlinearity(NamedTuple):
    """The last fields of an `Epilogue`. A gate gives `gate * sigmoid(slope * gate) * value`."""

    gated: bool = False
    activation: int = Activation.SILU
    clamp: float = math.inf  # a value's greatest magnitude
    gate_clamp: float = math.inf  # a gate's greatest value
    slope: float = 1.0  # GELU has its own
    offset: float = 0.0  # added to a value, after its clamp

    def apply(self, sums: torch.Tensor) -> torch.Tensor:
        """In plain torch. With a gate, columns alternate between a gate and its value."""
        if self.activation == Activation.SQUARED_RELU:
            return sums.relu().square()
        if not self.gated:
            return sums
        gate, value = sums[..., 0::2], sums[..., 1::2]
        if self.activation == Activation.SOFT_CAPPED:
            factor, value = _soft_capped(gate, self.gate_clamp), _soft_capped(value, self.clamp)
        else:
            factor = gate = gate.clamp(max=self.gate_clamp)
            value = value.clamp(-self.clamp, self.clamp)
        slope: torch.Tensor | float = self.slope
        if self.activation == Activation.GELU_TANH:  # as a sigmoid: 1 + tanh cancels below zero
            slope = 1.5957691216 + 0.0713548163 * gate * gate
        return factor * (slope * gate).sigmoid() * (value + self.offset)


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
    # The rest are a Nonlinearity's.
    gated: bool = False
    activation: int = Activation.SILU
    clamp: float = math.inf
    gate_clamp: float = math.inf
    slope: float = 1.0
    offset: float = 0.0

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
        factors = sums.new_ones(())  # a huge and a tiny one must meet before the sums do
        if self.token_scales is not None:
            factors = factors * _by_batch(self.token_scales, batches)[:, :, None]
        if self.row_scales is not None:
            factors = factors * _by_batch(self.row_scales, batches)[:, None]
        sums *= factors
        sums *= self.alpha
        if self.bias is not None:
            sums += _by_batch(self.bias, batches)[:, None]
        if self.beta != 0:
            sums += self.beta * out.float()
        out.copy_(Nonlinearity(*self[6:]).apply(sums))


_FURTHER_DEFAULTS = tuple(Epilogue._field_defaults.values())[2:]
