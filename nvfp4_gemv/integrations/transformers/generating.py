"""Has `generate` replay a CUDA graph for each token, on one model.

transformers keeps its loop. It asks the model whether a step is compiled, and then for the compiled
call, and we answer both. Any call that a replay could not honour gets transformers' own answers.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch

METHODS = ("_valid_auto_compile_criteria", "get_compiled_call")
DEVICE_TYPE = "cuda"
_LIBRARIES = ("torch.", "transformers.", "peft.", "nvfp4_gemv.")
_WINDOW_MASKS = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")


class _OwnMethod:
    """A method of one model. A bound one would be a cycle, and delay freeing the weights."""

    def __init__(self, function: Callable[..., Any], model: Any) -> None:
        self.function, self.model = function, weakref.ref(model)

    def __call__(self, *arguments: Any) -> Any:
        return self.function(self.model(), *arguments)

    def __reduce__(self) -> Any:
        return _OwnMethod, (self.function, self.model())


def replay_when_generating(model: Any) -> None:
    methods = _OwnMethod(_is_compiled, model), _OwnMethod(_compiled_call, model)
    vars(model).update(zip(METHODS, methods, strict=True))


def _is_transformers_own(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).startswith("transformers.")


def _has_dropout(module: Any) -> bool:
    """Attention keeps its rate as a number."""
    rates = [x for name, x in vars(module).items() if "dropout" in name and isinstance(x, float)]
    return any(rates) or (isinstance(module, torch.nn.Dropout) and module.p > 0)


def _runs_only_known_code(module: Any) -> bool:
    """A replay runs no Python, so it would skip a hook, or whatever a user's own module notes."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    trains_otherwise = module.training and (
        _has_dropout(module) or vars(module).get("gradient_checkpointing")
    )
    return (
        getattr(type(module), "plain_class", type(module)).__module__.startswith(_LIBRARIES)
        and all(map(_is_transformers_own, hooks))
        and "forward" not in vars(module)
        and module._compiled_call_impl is None
        and not trains_otherwise
    )


def _takes_a_fixed_cache(model: Any, inputs: dict[str, Any]) -> bool:
    """Only a mask then hides what a window has passed. Some models leave that to their cache."""
    decoder = model.get_decoder()
    has_window = any(any(getattr(x, "is_sliding", ())) for x in inputs.values())
    masks_it = any(hasattr(inspect.getmodule(type(decoder)), name) for name in _WINDOW_MASKS)
    is_declared = any(getattr(x, "_can_compile_fullgraph", False) for x in (model, decoder))
    return is_declared and (masks_it or not has_window)


def _can_replay(model: Any, inputs: dict[str, Any]) -> bool:
    config, everywhere = model.config.get_text_config(decoder=True), torch.nn.modules.module
    return (
        model.device.type == DEVICE_TYPE
        and not model.config.is_encoder_decoder
        and config._attn_implementation in ("sdpa", "eager")
        and _takes_a_fixed_cache(model, inputs)
        and not (everywhere._global_forward_hooks or everywhere._global_forward_pre_hooks)
        and all(map(_runs_only_known_code, model.modules()))
    )


class _Answer:
    """Whether the step is compiled. transformers tests this twice.

    The second time, a yes lets it queue a step before it knows whether the last one ended the text.
    That hides the host's time, but a user's own processors and criteria would see a step too many.
    """

    def __init__(self, step: Any, settings: Any, may_run_ahead: bool) -> None:
        self.step, self.settings, self.may_run_ahead = step, settings, may_run_ahead

    def __bool__(self) -> bool:
        return self.may_run_ahead or self.settings.compile_config is self


def _is_compiled(model: Any, inputs: dict[str, Any], settings: Any) -> Any:
    theirs = type(model)._valid_auto_compile_criteria(model, inputs, settings)
    caller = inspect.currentframe().f_back.f_back  # type: ignore[union-attr]
    if (
        theirs
        or caller is None
        or caller.f_code.co_name != "_sample"
        or settings.disable_compile
        or settings.compile_config
        or settings.is_assistant
        or not _can_replay(model, inputs)
    ):
        return theirs
    from .replay import LEAST_TOKENS, ReplayedStep

    loop = caller.f_locals
    steps = settings.max_length - loop["input_ids"].shape[1] - 1
    if steps < LEAST_TOKENS:
        return False
    processors = (getattr(x, "_prefix_allowed_tokens_fn", x) for x in loop["logits_processor"])
    parts = (*processors, *loop["stopping_criteria"])
    is_returned = settings.return_dict_in_generate or any(
        getattr(x, "_is_user_defined", False) for x in inputs.values()
    )
    may_run_ahead = not is_returned and all(map(_is_transformers_own, parts))
    # These settings are a copy for this call, and this field is what `get_compiled_call` gets.
    step = ReplayedStep(model, steps, settings.do_sample)
    settings.compile_config = _Answer(step, settings, may_run_ahead)
    return settings.compile_config


def _compiled_call(model: Any, compile_config: Any) -> Any:
    if not isinstance(compile_config, _Answer):
        return type(model).get_compiled_call(model, compile_config)
    compile_config.settings.compile_config = None
    return compile_config.step
