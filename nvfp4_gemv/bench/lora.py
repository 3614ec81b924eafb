"""A LoRA step on a few layers, before and after quantising."""

from __future__ import annotations

import importlib.util
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .decode import LLAMA_8B, QWEN3_30B_A3B, random_model
from .suite import Row, Suite

LAYERS = 4
# The vocabulary is cut as the layers are, so that the head keeps its share of the time.
MIXTURE = QWEN3_30B_A3B | {"num_hidden_layers": LAYERS, "vocab_size": 12672}
DENSE = LLAMA_8B | {"num_hidden_layers": LAYERS, "vocab_size": 16000}
TOKENS = (512, 2048, 8192)
TURNS = 9
_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")


def step_of(model: Any, targets: Any = _ATTENTION) -> Callable[[torch.Tensor], None]:
    """A step of training on some tokens."""
    import peft

    config = peft.LoraConfig(r=16, target_modules=targets)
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


def measure(name: str, shape: dict[str, Any], targets: Any) -> list[Row]:
    steps = [step_of(random_model(shape, "cuda", packed), targets) for packed in (False, True)]
    rows: list[Row] = []
    for count in TOKENS:
        tokens = torch.randint(shape["vocab_size"], (1, count), device="cuda")
        turns = [[_milliseconds(step, tokens) for step in steps] for _ in range(TURNS)]
        plain, ours = map(statistics.median, zip(*turns, strict=True))
        rows.append(
            {"shape": name, "tokens": count, "bf16": plain, "NVFP4": ours, "ratio": ours / plain}
        )
    return rows


_CASES = [
    partial(measure, "Llama-3.1-8B", DENSE, "all-linear"),
    partial(measure, "Qwen3-30B-A3B", MIXTURE, _ATTENTION),
]
_SUITE = Suite(f"A LoRA step on {LAYERS} layers (ms)", _CASES)
SUITES = {"lora": _SUITE} if importlib.util.find_spec("peft") else {}
