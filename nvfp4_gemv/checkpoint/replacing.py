"""Which of a folder's files a save replaces, and whether it may."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from .files import (
    CHAT_TEMPLATES,
    CONFIG,
    GENERATION_CONFIG,
    MODELOPT_CONFIG,
    PROCESSOR_FILES,
    STAGING_PREFIX,
    TOKENIZER_CONFIGS,
    VOCABULARIES,
    read_weight_map,
)

FORCE_HINT = "choose another folder, or pass --force (in Python, force=True)"
TOKENIZER_FILES = [*VOCABULARIES, *TOKENIZER_CONFIGS, *CHAT_TEMPLATES]
_WEIGHTS = re.compile(
    r"(model|(diffusion_)?pytorch_model|tf_model|flax_model|consolidated)"
    r"(\.(fp16|bf16|fp32|safetensors|\d+))?"
    r"(-\d+-of-\d+)?\.(safetensors|bin|h5|msgpack|pth)(\.index(\.\w+)?\.json)?"
)
_SETTINGS = [CONFIG, GENERATION_CONFIG, MODELOPT_CONFIG]
_SETTINGS += [f"{x}_config.json" for x in ("quant", "quantize", "quantization")]
# transformers applies an adapter that it finds beside a model.
_ADAPTER = ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"]
# These serve a model whatever the format of its weights.
_COMPANIONS = [*TOKENIZER_FILES, *PROCESSOR_FILES, *_ADAPTER, "recipe.yaml", "tiktoken.model"]
# vLLM takes every safetensors file in a folder with no index for a part of the model.
_COMPANIONS += [f"{x}.safetensors" for x in ("mtp", "model_mtp", "model-mtp", "input_scales")]


def real_folder(path: str | os.PathLike[str]) -> Path:
    """Checks need it: "new/../model" does not exist until "new" is made."""
    return Path(os.path.realpath(Path(path).expanduser()))


def _present(folder: Path, names: Collection[str]) -> list[str]:
    return [name for name in names if os.path.lexists(folder / name)]


def weight_files(folder: Path) -> list[str]:
    """With their indexes. A folder may hold the weights in several forms."""
    indexed: Collection[str] = ()
    with suppress(ValueError, OSError):  # a damaged index names no file
        indexed = {x for x in read_weight_map(folder).values() if x.endswith(".safetensors")}
    return [x for x in sorted(os.listdir(folder)) if x in indexed or _WEIGHTS.fullmatch(x)]


def marks_of(folder: Path) -> list[str]:
    """Either tells this model's folder from another's, even once it is renamed."""
    marks = []
    for names in (weight_files(folder), _COMPANIONS):
        stats = [(name, (folder / name).stat()) for name in names if (folder / name).is_file()]
        marks.append(" ".join(f"{name} {x.st_size} {x.st_mtime_ns}" for name, x in stats))
    return list(filter(None, marks))


def leaving_files(folder: Path, also: Collection[str], marks: Collection[str] = ()) -> list[str]:
    """Those of the model in `folder`, and those in `also`.

    Its tokenizer and the like stay if the folder has one of the `marks` of the model being saved.
    """
    names = [*weight_files(folder), *_present(folder, _SETTINGS)]
    if any(name.startswith("consolidated") for name in names):
        names.append("params.json")  # Mistral's config.json
    if (names or _present(folder, _ADAPTER)) and not any(x in marks for x in marks_of(folder)):
        names += _COMPANIONS
    return _present(folder, dict.fromkeys([*names, *also]))


def work_folders(folder: Path) -> list[Path]:
    """Those of saves into `folder`. While one holds the lock, the others are dead."""
    return [x for x in folder.glob(f"{STAGING_PREFIX}*") if x.is_dir() and not x.is_symlink()]


def require_nothing_lost(folder: Path, also: Collection[str]) -> None:
    for old in (work / "old" for work in work_folders(folder)):
        if old.is_dir() and os.listdir(old):
            raise FileExistsError(
                f"saving would destroy {old}, where a killed save left the files that it was "
                f"replacing; move them back, {FORCE_HINT}"
            )
    if names := leaving_files(folder, also):
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise FileExistsError(f"saving would destroy {folder / names[0]}{others}; {FORCE_HINT}")


def require_other_folder(source: Path, out: Path) -> None:
    """`source` is a model's folder or file. Its files may be links into `out`."""
    files = [source / name for name in os.listdir(source)] if source.is_dir() else [source]
    homes = {x.parent for file in files if file.is_file() for x in (file, file.resolve())}
    if out.is_dir() and any(out.samefile(home) for home in homes):
        raise ValueError(
            f"{out} is the model's own folder, and saving there would replace it; {FORCE_HINT}"
        )
