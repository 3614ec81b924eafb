"""A checkpoint's tokenizer, if it has one."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import transformers

_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "vocab.txt")


def load_tokenizer(source: str) -> Any:
    folder = Path(source).expanduser()
    # Given no files, transformers makes up an empty tokenizer.
    if folder.exists() and not any((folder / name).exists() for name in _FILES):
        return None
    name = str(folder) if folder.exists() else source
    return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
