"""Replaces a folder's checkpoint only once the new one is whole, and one save at a time."""

from __future__ import annotations

import fcntl
import filecmp
import functools
import operator
import os
import shutil
import signal
import stat
import tempfile
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from .files import CONFIG, STAGING_PREFIX
from .replacing import leaving_files, require_nothing_lost, weight_files, work_folders

_LOCK = ".saving.lock"
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


def require_savable(folder: Path, force: bool, stale: Collection[str]) -> None:
    """The checks of `staged_checkpoint`, for a caller that has long work to do first."""
    with _locked(folder):
        if not force:
            require_nothing_lost(folder, stale)


@contextmanager
def staged_checkpoint(
    folder: Path, force: bool = False, stale: Collection[str] = (), marks: Collection[str] = ()
) -> Iterator[Path]:
    """Yields a folder to write to. It is inside `folder`, so that its files move by renaming.

    `stale` and `marks` are for `leaving_files`. Without `force`, no file may leave.
    """
    # Every rank runs the same script, so another may have saved this very model a moment ago.
    may_repeat = not force and _is_one_of_several_ranks()
    with _locked(folder):
        if not force and not may_repeat:
            require_nothing_lost(folder, stale)
        for dead in work_folders(folder):
            _remove_unless_it_holds_old_files(dead)
        work = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=folder))
        new, old = work / "new", work / "old"
        try:
            new.mkdir()
            old.mkdir()
            yield new
            if may_repeat and all(_is_same(x, folder / x.relative_to(new)) for x in _files(new)):
                return
            replaced = [*stale, *os.listdir(new)]
            if not force:
                require_nothing_lost(folder, replaced)
            _keep_modes(folder, new)
            _swap(folder, new, old, leaving_files(folder, replaced, marks))
            for superseded in work_folders(folder):
                shutil.rmtree(superseded / "old", ignore_errors=True)
        finally:
            for done in work_folders(folder):
                _remove_unless_it_holds_old_files(done)


def _is_one_of_several_ranks() -> bool:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_world_size() > 1
    return os.environ.get("WORLD_SIZE", "1") != "1"


def _files(folder: Path) -> Iterator[Path]:
    return filter(Path.is_file, folder.rglob("*"))


def _is_same(file: Path, other: Path) -> bool:
    return other.is_file() and filecmp.cmp(file, other, shallow=False)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Waits for any other save to end. Taking the lock shows that the folder can be written."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; expected a folder")
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    with _unwinding_when_stopped():
        try:
            with _lock_file(folder / _LOCK):
                yield
        except FileExistsError:
            raise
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
def _lock_file(path: Path) -> Iterator[None]:
    """The system releases it if the process dies. Unlike filelock's, it leaves no file behind."""
    while True:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            file = path.open("a")
        except FileNotFoundError:
            if path.parent.exists():
                raise
            continue  # a save that failed has just removed the folder that it made
        with file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if _is_at(path, file.fileno()):  # or else the last holder has removed it
                try:
                    yield
                finally:
                    path.unlink(missing_ok=True)
                return


def _is_at(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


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


def _remove_unless_it_holds_old_files(work: Path) -> None:
    """After a failed rollback, or a kill during the moves, `old` has the only copy."""
    shutil.rmtree(work / "new", ignore_errors=True)
    # A killed save of an older version has left its lock in there.
    for remove in ((work / "lock").unlink, (work / "old").rmdir, work.rmdir):
        with suppress(OSError):
            remove()


def _keep_modes(folder: Path, new: Path) -> None:
    """Shards change their names, so a new one allows only what all the old weights allowed."""
    old_weights, new_weights = [folder / x for x in weight_files(folder)], weight_files(new)
    for path in new.rglob("*"):
        olds = [folder / path.relative_to(new)]
        if path.name in new_weights and not olds[0].exists():
            olds = old_weights
        modes = [x.stat().st_mode for x in olds if x.exists() and x.is_dir() == path.is_dir()]
        if modes:
            path.chmod(stat.S_IMODE(functools.reduce(operator.and_, modes)))


def _swap(folder: Path, new: Path, old: Path, leaving: Collection[str]) -> None:
    # The configuration leaves first and arrives last, so that no mix of the two ever loads.
    arriving = sorted(os.listdir(new), key=lambda name: name == CONFIG)
    for file in _files(new):
        with file.open("rb") as written:
            os.fsync(written.fileno())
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
