"""The experts' activations as users name them, and the terms of the epilogue that compute them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch

from .epilogue import Activation, Nonlinearity

_LARGEST = torch.finfo(torch.float32).max
_MODES = ("before", "after", "tanh")
_BY_NAME = {
    "silu": Nonlinearity(True, Activation.SILU),
    "gelu_tanh": Nonlinearity(True, Activation.GELU_TANH),
    "relu2": Nonlinearity(False, Activation.SQUARED_RELU),
}


def _require_number(name: str, value: object) -> None:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")


def _checked_limit(name: str, limit: float | None) -> float:
    """Infinity where there is none."""
    if limit is None:
        return math.inf
    _require_number(name, limit)
    if not limit > 0:
        raise ValueError(f"{name} is {limit}; expected a positive number")
    return float(limit)


@dataclass(frozen=True)
class SwiGLU:
    """The activation `gate * sigmoid(alpha * gate) * (value + offset)`, with limits.

    Args:
        gate_limit: The gate's greatest value, or None.
        value_limit: The value's greatest magnitude, ahead of `offset`, or None.
        mode: "before" clamps the gate, and "after" clamps `gate * sigmoid(alpha * gate)`. "tanh"
            caps both gate and value at `limit * tanh(x / limit)`, and gives the sigmoid the gate
            as it was.
        alpha: Positive.
        offset: Finite.

    Example:
        >>> import torch, nvfp4_gemv as nv
        >>> x = torch.ones(1, 64, dtype=torch.bfloat16)
        >>> weight = nv.quantize(torch.ones(1, 2, 64))  # one expert, with a gate and a value
        >>> offsets = torch.tensor([1], dtype=torch.int32)
        >>> limited = nv.SwiGLU(7, 7, alpha=1.702, offset=1)  # as in gpt-oss
        >>> nv.grouped_linear(x, weight, offsets, activation=limited).item()  # 7 * (7 + 1)
        56.0
    """

    gate_limit: float | None = None
    value_limit: float | None = None
    _: KW_ONLY
    mode: Literal["before", "after", "tanh"] = "before"
    alpha: float = 1.0
    offset: float = 0.0

    def __post_init__(self) -> None:
        _checked_limit("gate_limit", self.gate_limit)
        _checked_limit("value_limit", self.value_limit)
        _require_number("alpha", self.alpha)
        _require_number("offset", self.offset)
        if self.mode not in _MODES:
            raise ValueError(f"mode is {self.mode!r}; expected one of {', '.join(_MODES)}")
        if not 0 < self.alpha <= _LARGEST:
            raise ValueError(f"alpha is {self.alpha}; expected a positive, finite number")
        if not -_LARGEST <= self.offset <= _LARGEST:
            raise ValueError(f"offset is {self.offset}; expected a finite number")


def flattened(
    activation: str | SwiGLU | None, clamp: float | None = None
) -> tuple[str | None, tuple[float, ...]]:
    """Checks the public arguments, and gives them as an operator takes them.

    That is a name or a SwiGLU's mode, and then nothing or both limits, alpha and the offset.
    """
    if isinstance(activation, SwiGLU):
        if clamp is not None:
            raise ValueError("clamp is given beside a SwiGLU; expected its limits alone")
        limits = (activation.gate_limit or math.inf, activation.value_limit or math.inf)
        return activation.mode, tuple(map(float, (*limits, activation.alpha, activation.offset)))
    if activation is not None and not (isinstance(activation, str) and activation in _BY_NAME):
        raise ValueError(
            f"activation is {activation!r}; expected one of {', '.join(_BY_NAME)}, or a SwiGLU"
        )
    if clamp is None:
        return activation, ()
    limit = _checked_limit("clamp", clamp)
    if not has_gate(activation):
        raise ValueError("clamp is given, and there is no gate; expected a gated activation")
    return activation, (limit, limit, 1.0, 0.0)


def has_gate(name: str | None) -> bool:
    return name not in (None, "relu2")


def gate_that_gives(limit: float, alpha: float) -> float:
    """Solves `gate * sigmoid(alpha * gate) = limit`. Each round divides the error by e or more."""
    gate = limit
    for _ in range(40):
        gate = limit * (1 + math.exp(-alpha * gate))
    return gate


def nonlinearity(name: str | None, terms: Sequence[float]) -> Nonlinearity:
    """From what `flattened` gives."""
    if name is None:
        return Nonlinearity()
    if not terms:
        return _BY_NAME[name]
    gate_limit, value_limit, alpha, offset = terms
    if name == "after":  # SiLU rises wherever it is positive, so a limit on its gate does the same
        gate_limit = gate_that_gives(gate_limit, alpha)
    kinds = {"gelu_tanh": Activation.GELU_TANH, "tanh": Activation.SOFT_CAPPED}
    clamp, gate_clamp = (x if x <= _LARGEST else math.inf for x in (value_limit, gate_limit))
    return Nonlinearity(True, kinds.get(name, Activation.SILU), clamp, gate_clamp, alpha, offset)
