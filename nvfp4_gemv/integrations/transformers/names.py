"""A tensor's name in a checkpoint, and its name in transformers' model."""

from __future__ import annotations

import difflib
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, dot_natural_key

from .conversions import Conversion
from .experts import PARTS, stack_names

# Checkpoints hold a module for each expert, and models one for all of them.
EXPERT_WEIGHT = re.compile(r"(?P<module>.+experts)\.(?P<index>\d+)\.(?P<part>\w+)\.(weight|bias)")
NUMBERED_PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# Buffers that old checkpoints stored, and that models now compute.
_COMPUTED = r"(rotary_emb\.inv_freq|position_ids|attn\.(masked_)?bias)$"
# How many layers for multi-token prediction follow the model's own. transformers builds none.
_EXTRA_LAYER_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")

Origin = str | Conversion  # of one of the model's tensors


def _essence(name: str) -> tuple[str, ...]:
    """What runtimes agree on: the numbers of the layer and expert, and the last two words."""
    parts = name.split(".")
    words = [part for part in parts if not part.isdigit()]
    return (*filter(str.isdigit, parts), *words[-2:])


def _by_essence(names: Iterable[str]) -> dict[tuple[str, ...], list[str]]:
    groups: dict[tuple[str, ...], list[str]] = {}
    for name in names:
        groups.setdefault(_essence(name), []).append(name)
    return groups


def lookalikes(name: str, others: Collection[str]) -> list[str]:
    return _by_essence(others).get(_essence(name)) or difflib.get_close_matches(name, others, 1)


def _spare_patterns(model: Any) -> list[str]:
    config = model.config.get_text_config()
    counts = (getattr(config, key, None) for key in _EXTRA_LAYER_COUNTS)
    extra = max((count for count in counts if isinstance(count, int)), default=0)
    layers = [rf"(^|\.)layers\.{config.num_hidden_layers + i}\." for i in range(extra)]
    return [r"(^|\.)mtp(_layers)?\.", *layers, *(model._keys_to_ignore_on_load_unexpected or ())]


def _places(model: Any) -> set[str]:
    """The names of the model's stored tensors, and those that its experts would each have."""
    places = set()
    for path, module in model.named_modules(remove_duplicate=False):
        prefix, buffers = f"{path}." if path else "", module._buffers.items()
        kept = (x for x in buffers if x[0] not in module._non_persistent_buffers_set)
        places |= {
            prefix + name for name, x in (*module._parameters.items(), *kept) if x is not None
        }
        for stack in stack_names(module):
            lasts = ("weight", "bias") if hasattr(module, f"{stack}_bias") else ("weight",)
            each = [f"{part}.{last}" for part in PARTS[stack] for last in lasts]
            places |= {f"{prefix}{i}.{x}" for i in range(len(module.down_proj)) for x in each}
    return places


def _with_named_parts(name: str) -> str:
    return re.sub(r"(experts\.\d+\.)(w[123])\b", lambda x: x[1] + NUMBERED_PARTS[x[2]], name)


def _renamed(name: str, renamings: Sequence[Any]) -> str:
    for renaming in renamings:
        name = renaming.rename_source_key(name)[0]
    return name


