import pytest
import torch
from support import (
    NAN_SCALE,
    assert_accurate,
    assert_same_bits_over_runs,
    capture,
    copy_late,
    shifted,
    use_config,
)

import nvfp4_gemv as nv
from nvfp4_gemv.backends.ring.experts import ExpertRingConfig
from nvfp4_gemv.testing.reference import Expected, exact_experts, random_values, random_weight


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def layer(device, counts, n, k, dtype=torch.bfloat16, spare=0):
    x = random_values((sum(counts) + spare, k), dtype, device)
    offsets = int32(counts, device).cumsum(0, dtype=torch.int32)
    return x, random_weight((len(counts), n, k), device, per_row=True), offsets


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "counts",
    [
        (0, 3, 0, 0, 1),
        (1,),
        (0, 0),
        (9, 17, 8, 16),
        (7, 1, 0, 2, 1, 3),
        (300, 1, 0, 131),
        (0, 1, 2) * 43,
        (0,) * 1023 + (2,),
    ],
    ids=lambda counts: f"{len(counts)}-experts-{sum(counts)}-tokens",
)
def test_matches_float64(experts_backend, counts, dtype):
    for n, k in ((7, 80), (160, 64), (45, 2112), (152, 352), (130, 304)):
        if experts_backend.takes(k, 1, n, len(counts)) and len(counts) * n * k < 2e7:
            x, weight, offsets = layer(experts_backend.device, counts, n, k, dtype, spare=3)
            expected = exact_experts(x, weight, offsets)
            # Neither an idle expert nor a row past the last offset may be read into a result.
            weight.scales[int32(counts, x.device) == 0] = NAN_SCALE
            x[-3:] = torch.nan
            result = experts_backend(x, weight, offsets)
            assert (result.shape, result.dtype) == ((len(x), n), dtype)
            assert_accurate(result, expected)
            assert not result[-3:].any()


@pytest.mark.parametrize("shape", [None, (), (3, 1, 1), (40, 1)])
def test_each_form_of_global_scale(experts_backend, shape):
    x, weight, offsets = layer(experts_backend.device, (2, 5, 1), 40, 128)
    scale = None if shape is None else torch.rand(shape, device=x.device)
    weight = nv.NVFP4Tensor(shifted(weight.data, 1), weight.scales, scale)
    strided = offsets.repeat_interleave(2)[::2]
    assert_accurate(
        experts_backend(shifted(x, 1), weight, strided), exact_experts(x, weight, offsets)
    )


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ((5, 2, 8), (5, 5, 8)),
        ((-4, 3, -(2**31)), (0, 3, 3)),
        ((2, 99, 4), (2, 8, 8)),
        ((2**31 - 1, 0, 2**31 - 1), (8, 8, 8)),
    ],
)
def test_offsets_that_fall_or_overrun(experts_backend, given, meant):
    x, weight, _ = layer(experts_backend.device, (8, 0, 0), 24, 64)
    result = experts_backend(x, weight, int32(given, x.device))
    assert_accurate(result, exact_experts(x, weight, int32(meant, x.device)))


def test_offsets_that_fall_among_hundreds_of_experts(experts_backend):
    x, weight, _ = layer(experts_backend.device, (12,) + (0,) * 599, 24, 64)
    given = torch.zeros(600, dtype=torch.int32, device=x.device)
    given[[7, 40, 41, 300, 310, 599]] = int32((2, 1, 5, 3, 9, 11), x.device)
    expected = exact_experts(x, weight, given.cummax(0).values)
    assert_accurate(experts_backend(x, weight, given), expected)


@pytest.mark.parametrize("counts", [(0, 3, 0, 1), (70, 0, 13)])
def test_gated(experts_backend, counts):
    arguments = layer(experts_backend.device, counts, 202, 1088, spare=2)
    assert_accurate(experts_backend(*arguments, gated=True), exact_experts(*arguments).gated())


def test_nothing_to_do(experts_backend):
    assert experts_backend(*layer(experts_backend.device, (0, 0), 8, 64)).shape == (0, 8)
    result = experts_backend(*layer(experts_backend.device, (), 8, 64, spare=2))
    assert result.tolist() == [[0] * 8] * 2


def test_a_graph_follows_the_offsets(experts_gpu):
    x, weight, offsets = layer("cuda", (4, 4, 0), 200, 1024)
    graph, result = capture(lambda: experts_gpu(x, weight, offsets))
    for ends in ((4, 8, 8), (0, 1, 8), (0, 0, 0)):
        offsets.copy_(int32(ends, "cuda"))
        graph.replay()
        assert_accurate(result, exact_experts(x, weight, offsets))


@pytest.mark.parametrize("counts", [(1, 0, 0, 2) * 4, (70, 0, 200, 13)])
def test_same_bits_over_1000_runs(experts_gpu, counts):
    arguments = layer("cuda", counts, 1536, 2048)
    assert_accurate(experts_gpu(*arguments), exact_experts(*arguments))
    assert_same_bits_over_runs(lambda: experts_gpu(*arguments))


