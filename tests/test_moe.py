import functools

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import (
    assert_accurate,
    assert_same_bits_over_runs,
    blocked_with_nans,
    capture,
    copy_late,
    launched_kernels,
)

import nvfp4_gemv as nv
from nvfp4_gemv.testing.reference import exact_moe, random_values, random_weight


def mixture(device, tokens, top_k, experts, h, i, dtype=torch.bfloat16, gated=True):
    weights, ids = random_values((tokens, experts), torch.float32, device).softmax(-1).topk(top_k)
    up = random_weight((experts, i * (1 + gated), h), device, per_row=True)
    down = random_weight((experts, h, i), device, 1)
    return [random_values((tokens, h), dtype, device), up, down, ids, weights]


def assert_right(result, arguments, **terms):
    expected = exact_moe(*arguments, **terms)
    assert (result.shape, result.dtype) == (arguments[0].shape, arguments[0].dtype)
    assert_accurate(result, expected)
    # The bound adds up every rounding's worst case, so the whole is held to a tighter one.
    floor = torch.finfo(result.dtype).tiny * result.numel() ** 0.5
    assert (result - expected.values).norm() <= 0.01 * expected.values.norm() + floor


@settings(
    max_examples=40,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(data=st.data())
def test_matches_float64_under_any_routing(experts_backend, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    device, experts = experts_backend.device, pick(1, 3, 8, 33)
    tokens, top_k, activation = (
        pick(0, 1, 2, 7, 40),
        pick(1, 2, 5),
        pick("silu", "gelu_tanh", "relu2"),
    )
    h, i = pick((64, 32), (544, 96), (128, 512), (48, 80))
    if not (experts_backend.takes(h) and experts_backend.takes(i)):
        h, i = 96, 64
    dtype, id_dtype = pick(torch.bfloat16, torch.float16), pick(torch.int32, torch.int64)
    x, up, down, *_ = mixture(device, tokens, 1, experts, h, i, dtype, activation != "relu2")
    strays = [experts, torch.iinfo(id_dtype).min, torch.iinfo(id_dtype).max]
    some_id = st.integers(-1, pick(0, experts - 1)) | st.sampled_from(strays)
    ids = data.draw(st.lists(some_id, min_size=tokens * top_k, max_size=tokens * top_k))
    ids = torch.tensor(ids, dtype=id_dtype, device=device).view(top_k, tokens).T
    weights = random_values((tokens, top_k), pick(dtype, torch.float32, torch.float64), device)
    stored = map(blocked_with_nans, (up, down)) if pick(False, True) else (up, down)
    terms = {"activation": activation}
    if pick(False, True):
        biases = [
            random_values(w.shape[:2], pick(dtype, torch.float32), device) for w in (up, down)
        ]
        terms["biases"] = [pick(bias, bias, None) for bias in biases]
    if activation != "relu2" and pick(False, True):
        limited = [nv.SwiGLU(0.6, 0.8, mode=mode, offset=1) for mode in ("before", "after", "tanh")]
        terms |= pick({"clamp": 0.6}, {"activation": pick(*limited)})
    result = nv.moe(x, *stored, ids, weights, kernel=experts_backend.kernel, **terms)
    assert_right(result, (x, up, down, ids, weights), **terms)


def test_experts_of_no_width_leave_their_second_bias(device):
    arguments = mixture(device, 5, 2, 3, 64, 0)
    bias, (ids, weights) = random_values((3, 64), torch.bfloat16, device), arguments[3:]
    result = nv.moe(*arguments, biases=(None, bias))
    torch.testing.assert_close(result, (bias[ids] * weights[..., None]).sum(1).bfloat16())


def test_a_stray_ids_weight_is_never_read(device):
    arguments = mixture(device, 4, 2, 3, 512, 32)
    arguments[3][1:, 0], arguments[4][1:, 0] = -1, torch.nan
    assert_right(nv.moe(*arguments), arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "experts"), [(1, 16), (32, 128), (128, 256), (700, 16), (3000, 64)]
)
def test_model_sizes_give_the_same_bits_over_runs(tokens, experts):
    arguments = mixture("cuda", tokens, 8, experts, 1024, 512)
    assert_right(nv.moe(*arguments), arguments)
    assert_same_bits_over_runs(lambda: nv.moe(*arguments), runs=200)


@pytest.mark.parametrize("tokens", [3, 200, 600])
def test_follows_late_ids_and_those_of_a_graph(experts_gpu, tokens):
    arguments = mixture("cuda", tokens, 2, 8, 512, 64)
    layer = functools.partial(nv.moe, *arguments, kernel=experts_gpu.kernel)
    graph, result = capture(layer)
    ids = arguments[3]
    for _ in range(3):
        copy_late(ids, (ids * 3 + 2) % 9 - 1)
        eager = layer()
        graph.replay()
        assert_right(eager, arguments)
        assert torch.equal(result, eager)


@pytest.mark.gpu
@pytest.mark.parametrize("i", [512, 464, 16])
def test_few_tokens_take_two_launches(i):
    x, up, down, *routing = arguments = mixture("cuda", 2, 8, 32, 1024, i)
    first, second = launched_kernels(lambda: nv.moe(*arguments))
    assert "first_products" in first and "second_products" in second
    assert_right(nv.moe(*arguments), arguments)
    assert_right(nv.moe(x, up, blocked_with_nans(down), *routing), arguments)


@pytest.mark.gpu
def test_a_few_more_are_sorted_by_the_first_product():
    if "ring" not in nv.kernels("grouped_linear", "cuda"):
        pytest.skip("this GPU has no kernel that sorts")
    arguments = mixture("cuda", 32, 8, 128, 1024, 512)
    first, _, third = launched_kernels(lambda: nv.moe(*arguments, kernel="ring"))
    assert "routed_ring" in first and "weighted_sums" in third


def by_hand(x, up, down, ids, weights, activations, scales, kernel):
    order = ids.flatten().argsort(stable=True)
    offsets = ids.flatten().bincount(minlength=len(up.data)).cumsum(0, dtype=torch.int32)
    options = {"activations": activations, "kernel": kernel}
    rows = x[order // ids.shape[1]]
    rows = nv.grouped_linear(rows, up, offsets, gated=True, input_scale=scales[0], **options)
    rows = nv.grouped_linear(rows, down, offsets, input_scale=scales[1], **options)
    return (rows[order.argsort()].view(*ids.shape, -1).double() * weights[..., None]).sum(1)


def test_nvfp4_activations_round_before_both_products(w4a4_experts_backend):
    device, kernel = w4a4_experts_backend.device, w4a4_experts_backend.kernel
    arguments = mixture(device, 50, 2, 4, 256, 96)
    for scales in ((None, None), (0.002, torch.tensor([0.01, 0.02, 0.03, 0.04], device=device))):
        result = nv.moe(*arguments, activations="nvfp4", input_scales=scales, kernel=kernel)
        expected = by_hand(*arguments, "nvfp4", scales, kernel)
        assert (result - expected).norm() < 0.01 * expected.norm()
        assert (result - nv.moe(*arguments)).norm() > 0.05 * expected.norm()


@pytest.mark.parametrize("activation", ["silu", "relu2"])
@pytest.mark.parametrize("is_padding", [False, True])
def test_no_token_spoils_another(w4a4_experts_backend, activation, is_padding):
    arguments = mixture(w4a4_experts_backend.device, 32, 2, 4, 256, 96, gated=activation == "silu")
    if is_padding:
        arguments[3][-1] = -1
    options = {"activation": activation, "kernel": w4a4_experts_backend.kernel}
    clean = nv.moe(*arguments, activations="nvfp4", **options)
    exact = nv.moe(*arguments, activation=activation)
    assert (clean - exact).norm() < 0.25 * exact.norm()
    for value in (torch.nan, torch.inf, 1e7):
        arguments[0][-1, 5] = value
        result = nv.moe(*arguments, activations="nvfp4", **options)
        assert torch.equal(result[:-1], clean[:-1])
        assert bool(result[-1].any()) != is_padding


@pytest.mark.gpu
def test_fp8_activations_reach_both_products():
    if "wgmma" not in nv.kernels("grouped_linear", "cuda"):
        pytest.skip("only Hopper rounds experts to FP8")
    arguments = mixture("cuda", 600, 2, 4, 1024, 1024)
    expected = by_hand(*arguments, "fp8", (None, None), "wgmma")
    result = nv.moe(*arguments, activations="fp8", kernel="wgmma")
    assert (
        (result - expected).norm() < 0.005 * expected.norm() < (result - nv.moe(*arguments)).norm()
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("activations", [None, "nvfp4"])
def test_compiles_whole(device, activations):
    def run(x, up, down, ids, weights, dense):
        terms = {"biases": (x[0].expand(4, -1), None), "clamp": 0.5}
        mixed = nv.moe(x, up, down, ids, weights, activations=activations, **terms)
        return nv.linear(mixed, dense, activations=activations)

    torch.compiler.reset()
    arguments = [*mixture(device, 3, 2, 4, 64, 32), random_weight((8, 64), device)]
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*arguments), run(*arguments))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiles_with_a_swiglu_that_changes_or_is_made_inside(device):
    def run(given, limit):
        made = nv.SwiGLU(limit, mode="tanh", alpha=1.702)
        return nv.moe(*arguments, activation=given) + nv.moe(*arguments, activation=made)

    torch.compiler.reset()
    arguments = mixture(device, 3, 2, 4, 64, 32)
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    for limit in (0.25, 0.5, 0.75):
        given = nv.SwiGLU(limit, limit, mode="after", offset=limit)
        assert torch.equal(compiled(given, limit), run(given, limit))


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"gate_limit": 0}, ValueError, "gate_limit is 0; expected a positive number"),
        ({"value_limit": torch.nan}, ValueError, "value_limit is nan"),
        ({"value_limit": torch.ones(())}, TypeError, "value_limit must be a number"),
        ({"mode": "soft"}, ValueError, "expected one of before, after, tanh"),
        ({"alpha": -1}, ValueError, "alpha is -1; expected a positive, finite number"),
        ({"alpha": None}, TypeError, "alpha must be a number"),
        ({"offset": torch.inf}, ValueError, "offset is inf; expected a finite number"),
    ],
)
def test_bad_swiglus(fields, error, message):
    with pytest.raises(error, match=message):
        nv.SwiGLU(**fields)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(1, 3, 64).half()}, ValueError, r"expected \[T, 64\]"),
        ({"down": random_weight((4, 64, 16), "cpu")}, ValueError, r"expected \[4, 64, 32\]"),
        ({"activation": "relu2"}, ValueError, "the activation has no gate"),
        ({"activation": "gelu"}, ValueError, "expected one of silu, gelu_tanh, relu2"),
        ({"expert_ids": torch.zeros(3, 2)}, TypeError, "expert_ids must be"),
        ({"expert_ids": torch.zeros(2, 2).long()}, ValueError, r"expected \[3, top_k\]"),
        ({"expert_weights": torch.zeros(3, 1)}, ValueError, r"expected \[3, 2\], as expert_ids"),
        ({"expert_weights": torch.zeros(3, 2).long()}, TypeError, "of a float dtype"),
        ({"input_scales": 1.0}, TypeError, "input_scales must be a pair"),
        ({"biases": (None, torch.zeros(64))}, ValueError, r"biases\[1\] has .* expected \[4, 64\]"),
        ({"biases": torch.zeros(2, 4, 64)}, TypeError, "biases must be a pair"),
        ({"clamp": 0}, ValueError, "clamp is 0; expected a positive number"),
        ({"clamp": "7"}, TypeError, "clamp must be a number"),
        ({"clamp": 7, "activation": "relu2"}, ValueError, "there is no gate"),
        ({"clamp": 7, "activation": nv.SwiGLU()}, ValueError, "clamp is given beside a SwiGLU"),
        ({"activation": None}, ValueError, "activation is None"),
        ({"biases": (0.0, None)}, TypeError, r"biases\[0\] must be a torch.Tensor"),
        ({"kernel": "ring"}, ValueError, "kernel is 'ring'"),
    ],
)
def test_bad_arguments(change, error, message):
    names = ("x", "gate_up", "down", "expert_ids", "expert_weights")
    good = dict(zip(names, mixture("cpu", 3, 2, 4, 64, 32), strict=True))
    with pytest.raises(error, match=message):
        nv.moe(**good | change)
