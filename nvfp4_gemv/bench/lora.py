"""A LoRA step on a few layers of a mixture, before and after quantising."""

from __future__ import annotations

import importlib.util
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from ..integrations.transformers import quantize_model
from .decode import QWEN3_30B_A3B, random_model
from .suite import Row, Suite

LAYERS = 4
# The vocabulary is cut as the layers are, so that the head keeps its share of the time.
SHAPE = QWEN3_30B_A3B | {"num_hidden_layers": LAYERS, "vocab_size": 12672}
TOKENS = (512, 2048, 8192)
TURNS = 9
# What each model leaves in 16 bits.
_QUANTIZED = {"NVFP4 experts": ("lm_head", "self_attn"), "all NVFP4": ("lm_head",)}


def step_of(model: Any) -> Callable[[torch.Tensor], None]:
    """A step of training on some tokens, with adapters on attention."""
    import peft

    config = peft.LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"])
    model = peft.get_peft_model(model, config).train()
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=1e-5)

    def step(tokens: torch.Tensor) -> None:
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if not loss.isfinite():  # which also waits for the GPU
            raise RuntimeError("the loss is not finite")

    return step


def _milliseconds(step: Callable[[torch.Tensor], None], tokens: torch.Tensor) -> float:
    start = time.perf_counter()
    step(tokens)
    return 1000 * (time.perf_counter() - start)


def measure() -> list[Row]:
    steps = {"bf16": step_of(random_model(SHAPE, "cuda", quantized=False))}
    for name, skip in _QUANTIZED.items():
        model = random_model(SHAPE, "cuda", quantized=False)
        steps[name] = step_of(quantize_model(model, skip=skip, search=False))
    rows = []
    for count in TOKENS:
        tokens = torch.randint(model.config.vocab_size, (1, count), device="cuda")
        turns = [[_milliseconds(step, tokens) for step in steps.values()] for _ in range(TURNS)]
        times = dict(zip(steps, map(statistics.median, zip(*turns, strict=True)), strict=True))
        row: Row = {"tokens": count, **times}
        rows.append(row | {f"{name} / bf16": times[name] / times["bf16"] for name in _QUANTIZED})
    return rows


_SUITE = Suite(f"A LoRA step on {LAYERS} layers of Qwen3-30B-A3B's shape (ms)", [measure])
SUITES = {"lora": _SUITE} if importlib.util.find_spec("peft") else {}
