"""`activations="nvfp4"`: every kernel gives the product of what `quantize` makes of the tokens."""

import itertools

import pytest
import torch
from support import (
    assert_accurate,
    assert_same_bits_over_runs,
    blocked_with_nans,
    capture,
    copy_late,
    launched_kernels,
    shifted,
)

import nvfp4_gemv as nv
from nvfp4_gemv.core.token_rounding import packed_tokens, rounded_tokens
from nvfp4_gemv.testing.reference import (
    exact_experts,
    exact_linear,
    exactly_rounded,
    random_values,
    random_weight,
)

SHAPES = [(1, 2, 32), (5, 130, 2048), (16, 70, 96), (65, 258, 1056), (300, 262, 320), (7, 24, 48)]


def scale_on(device, value=0.002):
    return torch.tensor(value, device=device)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("blocked", [False, True])
def test_matches_float64(w4a4_backend, blocked, dtype):
    device = w4a4_backend.device
    for (tokens, n, k), scale in zip(SHAPES, itertools.cycle((None, 0.002, 0.0005))):
        if w4a4_backend.takes(k, tokens, n):
            x, bias = (random_values(shape, dtype, device) for shape in ((tokens, k), (n,)))
            weight = random_weight((n, k), device, per_row=True)
            given = blocked_with_nans(weight) if blocked else weight
            expected = exact_linear(exactly_rounded(x, scale), weight, bias)
            assert_accurate(w4a4_backend(shifted(x, 1), given, bias, input_scale=scale), expected)
            gated = w4a4_backend(x, given, bias, input_scale=scale, gated=True)
            assert_accurate(gated, expected.gated())


def test_zeros_and_no_tokens(w4a4_backend):
    weight = random_weight((8, 64), w4a4_backend.device)
    for tokens in (0, 3):
        result = w4a4_backend(torch.zeros(2, tokens, 64, device=weight.device).half(), weight)
        assert result.shape == (2, tokens, 8)
        assert not result.any()


def experts_layer(device, counts, n, k):
    x = random_values((sum(counts) + 3, k), torch.bfloat16, device)
    offsets = torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32)
    return x, random_weight((len(counts), n, k), device, per_row=True), offsets


@pytest.mark.parametrize("counts", [(0, 3, 0, 0, 1), (0, 0), (129, 0, 127, 260), (0, 1, 2) * 50])
def test_experts_each_have_their_own_input_scale(w4a4_experts_backend, counts):
    for n, k in ((8, 96), (136, 576)):
        x, weight, offsets = experts_layer(w4a4_experts_backend.device, counts, n, k)
        scales = 0.001 + torch.arange(len(counts), device=x.device) % 7 * 0.0003
        parts = zip(x.split([*counts, 3]), [*scales, 1.0], strict=True)
        rounded = torch.cat([exactly_rounded(*part) for part in parts])
        expected = exact_experts(rounded, weight, offsets)
        x[-3:] = torch.nan
        for given in (weight, blocked_with_nans(weight)):
            assert_accurate(w4a4_experts_backend(x, given, offsets, input_scale=scales), expected)
        gated = w4a4_experts_backend(x, given, offsets, input_scale=scales, gated=True)
        assert_accurate(gated, expected.gated())


@pytest.mark.parametrize("shape", [None, (), (2, 1, 1), (8, 1)])
def test_each_form_of_global_scale_beside_input_scales(w4a4_experts_backend, shape):
    x, weight, offsets = experts_layer(w4a4_experts_backend.device, (2, 20), 8, 64)
    scale = None if shape is None else torch.rand(shape, device=x.device)
    weight = nv.NVFP4Tensor(weight.data, weight.scales, scale)
    result = w4a4_experts_backend(x, weight, offsets, input_scale=scale_on(x.device, [0.002] * 2))
    assert_accurate(result, exact_experts(exactly_rounded(x, 0.002), weight, offsets))


def test_a_graph_follows_the_tokens_and_offsets(w4a4_experts_gpu):
    x, weight, offsets = experts_layer("cuda", (100, 40, 0), 200, 256)
    blocked = weight.to_layout("blocked")
    graph, result = capture(lambda: w4a4_experts_gpu(x, blocked, offsets))
    for ends in ((100, 140, 140), (0, 1, 143), (0, 0, 0)):
        offsets.copy_(torch.tensor(ends))
        x *= 1.5
        graph.replay()
        assert_accurate(result, exact_experts(exactly_rounded(x), weight, offsets))


