"""quantize(x, search=True)."""

import pytest
import torch

import nvfp4_gemv as nv
from nvfp4_gemv.core.formats import E2M1_MAGNITUDES
from nvfp4_gemv.testing.reference import random_values


def scale_bytes(tensor):
    return tensor.scales.view(torch.uint8).cpu()


def block_errors(tensor, x):
    return (tensor.dequantize().double() - x).cpu().square().unflatten(-1, (-1, 16)).sum(-1)


def least_errors(x, global_scale):
    """In float64, over every code of each of the nine scales."""
    nearest = scale_bytes(nv.quantize(x, global_scale)).int()
    candidates = (nearest[..., None] + torch.arange(-2, 7)).clamp(1, 0x7E).byte()
    steps = candidates.view(torch.float8_e4m3fn).double() * global_scale.cpu().view(-1, 1, 1)
    values = steps[..., None, None] * torch.tensor(E2M1_MAGNITUDES)
    magnitudes = x.cpu().double().abs().unflatten(-1, (-1, 1, 16, 1))
    return (values - magnitudes).square().amin(-1).sum(-1).amin(-1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_each_block_has_the_least_error_of_nine(device, dtype):
    x = random_values((64, 528), dtype, device)
    result = nv.quantize(x, search=True)
    assert result.global_scale.cpu() == x.abs().max().float().cpu() / 1536
    expected = least_errors(x, result.global_scale)
    torch.testing.assert_close(block_errors(result, x), expected, rtol=1e-5, atol=0)
    assert expected.sum() < 0.8 * block_errors(nv.quantize(x), x).sum()


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_given_scales_from_saturating_to_subnormal(device, size):
    """At these sizes, squares of the values themselves would leave float32's range."""
    x = random_values((200, 64), torch.float32, device) * size
    scales = torch.logspace(-4, 3, 200, device=device).view(-1, 1) * size
    result = nv.quantize(x, scales, search=True)
    assert (scale_bytes(result).min(), scale_bytes(result).max()) == (0x01, 0x7E)
    torch.testing.assert_close(block_errors(result, x), least_errors(x, scales), rtol=1e-5, atol=0)


def test_ties_go_to_the_nearest_scale_and_then_the_smallest(device):
    # 6 is exact under the scales 1 and 1.5. For 6.25, 6 * 1 and 4 * 1.5 miss by as much as
    # 4 * 1.625. For 6.375, the nearest is 1, and only 4 * 1.625 is better.
    x = torch.tensor([6, 6.25, 6.375], device=device).view(-1, 1).expand(-1, 16)
    assert nv.quantize(x, 1.0, search=True).scales.float().flatten().tolist() == [1, 1, 1.625]
    # In units of the least scale: the nearest is 2, and 9 is exact under both 3 and 6.
    x = torch.full((16,), 9.0, device=device) * 2**-9
    assert scale_bytes(nv.quantize(x, 1.0, search=True)).tolist() == [3]


def test_zeros_infinities_and_nans_are_as_without_it(device):
    x = (
        torch.tensor([0, -0.0, 1e30, -torch.inf, torch.nan], device=device)
        .view(-1, 1)
        .repeat(1, 16)
    )
    x[2:, 1:] = 1
    searched, nearest = nv.quantize(x, 1.0, search=True), nv.quantize(x, 1.0)
    assert scale_bytes(searched).flatten().tolist() == [0x38, 0x38, 0x7E, 0x7E, 0x7F]
    assert torch.equal(searched.data, nearest.data)
    assert not nv.quantize(x[:2], search=True).dequantize().any()
    assert nv.quantize(x[:0], search=True).shape == (0, 16)


def test_chunks_and_strides_change_nothing(device):
    x = random_values((1040, 700), torch.bfloat16, device).T
    scales = torch.linspace(0.002, 0.02, 700, device=device).view(-1, 1)
    whole = nv.quantize(x, scales, search=True)
    for row in (0, 251, 252, 699):
        alone = nv.quantize(x[row].contiguous(), scales[row], search=True)
        assert torch.equal(whole.data[row], alone.data)
        assert torch.equal(scale_bytes(whole)[row], scale_bytes(alone))
