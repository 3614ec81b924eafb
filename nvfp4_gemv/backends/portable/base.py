from __future__ import annotations

from typing import Any

from ..kernel import Kernel
from ..target import Target


class Portable(Kernel[Any, Any, Any]):
    name = "portable"
    is_reference = True

    def runs_on(self, target: Target) -> bool:
        return target.is_gpu
