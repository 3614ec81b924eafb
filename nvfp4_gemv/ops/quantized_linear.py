"""`linear` with NVFP4 activations: the W4A4 route."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from .. import dispatch
from ..core.epilogue import Epilogue
from ..core.operands import Product
from ..core.problems import Gemm
from .checks import Metadata, check_activations, check_bias, check_by_rank, check_weight, signature

plan_quantized = functools.lru_cache(maxsize=4096)(dispatch.plan)


def _run(
    x_codes: torch.Tensor,
    x_scales: torch.Tensor,
    token_scales: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    row_scales: torch.Tensor,
    bias: torch.Tensor | None,
    kernel: str,
) -> torch.Tensor:
    *leading, row_bytes = x_codes.shape
    meta = Metadata(*signature("weight", codes))
    right = check_weight(meta, Metadata(*signature("weight.scales", scales)))
    check_activations(((2 * row_bytes,), torch.bfloat16, x_codes.device), meta, right.k)
    if bias is not None:
        check_bias((bias.shape, bias.dtype, bias.device), right.rows, meta.device)
    tokens = math.prod(leading)
    if x_codes.dim() != 2:
        x_codes, x_scales = (x.reshape(tokens, x.shape[-1]) for x in (x_codes, x_scales))
    left = check_by_rank("x", *(Metadata(*signature("x", x)) for x in (x_codes, x_scales)))

    one_scale = token_scales.numel() == row_scales.numel() == 1 and (
        bias is None or bias.dtype == torch.bfloat16
    )
    blocked = left.blocked and right.blocked
    problem = Gemm(tokens, right.rows, right.k, 1, blocked, layer=True, one_scale=one_scale)
    plan = plan_quantized(problem, meta.device, kernel)

    result = codes.new_empty((*leading, right.rows), dtype=torch.bfloat16)
    if 0 in (tokens, right.rows, right.k):
        return result.zero_() if bias is None else result.copy_(bias)
    if token_scales.numel() > 1:
        token_scales = token_scales.expand(*leading, 1).reshape(tokens, 1)
    else:
        token_scales = token_scales.view(1)  # by which `tokens_first` knows a layer
    epilogue = Epilogue(result.view(tokens, right.rows), 1.0, row_scales, token_scales, bias)
    plan.launch(Product(left.matrix(x_codes, x_scales), right.matrix(codes, scales), epilogue))
    return result


quantized_linear_op = torch.library.custom_op("nvfp4_gemv::quantized_linear", _run, mutates_args=())


@quantized_linear_op.register_fake
def _(x_codes: torch.Tensor, *others: Any) -> torch.Tensor:
    return x_codes.new_empty((*x_codes.shape[:-1], others[2].shape[0]), dtype=torch.bfloat16)
