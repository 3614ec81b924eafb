"""Finds a checkpoint's files, and reads their tensors one at a time."""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors
import torch

CONFIG = "config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
GENERATION_CONFIG = "generation_config.json"
PROCESSOR_FILES = [
    *(f"{kind}_config.json" for kind in ("processor", "preprocessor", "video_preprocessor")),
    "chat_template.json",
]
VOCABULARIES = [
    *("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt", "merges.txt"),
    *("spiece.model", "sentencepiece.bpe.model", "tekken.json"),
]
TOKENIZER_CONFIGS = ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"]
CHAT_TEMPLATES = ["chat_template.jinja", "additional_chat_templates"]
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
SHARD = re.compile(r"model-\d+-of-(\d+)\.safetensors")
STAGING_PREFIX = ".saving-"


def read_json(path: Path) -> dict[str, Any]:
    """Empty where there is no such file."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}; expected a JSON object")
    return content


def _refuse_if_a_save_was_killed(folder: Path) -> None:
    """For a folder that lacks a file."""
    for moved in folder.glob(f"{STAGING_PREFIX}*/old/*"):
        raise ValueError(
            f"{folder} is incomplete, since a save was killed while it moved files, or still runs. "
            f"The files that it replaces are in {moved.parent}; restore them, or save with force"
        )


def locate(path_or_hub_id: str | os.PathLike[str]) -> Path:
    """The folder or file itself, or else a download of the hub's."""
    name = os.fspath(path_or_hub_id)
    if (path := Path(name).expanduser()).exists():
        if not (folder_of(path) / CONFIG).exists():  # which a save moves out first, and in last
            _refuse_if_a_save_was_killed(folder_of(path))
        return path
    if not isinstance(path_or_hub_id, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise FileNotFoundError(f"{name} does not exist")
    try:
        wanted = [
            CONFIG,
            MODELOPT_CONFIG,
            GENERATION_CONFIG,
            *PROCESSOR_FILES,
            INDEX,
            "params.json",
        ]
        folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=wanted))
        for files in (sorted(set(read_weight_map(folder).values())), [SINGLE_FILE]):
            if files:
                huggingface_hub.snapshot_download(name, allow_patterns=files, revision=folder.name)
            if any((folder / file).exists() for file in files):
                break
    except OSError as error:
        raise FileNotFoundError(f"{name} is not a folder, and the hub answered: {error}") from error
    return folder


def folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def whole_checkpoint(path: Path) -> Path:
    """`path`, or its folder if it is one of the files that the index there names."""
    return (
        path.parent
        if path.is_file() and path.name in read_weight_map(path.parent).values()
        else path
    )


def read_weight_map(folder: Path) -> dict[str, str]:
    """The index's file for each tensor. Empty where there is no index."""
    if not (folder / INDEX).exists():
        return {}
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise ValueError(f"{folder / INDEX} has no weight_map")
    for file in files.values():
        if not isinstance(file, str) or Path(file).name != file:
            raise ValueError(f"{folder / INDEX} names {file!r}; expected a file in its folder")
    return files


def _current_weight_map(folder: Path) -> dict[str, str]:
    """Tools that merge shards into one file often leave their index behind."""
    weight_map = read_weight_map(folder)
    shards = [folder / name for name in set(weight_map.values())]
    if shards and (folder / SINGLE_FILE).exists() and not any(map(os.path.lexists, shards)):
        message = f"{folder / INDEX} names only missing files, so {SINGLE_FILE} is read instead"
        warnings.warn(message, stacklevel=2)
        return {}
    return weight_map


def _shard_names(folder: Path, weight_map: dict[str, str]) -> Iterable[str]:
    if weight_map:
        return sorted(set(weight_map.values()))
    if (folder / SINGLE_FILE).exists():
        return [SINGLE_FILE]
    shard = next(filter(None, map(SHARD.match, os.listdir(folder))), None)
    count = shard[1] if shard else "0"
    # One at a time, since a name may claim any count.
    return (f"model-{i + 1:05}-of-{count}.safetensors" for i in range(int(count)))


def _shards(folder: Path, weight_map: dict[str, str]) -> list[Path]:
    shards = []
    for name in _shard_names(folder, weight_map):
        if not (folder / name).is_file():
            _refuse_if_a_save_was_killed(folder)
            raise ValueError(f"{folder / name}, a shard of the checkpoint, is missing")
        shards.append(folder / name)
    if not shards:
        _refuse_if_a_save_was_killed(folder)
        if any(folder.glob("consolidated*.safetensors*")) or (folder / "params.json").exists():
            raise ValueError(
                f"{folder} is in Mistral's own format (params.json and consolidated files), which "
                f"is not supported; expected transformers', with {CONFIG} and {SINGLE_FILE}"
            )
        raise ValueError(
            f"{folder} has neither {SINGLE_FILE} nor {INDEX}. Only safetensors files are read: "
            "pickles (.bin, .pt) can run code"
        )
    return shards


class TensorFiles:
    """The tensors of all a checkpoint's files, as they are stored."""

    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, folder_of(path)
        self.metadata: dict[Path, dict[str, str]] = {}
        self.paths: dict[str, Path] = {}  # in the order of their bytes
        self._readers: dict[Path, Any] = {}
        weight_map = _current_weight_map(path) if path.is_dir() else {}
        with ExitStack() as opened:
            for file in _shards(path, weight_map) if path.is_dir() else [path]:
                self._add(file, weight_map, opened)
            for name, shard in weight_map.items():
                if name not in self.paths:
                    raise ValueError(f"{path / shard} lacks {name}, which {INDEX} lists")
            self.close = opened.pop_all().close

    def _add(self, file: Path, weight_map: dict[str, str], opened: ExitStack) -> None:
        try:
            # A mapped file's pages would count as a second copy of the model.
            reader: Any = safetensors.safe_open(file, "pt", backend="pread")
        except safetensors.SafetensorError as error:
            raise ValueError(f"{file} is truncated, or not a safetensors file: {error}") from None
        self._readers[file] = opened.enter_context(reader)
        self.metadata[file] = reader.metadata() or {}
        for name in reader.offset_keys():
            if weight_map.get(name, file.name) != file.name:
                continue  # a stale copy
            if name in self.paths:
                raise ValueError(f"{name} is in both {self.paths[name]} and {file}")
            self.paths[name] = file

    def __contains__(self, name: str) -> bool:
        return name in self.paths

    def describe(self, name: str) -> tuple[str, list[int]]:
        """The dtype, by its safetensors name, and the shape."""
        header = self._readers[self.paths[name]].get_slice(name)
        return header.get_dtype(), header.get_shape()

    def read(self, name: str) -> torch.Tensor:
        try:
            tensor: torch.Tensor = self._readers[self.paths[name]].get_tensor(name)
        except safetensors.SafetensorError as error:
            raise self.error(name, f"cannot be read: {error}") from None
        return tensor

    def error(self, name: str, problem: str) -> ValueError:
        return ValueError(f"{name} in {self.paths.get(name, self.folder)} {problem}")
