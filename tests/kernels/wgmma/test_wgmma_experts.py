"""The wgmma kernel for experts, with pieces of every size."""

import contextlib

import pytest
import torch
from launches import skip_without
from support import (
    assert_accurate,
    assert_same_bits_over_runs,
    capture,
    launched_kernels,
    use_config,
)

import nvfp4_gemv as nv
from nvfp4_gemv.backends.native import launch_moe
from nvfp4_gemv.backends.wgmma.experts import ExpertsConfig, MoeConfig
from nvfp4_gemv.dispatch import MoePlan
from nvfp4_gemv.dispatch import moe as ways
from nvfp4_gemv.testing.configs import as_whole_layer, dirty_memory
from nvfp4_gemv.testing.reference import exact_experts, exact_moe, random_values, random_weight

pytestmark = pytest.mark.gpu
# Both ends of every size. So many large experts keep the device from cutting them to fill the GPU.
COUNTS = torch.tensor([0, 1, *range(8, 257, 8), *range(9, 250, 8), 257, 0, 700, *[256] * 70])


@pytest.fixture(autouse=True)
def hopper():
    skip_without("wgmma")


@pytest.fixture
def use_whole_layer():
    with contextlib.ExitStack() as stack:
        yield lambda config, name="wgmma": stack.enter_context(as_whole_layer(name, config))


def layer_with(counts, h, i, dtype=torch.bfloat16, gated=True):
    """Each expert gets so many ids, and some ids name none."""
    experts, generator = len(counts), torch.Generator().manual_seed(0)
    ids = torch.arange(experts).repeat_interleave(counts)
    ids = torch.cat([ids, torch.full((30 + -len(ids) % 3,), -1)])
    ids = ids[torch.randperm(len(ids), generator=generator)].view(-1, 3).cuda()
    up = random_weight((experts, i << gated, h), "cuda")
    down = random_weight((experts, h, i), "cuda", 1, per_row=not gated)
    weights = random_values(ids.shape, torch.float32, "cuda")
    return random_values((len(ids), h), dtype, "cuda"), up, down, ids, weights


def test_a_sorted_layer_uses_no_row_that_it_leaves_unwritten(monkeypatch):
    monkeypatch.setattr(ways, "SORTING_WORTHWHILE", 1e9)
    layer = layer_with(torch.tensor([500, 0, 77, 820]), 448, 192)
    layer[3][::2] = -1
    with dirty_memory():
        assert_accurate(nv.moe(*layer, kernel="wgmma"), exact_moe(*layer))
    names = launched_kernels(lambda: nv.moe(*layer, kernel="wgmma"))
    assert any("sort_tokens" in name for name in names)


@pytest.mark.parametrize(
    ("n", "k", "gated", "run"),
    [(512, 1120, True, 1), (520, 256, False, 3), (262, 528, True, 2), (385, 64, False, 4)],
)
def test_sorted_experts_of_every_size(monkeypatch, n, k, gated, run):
    use_config(monkeypatch, ExpertsConfig(run))
    offsets = COUNTS.cumsum(0, dtype=torch.int32).cuda()
    x = random_values((int(COUNTS.sum()) + 5, k), torch.float16, "cuda")
    weight = random_weight((len(COUNTS), n, k), "cuda", per_row=True)
    result = nv.grouped_linear(x, weight, offsets, gated=gated, kernel="wgmma")
    expected = exact_experts(x, weight, offsets)
    assert_accurate(result, expected.gated() if gated else expected)


@pytest.mark.parametrize("run", [5, 8])
@pytest.mark.parametrize("count", [0, 40, 700, 1024, 2048, 3000, 4608])
def test_a_crowded_expert_is_right_in_runs_of_any_length(monkeypatch, count, run):
    use_config(monkeypatch, ExpertsConfig(run))
    offsets = torch.tensor([0, count, count], dtype=torch.int32, device="cuda")
    x = random_values((count + 5, 256), torch.bfloat16, "cuda")
    weight = random_weight((3, 7000, 256), "cuda")
    result = nv.grouped_linear(x, weight, offsets, kernel="wgmma")
    assert_accurate(result, exact_experts(x, weight, offsets))


