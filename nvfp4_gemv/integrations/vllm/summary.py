"""Tells the user which layers the plug-in took, and which it left."""

from __future__ import annotations

from collections import Counter

from . import environment
from .internals import logger


class Summary:
    def __init__(self) -> None:
        self._taken: Counter[str] = Counter()
        self._reasons: set[str] = set()

    def take(self, name: str) -> None:
        self._taken[name.rpartition(".")[2]] += 1

    def leave(self, name: str, reason: str) -> None:
        if reason not in self._reasons:
            self._reasons.add(reason)
            logger.warning("nvfp4_gemv leaves %s and layers like it to vLLM: %s", name, reason)

    def log_once(self) -> None:
        """For when the model is built. A draft model that follows gets a line of its own."""
        if self._taken:
            logger.info(
                "nvfp4_gemv serves %d layers, with %s activations: %s",
                self._taken.total(),
                environment.activations() or "16-bit",
                ", ".join(f"{count} {kind}" for kind, count in self._taken.items()),
            )
            self._taken.clear()
