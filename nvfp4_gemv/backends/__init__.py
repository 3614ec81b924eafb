"""The kernels, a file for each family. Dispatch, `check`, `autotune` and tests read this list."""

from __future__ import annotations

from typing import Any

from . import (
    block_scaled,
    cpu,
    cutlass,
    fp8,
    portable,
    portable_mixture,
    ring,
    ring_experts,
    wgmma,
    wgmma_narrow,
)
from .kernel import Kernel
from .rounding import with_rounding

# "auto" takes the first that runs on the device, takes the problem and suits it.
KERNELS: list[Kernel[Any, Any, Any]] = with_rounding(
    [
        *cpu.KERNELS,
        *block_scaled.KERNELS,
        *cutlass.KERNELS,
        ring_experts.DirectRing(),
        *wgmma_narrow.KERNELS,
        *ring.KERNELS,
        *ring_experts.KERNELS,
        *wgmma.KERNELS,
        *portable.KERNELS,
        *portable_mixture.KERNELS,
        *fp8.KERNELS,
    ]
)
