"""Decoding at batch 1 with a model of Llama-3.1-8B's shape, before and after quantising."""

from __future__ import annotations

import collections
import importlib.util
import time
from typing import Any

import torch

from ..integrations.transformers import quantize_model
from .suite import Row, Suite

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
PROMPT_TOKENS = 128
NEW_TOKENS = 128
PROFILED_STEPS = 4
# Words in kernels' names.
_KINDS = {
    "norms": ("norm",),
    "NVFP4 layers": ("nvfp4",),
    "attention": ("fmha", "sdpa", "flash", "softmax"),
    "cuBLAS": ("nvjet", "gemm", "gemv", "cublas"),
}


def _breakdown(step: Any) -> dict[str, float]:
    """Milliseconds a token. Where kernels overlap, the time goes to the earlier one."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(PROFILED_STEPS):
            step()
        torch.cuda.synchronize()
    kernels = [x for x in profile.events() if x.device_type.name == "CUDA"]
    kernels.sort(key=lambda kernel: kernel.time_range.end)
    totals: dict[str, float] = collections.defaultdict(float)
    end = kernels[0].time_range.start if kernels else 0
    for kernel in kernels:
        name = kernel.name.lower()
        kind = next((x for x, words in _KINDS.items() if any(w in name for w in words)), "other")
        totals[kind] += (kernel.time_range.end - end) / 1000 / PROFILED_STEPS
        end = kernel.time_range.end
    return {f"{kind} (ms)": totals[kind] for kind in (*_KINDS, "other")}


def _measure(model: Any, weights: str) -> Row:
    from ..integrations.transformers.decode import Decoder

    prompt = torch.randint(model.config.vocab_size, (PROMPT_TOKENS,)).tolist()
    count = NEW_TOKENS + PROFILED_STEPS
    decoder = Decoder(model, prompt, count, model.generation_config)
    decoder.count = NEW_TOKENS
    times = [time.perf_counter() for _ in decoder]
    if not all(layer.values.isfinite().all() for layer in decoder.cache.layers):
        raise RuntimeError(f"the {weights} model's activations are not finite")
    speed = (len(times) - 1) / (times[-1] - times[0])
    return {"weights": weights, "tokens/s": speed, "ms": 1000 / speed, **_breakdown(decoder.step)}


def measure() -> list[Row]:
    import transformers

    with torch.device("cuda"):
        config = transformers.CONFIG_MAPPING["llama"](**LLAMA_8B)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    rows = [_measure(model, "bf16"), _measure(quantize_model(model), "NVFP4")]
    rows.append(_measure(quantize_model(model, skip=()), "NVFP4, head too"))
    for row in rows:
        row["speed-up"] = float(row["tokens/s"] or 0) / float(rows[0]["tokens/s"] or 0)
    return rows


_TITLE = f"Llama-3.1-8B's shape at batch 1: {NEW_TOKENS} tokens after a prompt of {PROMPT_TOKENS}"
SUITES = {"decode": Suite(_TITLE, [measure])} if importlib.util.find_spec("transformers") else {}
