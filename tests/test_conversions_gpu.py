"""The conversion kernels against the torch path, which test_quantize.py holds to ModelOpt."""

import pytest
import torch
from support import assert_same_bits_over_runs, capture, copy_late, shifted

import nvfp4_gemv as nv
from nvfp4_gemv.testing.reference import random_fp4, random_values

pytestmark = pytest.mark.gpu


def assert_same_as_cpu(x, global_scale=None):
    on_gpu = None if global_scale is None else global_scale.cuda()
    for search in (False, True):
        expected = nv.quantize(x, global_scale, search=search)
        actual = nv.quantize(x.cuda(), on_gpu, search=search).to("cpu")
        scales = (tensor.scales.view(torch.uint8) for tensor in (actual, expected))
        assert torch.equal(*scales), f"{search=}"
        assert torch.equal(actual.data, expected.data), f"{search=}"
        assert torch.equal(actual.global_scale, expected.global_scale), f"{search=}"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_any_bits_under_any_global_scale(dtype):
    generator = torch.Generator().manual_seed(0)
    shape = (300, 256 * dtype.itemsize)
    bits = torch.randint(256, shape, dtype=torch.uint8, generator=generator).view(dtype)
    scales = torch.logspace(-44, 36, 300).view(-1, 1)
    assert_same_as_cpu(bits, scales)
    assert_same_as_cpu(
        (random_values((300, 256), torch.float32, "cpu") * scales * 99).to(dtype), scales
    )
    assert_same_as_cpu(random_values((3, 500, 1040), dtype, "cpu"))


def test_values_at_and_beside_every_tie():
    scales = torch.rand(20000, 1, generator=torch.Generator().manual_seed(0)) + 0.01
    ties = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    x = torch.cat([ties, -ties]) * 13 * scales
    assert_same_as_cpu(torch.cat([x, x.nextafter(x * 2), x.nextafter(x * 0)], dim=1), scales)


def test_searches_that_rounding_decides():
    """Few distinct values give many candidates with equal, or nearly equal, errors."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(-12, 13, (4096, 1024), generator=generator).float()
    assert_same_as_cpu(x, torch.tensor(1.0))
    assert_same_as_cpu(x, torch.rand(4096, 1, generator=generator) + 0.01)
    assert_same_as_cpu(x[:, ::16].repeat_interleave(16, 1) * 0.37)


def test_special_values_under_special_global_scales():
    special = torch.tensor([0, -0.0, 1e-45, 1e-38, 1, -1, 3e38, torch.inf, -torch.inf, torch.nan])
    x = random_values((len(special), 2, len(special), 16), torch.float32, "cpu").clone()
    x[:, 0] = special.view(-1, 1)
    x[:, 1, :, 3] = special
    scales = special[:-1].view(-1, 1)  # without the NaN, which is not equal to itself
    assert_same_as_cpu(x.flatten(1)[:-1], scales)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_dequantize_matches_the_cpu(dtype):
    codes, scales = random_fp4((3, 37, 176), "cpu")
    tensor = nv.NVFP4Tensor(codes, scales, torch.rand(3, 37, 1))
    moved = nv.NVFP4Tensor(*(shifted(t.cuda(), 1) for t in (codes, scales, tensor.global_scale)))
    assert torch.equal(moved.dequantize(dtype).cpu(), tensor.dequantize(dtype))


def test_misaligned_input():
    x = random_values((5, 48), torch.float16, "cuda")
    assert torch.equal(nv.quantize(shifted(x, 1)).data, nv.quantize(x).data)


def test_more_than_2_to_the_31_values():
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GiB")
    x = torch.zeros(2**18 + 8, 8192, dtype=torch.bfloat16, device="cuda")
    x[-8:] = random_values((8, 8192), x.dtype, "cuda")
    tail = nv.quantize(x[-8:]).dequantize(x.dtype)
    packed = nv.quantize(x)
    del x
    assert torch.equal(packed.dequantize(tail.dtype)[-8:], tail)
    del packed
    torch.cuda.empty_cache()


def round_trip(x, search):
    packed = nv.quantize(x, search=search)
    scales = nv.from_blocked(nv.to_blocked(packed.scales), *packed.scales.shape)
    restored = nv.NVFP4Tensor(packed.data, scales, packed.global_scale, scale_layout="linear")
    return restored.dequantize(x.dtype)


@pytest.mark.parametrize("search", [False, True])
def test_captures_and_gives_the_same_bits_over_1000_runs(search):
    x = torch.zeros(500, 1040, dtype=torch.bfloat16, device="cuda")
    graph, result = capture(lambda: round_trip(x, search))
    x.copy_(random_values(x.shape, x.dtype, "cuda"))
    graph.replay()
    assert torch.equal(result.cpu(), round_trip(x.cpu(), search))
    assert_same_bits_over_runs(lambda: round_trip(x, search))


@pytest.mark.parametrize("name", ["quantize", "dequantize", "to_blocked", "from_blocked"])
def test_waits_for_a_slow_producer(name):
    codes, scales = random_fp4((128, 64), "cuda")
    one = torch.ones((), device="cuda")
    final, convert = {
        "quantize": (
            random_values((8, 64), torch.float16, "cuda"),
            lambda x: nv.quantize(x, one).data,
        ),
        "dequantize": (
            codes,
            lambda x: nv.NVFP4Tensor(x, scales, scale_layout="linear").dequantize(),
        ),
        "to_blocked": (scales, nv.to_blocked),
        "from_blocked": (scales.flatten(), lambda x: nv.from_blocked(x, 128, 4)),
    }[name]
    expected, late = convert(final), torch.zeros_like(final)
    copy_late(late, final)
    assert torch.equal(convert(late), expected)
