"""Jobs that build a model, or a part of one, and report who got each layer. None runs it."""

import contextlib
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from vllm import EngineArgs, distributed
from vllm.config import set_current_vllm_config
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.online import requantization
from vllm.model_executor.model_loader import get_model_loader, utils
from vllm.platforms import PlatformEnum
from vllm.utils.torch_utils import set_default_torch_dtype

from nvfp4_gemv._native import Gpu
from nvfp4_gemv.backends.target import Target

from .processes import ENGINE


@contextlib.contextmanager
def configured(model, options=()):
    """As in a worker, but vLLM's own methods choose no kernels, since it has none for a CPU."""
    settings = ENGINE | {"enforce_eager": True} | dict(options)
    config = EngineArgs(model, **settings).create_engine_config()
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(config.model_config.dtype),
        requantization.skip_checkpoint_backend_selection(),
        tempfile.TemporaryDirectory() as folder,
    ):
        distributed.init_distributed_environment(1, 0, Path(folder, "store").as_uri(), 0, "gloo")
        distributed.initialize_model_parallel()
        try:
            yield config
        finally:
            distributed.destroy_model_parallel()
            distributed.destroy_distributed_environment()


@contextlib.contextmanager
def simulated(capability):
    """If one is given, the plug-in sees such a GPU, and vLLM does W4A4 in torch on the CPU.

    It has no way to run experts there, but can then build their method.
    """
    with pytest.MonkeyPatch.context() as patch:
        if capability:
            target = Target.of_gpu(Gpu(*capability, sm_count=1, shared_bytes=0, memory_rate=1))
            patch.setattr("nvfp4_gemv.integrations.vllm.configs.target_of", lambda device: target)
            emulation = [linear.EmulationNvFp4LinearKernel]
            patch.setitem(linear._POSSIBLE_NVFP4_KERNELS, PlatformEnum.CPU, emulation)
            unselected = requantization.skip_checkpoint_backend_selection()
            select = unselected(modelopt.select_nvfp4_moe_backend)
            patch.setattr(modelopt, "select_nvfp4_moe_backend", select)
        yield


def whole_model(config):
    return utils.initialize_model(config)


def weight_cache_daemon(config):
    """It builds the model, and refuses any method whose weights it cannot share."""
    from vllm.preload import daemon

    stand_in = mock.Mock(vllm_config=config, model_config=config.model_config)
    stand_in.d2d.seeds_weights = False
    with mock.patch.object(daemon, "process_weights_after_loading"):
        return daemon.WeightCacheDaemon.get_model(stand_in)


def dspark_head(config):
    from vllm.model_executor.models.qwen3_dspark import DSparkMarkovHead

    return DSparkMarkovHead(128, 128, 32, "markov_head", config.quant_config, True)


def ergo_mixture(config):
    from vllm.models.ergo.nvidia import moe

    sizes = SimpleNamespace(
        hidden_size=64,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=32,
        shared_intermediate_size=32,
        moe_expert_output_rms_norm=True,
        moe_routed_scaling_factor=None,
        rms_norm_eps=1e-6,
    )
    return moe.ErgoMoE(config, sizes, "moe")


def methods(model, options=(), capability=None, builder="whole_model"):
    with configured(model, options) as config, simulated(capability):
        with torch.device(config.device_config.device):
            module = globals()[builder](config)
        utils.log_layer_backends(module, config.model_config)  # as the model runner does
    layers = {name: getattr(layer, "quant_method", None) for name, layer in module.named_modules()}
    return {"methods": {name: type(method).__name__ for name, method in layers.items() if method}}


def input_scales(model):
    """Those that the plug-in's layers have once the weights are loaded."""
    with configured(model) as config:
        module = whole_model(config)
        get_model_loader(config.load_config).load_weights(module, config.model_config)
        utils.process_weights_after_loading(module, config.model_config, torch.device("cpu"))
    scales = {k: v.data for k, v in module.named_parameters() if k.endswith("activation_scale")}
    return {"scales": scales}