@pytest.mark.parametrize("k", [0, 320])
def test_each_experts_bias_and_a_clamp(experts_backend, k):
    counts, device = (3, 0, 41, 1), experts_backend.device
    x = random_values((sum(counts) + 2, k), torch.bfloat16, device)
    weight, bias = random_weight((4, 138, k), device), random_values((4, 138), x.dtype, device, 1)
    offsets = torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32)
    rows = torch.cat([bias.repeat_interleave(offsets.new_tensor(counts), 0), 0 * bias[:2]]).double()
    expected = exact_experts(x, weight, offsets).plus(rows) if k else Expected(rows, rows.abs())
    assert_accurate(experts_backend(x, weight, offsets, bias), expected)
    result = experts_backend(x, weight, offsets, bias, gated=True, clamp=0.5)
    assert_accurate(result, expected.activated("silu", 0.5))


SWIGLUS = {
    "gpt-oss": nv.SwiGLU(7, 7, alpha=1.702, offset=1),
    "DeepSeek-V4": nv.SwiGLU(10, 10),
    "Step": nv.SwiGLU(3, 3, mode="after"),
    "Kimi-K3": nv.SwiGLU(4, 25, mode="tanh"),
    "one soft cap": nv.SwiGLU(4, mode="tanh"),
    "past float32": nv.SwiGLU(1e300, torch.inf, mode="after"),
}


@pytest.mark.parametrize("activation", SWIGLUS.values(), ids=SWIGLUS)
def test_a_swiglu_is_right_from_tiny_sums_to_those_past_its_limits(experts_backend, activation):
    """The sums are the biases alone, so the bound is little more than the result's rounding."""
    device = experts_backend.device
    sizes = torch.cat([torch.logspace(-6, 2, 17), torch.linspace(2.5, 11, 18)]).to(device)
    sizes = torch.cat([sizes, -sizes])
    bias = torch.cartesian_prod(sizes, sizes).view(1, -1)
    x, weight, offsets = layer(device, (3,), bias.numel(), 64, torch.float16, spare=1)
    sums = torch.cat([bias.expand(3, -1), 0 * bias]).double()
    result = experts_backend(0 * x, weight, offsets, bias, activation=activation)
    assert_accurate(result, Expected(sums, sums.abs()).activated(activation))


@pytest.mark.parametrize("activation", SWIGLUS.values(), ids=SWIGLUS)
def test_a_limit_keeps_a_nan(experts_backend, activation):
    x, weight, offsets = layer(experts_backend.device, (2, 1), 8, 64)
    bias = x.new_zeros((2, 8))
    bias[1, 0] = bias[1, 3] = torch.nan  # a gate, and another pair's value
    result = experts_backend(x, weight, offsets, bias, activation=activation)
    assert result.isnan().sum(1).tolist() == [0, 0, 2]


def test_a_cta_may_have_more_jobs_than_it_lists(monkeypatch, experts_gpu):
    if experts_gpu.kernel != "ring":
        pytest.skip("only the ring lists its jobs")
    use_config(monkeypatch, ExpertRingConfig(warps=4, stages=3, workers=2, tile_tokens=8))
    arguments = layer("cuda", (3, 0, 9) * 30, 200, 256)
    assert_accurate(experts_gpu(*arguments), exact_experts(*arguments))


@pytest.mark.parametrize("counts", [(3, 0, 2), (0,) * 254 + (1, 1), (2,) + (0,) * 298 + (1,)])
@pytest.mark.parametrize("stale", [slice(None), slice(-1, None)], ids=["all", "last"])
def test_waits_for_late_offsets(experts_gpu, counts, stale):
    x, weight, final = layer("cuda", counts, 64, 256)
    offsets = final.clone()
    offsets[stale] = 0
    experts_gpu(x, weight, offsets)
    copy_late(offsets, final)
    assert_accurate(experts_gpu(x, weight, offsets), exact_experts(x, weight, final))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            {"x": torch.zeros(2, 3, 64).half()},
            ValueError,
            r"x has shape \[2, 3, 64\]; expected \[T, 64\]",
        ),
        ({"x": torch.zeros(2, 48).half()}, ValueError, "x has K = 48; expected 64"),
        ({"x": torch.zeros(2, 64)}, TypeError, "x must be"),
        ({"weight": random_weight((8, 64), "cpu")}, ValueError, r"expected \[E, N, K\]"),
        ({"weight": random_weight((1025, 1, 64), "cpu")}, ValueError, "1025 experts"),
        ({"offsets": torch.tensor([1, 2])}, TypeError, "offsets must be torch.int32"),
        ({"bias": [0.0]}, TypeError, "bias must be a torch.Tensor"),
        ({"bias": torch.zeros(8)}, ValueError, r"bias has shape \[8\]; expected \[2, 8\]"),
        ({"clamp": 7}, ValueError, "there is no gate"),
        ({"gated": True, "activation": "relu2"}, ValueError, "both given"),
        ({"offsets": [1, 2]}, TypeError, "offsets must be a torch.Tensor"),
        (
            {"offsets": int32([0, 1, 2], "cpu")},
            ValueError,
            r"offsets has shape \[3\]; expected \[2\]",
        ),
        ({"offsets": int32([1, 2], "meta")}, ValueError, "offsets is on meta"),
    ],
)
def test_bad_arguments(change, error, message):
    good = dict(zip(("x", "weight", "offsets"), layer("cpu", (1, 1), 8, 64), strict=True))
    with pytest.raises(error, match=message):
        nv.grouped_linear(**good | change)
