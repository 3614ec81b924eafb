import os
import sys

import pytest
import torch
from support import backend_params, use_backend

from nvfp4_gemv import _native
from nvfp4_gemv.core import repeat

# vLLM and peft need Python 3.11, so their tests must skip under an older one.
LIMITS_SKIPS = bool(os.environ.get("CI")) and sys.version_info >= (3, 11)
SKIPS_IN_CI = ("cannot be downloaded", "this kernel takes every K")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if item.get_closest_marker("timed") and _native.EMULATED:
        pytest.skip("nothing is timed in emulation")
    if item.get_closest_marker("sm100_build") and "100f" not in _native.ARCHITECTURES:
        pytest.skip("built without sm_100f")


def fail_unexpected_skip(report):
    """Or a missing package or build would quietly take its tests out of CI."""
    if LIMITS_SKIPS and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if not reason.endswith(SKIPS_IN_CI):
            report.outcome, report.longrepr = "failed", f"CI does not allow this. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return fail_unexpected_skip((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    # Which of these apply depends on the GPU, if there is one.
    return report if item.get_closest_marker("gpu") else fail_unexpected_skip(report)


class ForgettingPatch(pytest.MonkeyPatch):
    """A call that was recorded before a patch would pass it by."""

    def setattr(self, *arguments, **options):
        repeat.forget()
        super().setattr(*arguments, **options)

    def undo(self):
        repeat.forget()
        super().undo()


@pytest.fixture
def monkeypatch():
    with ForgettingPatch.context() as patch:
        yield patch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def restored_transformers(monkeypatch):
    """Undoes `register_transformers` afterwards, since other tests need transformers' loader."""
    from transformers import PreTrainedModel, modeling_utils
    from transformers.quantizers import AutoQuantizationConfig

    from_dict = vars(AutoQuantizationConfig)["from_dict"]
    monkeypatch.setattr(AutoQuantizationConfig, "from_dict", from_dict)
    monkeypatch.setattr(modeling_utils, "get_hf_quantizer", modeling_utils.get_hf_quantizer)
    load = vars(PreTrainedModel)["_load_pretrained_model"]
    monkeypatch.setattr(PreTrainedModel, "_load_pretrained_model", load)


def backend_fixture(op, gpu_only=False):
    @pytest.fixture(params=backend_params(op, gpu_only))
    def fixture(request, monkeypatch):
        yield from use_backend(op, request.param, monkeypatch)

    return fixture


gemv_backend = backend_fixture("gemv")
gemv_gpu = backend_fixture("gemv", gpu_only=True)
linear_backend = backend_fixture("linear")
linear_gpu = backend_fixture("linear", gpu_only=True)
gemm_backend = backend_fixture("gemm")
gemm_gpu = backend_fixture("gemm", gpu_only=True)
grouped_backend = backend_fixture("grouped_gemm")
grouped_gpu = backend_fixture("grouped_gemm", gpu_only=True)
experts_backend = backend_fixture("grouped_linear")
experts_gpu = backend_fixture("grouped_linear", gpu_only=True)
w4a4_backend = backend_fixture("linear_nvfp4")
w4a4_gpu = backend_fixture("linear_nvfp4", gpu_only=True)
w4a4_experts_backend = backend_fixture("grouped_linear_nvfp4")
w4a4_experts_gpu = backend_fixture("grouped_linear_nvfp4", gpu_only=True)
