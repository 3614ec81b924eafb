"""Products whose operands have a global scale for each row or batch.

Only `gemm`'s kernels apply those, and only in the form of a layer: tokens times a weight.
"""

from __future__ import annotations

import functools

import torch

from .. import dispatch
from ..core.epilogue import Epilogue
from ..core.operands import Operand, Product
from ..core.overlap import require_outputs_apart
from ..core.problems import Gemm
from .checks import Metadata, Signature, check_output, check_pair, signature

_NAMES = ("a", "b", "a.scales", "b.scales", "out", "a.global_scale", "b.global_scale")


@functools.lru_cache(maxsize=4096)
def plan_row_scaled(
    signatures: tuple[Signature, ...], out_dtype: torch.dtype | None, kernel: str
) -> tuple[Operand, Operand, dispatch.Plan]:
    """Takes the signatures of a, b, sfa, sfb and out, whose shape is right."""
    a, b, sfa, sfb, out = (Metadata(*fields) for fields in signatures)
    left, right = check_pair(a, b, sfa, sfb)
    check_output(out, out_dtype, tuple(out.shape), a.device)
    tokens, n = sorted((left.rows, right.rows))
    blocked = left.blocked and right.blocked
    problem = Gemm(tokens, n, left.k, left.batches, blocked, layer=True, one_scale=False)
    return left, right, dispatch.plan(problem, a.device, kernel)


@torch.library.custom_op("nvfp4_gemv::row_scaled_gemm", mutates_args=("out",))
def row_scaled_gemm_op(
    a: list[torch.Tensor],
    b: list[torch.Tensor],
    sfa: list[torch.Tensor],
    sfb: list[torch.Tensor],
    out: list[torch.Tensor],
    a_factors: list[torch.Tensor],
    b_factors: list[torch.Tensor],
    beta: float,
    out_dtype: torch.dtype | None,
    kernel: str,
) -> None:
    """Raw operands, a group at a time. Factors broadcast against [rows, 1, L] from the left."""
    groups = list(zip(a, b, sfa, sfb, out, a_factors, b_factors, strict=True))
    plans = [
        plan_row_scaled(tuple(map(signature, _NAMES[:5], x)), out_dtype, kernel) for x in groups
    ]
    named = {
        f"group {index}'s {name}" if len(groups) > 1 else name: tensor
        for index, group in enumerate(groups)
        for name, tensor in zip(_NAMES, group, strict=True)
    }
    require_outputs_apart({name: x for name, x in named.items() if name.endswith("out")}, named)

    for i, (left, right, plan) in enumerate(plans):
        result = out[i].detach() if out[i].dim() > 1 else out[i].detach().unsqueeze(1)
        if result.numel() == 0 or left.k == 0:
            result[...] = beta * result.float() if beta != 0 else 0.0
            continue
        sides = [
            (left.matrix(a[i], sfa[i]), a_factors[i]),
            (right.matrix(b[i], sfb[i]), b_factors[i]),
        ]
        if left.rows > right.rows:  # the tokens may be dequantised, so they are the smaller operand
            sides, result = sides[::-1], result.transpose(0, 1)
        (tokens, token_scales), (weight, row_scales) = sides
        epilogue = Epilogue(result, row_scales=row_scales, token_scales=token_scales, beta=beta)
        plan.launch(Product(tokens, weight, epilogue))
