"""`model.generate` on models of published shapes, before and after quantising."""

from __future__ import annotations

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
QWEN3_5_9B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
PROMPT_TOKENS = 128
NEW_TOKENS = 512
# An eager step takes the host the same time at any length, so fewer of them will do.
EAGER_TOKENS = 32
_WORKING_BYTES = 4e9  # beside the weights


def tokens_a_second(model: Any, batch: int, count: int, **options: Any) -> float:
    """Of a whole call, with its prompt and any capture, once another has warmed the libraries."""
    prompt = torch.randint(model.config.vocab_size, (batch, PROMPT_TOKENS), device=model.device)
    options |= {"attention_mask": torch.ones_like(prompt), "max_new_tokens": count}
    for _ in range(2):
        start = time.perf_counter()
        text = model.generate(input_ids=prompt, eos_token_id=None, **options).cpu()
    return float((text.numel() - prompt.numel()) / (time.perf_counter() - start))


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
    gc.collect()
    torch.cuda.empty_cache()


def _with_adapter(model: Any) -> Any:
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear")).eval()


def measure(name: str, shape: dict[str, Any], is_whole_table: bool = False) -> list[Row]:
    """A GPU that is too small for the 16-bit model has no figures for it."""
    cases: dict[str, Any] = {"batch 1": (1, lambda model: model)}
    if is_whole_table:
        cases["batch 16"] = (16, lambda model: model)
    if is_whole_table and importlib.util.find_spec("peft"):
        cases["batch 1, with LoRA"] = (1, _with_adapter)
    rows: dict[str, Row] = {case: {"shape": name, "call": case, "bf16": None} for case in cases}
    for weights, count in (("bf16", EAGER_TOKENS), ("NVFP4", NEW_TOKENS)):
        _free_memory()
        if weights == "NVFP4" or _fits_in_16_bits(shape):
            model = random_model(shape, "cuda", quantized=weights == "NVFP4")
            for case, (batch, prepare) in cases.items():
                rows[case][weights] = tokens_a_second(prepare(model), batch, count)
            del model
    for row in rows.values():
        row["speed-up"] = row["bf16"] and float(row["NVFP4"] or 0) / float(row["bf16"])
    return list(rows.values())


def measure_compiled() -> Row:
    """The fastest way that transformers has for the 16-bit model. Compiling takes minutes."""
    _free_memory()
    model, options = random_model(LLAMA_8B, "cuda", False), {"cache_implementation": "static"}
    return {"shape": "Llama-3.1-8B", "bf16": tokens_a_second(model, 1, NEW_TOKENS, **options)}


_TITLE = f"Decoding by `model.generate`, after a prompt of {PROMPT_TOKENS} (tokens a second)"
_CASES = [
    lambda: measure("Llama-3.1-8B", LLAMA_8B, is_whole_table=True),
    lambda: measure("Qwen3-30B-A3B", QWEN3_30B_A3B),
    lambda: measure("Qwen3.5-9B", QWEN3_5_9B),
]
_SUITES = {
    "decode": Suite(_TITLE, _CASES),
    "decode-compiled": Suite(
        f"{_TITLE}, with a static cache and torch.compile", [measure_compiled]
    ),
}
SUITES = _SUITES if importlib.util.find_spec("transformers") else {}
