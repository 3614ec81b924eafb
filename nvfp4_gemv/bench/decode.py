"""Decoding at batch 1 with models of two published shapes, before and after quantising."""

from __future__ import annotations

import collections
import gc
import importlib.util
import time
from typing import Any

import torch

from ..integrations.transformers import quantize_model
from .suite import Row, Suite

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
}
PROMPT_TOKENS = 128
NEW_TOKENS = 128
PROFILED_STEPS = 4
_WORKING_BYTES = 4e9  # beside the weights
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
    return {"tokens/s": speed, "ms": 1000 / speed, **_breakdown(decoder.step)}


def random_model(shape: dict[str, Any], device: str, quantized: bool) -> Any:
    """Made on the device a layer at a time, so that a quantised one never needs room in 16 bits."""
    from ..integrations.transformers.skeleton import build

    model = build(shape, torch.bfloat16)
    for part in (*model.model.layers, model):
        for module in part.modules():
            for name, empty in list(module.named_parameters(recurse=False)):
                if empty.is_meta:
                    values = torch.empty_like(empty, device=device)
                    values = values.fill_(1) if values.dim() == 1 else values.normal_(std=0.02)
                    setattr(module, name, torch.nn.Parameter(values, requires_grad=False))
        if quantized and part is not model:
            quantize_model(part, search=False)
    return model.to(device).eval()


def _fits_in_16_bits(shape: dict[str, Any]) -> bool:
    from ..integrations.transformers.skeleton import build

    size = sum(parameter.nbytes for parameter in build(shape, torch.bfloat16).parameters())
    return bool(size + _WORKING_BYTES < torch.cuda.mem_get_info()[0])


def _free_memory() -> None:
    gc.collect()  # a decoder and its step refer to each other
    torch.cuda.empty_cache()


def measure(name: str, shape: dict[str, Any]) -> list[Row]:
    """A GPU that is too small for the 16-bit model has no row for it, and no speed-up."""
    results: dict[str, Row] = {}
    _free_memory()
    if _fits_in_16_bits(shape):
        results["bf16"] = _measure(random_model(shape, "cuda", quantized=False), "bf16")
        _free_memory()
    model = random_model(shape, "cuda", quantized=True)
    results["NVFP4"] = _measure(model, "NVFP4")
    results["NVFP4, head too"] = _measure(quantize_model(model, skip=(), search=False), "NVFP4")
    baseline = float(results.get("bf16", {}).get("ms") or 0)
    return [
        {
            "shape": name,
            "weights": weights,
            **row,
            "speed-up": baseline / float(row["ms"] or 0) or None,
        }
        for weights, row in results.items()
    ]


_SUITE = Suite(
    f"Random weights at batch 1: {NEW_TOKENS} tokens after a prompt of {PROMPT_TOKENS}",
    [lambda: measure("Llama-3.1-8B", LLAMA_8B), lambda: measure("Qwen3-30B-A3B", QWEN3_30B_A3B)],
)
SUITES = {"decode": _SUITE} if importlib.util.find_spec("transformers") else {}
