"""Several threads at once, each on a stream of its own."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from nvfp4_gemv.dispatch import OPERATIONS
from nvfp4_gemv.selftest import CASES

THREADS = 4


def test_every_operation_from_every_thread(device):
    on_gpu, start = device == "cuda", threading.Barrier(THREADS, timeout=300)

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
            cases = [
                case for op in OPERATIONS for case in CASES[op]("auto", torch.device(device), True)
            ]
            cases = cases[index:] * 5 if on_gpu else cases[index::THREADS]
            start.wait()
            results = [case.run() for case in cases]
            return max(case.expected.error(x) for case, x in zip(cases, results, strict=True))

    with ThreadPoolExecutor(THREADS) as pool:
        assert max(pool.map(work, range(THREADS))) <= 1
