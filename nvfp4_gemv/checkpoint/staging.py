"""Replaces a folder's checkpoint only once the new one is whole."""

from __future__ import annotations

import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from .files import CONFIG, GENERATION_CONFIG, INDEX, MODELOPT_CONFIG
from .replacing import foreign_files, weight_sets

_PREFIX = ".saving-"
_LOCK = "lock"  # held while a save runs, and released by the system if the process dies
_STOP_SIGNALS = [x for x in signal.Signals if x.name in ("SIGTERM", "SIGHUP")]


@contextmanager
def staged_checkpoint(folder: Path, stale: Collection[str] = ()) -> Iterator[Path]:
    """Yields a folder to write to. It is inside `folder`, so that its files move by renaming.

    The old weights and settings leave `folder`, and so do the files that `stale` names.
    """
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    with _unwinding_when_stopped():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            _clear_dead_saves(folder, saved=False)
            with _work_folder(folder) as work:
                yield work / "new"
                _swap(folder, work / "new", work / "old", stale)
                shutil.rmtree(work / "old")
            _clear_dead_saves(folder, saved=True)
        except OSError as error:
            if error.errno is None:
                raise OSError(f"cannot save to {folder}: {error}") from error
            # The file that it names is gone by now.
            raise OSError(error.errno, error.strerror, str(folder)) from error
        finally:
            for path in created:
                with suppress(OSError):  # only if it is empty
                    path.rmdir()


@contextmanager
def _unwinding_when_stopped() -> Iterator[None]:
    """A signal that would end the process at once lets the clean-up run first."""
    received: list[int] = []

    def unwind(number: int, frame: object) -> None:
        received.append(number)
        if len(received) == 1:
            raise SystemExit(128 + number)

    allowed = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else []
    taken = [number for number in allowed if signal.getsignal(number) == signal.SIG_DFL]
    for number in taken:
        signal.signal(number, unwind)
    try:
        yield
    finally:
        for number in taken:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])


@contextmanager
def _work_folder(folder: Path) -> Iterator[Path]:
    work = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=folder))
    try:
        with filelock.FileLock(work / _LOCK):
            (work / "new").mkdir()
            (work / "old").mkdir()
            yield work
    finally:
        _remove_unless_it_holds_old_files(work)


def _remove_unless_it_holds_old_files(work: Path) -> None:
    """After a failed rollback, or a kill during the moves, `old` has the only copy."""
    shutil.rmtree(work / "new", ignore_errors=True)
    for remove in ((work / _LOCK).unlink, (work / "old").rmdir, work.rmdir):
        with suppress(OSError):
            remove()


def _clear_dead_saves(folder: Path, saved: bool) -> None:
    """Once a save is complete, it also supersedes an NVFP4 checkpoint that one of them held."""
    for work in folder.glob(f"{_PREFIX}*"):
        if work.is_symlink() or not work.is_dir():
            continue
        with suppress(OSError):  # among them the timeout, if that save still runs
            filelock.FileLock(work / _LOCK, timeout=0).acquire().lock.release()
            old = work / "old"
            if saved and old.is_dir() and weight_sets(old) and not foreign_files(old):
                shutil.rmtree(old)
            _remove_unless_it_holds_old_files(work)


def _swap(folder: Path, new: Path, old: Path, stale: Collection[str]) -> None:
    # The configuration leaves first and arrives last, so that no mixture of the two ever loads.
    arriving = sorted(os.listdir(new), key=lambda name: name == CONFIG)
    for file in filter(Path.is_file, new.rglob("*")):
        with file.open("rb") as written:
            os.fsync(written.fileno())
    replaced = {*arriving, *stale, INDEX, MODELOPT_CONFIG, GENERATION_CONFIG}
    leaving = replaced.union(*weight_sets(folder)).intersection(os.listdir(folder))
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
