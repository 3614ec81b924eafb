"""Several products of NVFP4 matrices, each with its own sizes, in one launch."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from .. import tuning
from ..core.arguments import require_device, require_dtype, require_tensor
from ..dispatch import Choice, target_of
from ..dispatch.gemm import (
    GROUPED_GEMM_KERNELS,
    MAX_GROUPS,
    GroupedProblem,
    as_linear,
    choose_grouped_gemm,
)
from . import cutlass, decoded
from .operands import Product, signature, split_alpha, traceable
from .overlap import require_outputs_apart
from .product import INPUTS, Shapes, check_product, empty_result

Tensors = Sequence[torch.Tensor]
Factor = tuple[torch.Tensor | None, float]


def grouped_gemm(
    a: Tensors,
    b: Tensors,
    sfa: Tensors,
    sfb: Tensors,
    out: Tensors | None = None,
    *,
    alpha: float | torch.Tensor | Sequence[float | torch.Tensor] = 1.0,
    out_dtype: torch.dtype | None = None,
    kernel: str = "auto",
) -> list[torch.Tensor]:
    """`gemm` for each group. Up to 16 groups share their launches.

    Args:
        a, b, sfa, sfb, out: A list of each, with an item for each group, as `gemm` takes it.
        alpha: One for all, or one for each group: a list, or a float32 tensor on the device.
        out_dtype: float16 (the default) or bfloat16, for all the groups.
        kernel: "auto", or another of `kernels("grouped_gemm", device)`.
    """
    lists = {"a": a, "b": b, "sfa": sfa, "sfb": sfb} | ({} if out is None else {"out": out})
    for name, items in lists.items():
        _check_list(name, items, a)
    factors = _factors(alpha, a)
    if not torch.compiler.is_compiling():
        return _run(a, b, sfa, sfb, out, factors, out_dtype, kernel)
    inputs = [[traceable(tensor) for tensor in items] for items in (a, b, sfa, sfb)]
    if out is None:
        out = [empty_result("gemm", x, y, out_dtype) for x, y in zip(a, b, strict=True)]
    if a:
        _grouped_gemm_op(*inputs, list(out), *decoded.alpha_lists(factors), out_dtype, kernel)
    return list(out)


def _check_list(name: str, items: object, a: Tensors) -> None:
    if not isinstance(items, list | tuple):
        raise TypeError(f"{name} must be a list or tuple of tensors, got {type(items).__name__}")
    if len(items) != len(a):
        missing = f"group {min(len(items), len(a))} is incomplete"
        raise ValueError(f"{name} has {len(items)} items; expected {len(a)}, as a has: {missing}")
    for index, item in enumerate(items):
        require_tensor(f"group {index}: {name}", item)


def _factors(alpha: Any, a: Tensors) -> list[Factor]:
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
    groups: list[tuple[torch.Tensor, ...]], out: Tensors | None, out_dtype: Any, kernel: str
) -> list[Shapes]:
    checked: list[Shapes] = []
    named = [row for row in GROUPED_GEMM_KERNELS if row.name == kernel]
    for index, tensors in enumerate(groups):
        with _in_group(index):
            given = None if out is None else signature("out", out[index])
            shapes = check_product("gemm", *map(signature, INPUTS, tensors), given, out_dtype)
            checked.append(shapes)
            require_device("a", shapes.device, "group 0", checked[0].device)
            require_dtype("out", shapes.dtype, (checked[0].dtype,))
            if named and not shapes.empty and (refusal := named[0].refusal(shapes.left.k, 1)):
                raise ValueError(refusal)
    return checked


@functools.lru_cache(maxsize=1024)
def plan_launch(groups: tuple[Shapes, ...], device: torch.device, kernel: str) -> Choice:
    problems = tuple(as_linear(x.left.rows, x.right.rows, x.left.k, x.left.batches) for x in groups)
    ready = all(
        cutlass.scales_are_ready(x.left)
        and cutlass.scales_are_ready(x.right)
        and x.right.rows % cutlass.N_MULTIPLE == 0
        for x in groups
    )
    return choose_grouped_gemm(GroupedProblem(problems, ready), target_of(device), kernel)


def _run(
    a: Tensors,
    b: Tensors,
    sfa: Tensors,
    sfb: Tensors,
    out: Tensors | None,
    factors: list[Factor],
    out_dtype: torch.dtype | None,
    kernel: str,
) -> list[torch.Tensor]:
    groups: list[tuple[torch.Tensor, ...]] = list(zip(a, b, sfa, sfb, strict=True))
    if not groups:
        return []
    shapes = _check_groups(groups, out, out_dtype, kernel)
    device = shapes[0].device
    busy = [index for index, group in enumerate(shapes) if not group.empty]
    launches = [busy[first : first + MAX_GROUPS] for first in range(0, len(busy) or 1, MAX_GROUPS)]
    choices = [plan_launch(tuple(shapes[i] for i in some), device, kernel) for some in launches]
    if tuning.in_use and kernel == "auto" and busy:
        trial = functools.partial(_run, a, b, sfa, sfb, None, factors, shapes[0].dtype)
        case = tuning.Case("grouped_gemm", device, tuple((x.left, x.right) for x in shapes))
        if winner := tuning.overruling(case, choices[0].name, trial):
            return _run(a, b, sfa, sfb, out, factors, out_dtype, winner)

    if out is None:
        out = [group.new_result() for group in shapes]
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
    for some, choice in zip(launches, choices, strict=True):
        if some:
            products = [shapes[i].product(*groups[i], out[i], *factors[i]) for i in some]
            _launch(choice, products, device)
    return list(out)


def _launch(choice: Choice, products: list[Product], device: torch.device) -> None:
    if choice.name == "cpu":
        for product in products:
            decoded.gemm("cpu", product, 0.0, ())
    elif choice.name.startswith("cutlass"):
        cutlass.grouped_gemm(products, choice.config[0], target_of(device).sm_count)
    else:
        decoded.grouped_gemm(choice.name, products, choice.config)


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
) -> None:
    tensors = [None if slot < 0 else alpha_tensors[slot] for slot in alpha_slots]
    _run(a, b, sfa, sfb, out, list(zip(tensors, alphas, strict=True)), out_dtype, kernel)
