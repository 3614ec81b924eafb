"""What `activations="fp8"` makes of its operands, in float64. docs/api.md states the bound."""

from __future__ import annotations

import torch

from ..core.tensor import NVFP4Tensor
from .reference import Expected, exact_values

# FP8 tensor cores keep fewer bits of a sum than float32. `Expected` allows 2^-18 of the magnitudes.
_SUM_SLACK = 2.0**11


def _e4m3(values: torch.Tensor) -> torch.Tensor:
    return values.float().clamp(-448, 448).to(torch.float8_e4m3fn).double()


def _best_top(magnitudes: torch.Tensor, largest: torch.Tensor) -> torch.Tensor:
    """As csrc/sm80/convert/fp8_operands.cu chooses it, from each lane's largest magnitude."""
    runs = torch.nn.functional.pad(magnitudes, (0, -magnitudes.shape[-1] % 256))
    peaks = runs.unflatten(-1, (-1, 4, 2, 8, 4)).amax((-5, -3, -1)).flatten(-2)
    tops = torch.arange(448, 255, -32, dtype=torch.float32, device=peaks.device)
    scaled = peaks[..., None, :] * (tops / largest)[..., None]
    units = torch.full_like(tops, 2.0**15) / tops
    steps = ((scaled - _e4m3(scaled).float()) * units[:, None]).round().long()
    return tops[steps.square().sum(-1).argmin(-1, keepdim=True)]


def fp8_tokens(x: torch.Tensor) -> torch.Tensor:
    magnitudes = x.float().abs()
    largest = magnitudes.amax(-1, keepdim=True).clamp(min=2.0**-110)
    top = _best_top(magnitudes, largest)
    return _e4m3(x.float() * (top / largest)) * largest.double() / top


def fp8_weight(weight: NVFP4Tensor) -> torch.Tensor:
    scales = weight.scales.view(torch.float8_e4m3fn).double()
    factors = (112 / scales.amax(-1, keepdim=True).clamp(min=2.0**-9)).log2().floor().exp2() / 1.5
    values = _e4m3(exact_values(weight.data, weight.scales) * factors)
    return values / factors * weight.scale_or_one().double()


def exact_fp8_linear(
    x: torch.Tensor, weight: NVFP4Tensor, bias: torch.Tensor | None = None
) -> Expected:
    tokens, values = fp8_tokens(x), fp8_weight(weight)
    offset = tokens.new_zeros(()) if bias is None else bias.double()
    magnitudes = _SUM_SLACK * tokens.abs() @ values.abs().T + offset.abs()
    return Expected(tokens @ values.T + offset, magnitudes)
