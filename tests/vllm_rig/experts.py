"""A job that loads one layer of experts, and runs it beside vLLM's own activation in float32."""

from unittest import mock

import torch
from vllm.model_executor.layers import activation as layers
from vllm.model_executor.layers.fused_moe import FusedMoEFactory, FusedMoEParallelConfig
from vllm.model_executor.layers.quantization.utils import quant_utils

import nvfp4_gemv as nv
from nvfp4_gemv.checkpoint import modelopt, writing
from nvfp4_gemv.testing.reference import random_values

from .building import configured

EXPERTS, HIDDEN, TOKENS = 3, 64, 20
PARTS = ("gate_proj", "up_proj", "down_proj")


def stored(weights, biases, is_modelopt):
    """With the placeholder of 1 for each input scale."""
    write = modelopt.stored_tensors if is_modelopt else writing.stored_tensors
    for (expert, part), weight in weights.items():
        layer = nv.NVFP4Linear(weight, input_scale=1.0)
        yield from write(f"{expert}.{part}.weight", layer.weight).items()
    yield from ((f"{expert}.{part}.bias", bias) for (expert, part), bias in biases.items())


def built(config, rank, ranks, **options):
    make = FusedMoEParallelConfig.make

    def cut(*arguments, **keywords):
        parallel = make(*arguments, **keywords)
        parallel.tp_size, parallel.tp_rank = ranks, rank
        return parallel

    options |= {"quant_config": config.quant_config, "prefix": f"layers.{rank}.mlp.experts"}
    with mock.patch.object(FusedMoEParallelConfig, "make", cut):
        return FusedMoEFactory(EXPERTS, 2, HIDDEN, **options).routed_experts


def run(model, options, reference=(), inner=64, ranks=1, omit="", trained_for=None):
    """`reference` is one of vLLM's activations and its arguments. The ranks run in turn."""
    weights, biases = {}, {}
    for seed, key in enumerate((i, part) for i in range(EXPERTS) for part in PARTS):
        shape = (HIDDEN, inner) if key[1] == "down_proj" else (inner, HIDDEN)
        weights[key] = nv.quantize(random_values(shape, torch.float32, "cpu", seed), 2.0**-8)
        if options.get("has_bias"):
            biases[key] = 4 * random_values(shape[:1], torch.bfloat16, "cpu", seed)
    x = random_values((TOKENS, HIDDEN), torch.bfloat16, "cpu", 99)
    shares, ids = random_values((TOKENS, EXPERTS), torch.float32, "cpu").softmax(-1).topk(2)
    options |= {"qat_activation_key": trained_for and getattr(quant_utils, trained_for)}

    with configured(model) as config:
        device, result = config.device_config.device, 0
        for rank in range(ranks):
            with torch.device(device):
                layer = built(config, rank, ranks, intermediate_size=inner, **options)
            method = layer.quant_method
            if not reference:
                return {"method": type(method).__name__}
            tensors = stored(weights, biases, "ModelOpt" in type(method).__name__)
            list(layer.load_weights(pair for pair in tensors if pair[0] != omit))
            method.process_weights_after_loading(layer)
            result += method.apply(layer, *(t.to(device) for t in (x, shares, ids))).float().cpu()
        with mock.patch.object(layers.current_platform, "is_cuda_alike", lambda: False):
            activation = getattr(layers, reference[0])(*reference[1:]).forward_native

    def linear(rows, *key):
        return rows @ weights[key].dequantize().T + biases.get(key, 0)

    expected = 0
    for expert in range(EXPERTS):
        hidden = activation(torch.cat([linear(x.float(), expert, part) for part in PARTS[:2]], 1))
        expected += linear(hidden, expert, "down_proj") * (shares * (ids == expert)).sum(1)[:, None]
    scaled = [name for name, _ in layer.named_parameters() if name.endswith("activation_scale")]
    return {"result": result, "expected": expected, "scaled": scaled}
