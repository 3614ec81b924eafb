"""Several threads at once, each on a stream of its own."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from support import assert_accurate

from nvfp4_gemv.backends.target import target_of
from nvfp4_gemv.testing.cases import CASES, Scope, kernels_to_check
from nvfp4_gemv.testing.reference import Operands

THREADS = 4


def test_every_operation_from_every_thread(device):
    on_gpu, start = device == "cuda", threading.Barrier(THREADS, timeout=300)
    device = torch.device(device)
    scopes = [
        (make, Scope(kernel, device, target_of(device), quick=True))
        for op, make in CASES.items()
        for kernel in kernels_to_check(op, device)[:1]
    ]

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
            try:
                cases = [case for make, scope in scopes for case in make(scope)]
            except BaseException:
                start.abort()  # or the others would wait out the timeout
                raise
            cases = cases[index:] * 5 if on_gpu else cases[index::THREADS]
            start.wait()
            results = [case.run() for case in cases]
            return max(case.expected.error(x) for case, x in zip(cases, results, strict=True))

    with ThreadPoolExecutor(THREADS) as pool:
        assert max(pool.map(work, range(THREADS))) <= 1


def test_a_launch_as_a_threads_first_cuda_call(gemm_gpu):
    # Operands that need no copy, and memory that torch has cached: either would bind a context.
    plain = Operands.random(16, 256, 1, "cuda", n=128)
    operands = plain.blocked()
    out = gemm_gpu(*operands).fill_(torch.nan)
    with ThreadPoolExecutor(1) as new_thread:
        new_thread.submit(gemm_gpu, *operands, out, alpha=1e-4).result()
    assert_accurate(out, plain.expected(1e-4))
