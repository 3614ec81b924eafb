import os

import pytest
import torch
from support import backend_params, use_backend

from nvfp4_gemv import _native


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if item.get_closest_marker("sm100_build") and "100f" not in _native.ARCHITECTURES:
        if os.environ.get("CI"):
            pytest.fail("CI must build sm_100f")
        pytest.skip("built without sm_100f")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=backend_params("gemv"))
def gemv_backend(request, monkeypatch):
    yield from use_backend("gemv", request.param, monkeypatch)


@pytest.fixture(params=backend_params("gemv", gpu_only=True))
def gemv_gpu(request, monkeypatch):
    yield from use_backend("gemv", request.param, monkeypatch)
