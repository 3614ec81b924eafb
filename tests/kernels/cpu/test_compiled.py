"""The CPU library, on each instruction set that this machine has."""

import pytest
import torch
from support import assert_accurate, blocked_with_nans, shifted

import nvfp4_gemv as nv
from nvfp4_gemv._native import INSTRUCTION_SETS, ops
from nvfp4_gemv.bench.cpu import threads
from nvfp4_gemv.core import conversions
from nvfp4_gemv.testing.reference import (
    Operands,
    exact_experts,
    exact_linear,
    random_values,
    random_weight,
    safe_alpha,
)

each_set = pytest.mark.parametrize("kernel", INSTRUCTION_SETS)


def test_the_library_is_built_and_its_fastest_kernel_comes_first():
    assert INSTRUCTION_SETS[-1] == "plain"
    assert nv.kernels("linear", "cpu") == ["auto", *INSTRUCTION_SETS, "cpu"]


@each_set
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("k", [16, 48, 3696, 4112])
def test_every_form_with_misaligned_operands(kernel, k, dtype):
    weight = random_weight((110, k), "cpu", per_row=True)
    parts = shifted(weight.data, 8), shifted(weight.scales, 1)
    moved = nv.NVFP4Tensor(*parts, weight.global_scale, scale_layout="linear")
    for tokens in (1, 2, 3, 7, 17, 70):
        x = shifted(random_values((tokens, k), dtype, "cpu"), 3)
        expected = exact_linear(x, weight)
        assert_accurate(nv.linear(x, moved, kernel=kernel), expected)
        gated = nv.linear(x, blocked_with_nans(weight), gated=True, kernel=kernel)
        assert_accurate(gated, expected.gated())


@each_set
@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize(("size", "scale"), [(2.0**-128, 2.0**100), (2.0**124, 2.0**-100)])
def test_tokens_at_both_ends_of_bfloat16(kernel, tokens, size, scale):
    codes = random_weight((8, 64), "cpu").data
    scales = torch.full((8, 4), 0x38 if size < 1 else 0x08, dtype=torch.uint8)
    weight = nv.NVFP4Tensor(codes, scales, torch.tensor(scale), scale_layout="linear")
    x = (random_values((tokens, 64), torch.float64, "cpu").sign() * size).bfloat16()
    assert_accurate(nv.linear(x, weight, kernel=kernel), exact_linear(x, weight))


@each_set
@pytest.mark.parametrize("tokens", [3, 40, 300])
def test_a_tiny_value_changes_no_other_token(kernel, tokens):
    x, weight = (
        random_values((tokens, 512), torch.bfloat16, "cpu"),
        random_weight((200, 512), "cpu"),
    )
    x[:] = x[-1].clone()
    bias = -(weight.dequantize(torch.float64) @ x[0].double()).float()  # leaves the sums' errors
    usual = nv.linear(x, weight, bias, kernel=kernel)
    x[1::2] = x[0].sign() * 2.0**-128
    assert torch.equal(nv.linear(x, weight, bias, kernel=kernel)[::2], usual[::2])
    large = nv.NVFP4Tensor(weight.data, weight.scales, 2.0**60, scale_layout="linear")
    assert_accurate(nv.linear(x, large, kernel=kernel), exact_linear(x, large))


@each_set
def test_the_bits_do_not_depend_on_the_threads(kernel):
    x, weight = (
        random_values((330, 528), torch.bfloat16, "cpu"),
        random_weight((3, 500, 528), "cpu"),
    )
    offsets, results = torch.tensor([3, 300, 329], dtype=torch.int32), []
    for count in (1, 2, 5):
        with threads(count):
            results.append(nv.grouped_linear(x, weight, offsets, kernel=kernel))
    assert_accurate(results[0], exact_experts(x, weight, offsets))
    assert all(torch.equal(result, results[0]) for result in results)


@each_set
@pytest.mark.parametrize("k", [16, 48, 3696, 4112])
def test_gemv_with_misaligned_operands(kernel, k):
    operands, alpha = Operands.random(101, k, 3, "cpu"), safe_alpha(k)
    moved = map(shifted, operands, (8, 8, 1, 3))
    for given in (moved, operands.blocked()):
        assert_accurate(nv.gemv(*given, alpha=alpha, kernel=kernel), operands.expected(alpha))


@each_set
def test_every_scale_has_its_value(kernel):
    codes = torch.full((256, 8), 0x02, dtype=torch.uint8)
    weight = nv.NVFP4Tensor(codes, torch.arange(256).byte()[:, None], scale_layout="linear")
    result = nv.linear(torch.eye(16).bfloat16()[:1], weight, kernel=kernel)[0]
    expected = torch.arange(256).byte().view(torch.float8_e4m3fn).bfloat16()
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def test_more_tokens_than_one_round_holds():
    x, weight = random_values((2300, 4096), torch.float16, "cpu"), random_weight((4, 4096), "cpu")
    assert_accurate(nv.linear(x, weight), exact_linear(x, weight))


@each_set
@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_quantising_gives_the_bytes_of_plain_torch(kernel, search, dtype):
    x = random_values((301, 48), torch.float32, "cpu") * torch.logspace(-7, 4, 301)[:, None]
    x[:40] = (random_values((40, 48), torch.float32, "cpu") * 8).round() / 4  # ties
    x[40], x[41, 3], x[42, 20], x[43, 40] = 0, torch.nan, torch.inf, -0.0
    x, factors = x.to(dtype), torch.tensor([1.0, 0.37, 2.0**-12]).repeat(101)[:301, None]
    codes, scales = (torch.empty((301, size), dtype=torch.uint8) for size in (24, 3))
    ops.cpu_quantize_rows(INSTRUCTION_SETS.index(kernel), x, factors, codes, scales, search)
    expected = conversions._quantize_in_torch(x, factors, search)
    assert torch.equal(scales, expected[1]) and torch.equal(codes, expected[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_dequantising_gives_the_values_of_plain_torch(monkeypatch, dtype):
    codes, scales = random_weight((64, 64), "cpu").data, torch.arange(256).byte().view(64, 4)
    weight = nv.NVFP4Tensor(codes, scales, torch.rand(64, 1) + 0.1, scale_layout="linear")
    result = weight.dequantize(dtype)
    monkeypatch.setattr(conversions, "INSTRUCTION_SETS", ())
    torch.testing.assert_close(result, weight.dequantize(dtype), rtol=0, atol=0, equal_nan=True)
