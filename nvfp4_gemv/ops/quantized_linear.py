"""`linear` with NVFP4 activations: the W4A4 route."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from .. import tuning
from ..dispatch import Choice, Target, target_of
from ..dispatch.gemm import choose_gemm
from ..dispatch.linear import choose_linear
from ..dispatch.target import LinearProblem
from . import cutlass, decoded
from .operands import (
    Matrix,
    Metadata,
    Product,
    check_activations,
    check_bias,
    check_operand,
    check_weight,
    readable,
    signature,
)


@functools.lru_cache(maxsize=4096)
def _choose(problem: LinearProblem, target: Target, plain: bool, kernel: str) -> Choice:
    """`plain` is whether CUTLASS's epilogue can apply the scales and the bias."""
    if not plain and kernel.startswith("cutlass"):
        raise ValueError(f"kernel {kernel!r} expects single global scales, and a bfloat16 bias")
    choice = choose_gemm(problem, target, kernel)
    if plain and choice.name.startswith("cutlass"):
        return choice
    return choose_linear(problem, target, kernel)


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
    given = (x_codes, x_scales)
    x_codes, x_scales = (x.reshape(tokens, x.shape[-1]) for x in given)
    left = check_operand("x", *(Metadata(*signature("x", x)) for x in (x_codes, x_scales)))

    # CUTLASS's epilogue has one alpha, and takes the bias as the old value of the output.
    plain = token_scales.numel() == row_scales.numel() == 1 and (
        bias is None or bias.dtype == torch.bfloat16
    )
    problem = LinearProblem(tokens, right.rows, right.k)
    choice = _choose(problem, target_of(meta.device), plain, kernel)

    result = codes.new_empty((*leading, right.rows), dtype=torch.bfloat16)
    out = result.view(tokens, right.rows)
    if 0 in problem:
        return result.zero_() if bias is None else result.copy_(bias)
    if tuning.in_use and kernel == "auto":
        run = functools.partial(_run, *given, token_scales, codes, scales, row_scales, bias)
        case = tuning.Case("gemm", meta.device, (left, right, plain))
        if winner := tuning.overruling(case, choice.name, run):
            return run(winner)
    x, weight = (
        Matrix(left, *readable(left, x_codes, x_scales)),
        Matrix(right, *readable(right, codes, scales)),
    )
    if choice.name.startswith("cutlass"):
        if bias is not None:
            out.copy_(bias)
        product = Product(x, weight, out, token_scales.view(()) * row_scales.view(()), 1.0)
        cutlass.gemm(product, float(bias is not None), choice.config[0])
    else:
        each = token_scales.expand(*leading, 1).reshape(tokens, 1)
        tensors = (decoded.decode(x), weight.codes, weight.scales, out, row_scales, each, bias)
        decoded.linear_runner(choice.name, right)(*tensors, 1.0, 0.0, False, False, *choice.config)
    return result


quantized_linear_op = torch.library.custom_op("nvfp4_gemv::quantized_linear", _run, mutates_args=())


@quantized_linear_op.register_fake
def _(x_codes: torch.Tensor, *others: Any) -> torch.Tensor:
    return x_codes.new_empty((*x_codes.shape[:-1], others[2].shape[0]), dtype=torch.bfloat16)
