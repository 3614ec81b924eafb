"""A tensor's name in a checkpoint, and its name in transformers' model."""

from __future__ import annotations

import difflib
import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from .experts import expert_parts

# Checkpoints hold a module for each expert, and models one for all of them.
EXPERT_WEIGHT = re.compile(r"(?P<module>.+)\.(?P<index>\d+)\.(?P<part>\w+)\.weight")
NUMBERED_PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# Buffers that old checkpoints stored, and that models now compute.
_COMPUTED = r"(rotary_emb\.inv_freq|position_ids|attn\.(masked_)?bias)$"
# How many layers for multi-token prediction follow the model's own. transformers builds none.
_EXTRA_LAYER_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")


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


class Names:
    def __init__(self, model: Any) -> None:
        self._model = model
        conversions = get_model_conversion_mapping(model, add_legacy=False)
        self._renamings = [x for x in conversions if isinstance(x, WeightRenaming)]
        self._reversed = [x.reverse_transform() for x in reversed(self._renamings)]
        self._numbered = any("*.w1" in source for x in conversions for source in x.source_patterns)
        # Experts are joined by the loader, and a transpose that depends on the shape fails there.
        self._converters = [
            x
            for x in conversions
            if not isinstance(x, WeightRenaming)
            and not any("experts.*" in source for source in x.source_patterns)
            and not all(getattr(step, "check_dims", False) for step in x.operations)
        ]
        self._spare = _spare_patterns(model)
        self._roots = {name.partition(".")[0] for name in model.state_dict()}

    def in_model(self, name: str) -> str:
        for renaming in self._renamings:
            name = renaming.rename_source_key(name)[0]
        if name.partition(".")[0] not in self._roots:
            name = f"{self._model.base_model_prefix}.{name}"
        if (expert := EXPERT_WEIGHT.fullmatch(name)) and expert["module"].endswith("experts"):
            part = NUMBERED_PARTS.get(expert["part"], expert["part"])
            name = f"{expert['module']}.{expert['index']}.{part}.weight"
        return name

    def needs_converting(self, name: str) -> bool:
        return any(x.rename_source_key(self.in_model(name))[1] for x in self._converters)

    def in_checkpoint(self, name: str) -> str:
        for number, part in NUMBERED_PARTS.items() if self._numbered else ():
            name = re.sub(rf"(experts\.\d+)\.{part}\.", rf"\1.{number}.", name)
        for renaming in self._reversed:
            name = renaming.rename_source_key(name)[0]
        return name

    def is_spare(self, name: str) -> bool:
        """Whether transformers may have no use for this stored tensor, though others have."""
        return any(re.search(pattern, name) for pattern in self._spare)

    def may_be_left_over(self, name: str) -> bool:
        return self.is_spare(name) or bool(re.search(_COMPUTED, name))

    def match(self, stored: Iterable[str]) -> tuple[dict[str, str], list[str]]:
        """The stored name for each of the model's, and the stored names that have no place.

        A tensor under another runtime's name takes an empty place if neither has a rival.
        """
        places = set(self._model.state_dict())
        for path, module in self._model.named_modules():
            for part, stack in expert_parts(module).items():
                places |= {f"{path}.{expert}.{part}.weight" for expert in range(len(stack))}
        renamed = {name: self.in_model(name) for name in stored}
        found = {own: name for name, own in renamed.items() if own in places}
        strays = [x for x in renamed if found.get(renamed[x]) != x and not self.may_be_left_over(x)]
        empty = _by_essence(places - found.keys())
        rivals = Counter(_essence(renamed[name]) for name in strays)
        unplaced = []
        for name in strays:
            essence = _essence(renamed[name])
            if rivals[essence] == len(empty.get(essence, ())) == 1:
                found[empty[essence][0]] = name
            else:
                unplaced.append(name)
        return found, unplaced
