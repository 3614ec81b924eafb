"""A tensor's name in a checkpoint, and its name in transformers' model."""

from __future__ import annotations

import re
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

# Checkpoints hold a module for each expert, and models one for all of them.
EXPERT_WEIGHT = re.compile(r"(?P<module>.+)\.(?P<index>\d+)\.(?P<part>\w+)\.weight")
NUMBERED_PARTS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
# Buffers that old checkpoints stored, and that models now compute.
_COMPUTED = r"(rotary_emb\.inv_freq|position_ids|attn\.(masked_)?bias)$"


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

    def may_be_left_over(self, name: str) -> bool:
        patterns = (_COMPUTED, *(self._model._keys_to_ignore_on_load_unexpected or ()))
        return any(re.search(pattern, name) for pattern in patterns)
