"""Says on stderr how far a long command has got."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def progress(step: str) -> Iterator[None]:
    """A terminal shows `step` until it is done. A log gets a line for each."""
    in_terminal = sys.stderr.isatty()
    print(step, end="\r" if in_terminal else "\n", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        if in_terminal:
            print(" " * len(step), end="\r", file=sys.stderr, flush=True)
