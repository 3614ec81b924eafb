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
from nvfp4_gemv.core.epilogue import Epilogue
from nvfp4_gemv.core.operands import Layer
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


def rounded_singly(x, scale=None):
    return torch.stack([exactly_rounded(token, scale) for token in x])


def as_layer(x, scale):
    return Layer(x.cuda(), None, Epilogue(None, token_scales=scale and scale_on("cuda", scale)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("blocked", [False, True])
def test_matches_float64(w4a4_backend, blocked, dtype):
    device = w4a4_backend.device
    for (tokens, n, k), scale in zip(SHAPES, itertools.cycle((None, 0.002, 0.0005))):
        if w4a4_backend.takes(k, tokens, n):
            x, bias = (random_values(shape, dtype, device) for shape in ((tokens, k), (n,)))
            weight = random_weight((n, k), device, per_row=True)
            given = blocked_with_nans(weight) if blocked else weight
            expected = exact_linear(rounded_singly(x, scale), weight, bias)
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


SPOILERS = [torch.nan, torch.inf, 1e7]


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("tokens", [2, 32, 300])
def test_no_token_spoils_another(w4a4_backend, tokens, gated):
    if not w4a4_backend.takes(512, tokens, 136):
        pytest.skip("too many tokens for this kernel")
    x = random_values((tokens, 512), torch.bfloat16, w4a4_backend.device)
    weight = random_weight((136, 512), x.device).to_layout("blocked")
    clean = w4a4_backend(x, weight, gated=gated)
    for value in SPOILERS:
        x[-1, 77] = value
        result = w4a4_backend(x, weight, gated=gated)
        assert torch.equal(result[:-1], clean[:-1])
        assert bool(result[-1].isfinite().all()) == (value == 1e7)


@pytest.mark.parametrize("gated", [False, True])
def test_each_of_the_experts_tokens_has_its_own_scale(w4a4_experts_backend, gated):
    x, weight, offsets = experts_layer(w4a4_experts_backend.device, (1, 0, 131, 8), 136, 576)
    x *= 10.0 ** (torch.arange(len(x), device=x.device)[:, None] % 7 - 4)
    expected = exact_experts(rounded_singly(x), weight, offsets)
    clean = w4a4_experts_backend(x, weight, offsets, gated=gated)
    assert_accurate(clean, expected.gated() if gated else expected)
    for value in SPOILERS:
        x[0, 3] = x[-1, 3] = value  # the last is past the offsets
        assert torch.equal(w4a4_experts_backend(x, weight, offsets, gated=gated)[1:], clean[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "shape", [(1, 16), (300, 48), (70, 528), (9, 1040), (3, 4096), (2, 40_016), (3000, 4112)]
)
def test_fitted_tokens_have_the_bytes_of_each_alone(dtype, shape):
    x = random_values(shape, dtype, "cpu")
    x[0], x[-1, -1] = 0, -77.7
    fitted = torch.stack([nv.quantize(token).global_scale for token in x])
    expected = nv.quantize(x, fitted[:, None])
    codes, scales, epilogue = packed_tokens(as_layer(x, None))
    assert torch.equal(epilogue.token_scales.cpu(), fitted)
    assert torch.equal(codes.cpu(), expected.data.view(torch.uint8))
    linear = nv.from_blocked(scales.cpu(), *expected.scales.shape)
    assert torch.equal(linear, expected.scales.view(torch.uint8))


def test_a_graph_follows_the_tokens_and_offsets(w4a4_experts_gpu):
    x, weight, offsets = experts_layer("cuda", (100, 40, 0), 200, 256)
    blocked = weight.to_layout("blocked")
    graph, result = capture(lambda: w4a4_experts_gpu(x, blocked, offsets))
    for ends in ((100, 140, 140), (0, 1, 143), (0, 0, 0)):
        offsets.copy_(torch.tensor(ends))
        x *= 1.5
        graph.replay()
        assert_accurate(result, exact_experts(rounded_singly(x), weight, offsets))


def test_same_bits_and_late_tokens(w4a4_gpu):
    final, weight = (
        random_values((9, 4096), torch.float16, "cuda"),
        random_weight((130, 4096), "cuda"),
    )
    x, blocked = torch.zeros_like(final), weight.to_layout("blocked")
    w4a4_gpu(x, blocked)
    copy_late(x, final)
    assert_accurate(w4a4_gpu(x, blocked), exact_linear(rounded_singly(final), weight))
    assert_same_bits_over_runs(lambda: w4a4_gpu(x, blocked), runs=200)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "scale"), [(17, 0.002), (300, 0.002), (300, None)])
def test_blackwell_takes_two_launches(tokens, scale):
    if "cutlass" not in nv.kernels("linear_nvfp4", "cuda"):
        pytest.skip("no FP4 tensor cores")
    x, bias = (random_values(s, torch.bfloat16, "cuda") for s in ((tokens, 2048), (256,)))
    weight, scale = random_weight((256, 2048), "cuda", per_row=True), scale and scale_on("cuda")
    weight, options = weight.to_layout("blocked"), {"activations": "nvfp4", "input_scale": scale}
    options["kernel"] = "cutlass"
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
    codes, scales, _ = packed_tokens(as_layer(x, scale))
    assert torch.equal(codes.cpu(), expected.data.view(torch.uint8))
    assert torch.equal(nv.from_blocked(scales.cpu(), len(x), 10), expected.scales.view(torch.uint8))
    values, _ = rounded_tokens(as_layer(x, scale))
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
