"""`activations="fp8"`: its roundings, its error bound, and where the exact path runs instead."""

import pytest
import torch
from support import assert_accurate, assert_same_bits_over_runs, blocked_with_nans, copy_late

import nvfp4_gemv as nv
from nvfp4_gemv.testing.cases import kernels_to_check
from nvfp4_gemv.testing.fp8_reference import exact_fp8_linear, fp8_tokens, fp8_weight
from nvfp4_gemv.testing.reference import exact_experts, exact_values, random_values, random_weight


def skip_unless_it_runs(op, kernel):
    if kernel not in kernels_to_check(op, torch.device("cuda")):
        pytest.skip(f"this GPU has no FP8 path in {kernel}")


@pytest.fixture(params=[pytest.param(x, marks=pytest.mark.gpu) for x in ("wgmma", "portable")])
def fp8_linear(request):
    skip_unless_it_runs("linear_fp8", request.param)
    return lambda *args, **kwargs: nv.linear(
        *args, activations="fp8", kernel=request.param, **kwargs
    )


def assert_close_in_norm(result, expected):
    """The bound on each element has to allow for cancelling sums. This is much tighter."""
    assert_accurate(result, expected)
    errors = (result.double() - expected.values).norm(dim=-1)
    assert bool((errors <= 0.01 * expected.values.norm(dim=-1)).all())


def hard_tokens(k, dtype, device):
    x = random_values((40, k), dtype, device)
    x[0] = 0
    x[1, 5], x[2, -1], x[3, ::50] = 3000, -100, 500
    x[4] *= 1e-3
    return x


def hard_weight(n, k, device):
    weight = random_weight((n, k), device, per_row=True)
    weight.scales[0], weight.scales[1], weight.scales[2] = 0, 1, 0x7E
    weight.scales[3:40] %= 8  # subnormal
    return weight


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("n", "k"), [(520, 4096), (1030, 1104), (513, 48)])
def test_outliers_zeros_and_the_smallest_scales(fp8_linear, dtype, n, k):
    x, weight = hard_tokens(k, dtype, "cuda"), hard_weight(n, k, "cuda")
    for given in (weight, blocked_with_nans(weight)):
        result = fp8_linear(x, given)
        assert_close_in_norm(result, exact_fp8_linear(x, weight))
        assert not result[0].any()


def test_each_rounding_is_within_the_stated_bound():
    x, weight = hard_tokens(1024, torch.bfloat16, "cpu"), hard_weight(64, 1024, "cpu")
    wide = x.double()
    floor = 2.0**-18 * wide.abs().amax(-1, keepdim=True)
    assert bool(((fp8_tokens(x) - wide).abs() <= (wide.abs() / 16).maximum(floor)).all())
    values = exact_values(weight.data, weight.scales) * weight.global_scale
    scales = weight.scales.view(torch.float8_e4m3fn).double() * weight.global_scale
    floor = 2.0**-15 * scales.amax(-1, keepdim=True)
    assert bool(((fp8_weight(weight) - values).abs() <= (values.abs() / 16).maximum(floor)).all())


def tokens_with_outliers(k, dtype, device):
    x = random_values((200, k), dtype, device)
    x[:, [3, 40, 77, k - 5]] *= 60
    return x


def test_the_choice_of_scale_spares_outliers():
    x = tokens_with_outliers(1024, torch.bfloat16, "cpu").double()
    step = x.abs().amax(-1, keepdim=True) / 448
    fixed = (x / step).to(torch.float8_e4m3fn).double() * step
    assert (fp8_tokens(x) - x).norm() < 0.75 * (fixed - x).norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("k", [528, 1104, 4112])
def test_each_value_is_rounded_as_the_reference_says(fp8_linear, dtype, k):
    """Through six times the identity, which FP8 holds exactly."""
    x = tokens_with_outliers(k, dtype, "cuda")
    weight = nv.quantize(6 * torch.eye(k, device="cuda"), 1.0)
    expected = 6 * fp8_tokens(x)
    assert bool(((fp8_linear(x, weight) - expected).abs() <= expected.abs() / 250 + 2.0**-24).all())


@pytest.mark.parametrize("k", [512, 2048, 28672])
def test_sums_that_never_cancel_keep_the_bound_for_any_data(fp8_linear, k):
    x, weight = (
        random_values((300, k), torch.bfloat16, "cuda").abs(),
        random_weight((512, k), "cuda"),
    )
    weight.data.bitwise_and_(0x77)
    exact = exact_fp8_linear(x, weight).values
    worst = float(((fp8_linear(x, weight) - exact).abs() / exact).max())
    assert worst <= min(2.0**-8 + k * 2.0**-13, 0.5)


def test_a_nan_stays_with_its_token(fp8_linear):
    x, weight = random_values((3, 256), torch.float16, "cuda"), random_weight((512, 256), "cuda")
    x[1, 7] = torch.nan
    assert fp8_linear(x, weight).isnan().sum(1).tolist() == [0, 512, 0]


def test_same_bits_and_late_tokens(fp8_linear):
    final = random_values((300, 1024), torch.bfloat16, "cuda")
    x, weight = torch.zeros_like(final), random_weight((4500, 1024), "cuda")
    fp8_linear(x, weight)
    copy_late(x, final)
    assert_close_in_norm(fp8_linear(x, weight), exact_fp8_linear(final, weight))
    assert_same_bits_over_runs(lambda: fp8_linear(x, weight, gated=True), runs=200)


@pytest.mark.gpu
@pytest.mark.parametrize("counts", [(0, 3, 0, 1), (300, 0, 131, 17)])
def test_experts(counts):
    skip_unless_it_runs("grouped_linear_fp8", "wgmma")
    x = random_values((sum(counts) + 2, 1104), torch.bfloat16, "cuda")
    weight = random_weight((4, 200, 1104), "cuda", per_row=True)
    offsets = torch.tensor(counts, device="cuda").cumsum(0, dtype=torch.int32)
    expected = exact_experts(x, weight, offsets, exact_fp8_linear)
    x[-2:] = torch.nan
    for given in (weight, blocked_with_nans(weight)):
        result = nv.grouped_linear(x, given, offsets, activations="fp8", kernel="wgmma")
        assert_close_in_norm(result, expected)


def test_few_tokens_take_the_exact_path(device):
    x, weight = (
        random_values((8, 2048), torch.bfloat16, device),
        random_weight((1024, 2048), device),
    )
    assert torch.equal(nv.linear(x, weight, activations="fp8"), nv.linear(x, weight))
