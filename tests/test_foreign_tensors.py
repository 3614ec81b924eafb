"""NVFP4Tensor's constructors for torchao's, vLLM's and FlashInfer's tensors."""

import pytest
import torch

import nvfp4_gemv as nv
from nvfp4_gemv.testing.reference import random_values

from_torchao, from_vllm = nv.NVFP4Tensor.from_torchao, nv.NVFP4Tensor.from_vllm


@pytest.fixture
def to_torchao():
    return pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor").NVFP4Tensor.to_nvfp4


def dense(shape, device="cpu"):
    return random_values(shape, torch.float32, device)


def assert_values(tensor, expected):
    # The two libraries multiply by the global scale in different orders.
    torch.testing.assert_close(tensor.dequantize().cpu(), expected.cpu(), rtol=2.0**-22, atol=0)


@pytest.mark.parametrize("swizzled", [False, True])
@pytest.mark.parametrize("shape", [(256, 128), (200, 96), (2, 128, 64), (2, 100, 96)], ids=str)
def test_from_torchao(to_torchao, device, shape, swizzled):
    each = [torch.tensor([1e-3, 3e-3]).view(2, 1, 1)] if len(shape) == 3 else []
    for scale in (None, torch.tensor(2e-3), *each):
        theirs = to_torchao(dense(shape), per_tensor_scale=scale, is_swizzled_scales=swizzled)
        ours = from_torchao(theirs)
        assert ours.data is theirs.qdata
        assert_values(ours.to(device), theirs.dequantize(torch.float32))


@pytest.mark.parametrize("swizzled", [False, True])
def test_torchaos_views(to_torchao, swizzled):
    theirs = to_torchao(dense((256, 128)), is_swizzled_scales=swizzled)
    for view in (theirs[128:], theirs[:, 64:], theirs.t().t(), torch.nn.Parameter(theirs, False)):
        assert_values(from_torchao(view), view.dequantize(torch.float32))
    with pytest.raises(ValueError, match="transposed view"):
        from_torchao(theirs.t())


def test_one_librarys_tensor_for_the_others(to_torchao):
    theirs, ours = to_torchao(dense((8, 64))), nv.quantize(dense((8, 64)))
    with pytest.raises(TypeError, match=r"a must be an NVFP4Tensor, got torchao.*from_torchao"):
        nv.gemm(theirs, ours)
    with pytest.raises(TypeError, match="must be torchao's NVFP4Tensor, got nvfp4_gemv"):
        from_torchao(ours)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn, torch.int32])
@pytest.mark.parametrize(("shape", "padded"), [((256, 128), (256, 8)), ((200, 96), (256, 8))])
def test_from_vllm(device, shape, padded, dtype):
    ours = nv.quantize(dense(shape, device), 1 / 512)
    scales = nv.to_blocked(ours.scales).view(padded).view(dtype)
    for divisor in (512, torch.full((1,), 512.0, device=device)):
        assert torch.equal(from_vllm(ours.data, scales, divisor).dequantize(), ours.dequantize())
    unswizzled = from_vllm(ours.data, ours.scales, 512.0, scale_layout="linear")
    assert torch.equal(unswizzled.dequantize(), ours.dequantize())


def test_vllms_experts(device):
    divisors = torch.tensor([256.0, 512.0], device=device)
    ours = nv.quantize(dense((2, 100, 64), device), 1 / divisors.view(2, 1, 1))
    scales = ours.to_layout("blocked").scales.view(2, 128, 4)
    assert torch.equal(from_vllm(ours.data, scales, divisors).dequantize(), ours.dequantize())
    # 200 rows that were swizzled together take two bands as well.
    with pytest.raises(ValueError, match=r"singly or together.*\[2, 128, 4\]"):
        from_vllm(ours.data, scales.view(256, 4), divisors)


def test_what_is_not_vllms_form():
    ours = nv.quantize(dense((256, 128)))
    with pytest.raises(ValueError, match=r"scales has shape \[8, 256\]"):
        from_vllm(ours.data.T, ours.scales.T, 1.0)
    with pytest.raises(ValueError, match=r"\[128, 8\] for blocked"):  # 8 x 4 tiles
        from_vllm(ours.data[:16], ours.scales[:16], 1.0)
    with pytest.raises(ValueError, match="global_scale is 0"):
        from_vllm(ours.data, ours.scales, 0)
    with pytest.raises(TypeError, match="scales must be"):
        from_vllm(ours.data, ours.scales.float(), 1.0)
