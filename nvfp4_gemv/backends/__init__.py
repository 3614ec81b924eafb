"""The kernels, a file for each family. Dispatch, `check`, `autotune` and tests read this list."""

from __future__ import annotations

from typing import Any

from . import cpu, cutlass, portable, ring, wgmma
from .kernel import Kernel
from .rounding import with_rounding

# "auto" takes the first that runs on the device, takes the problem and suits it.
KERNELS: list[Kernel[Any, Any, Any]] = with_rounding(
    [
        *cpu.KERNELS,
        *cutlass.KERNELS,
        *ring.KERNELS,
        *wgmma.KERNELS,
        *portable.KERNELS,
    ]
)
