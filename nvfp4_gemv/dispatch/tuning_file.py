"""The file of tuned winners: JSON, as {library version: {GPU: {problem: winner}}}."""

from __future__ import annotations

import itertools
import json
import os
import secrets
import stat
import warnings
from pathlib import Path

from .._version import VERSION

# For each GPU, each problem's winner, as they print.
Winners = dict[str, dict[str, str]]

_THIS_VERSION = f"nvfp4_gemv {VERSION}"


def ignore(path: Path, reason: str) -> None:
    warnings.warn(f"Ignoring the tuning file {path}: {reason}", stacklevel=2)


def _is_nested(value: object, depth: int) -> bool:
    if depth == 0:
        return isinstance(value, str)
    return isinstance(value, dict) and all(_is_nested(x, depth - 1) for x in value.values())


def _read(path: Path) -> dict[str, Winners]:
    versions: dict[str, Winners] = json.loads(path.read_bytes())
    if not _is_nested(versions, 3):
        raise ValueError("it is not one that autotune wrote")
    return versions


def load(path: Path) -> Winners:
    """This version's winners. A file that is stale or damaged has none, and gives a warning."""
    try:
        versions = _read(path)
    except (OSError, ValueError) as error:
        ignore(path, str(error))
        return {}
    if versions and _THIS_VERSION not in versions:
        ignore(path, f"it is from {', '.join(versions)}, and this is {_THIS_VERSION}")
    return versions.get(_THIS_VERSION, {})


def save(path: Path, winners: Winners) -> None:
    """Adds to what the file holds now, which another process may have written."""
    path = path.resolve()
    mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
    try:
        versions = _read(path) if path.exists() else {}
    except ValueError:
        # It may be another file, named by mistake.
        versions = {}
        numbers = (f".{number}" if number else "" for number in itertools.count())
        backups = (path.with_name(f"{path.name}.bak{number}") for number in numbers)
        path.rename(next(x for x in backups if not os.path.lexists(x)))
    for gpu, own in winners.items():
        versions.setdefault(_THIS_VERSION, {}).setdefault(gpu, {}).update(own)
    draft = path.with_name(f"{path.name}.{secrets.token_hex(8)}")
    draft.touch(0o666 if mode is None else 0o600, exist_ok=False)
    try:
        draft.write_text(json.dumps(versions, indent=1, sort_keys=True) + "\n")
        if mode is not None:
            draft.chmod(mode)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
