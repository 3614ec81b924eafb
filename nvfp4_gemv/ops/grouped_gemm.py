"""Several products of NVFP4 matrices, each with its own sizes, in one launch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch.autograd import forward_ad

from .. import dispatch
from ..backends.native import alpha_lists
from ..core.arguments import require_device, require_dtype, require_tensor
from ..core.epilogue import Epilogue
from ..core.layout_choice import UNSTATED, LayoutPair, ScaleLayout, layout_pair
from ..core.operands import Product
from ..core.overlap import require_outputs_apart
from ..core.problems import MAX_GROUPS, GroupedGemm
from ..core.tangents import refuse_tangents
from ..core.tensor import NVFP4Tensor
from .checks import Factor, require_raw, signature, split_alpha, traceable
from .product import INPUTS, Shapes, check_product, empty_result
from .tensor_products import multiply_tensors, require_no_layout, require_operand

Tensors = Sequence[torch.Tensor]


def grouped_gemm(
    a: Tensors | Sequence[NVFP4Tensor],
    b: Tensors | Sequence[NVFP4Tensor],
    sfa: Tensors | None = None,
    sfb: Tensors | None = None,
    out: Tensors | None = None,
    *,
    scale_layout: ScaleLayout | LayoutPair | None = None,
    alpha: float | torch.Tensor | Sequence[float | torch.Tensor] = 1.0,
    out_dtype: torch.dtype | None = None,
    kernel: str = "auto",
) -> list[torch.Tensor]:
    """`gemm` for each group. Up to 16 groups share their launches.

    Args:
        a, b, sfa, sfb, out: A list of each, with an item for each group, as `gemm` takes it.
        scale_layout: As in `gemm`, for all the groups: one layout, or a tuple for `sfa` and `sfb`.
        alpha: One for all, or one for each group: a list, or a float32 tensor on the device.
        out_dtype: float16 (the default) or bfloat16, for all the groups.
        kernel: "auto", or another of `kernels("grouped_gemm", device)`.

    Example:
        >>> import torch, nvfp4_gemv as nv
        >>> a = [nv.quantize(torch.ones(1, 64)), nv.quantize(torch.ones(2, 32))]
        >>> b = [nv.quantize(torch.ones(3, 64)), nv.quantize(torch.ones(1, 32))]
        >>> [y.tolist() for y in nv.grouped_gemm(a, b)]
        [[[64.0, 64.0, 64.0]], [[32.0], [32.0]]]
    """
    if forward_ad._current_level >= 0:
        refuse_tangents(locals())
    is_raw = sfa is not None or sfb is not None
    operands: dict[str, Any] = {"a": a, "b": b} | ({"sfa": sfa, "sfb": sfb} if is_raw else {})
    for name, items in operands.items():
        _check_list(name, items, a, require_raw if is_raw else require_operand)
    if out is not None:
        _check_list("out", out, a, require_tensor)
    factors = _factors(alpha, a)
    if is_raw:
        if isinstance(scale_layout, list):  # here, that would look like one for each group
            raise TypeError("scale_layout must be one layout or a tuple for (sfa, sfb), got list")
        lists = list(operands.values())
        return _of_raw(lists, out, factors, out_dtype, kernel, layout_pair(scale_layout))

    def raw_products(*lists: Tensors) -> None:
        joint: list[Factor] = [(factor, 1.0) for factor in lists[5]]
        _of_raw(lists[:4], lists[4], joint, out_dtype, kernel, UNSTATED)

    require_no_layout(scale_layout)
    if not a:
        return []
    outs = [None] * len(a) if out is None else out
    return multiply_tensors(
        GroupedGemm.op, a, b, outs, factors, 0.0, out_dtype, kernel, raw_products
    )


def _of_raw(
    lists: Sequence[Tensors],
    out: Tensors | None,
    factors: list[Factor],
    out_dtype: torch.dtype | None,
    kernel: str,
    layouts: LayoutPair,
) -> list[torch.Tensor]:
    a, b, sfa, sfb = lists
    if not torch.compiler.is_compiling():
        return _run(a, b, sfa, sfb, out, factors, out_dtype, kernel, layouts)
    inputs = [[traceable(tensor) for tensor in items] for items in lists]
    if out is None:
        out = [empty_result("gemm", x, y, out_dtype) for x, y in zip(a, b, strict=True)]
    if a:
        _grouped_gemm_op(*inputs, list(out), *alpha_lists(factors), out_dtype, kernel, *layouts)
    return list(out)


def _check_list(
    name: str, items: object, a: Sequence[object], require: Callable[[str, object], None]
) -> None:
    if not isinstance(items, list | tuple):
        raise TypeError(f"{name} must be a list or tuple of tensors, got {type(items).__name__}")
    if len(items) != len(a):
        missing = f"group {min(len(items), len(a))} is incomplete"
        raise ValueError(f"{name} has {len(items)} items; expected {len(a)}, as a has: {missing}")
    for index, item in enumerate(items):
        require(f"group {index}: {name}", item)


def _factors(alpha: Any, a: Tensors | Sequence[NVFP4Tensor]) -> list[Factor]:
    if isinstance(alpha, torch.Tensor) and alpha.dim() == 1 and len(alpha) != 1:
        alpha = alpha.unbind()
    if not isinstance(alpha, list | tuple):
        return [split_alpha(alpha, a[0].device)] * len(a) if a else []
    if len(alpha) != len(a):
        raise ValueError(f"alpha has {len(alpha)} items; expected one, or {len(a)}, one a group")
    return [split_alpha(item, a[0].device, f"group {i}: alpha") for i, item in enumerate(alpha)]


@contextmanager
def _in_group(index: int) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"group {index}: {error}") from None


def _check_groups(
    groups: list[tuple[torch.Tensor, ...]], out: Tensors | None, out_dtype: Any, layouts: LayoutPair
) -> list[Shapes]:
    checked: list[Shapes] = []
    for index, tensors in enumerate(groups):
        with _in_group(index):
            given = None if out is None else signature("out", out[index])
            signatures = map(signature, INPUTS, tensors)
            shapes = check_product("gemm", *signatures, given, out_dtype, layouts)
            checked.append(shapes)
            require_device("a", shapes.device, "group 0", checked[0].device)
            require_dtype("out", shapes.dtype, (checked[0].dtype,))
    return checked


@functools.lru_cache(maxsize=1024)
def plan_launches(groups: tuple[Shapes, ...], kernel: str) -> list[tuple[list[int], dispatch.Plan]]:
    """Each launch's groups, and its plan."""

    def plan(indices: list[int]) -> dispatch.Plan:
        problem = GroupedGemm(tuple(groups[i].gemm() for i in indices))
        return dispatch.plan(problem, groups[0].device, kernel)

    busy = [index for index, group in enumerate(groups) if not group.empty]
    if kernel != "auto" or not busy:
        # A wrong name is no group's fault, but a refusal is.
        plan([])
        for index in busy:
            with _in_group(index):
                plan([index])
    launches = (busy[first : first + MAX_GROUPS] for first in range(0, len(busy), MAX_GROUPS))
    return [(indices, plan(indices)) for indices in launches]


