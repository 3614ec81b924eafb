"""The rig's entry points, which fit vLLM's wheel to the machine. None touches a quantised layer."""

import torch


def cpu_platform():
    return "vllm_rig.cpu.TorchOnlyPlatform"


def install():
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    registry._run_in_subprocess = lambda function: function()  # that would import vLLM again
    if torch.__version__ < "2.12":
        _allow_old_torch()
    if current_platform.is_cpu():
        from . import cpu

        cpu.replace_compiled_calls()
    else:
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner

        # It compiles every way of sampling, which takes minutes.
        GPUModelRunner._dummy_sampler_run = lambda *arguments, **keywords: None


def _allow_old_torch():
    import os

    from torch.fx.passes import split_module as passes

    os.environ["VLLM_USE_MEGA_AOT_ARTIFACT"] = "0"
    torch.accelerator.empty_host_cache = lambda: None
    split = passes.split_module
    passes.split_module = lambda *arguments, tuple_return=None, **rest: split(*arguments, **rest)
