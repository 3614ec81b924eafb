"""The formats that 16-bit tokens may be rounded to on their way into a product."""

from __future__ import annotations

from typing import Literal

import torch

from .arguments import require_device, require_dtype, require_tensor

Activations = Literal["nvfp4", "fp8"] | None


def require_activations(activations: object, name: str = "activations") -> None:
    if activations is not None and not isinstance(activations, str):
        raise TypeError(f"{name} must be a str or None, got {type(activations).__name__}")
    if activations not in (None, "nvfp4", "fp8"):
        raise ValueError(f"{name} is {activations!r}; expected 'nvfp4', 'fp8' or None")


def checked_input_scale(
    scale: torch.Tensor | float | None,
    activations: Activations,
    x: torch.Tensor,
    experts: int = 1,
    name: str = "input_scale",
) -> torch.Tensor | None:
    """As float32 [], or [experts]."""
    require_activations(activations)
    if scale is None:
        return None
    if activations != "nvfp4":
        raise ValueError(f"{name} is given, and activations is {activations!r}; expected 'nvfp4'")
    if isinstance(scale, int | float):
        if not 0 < scale <= torch.finfo(torch.float32).max:
            raise ValueError(f"{name} is {scale}; expected a positive, finite number")
        return torch.full((), scale, dtype=torch.float32, device=x.device)
    require_tensor(name, scale)
    require_dtype(name, scale.dtype, (torch.float32,))
    require_device(name, scale.device, "x", x.device)
    if scale.numel() == 1:
        return scale.detach().view(())
    if scale.shape[:1] != (experts,) or scale.numel() != experts:
        each = f", or [{experts}], one an expert" if experts != 1 else ""
        raise ValueError(f"{name} has shape {list(scale.shape)}; expected one element{each}")
    return scale.detach().view(experts)
