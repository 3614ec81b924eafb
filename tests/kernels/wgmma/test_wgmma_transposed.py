"""The wgmma kernel for the gradient of a dense layer's input."""

import pytest
import torch
from launches import skip_without
from support import (
    assert_accurate,
    assert_same_bits_over_runs,
    blocked_with_nans,
    copy_late,
    launched_kernels,
)

import nvfp4_gemv as nv
from nvfp4_gemv.backends.native import bound
from nvfp4_gemv.backends.wgmma.dense import has_room
from nvfp4_gemv.backends.wgmma.other_weights import TILES
from nvfp4_gemv.backends.wgmma.tiles import WgmmaConfig
from nvfp4_gemv.ops.linear import raw_scales
from nvfp4_gemv.testing.gradient_reference import exact_transposed
from nvfp4_gemv.testing.reference import random_values, random_weight

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def hopper():
    skip_without("wgmma")


def launch(config, grad, weight, out=None):
    out = grad.new_empty(len(grad), weight.shape[1]) if out is None else out
    parts = weight.data, raw_scales(weight), weight.global_scale
    bound("transposed", "wgmma", config)(grad, *parts, out)
    return out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tile", TILES)
def test_every_schedule_writes_only_its_output(tile, dtype):
    configs = [WgmmaConfig(tile, splits) for splits in range(1, 9) if has_room(tile, splits)]
    for n, k, per_row in ((2048, 4480, False), (2056, 320, True)):
        weight = random_weight((n, k), "cuda", per_row=per_row)
        grad = random_values((1100, n), dtype, "cuda")
        expected = exact_transposed(grad, weight)
        for config in (*configs, WgmmaConfig(tile, stream_k=True)):
            buffer = grad.new_full((1102, k), torch.nan)
            given = blocked_with_nans(weight) if per_row else weight
            assert expected.error(launch(config, grad, given, buffer[1:-1])) <= 1, config
            assert buffer[[0, -1]].isnan().all(), config


@pytest.mark.parametrize(
    "config", [WgmmaConfig(64), WgmmaConfig(256, 2), WgmmaConfig(128, stream_k=True)]
)
def test_the_bits_never_vary(config):
    weight = random_weight((4096, 2048), "cuda", per_row=True)
    grad = random_values((300, 4096), torch.bfloat16, "cuda")
    assert_same_bits_over_runs(lambda: launch(config, grad, weight), runs=200)


@pytest.mark.parametrize("late", range(4))
def test_it_waits_for_the_kernel_ahead(late):
    weight = random_weight((512, 256), "cuda", per_row=True)
    grad = random_values((70, 512), torch.bfloat16, "cuda")
    expected = launch(WgmmaConfig(128), grad, weight)
    tensor = (grad, weight.data, weight.scales, weight.global_scale)[late].view(torch.uint8)
    source, out = tensor.clone(), torch.empty_like(expected)
    tensor.zero_()
    copy_late(tensor, source)
    assert torch.equal(launch(WgmmaConfig(128), grad, weight, out), expected)


def test_the_backward_pass_is_one_launch():
    weight = random_weight((1024, 512), "cuda")
    x = random_values((200, 512), torch.bfloat16, "cuda").requires_grad_()
    y, grad = nv.linear(x, weight), random_values((200, 1024), torch.bfloat16, "cuda")

    def backward():
        return torch.autograd.grad(y, x, grad, retain_graph=True)[0]

    (name,) = launched_kernels(backward)
    assert "transposed_wgmma_kernel" in name
    assert_accurate(backward(), exact_transposed(grad, weight))


def test_with_very_many_tokens_it_is_left_to_cublas():
    weight = random_weight((256, 4096), "cuda")
    x = random_values((16384, 4096), torch.bfloat16, "cuda").requires_grad_()
    grad = random_values((16384, 256), torch.bfloat16, "cuda")
    (result,) = torch.autograd.grad(nv.linear(x, weight), x, grad)
    assert torch.equal(result, grad @ weight.dequantize(torch.bfloat16))
