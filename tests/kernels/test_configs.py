"""Every configuration that `autotune` may pick, of every kernel."""

import pytest
import torch
from support import backend_params

from nvfp4_gemv.backends.target import target_of
from nvfp4_gemv.testing.cases import CASES, PRODUCTS, Scope, kernels_to_check
from nvfp4_gemv.testing.configs import in_each_config

NAMED = [
    (op, param.values[0][1])
    for op in PRODUCTS
    for param in backend_params(op, gpu_only=True)
    if param.id != "cuda-auto" and "stream_k" not in param.id
]


@pytest.mark.gpu
@pytest.mark.parametrize(("op", "kernel"), NAMED)
def test_matches_float64(op, kernel):
    device = torch.device("cuda")
    if kernel not in kernels_to_check(op, device):
        pytest.skip(f"this GPU cannot run {kernel}")
    errors = {
        (case.label, str(choice)): case.expected.error(result)
        for case in CASES[op](Scope(kernel, device, target_of(device), quick=False))
        for choice, result in in_each_config(case.run)
    }
    assert errors
    assert {key: error for key, error in errors.items() if not error <= 1} == {}
