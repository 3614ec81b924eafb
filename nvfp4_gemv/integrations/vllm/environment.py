"""The plug-in's environment variables."""

from __future__ import annotations

import os
from typing import cast

from ...core.activations import Activations

SWITCH = "NVFP4_GEMV_VLLM"
ACTIVATIONS = "NVFP4_GEMV_ACTIVATIONS"


def _one_of(name: str, *allowed: str) -> str | None:
    value = os.environ.get(name) or None
    if value not in (None, *allowed):
        raise ValueError(f"{name} is {value!r}; expected {' or '.join(allowed)}, or nothing")
    return value


def is_enabled() -> bool:
    return _one_of(SWITCH, "1", "0") == "1"


def activations() -> Activations:
    chosen = _one_of(ACTIVATIONS, "16-bit", "fp8", "nvfp4")
    return None if chosen == "16-bit" else cast(Activations, chosen)


def chooses_activations() -> bool:
    return bool(os.environ.get(ACTIVATIONS))
