"""A checkpoint's tokenizer, if it has one."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import transformers

from ...checkpoint.files import TOKENIZER_CONFIGS, VOCABULARIES, folder_of, read_json


def load_tokenizer(source: str) -> Any:
    path = Path(source).expanduser()
    problem = f"{source} has no usable tokenizer"
    if path.exists():
        folder = folder_of(path)
        found = [name for name in (*VOCABULARIES, *TOKENIZER_CONFIGS) if (folder / name).exists()]
        if not found:
            return None
        source, problem = str(folder), f"{problem} in {', '.join(found)}"
        if "tokenizer.json" not in found:
            problem = f"{folder / 'tokenizer.json'} is missing, and {problem}"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises Exception itself
        for file in (*VOCABULARIES, *TOKENIZER_CONFIGS) if path.exists() else ():
            if file.endswith(".json"):
                read_json(Path(source, file))  # names the file, if that is the cause
        raise ValueError(f"{problem}: {' '.join(str(error).split())}") from error
    if not isinstance(limit := tokenizer.model_max_length, int | float):
        raise ValueError(
            f"tokenizer_config.json of {source} has {limit!r} for model_max_length; "
            "expected a number"
        )
    # Given no vocabulary, transformers makes up one of special tokens and at most a space.
    ordinary = tokenizer.get_vocab().keys() - {*tokenizer.get_added_vocab()}
    if len(ordinary - {*tokenizer.all_special_tokens}) <= 1:
        raise ValueError(f"{problem}: it needs a tokenizer.json that holds a vocabulary")
    return tokenizer


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:
        if type(error) is not Exception:  # which is how the tokenizers library reports a full disk
            raise
        raise OSError(str(error)) from error
