"""Launches a kernel of `linear` in a given configuration, past dispatch."""

import re

import pytest
import torch

import nvfp4_gemv as nv
from nvfp4_gemv.backends.native import launch_layer
from nvfp4_gemv.core.epilogue import Epilogue
from nvfp4_gemv.core.operands import Layer, Matrix
from nvfp4_gemv.testing.reference import exact_linear, random_values, random_weight


def skip_without(kernel):
    if kernel not in nv.kernels("linear", "cuda"):
        pytest.skip(f"this GPU cannot run {kernel}")


def layer_of(x, weight, out):
    matrix = Matrix(None, weight.data, weight.scales)
    return Layer(x, matrix, Epilogue(out, row_scales=weight.global_scale))


def workspace_bytes(name, layer, config):
    """What the kernel asks for."""
    with pytest.raises((ValueError, RuntimeError), match="expected an aligned workspace") as error:
        launch_layer(name, layer, config, layer.x.new_empty(128, dtype=torch.uint8))
    return int(re.search(r"workspace of (\d+) bytes", str(error.value))[1])


def assert_each_writes_only_its_output(name, configs, tokens, n, k, dtype, with_workspace=False):
    """With a workspace, there is one configuration. Returns what that has left of 0xFF bytes."""
    skip_without(name)
    x, weight = random_values((tokens, k), dtype, "cuda"), random_weight((n, k), "cuda")
    expected, workspace = exact_linear(x, weight), None
    for config in configs:
        buffer = torch.full((tokens + 2, n + 2), torch.nan, dtype=dtype, device="cuda")
        layer = layer_of(x, weight, out := buffer[1:-1, :n])
        if with_workspace:
            size = workspace_bytes(name, layer, config)
            room = torch.full((size + 64,), 0xFF, dtype=torch.uint8, device="cuda")
            workspace = room[:size]
        launch_layer(name, layer, config, workspace)
        assert expected.error(out) <= 1, config
        assert buffer.isnan().sum() == buffer.numel() - out.numel(), config
        assert not with_workspace or (room[size:] == 0xFF).all()
    return workspace
