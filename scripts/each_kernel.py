"""Launches every kernel on small problems, and little else, for scripts/sanitize.

Inputs and float64 results are made on the CPU: a sanitizer makes torch's own kernels slow.
Arguments name the operations; by default, all.
"""

from __future__ import annotations

import itertools
import sys
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

import nvfp4_gemv as nv
from nvfp4_gemv.core.formats import FLOAT_DTYPES, as_bytes
from nvfp4_gemv.ops.norm import rms_norm
from nvfp4_gemv.testing.cases import CASES

# Each size comes in two or four forms, so this meets nearly every size, and every form.
EVERY = 3


def product_is_right(op: str, kernel: str) -> bool:
    errors = []
    for case in itertools.islice(CASES[op](kernel, torch.device("cpu"), True), 0, None, EVERY):
        call: Any = case.run
        result = call.func(
            *tree_map_only(torch.Tensor, torch.Tensor.cuda, call.args), **call.keywords
        )
        errors.append(case.expected.error(result.cpu()))
    return max(errors) <= 1


def conversions_are_right(dtype: torch.dtype) -> bool:
    x, results = torch.randn(131, 80).to(dtype), []
    for device in ("cpu", "cuda"):
        packed = nv.quantize(x.to(device), torch.tensor(0.01).to(device))
        scales = nv.from_blocked(nv.to_blocked(packed.scales), 131, 5)
        results.append([as_bytes(scales).cpu(), packed.dequantize(dtype).cpu()])
    return all(map(torch.equal, *results))


def norm_is_right(dtype: torch.dtype) -> bool:
    pairs = [(torch.randn(3, n).to(dtype), torch.randn(n).to(dtype)) for n in (72, 4104)]
    return all(
        torch.allclose(rms_norm(x.cuda(), w.cuda(), 1e-5).cpu(), rms_norm(x, w, 1e-5), 0.01, 1e-6)
        for x, w in pairs
    )


BY_DTYPE = {"convert": conversions_are_right, "norm": norm_is_right}


def main(ops: list[str]) -> int:
    failed = False
    for op in ops or [*CASES, *BY_DTYPE]:
        variants: Any = FLOAT_DTYPES if op in BY_DTYPE else nv.kernels(op, "cuda")[1:]
        for variant in variants:
            right = BY_DTYPE[op](variant) if op in BY_DTYPE else product_is_right(op, variant)
            print(f"{op}, {variant}: {'right' if right else 'WRONG'}", flush=True)
            failed |= not right
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
