"""The layers' products as operators.

vLLM traces a model once for every token count, so a choice by that count has to be inside one.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ...core.swiglu import SwiGLU
from ...core.tensor import NVFP4Tensor
from ...ops.linear import linear
from ...ops.moe import moe
from ...packed.nvfp4 import MAX_EXACT_TOKENS


def _weight(codes: torch.Tensor, scales: torch.Tensor, row_scales: torch.Tensor) -> NVFP4Tensor:
    layout: Any = "blocked" if scales.dim() == 1 else "linear"
    return NVFP4Tensor.unchecked(codes, scales, row_scales, scale_layout=layout)


def _activations_for(x: torch.Tensor, wanted: str | None) -> Any:
    return None if wanted == "nvfp4" and x.shape[:-1].numel() <= MAX_EXACT_TOKENS else wanted


@torch.library.custom_op("nvfp4_gemv::vllm_linear", mutates_args=())
def linear_op(
    x: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    row_scales: torch.Tensor,
    input_scale: torch.Tensor | None,
    bias: torch.Tensor | None,
    activations: str | None,
    gated: bool,
) -> torch.Tensor:
    chosen = _activations_for(x, activations)
    return linear(
        x,
        _weight(codes, scales, row_scales),
        bias,
        static_weight=True,
        gated=gated,
        activations=chosen,
        input_scale=input_scale if chosen else None,
    )


@linear_op.register_fake
def _(x: torch.Tensor, codes: torch.Tensor, *others: Any) -> torch.Tensor:
    gated = others[-1]
    return x.new_empty((*x.shape[:-1], codes.shape[0] // (1 + gated)))


@torch.library.custom_op("nvfp4_gemv::vllm_moe", mutates_args=())
def moe_op(
    x: torch.Tensor,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    up_codes: torch.Tensor,
    up_scales: torch.Tensor,
    up_row_scales: torch.Tensor,
    up_input_scale: torch.Tensor | None,
    down_codes: torch.Tensor,
    down_scales: torch.Tensor,
    down_row_scales: torch.Tensor,
    down_input_scale: torch.Tensor | None,
    up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
    activations: str | None,
    activation: str,
    terms: Sequence[float],
) -> torch.Tensor:
    """The last two are as `flattened` gives them."""
    chosen = _activations_for(x, activations)
    function: Any = activation
    if terms:
        function = SwiGLU(terms[0], terms[1], mode=function, alpha=terms[2], offset=terms[3])
    return moe(
        x,
        _weight(up_codes, up_scales, up_row_scales),
        _weight(down_codes, down_scales, down_row_scales),
        expert_ids,
        expert_weights,
        biases=(up_bias, down_bias),
        activation=function,
        activations=chosen,
        input_scales=(up_input_scale, down_input_scale) if chosen else (None, None),
    )


@moe_op.register_fake
def _(x: torch.Tensor, *others: Any) -> torch.Tensor:
    return x.new_empty(x.shape)
