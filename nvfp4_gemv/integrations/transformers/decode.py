"""Generates at batch 1. On a GPU each token is one replay of a CUDA graph."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers.cache_utils import Cache, DynamicCache, StaticLayer

from ...core.formats import ceil_div
from .lean_step import lean_step

_STATIC_LAYERS = {"full_attention", "sliding_attention"}
_DEFAULT_TOP_K = 50  # transformers'
# What Decoder follows of a GenerationConfig, and what changes no token.
_KNOWN_SETTINGS = {
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "eos_token_id"),
    *("bos_token_id", "pad_token_id", "max_length", "max_new_tokens", "use_cache"),
    *("cache_implementation", "transformers_version", "_from_model_config"),
}


def has_static_step(model: Any) -> bool:
    """Whether a step has fixed shapes, and keeps all its state in keys and values."""
    config = model.config.get_text_config()
    rope = str(getattr(config, "rope_parameters", ""))
    return (
        bool(model._can_compile_fullgraph)
        and config is model.config
        and not config.is_encoder_decoder
        and set(getattr(config, "layer_types", None) or ()) <= _STATIC_LAYERS
        and not ("dynamic" in rope or "longrope" in rope)  # these look at positions on the host
    )


class _FixedLayer(StaticLayer):  # type: ignore[misc]
    """A layer's cache. All layers share one position, which saves each three small kernels."""

    def __init__(self, prefilled: Any, length: int, position: torch.Tensor) -> None:
        super().__init__(length)
        self.lazy_initialization(prefilled.keys, prefilled.values)
        self.position, self.cumulative_length = position, position[0]
        self.keys[:, :, : prefilled.keys.shape[2]] = prefilled.keys
        self.values[:, :, : prefilled.keys.shape[2]] = prefilled.values

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> Any:
        self.keys.index_copy_(2, self.position, key_states)
        self.values.index_copy_(2, self.position, value_states)
        return self.keys, self.values


def _processors(settings: Any) -> list[Any]:
    chosen: list[Any] = []
    if settings.repetition_penalty not in (None, 1):
        chosen.append(transformers.RepetitionPenaltyLogitsProcessor(settings.repetition_penalty))
    for value, neutral, kind in (
        (settings.temperature, 1, transformers.TemperatureLogitsWarper),
        (
            _DEFAULT_TOP_K if settings.top_k is None else settings.top_k,
            0,
            transformers.TopKLogitsWarper,
        ),
        (settings.top_p, 1, transformers.TopPLogitsWarper),
        (settings.min_p, 0, transformers.MinPLogitsWarper),
    ):
        if settings.do_sample and value not in (None, neutral):
            chosen.append(kind(value))
    return chosen


@contextmanager
def _refusing_syncs() -> Iterator[None]:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)


class Decoder:
    """Reads the prompt, and then yields up to `count` tokens. `settings` is a GenerationConfig."""

    @torch.no_grad()
    def __init__(self, model: Any, prompt: list[int], count: int, settings: Any) -> None:
        self.model, self.count, device = model, count, model.device
        self.processors, self.samples = _processors(settings), bool(settings.do_sample)
        arguments = inspect.signature(model.forward).parameters
        self.cache_argument = "cache" if "cache" in arguments else "past_key_values"
        self.options = {"logits_to_keep": 1} if "logits_to_keep" in arguments else {}
        # Attention reads a mask in place only if its rows are aligned.
        length = ceil_div(len(prompt) + count + 1, 64) * 64
        # The padding repeats a token of the prompt, which changes no repetition penalty.
        self.history = torch.tensor([prompt + prompt[:1] * (length - len(prompt))], device=device)
        self.position = torch.tensor([len(prompt) - 1], device=device)
        self.token = self.history[:, :1].clone()

        self.cache: Any = DynamicCache()
        self._advance(self.history[:, : len(prompt)], None)
        layers = self.cache.layers
        for index in range(len(layers)):
            layers[index] = _FixedLayer(layers[index], length, self.position)
        self.cache = Cache(layers=layers)
        self.step: Callable[[], None] = self._step
        if device.type == "cuda" and getattr(model, "nvfp4_ranks", 1) == 1 and count > 1:
            self.step = self._capture()

    def _advance(self, tokens: torch.Tensor, positions: torch.Tensor | None) -> None:
        options = self.options | {self.cache_argument: self.cache}
        logits = self.model(tokens, position_ids=positions, use_cache=True, **options).logits
        scores = logits[:, -1].float()
        for processor in self.processors:
            scores = processor(self.history, scores)
        if self.samples:
            scores = scores - torch.empty_like(scores).exponential_().log()  # Gumbel's trick
        torch.argmax(scores, -1, keepdim=True, out=self.token)
        self.position += 1
        self.history.index_copy_(1, self.position, self.token)

    @torch.no_grad()
    def _step(self) -> None:
        self._advance(self.token, self.position.unsqueeze(0))

    def _capture(self) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.model.device), lean_step(self.model):
            self._rehearse()  # libraries set themselves up on a first call, which no graph can hold
            try:
                with _refusing_syncs():
                    self._rehearse()
            except RuntimeError as error:
                warnings.warn(f"this model decodes without a CUDA graph: {error}", stacklevel=2)
                return self._step
            with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
                self._step()
        return graph.replay

    def _rehearse(self) -> None:
        state = (self.token, self.position, self.history)
        before = [tensor.clone() for tensor in state]
        try:
            self._step()
        finally:
            for tensor, old in zip(state, before, strict=True):
                tensor.copy_(old)

    def __iter__(self) -> Iterator[int]:
        return self._a_step_ahead() if self.token.is_cuda else self._on_demand()

    def _on_demand(self) -> Iterator[int]:
        for index in range(self.count):
            if index > 0:
                self.step()
            yield int(self.token)

    def _a_step_ahead(self) -> Iterator[int]:
        """The GPU works on the next token while the caller has this one."""
        for index in range(self.count):
            token = self.token.to("cpu", non_blocking=True)
            copied = torch.cuda.current_stream(self.token.device).record_event()
            if index + 1 < self.count:
                self.step()
            copied.synchronize()
            yield int(token)


def generate(model: Any, prompt: list[int], count: int, settings: Any, streamer: Any) -> None:
    """Hands `streamer` the prompt and then each token, as transformers' `generate` does."""
    tokens = torch.tensor([prompt])
    unknown = (x for key, x in settings.to_diff_dict().items() if key not in _KNOWN_SETTINGS)
    if any(unknown) or not has_static_step(model):
        inputs = tokens.to(model.device)
        options = {"attention_mask": torch.ones_like(inputs), "max_new_tokens": count}
        model.generate(inputs, generation_config=settings, streamer=streamer, **options)
        return
    ends = settings.eos_token_id
    streamer.put(tokens)
    for token in Decoder(model, prompt, count, settings):
        streamer.put(torch.tensor([token]))
        if token in (ends if isinstance(ends, list) else [ends]):
            break
    streamer.end()
