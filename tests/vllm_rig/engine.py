"""The job that runs an engine, and reports its log-probabilities and what computed them."""

import contextlib
from unittest import mock

import torch
from vllm import LLM, SamplingParams
from vllm.compilation.counter import compilation_counter
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights

from .building import simulated
from .processes import ENGINE

NEW_TOKENS = 4


def _sequences(llm, batch, adapter):
    """For each prompt: its tokens with the new ones, and every log-probability after each."""
    width = llm.model_config.get_vocab_size()
    greedy = SamplingParams(
        max_tokens=NEW_TOKENS,
        temperature=0,
        ignore_eos=True,
        detokenize=False,
        logprobs=width,
        prompt_logprobs=width,
    )
    prompts = [{"prompt_token_ids": tokens} for tokens in batch]
    lora = adapter and LoRARequest("adapter", 1, adapter)
    for request in llm.generate(prompts, greedy, lora_request=lora, use_tqdm=False):
        steps = [*request.prompt_logprobs[1:], *request.outputs[0].logprobs]
        tokens = [*request.prompt_token_ids, *request.outputs[0].token_ids]
        yield tokens, torch.tensor([[step[x].logprob for x in range(width)] for step in steps])


@contextlib.contextmanager
def _recorded_calls():
    """The calls that reach the library's own functions. A CUDA graph makes its own only once."""
    from nvfp4_gemv.integrations.vllm import operators

    calls = []

    def recording(name, function):
        def call(x, *arguments, **keywords):
            scales = keywords.get("input_scales") or [keywords["input_scale"]]
            calls.append((name, len(x), keywords["activations"], scales))
            return function(x, *arguments, **keywords)

        return call

    functions = {name: recording(name, getattr(operators, name)) for name in ("linear", "moe")}
    with mock.patch.multiple(operators, **functions):
        yield calls


def _merge_global_scales(model, kind):
    """As vLLM's own methods do: one for all the parts of each fused layer of this kind."""
    for name, scales in model.named_parameters():
        if name.endswith("row_scales") and kind in name:
            scales.data.copy_(scales.data.amax(-2, keepdim=True).expand_as(scales))


def run(model, batches, options=(), adapter=None, merged=(), capability=None):
    """`merged` are kinds of fused layers. Each is spoilt in turn, and then mended by reloading."""
    before = compilation_counter.clone()
    with _recorded_calls() as calls, simulated(capability):
        llm = LLM(model, **ENGINE | dict(options))
        try:
            module = llm.apply_model(lambda module: module)[0]

            def score(adapter=None):
                return [x for batch in batches for x in _sequences(llm, batch, adapter)]

            result = {"sequences": score()}
            if adapter:
                result["adapted"] = score(adapter)
            for kind in merged:
                _merge_global_scales(module, kind)
                result[f"merged {kind}"] = score()
                llm.collective_rpc("reload_weights")
                result[f"reloaded {kind}"] = score()
            result["calls"] = [
                (*call, [x if x is None else x.flatten().tolist() for x in scales])
                for *call, scales in calls
            ]
            result |= _describe(module)
            if llm.llm_engine.log_stats:
                metrics = (x for x in llm.get_metrics() if x.name.endswith("num_accepted_tokens"))
                result["accepted drafts"] = sum(x.value for x in metrics)
        finally:
            llm.llm_engine.engine_core.shutdown()
    for count in ("num_models_seen", "num_graphs_seen", "num_cudagraph_captured"):
        result[count] = getattr(compilation_counter, count) - getattr(before, count)
    return result


def _describe(model):
    layers = {
        name.removesuffix(".base_layer"): layer
        for name, layer in model.named_modules(remove_duplicate=False)
        if getattr(layer, "quant_method", None) and "._" not in name  # vLLM's private aliases
    }
    first_output = next(layer for name, layer in layers.items() if name.endswith("o_proj"))
    result = {
        "methods": {name: type(layer.quant_method).__name__ for name, layer in layers.items()},
        "gated": [name for name, x in layers.items() if getattr(x.quant_method, "gated", False)],
        "experts": [x.local_num_experts for x in layers.values() if hasattr(x, "expert_map")],
    }
    if hasattr(first_output, "row_scales"):  # as latent attention reads its weight
        result["read back"] = get_and_maybe_dequant_weights(first_output, torch.bfloat16).cpu()
    return result
