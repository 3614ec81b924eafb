"""The one-token steps of one call of `generate`: eager at first, and then replays of a graph.

Nothing outlives the call, so the next one sees any change to the model, such as another adapter.
"""

from __future__ import annotations

import copy
import logging
import threading
import weakref
from typing import Any

import torch

from . import capturing
from .fixed_cache import FixedCache, can_be_fixed
from .lean_step import lean_copy

# A capture costs about as much as three eager steps.
LEAST_TOKENS = 12
EAGER_STEPS = 2  # since many texts end early
_LEAST_ROOM, _MOST_ROOM = 512, 1024
# Each draw in another thread would have to miss the moment at which a capture begins.
_sampling: weakref.WeakSet[ReplayedStep] = weakref.WeakSet()


class _FixedStep:
    """The model's step on inputs and a cache at fixed addresses."""

    def __init__(self, model: Any, inputs: dict[str, Any], cache_name: str, room: int) -> None:
        self.model, self.cache_name = model, cache_name
        self.fixed = FixedCache(inputs[cache_name], room)
        self.inputs = {
            x: y.clone() if isinstance(y, torch.Tensor) else y for x, y in inputs.items()
        }
        self.inputs[cache_name] = self.fixed.cache
        if (mask := inputs.get("attention_mask")) is not None:
            self.inputs["attention_mask"] = mask.new_ones((len(mask), self.fixed.end))

    def takes(self, inputs: dict[str, Any]) -> bool:
        """Copies the inputs in, if they are like those that it was made for."""
        if inputs.keys() != self.inputs.keys() or not self.fixed.serves(inputs[self.cache_name]):
            return False
        for name, given in inputs.items():
            own = self.inputs[name]
            if isinstance(own, torch.Tensor):
                own = own[:, : self.fixed.length + 1] if name == "attention_mask" else own
                if getattr(given, "shape", None) != own.shape:
                    return False
                own.copy_(given)
            elif name != self.cache_name and given is not own:
                return False
        return True

    def run(self) -> Any:
        output = self.model(**self.inputs)
        self.fixed.count_on_device()
        return output

    def rehearse(self, device: torch.device) -> tuple[Any, bool]:
        """Takes a real step, and says whether a graph could. After an error, it has not stepped."""
        before = self.fixed.states()
        copies = [(x, x.clone()) for x in before if isinstance(x, torch.Tensor)]
        try:
            with capturing.HostWatch(device) as watch:
                output = self.run()
        except BaseException:
            for state, old in copies:
                state.copy_(old)
            raise
        is_in_place = list(map(id, before)) == list(map(id, self.fixed.states()))
        return output, is_in_place and not watch.needs_host

    def finish(self, output: Any) -> Any:
        self.fixed.count_on_host()
        output = copy.copy(output)
        output[self.cache_name] = self.fixed.growing
        return output


def _cache_name(inputs: dict[str, Any]) -> str | None:
    """That of the cache, if these inputs ask for one token's logits and nothing else."""
    name = "cache" if "cache" in inputs else "past_key_values"
    others = [x for key, x in inputs.items() if key != name]
    mask, tokens = inputs.get("attention_mask"), inputs.get("input_ids")
    is_usual = (
        all(isinstance(x, torch.Tensor | int | None) for x in others)
        and not any(x for key, x in inputs.items() if key.startswith("output_"))
        and tokens is not None
        and tokens.shape[1] == 1
        and inputs.get("position_ids") is not None
        and (mask is None or mask.dim() == 2)
    )
    return name if is_usual and can_be_fixed(inputs.get(name)) else None


class ReplayedStep:
    """Stands for the model's call, for at most `steps` steps."""

    def __init__(self, model: Any, steps: int, samples: bool) -> None:
        self.model, self.left, self.wait = model, steps, float(EAGER_STEPS)
        self.thread = threading.get_ident()
        self.lean: Any = None
        self.replaying: tuple[_FixedStep, capturing.Graph] | None = None
        if samples:
            with capturing.LOCK:
                _sampling.add(self)

    def __call__(self, **inputs: Any) -> Any:
        self.left, self.wait = self.left - 1, self.wait - 1
        if self.replaying and self.replaying[0].takes(inputs):
            self.replaying[1].replay()
            return self.replaying[0].finish(self.replaying[1].result)
        if self.replaying and self.replaying[0].fixed.length < self.replaying[0].fixed.end:
            self.wait = torch.inf  # something changes the inputs or the cache as the text grows
        self.replaying = None
        is_worth_it = self.wait < 0 and self.left >= LEAST_TOKENS // 2
        if (
            is_worth_it
            and (name := _cache_name(inputs))
            and (output := self._capture(inputs, name))
        ):
            return output
        return self.model(**inputs)

    def _capture(self, inputs: dict[str, Any], cache_name: str) -> Any:
        """Returns this step's output, or None if it has not taken the step."""
        device = inputs["input_ids"].device
        length = max(x.keys.shape[2] for x in inputs[cache_name].layers if _has_keys(x))
        room = min(self.left + 1, max(_LEAST_ROOM, length // 2), _MOST_ROOM)
        output = None
        with capturing.LOCK:
            # A traceback that is kept, as in a notebook, holds this thread's interrupted steps.
            if any(step.thread != self.thread for step in _sampling):
                return None
            self.wait = torch.inf  # unless it succeeds
            try:
                self.lean = self.lean or lean_copy(
                    self.model, _has_gaps(inputs.get("attention_mask"))
                )
                step = _FixedStep(self.lean, inputs, cache_name, room)
                if not step.takes(inputs):
                    return None
                with capturing.capturing_stream(device), capturing.fresh_casts():
                    rehearsed, can_capture = step.rehearse(device)
                    output = step.finish(rehearsed)
                    if can_capture:
                        self.replaying, self.wait = (step, capturing.Graph(step.run, device)), 0
            except Exception:  # an architecture may fail on a fixed cache in any way
                logging.getLogger(__name__).info("generate goes on without a graph", exc_info=True)
        return output


def _has_gaps(mask: torch.Tensor | None) -> bool:
    return mask is not None and bool((mask[:, 1:] < mask[:, :-1]).any())


def _has_keys(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None and layer.keys.dim() == 4