def _run(
    a: Tensors,
    b: Tensors,
    sfa: Tensors,
    sfb: Tensors,
    out: Tensors | None,
    factors: list[Factor],
    out_dtype: torch.dtype | None,
    kernel: str,
    layouts: LayoutPair,
) -> list[torch.Tensor]:
    groups: list[tuple[torch.Tensor, ...]] = list(zip(a, b, sfa, sfb, strict=True))
    if not groups:
        return []
    shapes = _check_groups(groups, out, out_dtype, layouts)
    launches = plan_launches(tuple(shapes), kernel)
    if out is None:
        out = [group.result_maker()() for group in shapes]
    else:
        inputs = {
            f"group {index}'s {name}": tensor
            for index, tensors in enumerate(groups)
            for name, tensor in zip((*INPUTS, "alpha"), (*tensors, factors[index][0]), strict=True)
            if tensor is not None
        }
        require_outputs_apart({f"group {i}'s out": x for i, x in enumerate(out)}, inputs)
        torch.autograd.graph.increment_version(out)
    for group, result in zip(shapes, out, strict=True):
        if group.empty:
            result.detach().zero_()

    def product(index: int) -> Product:
        left, right, scale, number = *shapes[index][:2], *factors[index]
        return Product(
            left.matrix(a[index], sfa[index]),
            right.matrix(b[index], sfb[index]),
            Epilogue(out[index], number, scale),
        )

    for indices, plan in launches:
        plan.launch([product(index) for index in indices])
    return list(out)


@torch.library.custom_op("nvfp4_gemv::grouped_gemm", mutates_args=("out",))
def _grouped_gemm_op(
    a: list[torch.Tensor],
    b: list[torch.Tensor],
    sfa: list[torch.Tensor],
    sfb: list[torch.Tensor],
    out: list[torch.Tensor],
    alpha_tensors: list[torch.Tensor],
    alpha_slots: list[int],
    alphas: list[float],
    out_dtype: torch.dtype | None,
    kernel: str,
    sfa_layout: str | None = None,
    sfb_layout: str | None = None,
) -> None:
    layouts = cast(LayoutPair, (sfa_layout, sfb_layout))
    tensors = [None if slot < 0 else alpha_tensors[slot] for slot in alpha_slots]
    _run(a, b, sfa, sfb, out, list(zip(tensors, alphas, strict=True)), out_dtype, kernel, layouts)
