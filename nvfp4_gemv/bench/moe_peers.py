"""Humming's and Marlin's whole MoE layers, launched as vLLM launches them. Both need vLLM."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch

from ..core.tensor import NVFP4Tensor
from .peers import humming_config, humming_layers

# Takes the tokens, their experts' ids, and those experts' weights.
MoeLayer = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

_INDEXED = json.dumps({"gemm_type": "indexed"})


def _in_halves(gate_up: NVFP4Tensor) -> NVFP4Tensor:
    """The peers take all the gates' rows, and then all the values'."""
    parts = (gate_up.data, gate_up.scales.view(torch.uint8))
    codes, scales = (torch.cat([part[:, 0::2], part[:, 1::2]], 1) for part in parts)
    return NVFP4Tensor(codes, scales, gate_up.global_scale, scale_layout="linear")


def _humming_moe(
    layers: list[Any], use_pdl: bool, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.moe_align_block_size import moe_align_block_size
    from vllm.model_executor.layers.fused_moe.moe_fused_mul_sum import moe_fused_mul_sum
    from vllm.model_executor.layers.quantization.utils.humming import activation

    @functools.cache  # both products share one sort if their tiles hold as many tokens
    def route(block: int) -> dict[str, torch.Tensor]:
        parts = moe_align_block_size(ids, block, layers[0].num_experts, ignore_invalid_experts=True)
        return dict(zip(("sorted_ids", "expert_ids", "num_tokens_padded"), parts, strict=True))

    def product(layer: Any, inputs: torch.Tensor, top_k: int) -> Any:
        config = humming_config(layer, ids.numel(), "indexed")
        return layer.forward(
            inputs,
            outputs=x.new_empty((ids.numel(), layer.shape_n)),
            top_k=top_k,
            valid_shape_m=ids.numel(),
            compute_config=_INDEXED,
            tuning_config=json.dumps(config | {"use_pdl": True} if use_pdl else config),
            **route(config["block_shape"][0]),
        )

    gate_up, down = layers
    hidden, _, _ = import_module("humming.forward").may_process_input(
        down.humming_config,
        inputs=product(gate_up, x, ids.shape[1]),
        use_pdl=use_pdl,
        **activation.get_humming_activation(MoEActivation.SILU),
    )
    rows = product(down, hidden, 1).view(*ids.shape, -1)
    result: torch.Tensor = moe_fused_mul_sum(rows, weights, topk_ids=ids)
    return result


def humming(gate_up: NVFP4Tensor, down: NVFP4Tensor) -> list[MoeLayer]:
    """With its own settings, and the same with dependent launch."""
    if not (find_spec("vllm") and find_spec("humming")):
        return []
    layers = humming_layers([_in_halves(gate_up), down])
    return [functools.partial(_humming_moe, layers, use_pdl) for use_pdl in (False, True)]


def marlin(gate_up: NVFP4Tensor, down: NVFP4Tensor) -> list[MoeLayer]:
    if not find_spec("vllm"):
        return []
    from vllm._custom_ops import moe_sum
    from vllm.model_executor.layers.fused_moe.experts.marlin_moe import fused_marlin_moe
    from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4
    from vllm.scalar_type import scalar_types

    experts, h, i = down.shape
    sizes = SimpleNamespace(
        num_experts=experts,
        hidden_size=h,
        intermediate_size_per_partition=i,
        params_dtype=torch.bfloat16,
    )
    parts = [
        part
        for w in (_in_halves(gate_up), down)
        for part in (w.data, w.scales.view(torch.float8_e4m3fn), w.scale_or_one().repeat(experts))
    ]
    names = ("w1", "w1_scale", "global_scale1", "w2", "w2_scale", "global_scale2")
    repacked = marlin_utils_fp4.prepare_nvfp4_moe_layer_for_marlin(sizes, *parts, True)
    run = functools.partial(
        fused_marlin_moe,
        **dict(zip(names, repacked, strict=True)),
        bias1=None,
        bias2=None,
        quant_type_id=scalar_types.float4_e2m1f.id,
        moe_sum=lambda rows, out, *unused: moe_sum(rows, out) or out,
        workspace=marlin_utils.get_marlin_workspace(down.device),
    )
    return [lambda x, ids, weights: run(x, topk_ids=ids, topk_weights=weights)]
