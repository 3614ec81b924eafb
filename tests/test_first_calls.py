"""A process's very first call, inside a CUDA graph and with no sync: nothing has been warmed."""

import functools
import subprocess
import sys

import pytest
import torch
from support import capture

import nvfp4_gemv as nv
from nvfp4_gemv.backends.target import target_of
from nvfp4_gemv.testing.cases import CASES, Scope, kernels_to_check
from nvfp4_gemv.testing.reference import exact_linear, random_values, random_weight


@pytest.mark.gpu
def test_every_kernel_is_captured_from_its_first_call():
    command = [
        sys.executable,
        "-c",
        f"import sys; sys.path = {sys.path}; import {__name__} as t; t.run()",
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert "linear, portable" in result.stdout


def captured(call):
    """Its tensors are made on the CPU, so that neither we nor cuBLAS have run on the GPU yet."""
    arguments, options = torch.utils._pytree.tree_map_only(
        torch.Tensor, torch.Tensor.cuda, (call.args, call.keywords)
    )

    def without_sync():
        torch.cuda.set_sync_debug_mode("error")
        try:
            return call.func(*arguments, **options)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    graph, result = capture(without_sync)
    graph.replay()
    return result.cpu()


def run():
    cpu, gpu = torch.device("cpu"), torch.device("cuda")
    # This comes before anything has asked what the GPU is.
    first = next(CASES["linear"](Scope("auto", cpu, target_of(cpu), quick=True)))
    assert first.expected.error(captured(first.run)) <= 1
    for op, cases in CASES.items():
        for kernel in kernels_to_check(op, gpu):
            case = next(cases(Scope(kernel, cpu, target_of(gpu), quick=True)))
            assert case.expected.error(captured(case.run)) <= 1, (op, kernel)
            print(f"{op}, {kernel}")
    # Very many tokens go to torch's product, which has yet to make its handle.
    x, weight = random_values((2048, 64), torch.bfloat16, cpu), random_weight((512, 64), cpu)
    sliced = functools.partial(nv.linear, x, weight, kernel="portable")
    assert exact_linear(x, weight).error(captured(sliced)) <= 1
