"""Launches every kernel on small problems, and little else, for scripts/sanitize.

Inputs and float64 results are made on the CPU: a sanitizer makes torch's own kernels slow.
Arguments name the operations; by default, all.
"""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from nvfp4_gemv.backends import native
from nvfp4_gemv.backends.cutlass import fused
from nvfp4_gemv.backends.portable import slices
from nvfp4_gemv.backends.target import target_of
from nvfp4_gemv.backends.wgmma.experts import MoeConfig
from nvfp4_gemv.testing.cases import CASES, PRODUCTS, Scope, kernels_to_check
from nvfp4_gemv.testing.configs import as_whole_layer, dirty_memory, in_each_config
from nvfp4_gemv.testing.reference import Expected

# Each size comes in two or four forms, so this meets nearly every size, and every form.
EVERY = 3
GPU = torch.device("cuda")


def with_dirty_workspace(bound: Callable[..., Any]) -> Any:
    """Kernels poll flags and counters that nothing has written yet, and initcheck objects.

    A sum that is used unwritten is then a NaN, and still shows.
    """
    return lambda *kernel: dirty_memory()(bound(*kernel))


def scratch_of_nans(beside: torch.Tensor, *shape: int, dtype: torch.dtype) -> torch.Tensor:
    """The product reads a slice's padding. A value that is used unwritten still shows."""
    return beside.new_full(shape, torch.nan if dtype.is_floating_point else 0xFF, dtype=dtype)


def product_on_the_cpu(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor, **_: Any) -> None:
    """In place of cuBLAS, in which racecheck crashes, and whose stores initcheck misses."""
    out.copy_(x.cpu().double() @ weight.cpu().double())


def to_gpu(tensor: torch.Tensor) -> torch.Tensor:
    """memcheck counts all of a cp.async's aligned piece, even if its source size stops short.

    So NaNs pad scales to the end of their last piece. One that is used spoils the result.
    """
    if tensor.dtype != torch.uint8 or tensor.max() > 0x7F:  # only codes have a sign
        return tensor.cuda()
    stored = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    padded = torch.nn.functional.pad(stored, (0, -len(stored) % 16), value=0x7F).cuda()
    return padded.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def errors_of_whole_layers(run: Callable[[], torch.Tensor], expected: Expected) -> Iterator[float]:
    """The estimates may never pick these for so small a layer. FP8 has only to come near."""
    for light in (False, True):
        with as_whole_layer("wgmma", MoeConfig(1, 2, light)):
            yield expected.error(run().cpu())
    with as_whole_layer("wgmma_fp8", MoeConfig(1, 2)):
        yield float((run().cpu() - expected.values).norm() / (0.2 * expected.values.norm()))


def errors_of(op: str, kernel: str) -> Iterator[float]:
    cases = CASES[op](Scope(kernel, torch.device("cpu"), target_of(GPU), quick=True))
    for case in itertools.islice(cases, 0, None, EVERY if op in PRODUCTS else 1):
        call: Any = case.run
        arguments, options = tree_map_only(torch.Tensor, to_gpu, (call.args, call.keywords))
        run = functools.partial(call.func, *arguments, **options)
        if kernel in ("auto", "wgmma") and op.startswith(("grouped_linear", "moe", "gradients")):
            run = dirty_memory()(run)  # initcheck misses TMA's stores
        results = (x for _, x in in_each_config(run)) if op in (*PRODUCTS, "moe") else [run()]
        yield from (case.expected.error(result.cpu()) for result in results)
        if (op, kernel) == ("moe", "wgmma"):
            yield from errors_of_whole_layers(run, case.expected)


def main(ops: list[str]) -> int:
    native.bound = fused.bound = with_dirty_workspace(native.bound)  # type: ignore[attr-defined]
    slices.new_scratch = scratch_of_nans
    torch.mm = torch._scaled_mm = product_on_the_cpu  # type: ignore[assignment]
    failed = False
    for op in ops or CASES:
        for kernel in kernels_to_check(op, GPU):
            if kernel != "auto" or op not in PRODUCTS:
                right = all([error <= 1 for error in errors_of(op, kernel)])
                print(f"{op}, {kernel}: {'right' if right else 'WRONG'}", flush=True)
                failed |= not right
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
