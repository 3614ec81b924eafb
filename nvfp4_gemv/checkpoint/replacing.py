"""Which of a folder's files a save replaces, and whether it may."""

from __future__ import annotations

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import safetensors

from .files import CONFIG, INDEX, MODELOPT_CONFIG, SHARD, SINGLE_FILE, read_weight_map

FORCE_HINT = "choose another folder, or pass --force (in Python, force=True)"


def real_folder(path: str | os.PathLike[str]) -> Path:
    """Checks need it: "new/../model" does not exist until "new" is made."""
    return Path(os.path.realpath(Path(path).expanduser()))


def weight_sets(folder: Path) -> list[list[str]]:
    """The files of weights, by the checkpoint that they make up. A folder may hold several."""
    indexed: Collection[str] = ()
    with suppress(ValueError):  # a damaged index names no file
        indexed = set(read_weight_map(folder).values())
    sets: dict[str, list[str]] = {}
    for name in sorted(os.listdir(folder)):
        if name in indexed and name.endswith(".safetensors"):
            sets.setdefault(INDEX, []).append(name)
        elif shard := SHARD.fullmatch(name):
            sets.setdefault(shard[1], []).append(name)
        elif name == SINGLE_FILE:
            sets[name] = [name]
    return list(sets.values())


def _holds_nvfp4(file: Path) -> bool:
    try:
        with safetensors.safe_open(file, "pt") as reader:
            names = reader.offset_keys()
    except (safetensors.SafetensorError, OSError):
        return False
    return any(name.endswith((".weight_global_scale", ".weight_scale_2")) for name in names)


def foreign_files(folder: Path, also: Collection[str] = ()) -> list[str]:
    """The weights, settings and files of `also` in `folder` that no NVFP4 checkpoint owns."""
    sets = weight_sets(folder)
    foreign = [names for names in sets if not any(_holds_nvfp4(folder / x) for x in names)]
    if sets:
        return [name for names in foreign for name in names]
    return [x for x in (CONFIG, MODELOPT_CONFIG, INDEX, *also) if os.path.lexists(folder / x)]


def require_replaceable(folder: Path, force: bool, also: Collection[str] = ()) -> None:
    if not folder.exists():
        return
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; expected a folder")
    if not force and (names := foreign_files(folder, also)):
        raise FileExistsError(
            f"saving would destroy {folder / names[0]}, which is not part of an NVFP4 checkpoint; "
            + FORCE_HINT
        )


def require_other_folder(source: Path, out: Path) -> None:
    """`source` is a model's folder or file. Its files may be links into `out`."""
    files = [source / name for name in os.listdir(source)] if source.is_dir() else [source]
    homes = {x.parent for file in files if file.is_file() for x in (file, file.resolve())}
    if out.is_dir() and any(out.samefile(home) for home in homes):
        raise ValueError(
            f"{out} is the model's own folder, and saving there would replace it; {FORCE_HINT}"
        )
