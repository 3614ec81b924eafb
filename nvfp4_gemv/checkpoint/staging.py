"""Replaces a folder's checkpoint only once the new one is whole."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .files import CONFIG, INDEX, MODELOPT_CONFIG, SHARD, SINGLE_FILE


@contextmanager
def staged_checkpoint(folder: Path) -> Iterator[Path]:
    """Yields a folder to write to. It is inside `folder`, so that its files move by renaming."""
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    work = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    new, old = work / "new", work / "old"
    try:
        new.mkdir()
        old.mkdir()
        yield new
        _swap(folder, new, old)
        shutil.rmtree(old)
    finally:
        shutil.rmtree(new, ignore_errors=True)
        # Only if they are empty: after a failed rollback, `old` has the only copy.
        for leftover in (old, work, *([folder] if created else [])):
            with suppress(OSError):
                leftover.rmdir()


def _swap(folder: Path, new: Path, old: Path) -> None:
    # The configuration leaves first and arrives last, so that no mixture of the two ever loads.
    arriving = sorted(os.listdir(new), key=lambda name: name == CONFIG)
    for file in filter(Path.is_file, new.iterdir()):
        with file.open("rb") as written:
            os.fsync(written.fileno())
    stale = {*arriving, SINGLE_FILE, INDEX, MODELOPT_CONFIG}
    leaving = [name for name in os.listdir(folder) if name in stale or SHARD.fullmatch(name)]
    moves = [(folder / x, old / x) for x in sorted(leaving, key=lambda name: name != CONFIG)]
    moves += [(new / name, folder / name) for name in arriving]
    started = []
    try:
        for source, target in moves:
            started.append((source, target))
            os.replace(source, target)
    except BaseException:
        for source, target in reversed(started):
            if not os.path.lexists(source):
                os.rename(target, source)
        raise
