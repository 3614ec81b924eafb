"""Stream a model's answer to a prompt."""

from __future__ import annotations

import argparse
import copy
import os
import sys
import time
from typing import Any

import torch

from ..backends.target import target_of
from ..integrations.transformers import load_model, require_models_extra
from ..packed.module import has_packed_layers


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder or a hub id")
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--system", help="a system message for the chat template")
    parser.add_argument("--raw", action="store_true", help="continue the prompt, with no template")
    parser.add_argument("--max-new-tokens", type=int, default=256, metavar="N")
    parser.add_argument("--temperature", type=float, help="0 is greedy (default: the model's)")
    parser.add_argument("--top-p", type=float, help="(default: the model's)")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--device", help="(default: a GPU if there is one)")
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], help="(default: the model's)")
    parser.add_argument(
        "--activations",
        choices=["nvfp4", "fp8"],
        help="quantise them too in a prompt of over 16 tokens: quicker, and less exact",
    )


class _TimedStreamer:
    """Notes when the prompt and each token arrive, and passes them on to `text`, if any."""

    def __init__(self, text: Any) -> None:
        self.text = text
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        if self.text:
            self.text.put(tokens)

    def end(self) -> None:
        if not self.text:
            return
        self.text.end()
        start, first, *later = self.times
        speed = f", then {len(later) / (later[-1] - first):.1f} tokens/s" if later else ""
        count = 1 + len(later)
        print(f"[{count} tokens: the first in {first - start:.2f} s{speed}]", file=sys.stderr)


def _check(args: argparse.Namespace) -> None:
    if args.max_new_tokens < 1:
        raise ValueError(f"--max-new-tokens is {args.max_new_tokens}; expected at least 1")
    if args.temperature is not None and not args.temperature >= 0:
        raise ValueError(f"--temperature is {args.temperature}; expected 0 or more")
    if args.top_p is not None and not 0 < args.top_p <= 1:
        raise ValueError(f"--top-p is {args.top_p}; expected more than 0, and at most 1")


def _encode(tokenizer: Any, args: argparse.Namespace) -> list[int]:
    from jinja2 import TemplateError

    if tokenizer.chat_template and not args.raw:
        messages = [{"role": "system", "content": args.system}] if args.system else []
        messages.append({"role": "user", "content": args.prompt})
        try:
            encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        except TemplateError as error:
            raise ValueError(f"the chat template of {args.model} failed: {error}") from error
    elif args.system:
        raise ValueError("--system needs a chat template, and none is in use")
    else:
        encoded = tokenizer(args.prompt)
    if not encoded["input_ids"]:
        raise ValueError("--prompt is empty")
    return list(encoded["input_ids"])


def _settings(model: Any, tokenizer: Any, args: argparse.Namespace) -> Any:
    settings = copy.deepcopy(model.generation_config)
    if settings.eos_token_id is None:
        settings.eos_token_id = tokenizer.eos_token_id
    if args.top_p is not None:
        settings.do_sample, settings.top_p = True, args.top_p
    if args.temperature is not None:
        settings.do_sample, settings.temperature = args.temperature > 0, args.temperature or None
    return settings


def _seed(model: Any, seed: int | None) -> None:
    """The ranks of a sharded model must all draw the same tokens."""
    shared = [torch.seed() if seed is None else seed]
    if model.nvfp4_ranks > 1:
        torch.distributed.broadcast_object_list(shared)
    torch.manual_seed(shared[0])


def _mention_activations(model: Any) -> None:

    if target_of(model.device).fp4_tensor_cores and has_packed_layers(model):
        hint = "--activations nvfp4 reads long prompts on them, at some cost in accuracy"
        print(f"[This GPU has FP4 tensor cores: {hint}]", file=sys.stderr)


def run(args: argparse.Namespace) -> int:
    _check(args)
    require_models_extra()
    from transformers import TextStreamer

    from ..integrations.transformers.tokenizer import load_tokenizer

    speaks = os.environ.get("RANK", "0") == "0"
    dtype = args.dtype and getattr(torch, args.dtype)
    model = load_model(
        args.model, device=args.device, dtype=dtype, progress=speaks, activations=args.activations
    )
    if not model.can_generate():
        raise ValueError(f"{args.model} is a {type(model).__name__}, which does not generate text")
    if (tokenizer := load_tokenizer(args.model)) is None:
        raise ValueError(f"{args.model} has no tokenizer files, such as tokenizer.json")
    prompt, count = _encode(tokenizer, args), args.max_new_tokens
    if limit := getattr(model.config.get_text_config(), "max_position_embeddings", None):
        if len(prompt) >= limit:
            raise ValueError(f"the prompt has {len(prompt)} tokens; the model's context is {limit}")
        count = min(count, limit - len(prompt))
    if speaks and not args.activations:
        _mention_activations(model)
    _seed(model, args.seed)
    text = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if speaks else None
    tokens, settings = (
        torch.tensor([prompt], device=model.device),
        _settings(model, tokenizer, args),
    )
    settings.max_length, settings.max_new_tokens = None, count
    options = {"attention_mask": torch.ones_like(tokens), "streamer": _TimedStreamer(text)}
    model.generate(tokens, generation_config=settings, **options)
    if model.nvfp4_ranks > 1:
        torch.distributed.destroy_process_group()
    return 0
