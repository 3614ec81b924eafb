"""Turns a checkpoint's settings into transformers' objects, or names the value that is wrong."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from ...checkpoint.files import CONFIG, GENERATION_CONFIG, read_json
from .limits import require_plausible_counts
from .skeleton import build

Settings = dict[str, Any]

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_SAMPLING_TYPES = {
    "do_sample": (bool, int),
    "top_k": (int,),
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), (int, float)),
    **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), (int, list)),
}


def _each_left_out(settings: Settings) -> Iterator[tuple[str, Any, Settings]]:
    """Each key and value, with the settings that lack it. Inner keys come before their parent."""
    for key, value in settings.items():
        for inner, own, rest in _each_left_out(value) if isinstance(value, dict) else ():
            yield f"{key}.{inner}", own, settings | {key: rest}
        yield key, value, {other: x for other, x in settings.items() if other != key}


def _naming_the_cause(make: Callable[[Settings], Any], settings: Settings, file: str) -> Any:
    """transformers' errors seldom name a key, so this finds those whose defaults would work."""
    try:
        return make(settings)
    except Exception as error:  # its validators have no base class in common
        if isinstance(error, MemoryError) or "allocate memory" in str(error):
            raise MemoryError(f"there is no memory left to build what {file} describes") from error
        suspects: dict[str, Any] = {}
        for key, value, rest in _each_left_out(settings):
            if not any(inner.startswith(f"{key}.") for inner in suspects):
                with suppress(Exception), warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    make(rest)
                    suspects[key] = value
        values = " or ".join(f'"{key}": {json.dumps(x)}' for key, x in suspects.items())
        cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        problem = f"check {values} ({cause})" if values else cause
        raise ValueError(f"{file} is not valid: {problem}") from error


def _checked_model(settings: Settings, dtype: torch.dtype) -> Any:
    """Some wrong values would show only in the first forward pass, or as NaN."""
    model = build(settings, dtype)
    config = model.config.get_text_config()
    for key, value in config.to_dict().items():
        if key.endswith(("_eps", "_epsilon")) and isinstance(value, int | float) and not value >= 0:
            raise ValueError(f"{key} must not be negative")
    counts = [getattr(config, key, None) for key in _EXPERT_COUNTS]
    experts = next((count for count in counts if isinstance(count, int)), 0)
    chosen = getattr(config, "num_experts_per_tok", None)
    if experts > 1 and isinstance(chosen, int) and not 0 < chosen <= experts:
        raise ValueError(f"a token cannot have {chosen} of {experts} experts")
    for name, buffer in model.named_buffers():
        if name.endswith("inv_freq") and not (buffer.is_meta or buffer.isfinite().all()):
            raise ValueError("the rotary frequencies are not finite")
    return model


def empty_model(settings: Settings, source: str, dtype: torch.dtype) -> Any:
    """`settings` is the content of config.json. The model's parameters have no memory."""
    if not settings:
        raise ValueError(f"{source} has no {CONFIG}")
    if str(kind := settings.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{CONFIG} of {source} has model_type {kind!r}, which transformers "
            f"{transformers.__version__} lacks; a checkpoint's own code is never run"
        )
    plain = {key: value for key, value in settings.items() if key != "quantization_config"}
    require_plausible_counts(plain, f"{CONFIG} of {source}")
    model = _naming_the_cause(lambda x: _checked_model(x, dtype), plain, f"{CONFIG} of {source}")
    model.name_or_path = model.config.name_or_path = source
    return model


def _checked_generation(settings: Settings) -> Any:
    for key, types in _SAMPLING_TYPES.items():
        if settings.get(key) is not None and not isinstance(settings[key], types):
            expected = " or ".join(kind.__name__ for kind in types)
            raise TypeError(f"{key} is {settings[key]!r}; expected {expected}")
    return transformers.GenerationConfig.from_dict(dict(settings))


def generation_settings(folder: Path) -> Any:
    """A GenerationConfig, or None if the checkpoint has none."""
    file = folder / GENERATION_CONFIG
    settings = read_json(file)
    return _naming_the_cause(_checked_generation, settings, str(file)) if settings else None
