"""The kernels, a folder for each family. Dispatch, `check`, `autotune` and tests read this list."""

from __future__ import annotations

from typing import Any

from . import cpu, cutlass, portable, ring, wgmma
from .kernel import Kernel
from .rounding import with_rounding

KERNELS: list[Kernel[Any, Any, Any]] = with_rounding(
    [*cpu.KERNELS, *portable.KERNELS, *ring.KERNELS, *wgmma.KERNELS, *cutlass.KERNELS]
)
