"""Refuses counts in a configuration that would take transformers minutes, or all the memory."""

from __future__ import annotations

import re
from typing import Any

# By a key's ending. Building a model loops over these, whereas its sizes cost nothing.
_MOST = {
    r"(^|_)(layers|depths?|(n|num)_(layer|blocks))$": 1024,
    r"_(experts?|heads?|groups?|codebooks|inputs)$": 16384,
    r"_labels$": 1 << 20,
}


def require_plausible_counts(settings: dict[str, Any], file: str, parents: str = "") -> None:
    """Keys that begin with `max_` are bounds, and count nothing."""
    for key, value in settings.items():
        if isinstance(value, dict):
            require_plausible_counts(value, file, f"{parents}{key}.")
        elif not str(key).startswith("max_"):
            counts = value if isinstance(value, list) else [value]
            largest = max((x for x in counts if isinstance(x, int)), default=0)
            for ending, most in _MOST.items():
                if largest > most and re.search(ending, str(key)):
                    raise ValueError(
                        f'{file} has "{parents}{key}": {value}; expected at most {most:,}'
                    )
