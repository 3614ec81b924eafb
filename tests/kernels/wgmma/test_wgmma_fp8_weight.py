"""The wgmma kernel for a weight that is stored in FP8."""

import pytest
import torch
from launches import skip_without
from support import assert_accurate, assert_same_bits_over_runs, copy_late, launched_kernels

from nvfp4_gemv.backends.native import bound
from nvfp4_gemv.backends.wgmma.dense import has_room
from nvfp4_gemv.backends.wgmma.other_weights import TILES
from nvfp4_gemv.backends.wgmma.tiles import WgmmaConfig
from nvfp4_gemv.core.formats import HALF_DTYPES
from nvfp4_gemv.ops.fp8_linear import FP8_SCALE_DTYPES, fp8_linear
from nvfp4_gemv.testing.fp8_weights import exact_dense, exact_fp8_values, random_fp8_weight
from nvfp4_gemv.testing.reference import random_values

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def hopper():
    skip_without("wgmma")


def launch(config, x, codes, scales, block, bias=None, out=None):
    out = x.new_empty(len(x), len(codes)) if out is None else out
    bound("fp8_weight", "wgmma", config)(x, codes, scales, *block, bias, out)
    return out


@pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
@pytest.mark.parametrize("tile", TILES)
def test_every_schedule_writes_only_its_output(tile, dtype):
    configs = [WgmmaConfig(tile, splits) for splits in range(1, 9) if has_room(tile, splits)]
    for n, k, block_rows in ((4480, 2048, 4480), (321, 2080, 1)):
        weight = random_fp8_weight(n, k, (block_rows, k), "cuda")
        x, bias = (random_values(shape, dtype, "cuda") for shape in ((1100, k), (n,)))
        expected = exact_dense(x, exact_fp8_values(*weight), bias)
        for config in (*configs, WgmmaConfig(tile, stream_k=True)):
            buffer = x.new_full((1102, n), torch.nan)
            assert expected.error(launch(config, x, *weight, bias, buffer[1:-1])) <= 1, config
            assert buffer[[0, -1]].isnan().all(), config


@pytest.mark.parametrize(
    "config", [WgmmaConfig(64), WgmmaConfig(256, 2), WgmmaConfig(128, stream_k=True)]
)
def test_the_bits_never_vary(config):
    weight = random_fp8_weight(2048, 4096, (1, 4096), "cuda")
    x = random_values((300, 4096), torch.bfloat16, "cuda")
    assert_same_bits_over_runs(lambda: launch(config, x, *weight), runs=200)


@pytest.mark.parametrize("late", [0, 1, 2, 4])
def test_it_waits_for_the_kernel_ahead(late):
    x, bias = (random_values(shape, torch.bfloat16, "cuda") for shape in ((70, 512), (256,)))
    inputs = x, *random_fp8_weight(256, 512, (1, 512), "cuda"), bias
    expected, tensor = launch(WgmmaConfig(128), *inputs), inputs[late].view(torch.uint8)
    source, out = tensor.clone(), torch.empty_like(expected)
    tensor.zero_()
    copy_late(tensor, source)
    assert torch.equal(launch(WgmmaConfig(128), *inputs, out), expected)


@pytest.mark.parametrize("tokens", [17, 2048])
@pytest.mark.parametrize("block_rows", [1, 100, 256])
@pytest.mark.parametrize("scale_dtype", FP8_SCALE_DTYPES, ids=str)
def test_a_layer_is_one_launch(tokens, block_rows, scale_dtype):
    weight = random_fp8_weight(256, 512, (block_rows, 512), "cuda", scale_dtype)
    x = random_values((tokens, 512), torch.bfloat16, "cuda")
    (name,) = launched_kernels(lambda: fp8_linear(x, *weight, x[0, :256]))
    assert "fp8_weight_wgmma_kernel" in name
    assert_accurate(fp8_linear(x, *weight), exact_dense(x, exact_fp8_values(*weight)))
