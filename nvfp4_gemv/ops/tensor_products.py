"""`gemv`, `gemm` and `grouped_gemm` of NVFP4Tensors: PyTorch's order, and both global scales."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..core.arguments import require_device, require_tensor
from ..core.formats import BLOCK
from ..core.layouts import six_d_view
from ..core.tensor import NVFP4Tensor, require_nvfp4
from .checks import Factor, check_output, traceable
from .row_scaled_gemm import row_scaled_gemm_op

# Multiplies raw operands. It takes lists of a, b, sfa, sfb, out and alpha. An eager `gemm` may get
# one more, of a second scale.
RawProducts = Callable[..., object]


class _Group(NamedTuple):
    a: NVFP4Tensor
    b: NVFP4Tensor
    out: torch.Tensor  # batch last
    result: torch.Tensor  # the same memory, as the caller sees it


def require_operand(name: str, operand: object) -> None:
    """For a product that was given no scales."""
    if type(operand) is torch.Tensor:
        raise TypeError(
            f"{name} must be an NVFP4Tensor, or codes that come with sfa and sfb; got a Tensor"
        )
    require_nvfp4(name, operand)


def require_no_layout(scale_layout: object) -> None:
    if scale_layout is not None:
        raise ValueError(
            f"scale_layout is {scale_layout!r}; expected none, since an NVFP4Tensor has its own"
        )


def _result_shape(op: str, a: torch.Size, b: torch.Size, where: str) -> tuple[int, ...]:
    if len(a) not in (2, 3):
        raise ValueError(f"{where}a has shape {list(a)}; expected [M, K] or [L, M, K]")
    *batches, m, k = a
    n = 1 if op == "gemv" or len(b) < 2 else b[-2]
    if b == (*batches, n, k):
        return (*batches, m, n)
    takes_vectors = op == "gemv" or not batches
    if takes_vectors and b == (*batches, k):
        return (*batches, m)
    matrix = ", ".join(map(str, (*batches, 1 if op == "gemv" else "N", k)))
    vectors = f"{[*batches, k]} or " if takes_vectors else ""
    raise ValueError(
        f"{where}b has shape {list(b)}; expected {vectors}[{matrix}] for {op} with a {list(a)}"
    )


def _one_row_each(vectors: NVFP4Tensor) -> NVFP4Tensor:
    """[L, K] as [L, 1, K]."""
    scales, scale = vectors.to_layout("linear").scales, vectors.global_scale
    scale = None if scale is None else scale.unsqueeze(-1)
    return NVFP4Tensor.unchecked(
        vectors.data[:, None], scales[:, None], scale, scale_layout="linear"
    )


def _batch_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.permute(1, 2, 0) if tensor.dim() == 3 else tensor


def _group(
    op: str, a: NVFP4Tensor, b: NVFP4Tensor, out: torch.Tensor | None, dtype: object, where: str
) -> _Group:
    require_device(f"{where}b", b.device, "a", a.device)
    shape = _result_shape(op, a.shape, b.shape, where)
    if out is None:
        out = a.data.new_empty(shape, dtype=check_output(None, dtype, shape, a.device))
    require_tensor(f"{where}out", out)
    if out.shape != shape:
        raise ValueError(f"{where}out has shape {list(out.shape)}; expected {list(shape)}")
    if (a.data.dim(), b.data.dim()) == (3, 2):
        return _Group(a, _one_row_each(b), _batch_last(out.unsqueeze(-1)), out)
    return _Group(a, b, _batch_last(out), out)


def _raw_scales(tensor: NVFP4Tensor) -> torch.Tensor:
    """In a form that fits one layout, so that each group can have its own."""
    scales = tensor.scales
    if tensor.scale_layout == "linear":
        return scales.unsqueeze(-1) if scales.dim() == 2 else _batch_last(scales)
    batches, rows, k = (1, 1, *tensor.shape)[-3:]
    return six_d_view(scales, rows, k // BLOCK, batches)


def _scalar(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(()) if tensor.dim() else tensor


def _times_alphas(scales: list[torch.Tensor], alphas: Sequence[Factor]) -> list[torch.Tensor]:
    if any(number != 1 for _, number in alphas):
        scales = list(torch._foreach_mul(scales, [number for _, number in alphas]))
    return [
        scale if alpha is None else scale * _scalar(alpha)
        for scale, (alpha, _) in zip(scales, alphas, strict=True)
    ]


def multiply_tensors(
    op: str,
    a: Sequence[Any],
    b: Sequence[Any],
    out: Sequence[torch.Tensor | None],
    alphas: Sequence[Factor],
    beta: float,
    out_dtype: torch.dtype | None,
    kernel: str,
    raw_products: RawProducts,
) -> list[torch.Tensor]:
    """The lists have an item for each group, and the operands have passed `require_operand`."""
    groups = [
        _group(op, *group, out_dtype, f"group {index}: " if op == "grouped_gemm" else "")
        for index, group in enumerate(zip(a, b, out, strict=True))
    ]
    sides = [x.a for x in groups], [x.b for x in groups]
    codes = [[_batch_last(traceable(x.data)) for x in side] for side in sides]
    scales = [[_raw_scales(x) for x in side] for side in sides]
    raw = (*codes, *scales, [x.out for x in groups])
    left, right = ([x.scale_or_one().detach() for x in side] for side in sides)
    if all(scale.numel() == 1 for scale in left + right):
        left, right = ([_scalar(x) for x in side] for side in (left, right))
        is_eager_gemm = op == "gemm" and not torch.compiler.is_compiling()
        if is_eager_gemm and alphas[0][0] is None and alphas[0][1] == 1:
            raw_products(*raw, left, right)  # its kernels multiply the two in passing
        else:
            # One launch for all the groups. A lone group's plain product can be recorded.
            joint = [left[0] * right[0]] if len(left) == 1 else torch._foreach_mul(left, right)
            raw_products(*raw, _times_alphas(list(joint), alphas))
    else:
        by_row = ([_batch_last(x) for x in side] for side in (_times_alphas(left, alphas), right))
        row_scaled_gemm_op(*raw, *by_row, beta, out_dtype, kernel)
    return [x.result for x in groups]
