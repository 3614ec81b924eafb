"""Checks a command's output files before its work starts."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path


def require_writable(path: Path, force: bool) -> None:
    """It leaves no file, which a run that fails would leave in the way of the next."""
    if path.is_char_device() or path.is_fifo():  # such as /dev/stdout, which holds nothing
        return
    if os.path.lexists(path) and not force:
        raise FileExistsError(f"writing would destroy {path}; choose another name, or pass --force")
    try:
        with path.open("a") if path.exists() else tempfile.TemporaryFile(dir=path.resolve().parent):
            pass
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