class Names:
    def __init__(self, model: Any, mapping: Sequence[Any] | None = None) -> None:
        """`mapping` is transformers' list of conversions, if the user has added to it."""
        mapping = mapping or get_model_conversion_mapping(model, add_legacy=False)
        self._renamings = [x for x in mapping if isinstance(x, WeightRenaming)]
        self._reversed = [x.reverse_transform() for x in reversed(self._renamings)]
        self._converters = [x for x in mapping if not isinstance(x, WeightRenaming)]
        self._numbered = any("*.w1" in x for own in mapping for x in own.source_patterns)
        self._spare = re.compile("|".join(f"({x})" for x in _spare_patterns(model)))
        self._prefix, self.places = f"{model.base_model_prefix}.", _places(model)

    def _place(self, name: str) -> str | None:
        """With or without the base model's prefix. A stack may be stored as a module's weight."""
        name = _with_named_parts(name)
        forms = (name, self._prefix + name, name.removeprefix(self._prefix))
        stacks = (re.sub(r"(?<=_proj)[._]weight$", "", form) for form in forms)
        return next((x for names in (forms, stacks) for x in names if x in self.places), None)

    def in_model(self, name: str) -> str:
        renamed = _renamed(name, self._renamings)
        return self._place(renamed) or self._place(name) or _with_named_parts(renamed)

    def _reverse_renamed(self, name: str) -> str:
        for number, part in NUMBERED_PARTS.items() if self._numbered else ():
            name = re.sub(rf"(experts\.\d+)\.{part}\.", rf"\1.{number}.", name)
        return _renamed(name, self._reversed)

    def in_checkpoint(self, name: str) -> str:
        """The name of the model's release, unless transformers would not find its way back."""
        stored = self._reverse_renamed(name)
        return stored if name not in self.places or self.in_model(stored) == name else name

    def is_spare(self, name: str) -> bool:
        """Whether transformers may have no use for this stored tensor, though others have."""
        return bool(self._spare.search(name))

    def may_be_left_over(self, name: str) -> bool:
        return self.is_spare(name) or bool(re.search(_COMPUTED, name))

    def _conversion(self, name: str) -> tuple[Any, str, str] | None:
        """The converter that takes a stored tensor, its first result, and the pattern."""
        renamed = _renamed(name, self._renamings)
        if EXPERT_WEIGHT.fullmatch(renamed) and self._place(renamed):
            return None  # the loader fills a stack one expert at a time, to save memory
        for converter in self._converters:
            target, pattern = converter.rename_source_key(renamed)
            if pattern:
                return (converter, place, pattern) if (place := self._place(target)) else None
        return None

    def match(self, stored: Iterable[str]) -> tuple[dict[str, Origin], list[str]]:
        """Where each of the model's tensors comes from, and the stored names that have no place.

        A tensor under another runtime's name takes an empty place if neither has a rival.
        """
        found: dict[str, Any] = {}
        strays = {}
        for name in sorted(stored, key=dot_natural_key):
            if taken := self._conversion(name):
                converter, target, pattern = taken
                conversion = found.setdefault(target, Conversion(converter, target))
                if isinstance(conversion, Conversion):
                    conversion.sources[name] = pattern
                    found |= dict.fromkeys(conversion.targets(), conversion)
                    continue
            if (own := self.in_model(name)) in self.places and own not in found:
                found[own] = name
            elif not self.may_be_left_over(name):
                strays[name] = own
        empty = self.places - found.keys() if strays else set()
        reverse, alike = {self._reverse_renamed(x): x for x in empty}, _by_essence(empty)
        rivals = Counter(map(_essence, strays.values()))
        for name, own in list(strays.items()):
            is_clear = rivals[_essence(own)] == len(alike.get(_essence(own), ())) == 1
            place = reverse.get(name) or (alike[_essence(own)][0] if is_clear else None)
            if place and found.setdefault(place, name) == name:
                del strays[name]
        return found, list(strays)

    def reverse_conversions(self, names: Iterable[str]) -> list[Conversion]:
        """Those that give the model's tensors the form of its release."""
        converters = [
            x.reverse_transform()
            for x in reversed(self._converters)
            # One that goes by the shapes takes the model's own form too.
            if not all(getattr(step, "check_dims", False) for step in x.operations)
        ]
        found: dict[str, Conversion] = {}
        for name in sorted(names, key=dot_natural_key) if converters else ():
            for converter in converters:
                target, pattern = converter.rename_source_key(name)
                if pattern:
                    found.setdefault(target, Conversion(converter, target)).sources[name] = pattern
                    break
        return list(found.values())
