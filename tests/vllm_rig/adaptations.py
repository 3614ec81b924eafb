"""The rig's entry points, which fit vLLM's wheel to the machine. None touches a quantised layer."""

import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import torch


def cpu_platform():
    return "vllm_rig.cpu.TorchOnlyPlatform"


def install():
    from transformers.utils import is_torchvision_available
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    registry._run_in_subprocess = lambda function: function()  # that would import vLLM again
    if not is_torchvision_available():  # Qwen3.5's text model shares a file with its image model
        for name in ("torchvision", "torchvision.transforms", "torchvision.transforms.v2"):
            sys.modules[name] = mock.MagicMock(__spec__=ModuleSpec(name, None))
    if torch.__version__ < "2.12":
        _allow_old_torch()
    if current_platform.is_cpu():
        from . import cpu

        cpu.replace_compiled_calls()
    else:
        _compile_less()


def _compile_less():
    """Every way of sampling, and every configuration of Triton's kernels, would take minutes."""
    from triton.runtime.autotuner import Autotuner
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    run = Autotuner.run

    def untuned(self, *arguments, **keywords):
        self.configs = self.configs[:1]
        return run(self, *arguments, **keywords)

    def without_cute_dsl(router):  # which the tests do not install
        router.allow_bf16x3_router_gemm = False

    Autotuner.run = untuned
    GateLinear._register_sm90_bf16x3_warmup = without_cute_dsl
    GPUModelRunner._dummy_sampler_run = gpu_worker.kernel_warmup = lambda *_, **__: None


def _allow_old_torch():
    import os

    from torch.fx.passes import split_module as passes

    os.environ["VLLM_USE_MEGA_AOT_ARTIFACT"] = "0"
    torch.accelerator.empty_host_cache = lambda: None
    split = passes.split_module
    passes.split_module = lambda *arguments, tuple_return=None, **rest: split(*arguments, **rest)
