"""The derivative of a `Nonlinearity`. It runs inside an operator, where autograd cannot."""

from __future__ import annotations

import math

import torch

from .epilogue import Activation, Nonlinearity


def _limited(
    values: torch.Tensor, low: float, high: float, soft: bool
) -> tuple[torch.Tensor, torch.Tensor | float]:
    """The limited values, and their derivative."""
    if high == math.inf:
        return values, 1.0
    if soft:
        shares = (values / high).tanh_()
        return high * shares, 1 - shares.square_()
    clamped = values.clamp(low, high)
    return clamped, clamped == values


def _times(values: torch.Tensor, factor: torch.Tensor | float) -> torch.Tensor:
    """Saves a pass over the values where the factor is 1."""
    return values if not isinstance(factor, torch.Tensor) and factor == 1 else values * factor


def activation_gradient(
    function: Nonlinearity, sums: torch.Tensor, grad: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradient of the 16-bit `sums`, rounded once; and the function's result, in float32."""
    grad_sums = torch.empty_like(sums)
    if function.activation == Activation.SQUARED_RELU:
        positive = sums.float().relu_()
        return torch.mul(2 * positive, grad, out=grad_sums), positive.square_()

    soft, slope = function.activation == Activation.SOFT_CAPPED, function.slope
    gate = sums[:, 0::2].float()
    limited, of_gate = _limited(gate, -math.inf, function.gate_clamp, soft)
    value, of_value = _limited(sums[:, 1::2].float(), -function.clamp, function.clamp, soft)
    if function.offset:
        value += function.offset
    if soft:
        sigmoid = _times(gate, slope).sigmoid()
        activated = limited * sigmoid
        by_gate = (1 - sigmoid).mul_(slope).mul_(limited).add_(of_gate).mul_(sigmoid).mul_(value)
    elif function.activation == Activation.GELU_TANH:
        activated = torch.nn.functional.gelu(limited, approximate="tanh")
        by_gate = _times(torch.ops.aten.gelu_backward(value, limited, approximate="tanh"), of_gate)
    else:
        limited = _times(limited, slope)
        activated = _times(torch.nn.functional.silu(limited), 1 / slope)
        by_gate = _times(torch.ops.aten.silu_backward(value, limited), of_gate)
    torch.mul(by_gate, grad, out=grad_sums[:, 0::2])
    torch.mul(_times(activated, of_value), grad, out=grad_sums[:, 1::2])
    return grad_sums, activated.mul_(value)
