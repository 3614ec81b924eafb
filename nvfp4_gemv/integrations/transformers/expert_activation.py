"""Finds which of `moe`'s activations some experts have, by running their own on chosen numbers.

Names prove nothing: `limit` clamps the gate in one architecture, and its SiLU in the next.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch

from ...core.swiglu import SwiGLU, flattened, gate_that_gives, nonlinearity

_Gating = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
_SMALL, _HUGE = 2.0**-8, 2.0**60  # within any limit, and past any


def moe_activation(experts: Any, has_gate: bool, width: int) -> str | SwiGLU | None:
    """One that agrees with theirs from 2^-10 to past float16's range, or None."""
    if any(True for _ in experts.buffers()):  # their values may change, or not be loaded yet
        return None
    sizes = torch.logspace(-10, 17, 82, base=2, dtype=torch.float64, device="cpu")
    sizes = torch.cat([sizes, -sizes])
    pairs = torch.cartesian_prod(sizes, sizes)

    def agrees(activation: str | SwiGLU, theirs: torch.Tensor) -> bool:
        ours = nonlinearity(*flattened(activation)).apply(pairs)
        return torch.allclose(ours.flatten(), theirs, rtol=1e-5, atol=1e-9)

    # Their code may refuse these numbers, or give some that no SwiGLU would.
    with suppress(Exception):
        if not has_gate:
            theirs = experts.act_fn(_in_rows(pairs.flatten(), width)).flatten()[: pairs.numel()]
            return "relu2" if agrees("relu2", theirs) else None
        gating = functools.partial(_apply_gate, experts, width)
        theirs = gating(*pairs.T)
        named = next((x for x in ("silu", "gelu_tanh") if agrees(x, theirs)), None)
        return named or next((x for x in _fitted_swiglus(gating) if agrees(x, theirs)), None)
    return None


def _in_rows(values: torch.Tensor, width: int) -> torch.Tensor:
    """A copy, with zeros to fill the last row."""
    return torch.nn.functional.pad(values, (0, -len(values) % width)).view(-1, width)


def _apply_gate(experts: Any, width: int, gate: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    rows = torch.stack([_in_rows(x, width) for x in (gate, value)], 1)
    if not hasattr(experts, "_apply_gate"):
        return (experts.act_fn(gate) * value).double()  # type: ignore[no-any-return]
    rows = rows if experts.is_concatenated else rows.mT
    result: torch.Tensor = experts._apply_gate(rows.flatten(1))
    return result.double().flatten()[: len(gate)]


def _fitted_swiglus(gating: _Gating) -> Iterator[SwiGLU]:
    """What the function would be in each mode, if it is a SwiGLU. Round numbers come first."""

    def at(gate: float, value: float) -> float:
        return float(gating(*torch.tensor([[gate], [value]], dtype=torch.float64, device="cpu")))

    def odd_part(gate: float, value: float) -> float:
        """Without the offset."""
        return (at(gate, value) - at(gate, -value)) / 2

    def of_gate(gate: float) -> float:
        return odd_part(gate, _SMALL**2) / _SMALL**2

    # sigmoid(x) / sigmoid(-x) is exp(x).
    alpha = math.log(-of_gate(_SMALL) / of_gate(-_SMALL)) / _SMALL
    offset, value_limit = at(1, 0) / of_gate(1), odd_part(1, _HUGE) / of_gate(1)
    ceiling = of_gate(_HUGE)
    gate_limits: dict[Any, float] = {
        "before": gate_that_gives(ceiling, alpha),
        "after": ceiling,
        "tanh": ceiling,
    }
    for digits in (4, 7):
        for mode, gate_limit in gate_limits.items():
            fitted = [float(f"{x:.{digits}g}") for x in (gate_limit, value_limit, alpha, offset)]
            limits = (x if x < _HUGE / 2 else None for x in fitted[:2])
            yield SwiGLU(*limits, mode=mode, alpha=fitted[2], offset=fitted[3])