def test_same_bits_and_late_tokens(w4a4_gpu):
    final, weight = (
        random_values((9, 4096), torch.float16, "cuda"),
        random_weight((130, 4096), "cuda"),
    )
    x, blocked = torch.zeros_like(final), weight.to_layout("blocked")
    w4a4_gpu(x, blocked)
    copy_late(x, final)
    assert_accurate(w4a4_gpu(x, blocked), exact_linear(exactly_rounded(final), weight))
    assert_same_bits_over_runs(lambda: w4a4_gpu(x, blocked), runs=200)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [17, 300])
def test_blackwell_takes_two_launches(tokens):
    if "cutlass" not in nv.kernels("linear_nvfp4", "cuda"):
        pytest.skip("no FP4 tensor cores")
    x, bias = (random_values(s, torch.bfloat16, "cuda") for s in ((tokens, 2048), (256,)))
    weight, scale = random_weight((256, 2048), "cuda", per_row=True), scale_on("cuda")
    weight, options = weight.to_layout("blocked"), {"activations": "nvfp4", "input_scale": scale}
    first, second = launched_kernels(lambda: nv.linear(x, weight, bias, gated=True, **options))
    assert "tokens_kernel" in first
    assert "block_scaled" in second


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1.0, 0.0123, 3e-6])
def test_the_quantisers_bytes_are_the_cpus(dtype, scale):
    """On every finite value, in order and shuffled, and on every tie."""
    every = torch.arange(1 << 16).to(torch.int16).view(dtype).nan_to_num(0, 0, 0)
    shuffled = every[torch.randperm(1 << 16, generator=torch.Generator().manual_seed(0))]
    ties = torch.arange(-24, 24).view(-1, 3) / 4 + 0.25
    ties = torch.cat([ties, torch.full((16, 13), 6.0)], dim=1).flatten().to(dtype)
    x = torch.cat([every, shuffled, ties, random_values((4192,), dtype, "cpu")]).view(-1, 160)
    expected = nv.quantize(x, scale)
    codes, scales = packed_tokens(x.cuda(), scale_on("cuda", scale), None)
    assert torch.equal(codes.cpu(), expected.data.view(torch.uint8))
    assert torch.equal(nv.from_blocked(scales.cpu(), len(x), 10), expected.scales.view(torch.uint8))
    values, _ = rounded_tokens(x.cuda(), scale_on("cuda", scale), None, None)
    assert torch.equal(
        values.cpu(), nv.NVFP4Tensor(expected.data, expected.scales).dequantize(dtype)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(1, 16), (3, 4096), (64, 7168), (1000, 8208)])
def test_the_fitted_scale_is_the_cpus(dtype, shape):
    x = random_values(shape, dtype, "cpu")
    for last in (0.0, -77.7, torch.inf, torch.nan):
        x[-1, -1] = last
        fitted = nv.quantize(x.cuda()).global_scale.cpu()
        torch.testing.assert_close(
            fitted, nv.quantize(x).global_scale, rtol=0, atol=0, equal_nan=True
        )
    assert nv.quantize(torch.zeros_like(x).cuda()).global_scale == 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"activations": "int4"}, ValueError, "activations is 'int4'; expected 'nvfp4', 'fp8'"),
        ({"activations": True}, TypeError, "activations must be a str or None"),
        ({"activations": None, "input_scale": 1.0}, ValueError, "input_scale is given"),
        ({"input_scale": 0.0}, ValueError, "expected a positive, finite number"),
        ({"input_scale": torch.ones(3)}, ValueError, r"input_scale has shape \[3\]"),
        ({"input_scale": torch.ones(()).half()}, TypeError, "input_scale must be torch.float32"),
        ({"input_scale": scale_on("meta")}, ValueError, "input_scale is on meta"),
    ],
)
def test_bad_arguments(options, error, message):
    x, experts, offsets = experts_layer("cpu", (1, 1), 8, 64)
    options = {"activations": "nvfp4"} | options
    with pytest.raises(error, match=message):
        nv.linear(x, random_weight((8, 64), "cpu"), **options)
    with pytest.raises(error, match=message):
        nv.grouped_linear(x, experts, offsets, **options)
