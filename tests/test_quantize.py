import dataclasses
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils import _pytree

import nvfp4_gemv as nv
from nvfp4_gemv.testing.reference import exact_values, random_fp4

MODELOPT = load_file(Path(__file__).parent / "fixtures/quantize-modelopt.safetensors")


def same_bytes(first, second):
    return torch.equal(first.cpu().view(torch.uint8), second.cpu().view(torch.uint8))


@pytest.mark.parametrize("name", ["f32", "bf16", "f16"])
def test_gives_modelopts_bytes(device, name):
    result = nv.quantize(MODELOPT[f"{name}.input"].to(device))
    assert same_bytes(result.data, MODELOPT[f"{name}.data"])
    assert same_bytes(result.scales, MODELOPT[f"{name}.scales"])
    assert result.global_scale.item() == MODELOPT[f"{name}.global_scale"].item()


def test_zeros_stay_zeros(device):
    result = nv.quantize(torch.zeros(3, 32, device=device))
    assert torch.equal(result.dequantize(), torch.zeros(3, 32, device=device))
    assert result.global_scale.item() > 0


def test_values_past_a_given_scale_saturate(device):
    x = torch.tensor([268800.0, -268800.0, torch.inf, -torch.inf], device=device).repeat(2, 4)
    assert torch.equal(nv.quantize(x, 1.0).dequantize(), x.sign() * 2688)


def test_a_nan_is_not_hidden(device):
    x = torch.ones(2, 32, device=device)
    x[1, 20] = torch.nan
    assert nv.quantize(x).dequantize().isnan().all()
    assert nv.quantize(x, 1.0).dequantize().isnan().flatten().tolist() == [False] * 48 + [True] * 16


@pytest.mark.parametrize("scale_shape", [(), (3, 1, 1), (5, 1), (3, 5, 1)])
def test_global_scales_broadcast_over_rows(device, scale_shape):
    x = torch.randn(3, 5, 48, device=device)
    scale = (torch.rand(scale_shape, device=device) + 1) / 500
    result = nv.quantize(x, scale)
    for batch in range(3):
        for row in range(5):
            alone = nv.quantize(x[batch, row], scale.expand(3, 5, 1)[batch, row])
            assert same_bytes(result.data[batch, row], alone.data)
            assert torch.equal(result.dequantize()[batch, row], alone.dequantize())
    assert (result.dequantize() - x).norm() / x.norm() < 0.13


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_dequantize_is_exact(device, dtype):
    codes, scales = random_fp4((2, 1100, 4096), device)
    tensor = nv.NVFP4Tensor(codes.view(torch.float4_e2m1fn_x2), scales)
    assert tensor.shape == (2, 1100, 4096)
    assert torch.equal(tensor.dequantize(dtype), exact_values(codes, scales).to(dtype))


def test_strided_and_empty_input(device):
    x = torch.randn(64, 40, device=device).T
    assert same_bytes(nv.quantize(x).data, nv.quantize(x.contiguous()).data)
    for shape in ((0, 32), (3, 0)):
        assert nv.quantize(torch.zeros(shape, device=device)).dequantize().shape == shape


def test_tensor_is_a_frozen_pytree(device):
    tensor = nv.quantize(torch.randn(4, 32))
    with pytest.raises(dataclasses.FrozenInstanceError):
        tensor.data = None
    assert len(_pytree.tree_leaves(tensor)) == 3
    assert len(_pytree.tree_leaves(nv.NVFP4Tensor(tensor.data, tensor.scales))) == 2
    for moved in (tensor.to(device), _pytree.tree_map(lambda leaf: leaf.to(device), tensor)):
        assert moved.device.type == device
        assert torch.equal(moved.dequantize().cpu(), tensor.dequantize())


CODES, SCALES = random_fp4((4, 32), "cpu")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nv.quantize(torch.zeros(2, 232)), ValueError, "x has K = 232; .* 16"),
        (lambda: nv.quantize(torch.zeros(2, 16).int()), TypeError, "x must be"),
        (lambda: nv.quantize(torch.zeros(())), ValueError, r"x has shape \[\]"),
        (lambda: nv.quantize(torch.zeros(2, 16), 0.0), ValueError, "global_scale is 0.0"),
        (lambda: nv.quantize(torch.zeros(2, 16), torch.nan), ValueError, "global_scale is nan"),
        (lambda: nv.NVFP4Tensor(CODES, SCALES[:, :1]), ValueError, r"expected \[4, 2\]"),
        (lambda: nv.NVFP4Tensor(CODES[:, :12], SCALES), ValueError, "data has K = 24"),
        (lambda: nv.NVFP4Tensor(CODES.float(), SCALES), TypeError, "data must be"),
        (lambda: nv.NVFP4Tensor(CODES, SCALES, torch.ones(4)), ValueError, r"against \[4, 1\]"),
        (lambda: nv.NVFP4Tensor(CODES, SCALES, torch.ones(1).half()), TypeError, "global_scale"),
        (lambda: nv.NVFP4Tensor(CODES, SCALES).to(torch.half), TypeError, "dequantize"),
        (lambda: nv.NVFP4Tensor(CODES, SCALES).dequantize(torch.int8), TypeError, "dtype must be"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_docs_convert_torchaos_tensors():
    pytest.importorskip("torchao")
    page = (Path(__file__).parent.parent / "docs/formats.md").read_text()
    names = {}
    exec(re.search(r"```python\n(from torchao.*?)```", page, re.S)[1], names)
    torch.testing.assert_close(names["weight"].dequantize(), names["theirs"].dequantize())
