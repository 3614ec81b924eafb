"""Finds the marks that say a checkpoint's codes or scales are in another order than usual.

The tensors cannot show it: swapped nibbles look the same, and blocked scales often have the shape
of linear ones.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from .files import CONFIG, MODELOPT_CONFIG, TensorFiles, read_json

# SGLang's two keys, whose meaning is known, with their values.
SWAP, SCALE_LAYOUT = "swap_weight_nibbles", "checkpoint_weight_scale_layout"
_KNOWN = {SWAP: (False, True), SCALE_LAYOUT: ("linear", "swizzled")}
_MARK = re.compile(
    r"nibble|swizzl|scales?_layout|padding_strategy|uses_(comfy|packed_qkv)", re.IGNORECASE
)
_USUAL = (None, False, "linear")
_CLASSES = "label2id"  # whose keys may be any words
# Under any other key, a mark is about only some of the layers.
_WHOLE_CHECKPOINT = {"text_config", "quantization_config", "quantization"}


class Layout(NamedTuple):
    has_swapped_nibbles: bool = False
    has_blocked_scales: bool = False
    # ModelOpt may pad and swizzle an export afterwards. All that it notes then is its label, in the
    # file's metadata.
    may_be_swizzled: bool = False
    may_be_padded: bool = False


def _is_mark(key: object, value: object) -> bool:
    is_named = str(key).endswith(("layout", "format")) and value in ("swizzled", "blocked")
    return is_named or bool(_MARK.search(str(key)))


def _marks(content: Any, parents: tuple[str, ...] = ()) -> Iterator[tuple[str, Any, bool]]:
    """Each one's key and value, and whether it is about the whole checkpoint."""
    for item in content if isinstance(content, list) else ():
        yield from _marks(item, (*parents, "[]"))
    for key, value in content.items() if isinstance(content, dict) else ():
        if _is_mark(key, value):
            yield key, value, _WHOLE_CHECKPOINT.issuperset(parents)
        elif key != _CLASSES:
            yield from _marks(value, (*parents, key))


def unusual_marks(content: Any) -> dict[str, Any]:
    """Those in a configuration, at any depth, that state another order than the usual one."""
    return {key: value for key, value, _ in _marks(content) if value not in _USUAL}


def remove_marks(settings: dict[Any, Any]) -> None:
    """At any depth. What we write is in the usual order, whatever its source was in."""
    for key, value in list(settings.items()):
        if _is_mark(key, value) and value not in _USUAL:
            del settings[key]
        elif isinstance(value, dict) and key != _CLASSES:
            remove_marks(value)


def _parsed(metadata: dict[str, str]) -> dict[str, Any]:
    """safetensors' metadata holds only text, so producers write JSON into it."""
    content = dict(metadata)
    for key, text in metadata.items():
        with suppress(ValueError):
            content[key] = json.loads(text)
    return content


def _all_marks(files: TensorFiles) -> Iterator[tuple[Path, str, Any, bool]]:
    for file in (files.folder / CONFIG, files.folder / MODELOPT_CONFIG):
        yield from ((file, *mark) for mark in _marks(read_json(file)))
    own = {file: list(_marks(_parsed(x))) for file, x in files.metadata.items()}
    for file, marks in own.items():
        for mark in marks:
            key, value, is_whole = mark
            yield file, key, value, is_whole and all(mark in others for others in own.values())


def require_stated(files: TensorFiles, settings: dict[str, Any]) -> None:
    """Only the checkpoint's own marks are obeyed, so `settings` may have no others."""
    stated = [(key, value) for _, key, value, _ in _all_marks(files)]
    for key, value in unusual_marks(settings).items():
        if (key, value) not in stated:
            raise ValueError(
                f"{key}={value!r} was passed, but only a checkpoint's own files may state its "
                f"layout; add it to the quantization_config in {files.folder / CONFIG}"
            )


def stated_layout(files: TensorFiles) -> Layout:
    """An error, if the marks are unknown, disagree, or are about only some layers."""
    marks = list(_all_marks(files))
    stated = {key: x for _, key, x, is_whole in marks if is_whole and x in _KNOWN.get(key, ())}
    for file, key, value, _ in marks:
        if value not in ((stated[key],) if key in stated else _USUAL):
            raise ValueError(
                f'{file} has "{key}": {json.dumps(value)}, which leaves doubt whether nibbles are '
                f"swapped or scales are swizzled; expected only {SWAP} (true or false) and "
                f'{SCALE_LAYOUT} ("linear" or "swizzled"), each with one value for all layers'
            )
    has_label = any("quantization_config" in x for x in files.metadata.values())
    return Layout(
        bool(stated.get(SWAP)),
        stated.get(SCALE_LAYOUT) == "swizzled",
        has_label and SCALE_LAYOUT not in stated,
        has_label,
    )