@pytest.mark.parametrize("light", [False, True])
@pytest.mark.parametrize(
    ("h", "i", "activation", "dtype", "runs"),
    [
        (512, 256, "silu", torch.bfloat16, (1, 4)),
        (784, 464, nv.SwiGLU(0.6, 0.8, mode="tanh"), torch.float16, (2, 3)),
        (256, 528, "relu2", torch.bfloat16, (3, 1)),
    ],
)
def test_a_layer_with_experts_of_every_size(use_whole_layer, h, i, activation, dtype, runs, light):
    use_whole_layer(MoeConfig(*runs, light))
    arguments = layer_with(COUNTS, h, i, dtype, activation != "relu2")
    result, expected = nv.moe(*arguments, activation=activation), exact_moe(*arguments, activation)
    assert_accurate(result, expected)
    assert ((result - expected.values).norm(dim=1) <= 0.02 * expected.values.norm(dim=1)).all()


@pytest.mark.parametrize("light", [False, True])
@pytest.mark.parametrize("most", [0, 8, 30, 90])
def test_the_queues_suit_the_largest_piece_and_the_bits_never_vary(use_whole_layer, most, light):
    use_whole_layer(MoeConfig(1, 2, light))
    arguments = layer_with(torch.arange(100) % (most + 1), 1024, 768)
    assert_accurate(nv.moe(*arguments), exact_moe(*arguments))
    assert_same_bits_over_runs(lambda: nv.moe(*arguments), runs=100)


@pytest.mark.parametrize("light", [False, True])
def test_layers_back_to_back_never_see_each_others_pieces(monkeypatch, light):
    """They share one workspace. Few rows in the first product leave most SMs to the second."""
    config = MoeConfig(1, 1, light)
    monkeypatch.setattr(MoePlan, "launch", lambda _, x: launch_moe("wgmma", x, config))
    x, up, down, ids, weights = layer_with(torch.tensor([60, 0, 3, 0, 20, 0, 0, 1]), 4096, 64)
    routes = [ids.where(ids < 0, (ids + turn) % 8) for turn in range(3)]
    results = [x.new_empty(x.shape) for _ in range(30)]
    graph, _ = capture(
        lambda: [
            y.copy_(nv.moe(x, up, down, routes[i % 3], weights)) for i, y in enumerate(results)
        ]
    )
    graph.replay()
    expected = [exact_moe(x, up, down, route, weights) for route in routes]
    for i, result in enumerate(results):
        assert_accurate(result, expected[i % 3])


def test_fp8_rounds_the_first_product_as_grouped_linear_does(use_whole_layer):
    x, up, down, ids, weights = arguments = layer_with(COUNTS, 512, 272)
    exact, order = nv.moe(*arguments), ids.where(ids >= 0, len(COUNTS)).flatten().argsort()
    offsets = COUNTS.cumsum(0, dtype=torch.int32).cuda()
    hidden = nv.grouped_linear(
        x[order // 3], up, offsets, gated=True, activations="fp8", kernel="wgmma"
    )
    rows = nv.grouped_linear(hidden, down, offsets)[order.argsort()].view(*ids.shape, -1)
    expected = (rows * weights[..., None]).sum(1)
    use_whole_layer(MoeConfig(2, 2), "wgmma_fp8")
    result = nv.moe(*arguments)
    assert (result - expected).norm() < 0.005 * expected.norm() < (result - exact).norm()


def test_a_servers_batch_takes_four_launches():
    arguments = layer_with(torch.full((128,), 16), 2048, 768)
    route, first, second, sums = launched_kernels(lambda: nv.moe(*arguments))
    assert "route_into_pieces" in route and "weighted_sums" in sums
    assert "experts_wgmma" in first and first == second
