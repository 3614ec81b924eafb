"""Jobs for a vLLM in which the plug-in is installed, and not enabled."""

import sys

import pytest
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model

from .building import configured

_GLOBAL_SCALES = ("weight_global_scale", "weight_scale_2")


def global_scales(model):
    """As vLLM's own methods load them, before they keep one for each layer."""
    with configured(model) as config:
        module = initialize_model(config)
        scales = {k: v for k, v in module.named_parameters() if k.endswith(_GLOBAL_SCALES)}
        for parameter in scales.values():
            parameter.data.fill_(float("nan"))
        get_model_loader(config.load_config).load_weights(module, config.model_config)
    return {"scales": {name: parameter.data.clone() for name, parameter in scales.items()}}


def traces_of_the_plugin():
    from vllm import envs

    names = ("compressed-tensors", "modelopt_fp4", "modelopt_mixed")
    return {
        "configs": {get_quantization_config(name).__module__.partition(".")[0] for name in names},
        "modules": {x.rpartition(".")[2] for x in sys.modules if "integrations.vllm" in x},
        "factors": {k: v for k, v in envs.compile_factors().items() if k.startswith("NVFP4")},
    }


def enable(without=None):
    """`without` is a member of the experts' base class that this vLLM is to lack."""
    from nvfp4_gemv.integrations.vllm import register

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NVFP4_GEMV_VLLM", "1")
        patch.setenv("NVFP4_GEMV_ACTIVATIONS", "fp8")
        if without:
            patch.delattr(FusedMoEMethodBase, without)
        register()
        return traces_of_the_plugin()
