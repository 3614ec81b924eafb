"""What only a GPU can show of linear: streams, graphs, races, memory and large problems."""

import itertools

import pytest
import torch
from support import assert_accurate, assert_same_bits_over_runs, copy_late

import nvfp4_gemv as nv
from nvfp4_gemv.backends.native import launch_layer
from nvfp4_gemv.backends.target import target_of
from nvfp4_gemv.backends.wgmma import SPREAD_FLAG_BYTES, workspace_bytes
from nvfp4_gemv.backends.wgmma_costs import LARGEST_SHUFFLED_TILE, TILE_TOKENS, candidates
from nvfp4_gemv.core.epilogue import Epilogue
from nvfp4_gemv.core.operands import Layer, Matrix
from nvfp4_gemv.core.problems import Linear
from nvfp4_gemv.dispatch.choice import choose
from nvfp4_gemv.testing.reference import exact_linear, random_values, random_weight

pytestmark = pytest.mark.gpu

NARROW_SPREAD = "wgmma_narrow_spread"


def tokens_of(count, k, seed=0):
    return random_values((count, k), torch.bfloat16, "cuda", seed)


def layer_of(x, weight, out):
    matrix = Matrix(None, weight.data, weight.scales)
    return Layer(x, matrix, Epilogue(out, row_scales=weight.global_scale))


def assert_each_writes_only_its_output(name, configs, tokens, n, k, dtype):
    if name not in nv.kernels("linear", "cuda"):
        pytest.skip("needs Hopper")
    x, weight = random_values((tokens, k), dtype, "cuda"), random_weight((n, k), "cuda")
    expected = exact_linear(x, weight)
    for config in configs:
        buffer = torch.full((tokens + 2, n + 2), torch.nan, dtype=dtype, device="cuda")
        out = buffer[1:-1, :n]
        launch_layer(name, layer_of(x, weight, out), config)
        assert expected.error(out) <= 1, config
        assert buffer.isnan().sum() == buffer.numel() - out.numel(), config


@pytest.mark.parametrize("tokens", [1, 16, 64, 200, 1000])
@pytest.mark.parametrize("static_weight", [False, True])
def test_accurate_and_same_bits_over_1000_runs(linear_gpu, tokens, static_weight):
    if not linear_gpu.takes(2880, tokens):
        pytest.skip("too many tokens for this kernel")
    x, weight = (
        tokens_of(tokens, 2880),
        random_weight((9000 if tokens < 64 else 3000, 2880), "cuda"),
    )
    assert_accurate(linear_gpu(x, weight), exact_linear(x, weight))
    assert_same_bits_over_runs(lambda: linear_gpu(x, weight, static_weight=static_weight))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tile_tokens", TILE_TOKENS)
def test_every_wgmma_configuration(tile_tokens, dtype):
    for n, k in ((4480, 2048), (385, 2112)):
        configs = [config for config in candidates(k) if config.tile_tokens == tile_tokens]
        assert_each_writes_only_its_output("wgmma", configs, 1100, n, k, dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [1, 7, 13, 35])
def test_every_narrow_configuration(tokens, dtype):
    configs = list(itertools.product((8, 16), range(1, 9), (1, 2)))
    # At an odd multiple of 16, TMA takes rows in pairs if they are even in number.
    for n, k in ((40_000, 2048), (385, 2096), (386, 2096)):
        assert_each_writes_only_its_output("wgmma_narrow", configs, tokens, n, k, dtype)


@pytest.mark.parametrize("stages", [1, 2, 3, 8, 9, 13, 41])
@pytest.mark.parametrize("tile", [8, 16, 32, 64, 128])
def test_queues_of_every_depth_fill_and_go_round(tile, stages):
    """The depth follows a CTA's stages. With the larger N they are of several tiles."""
    name, configs = "wgmma", [(tile, 1)]
    if tile <= 16:
        name, configs = "wgmma_narrow", [(tile, 1, 1), (tile, 1, 2)]
    for n in (256, 40_000 // stages + 17_000):
        assert_each_writes_only_its_output(name, configs, tile, n, 256 * stages, torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tile_tokens", TILE_TOKENS)
def test_every_spread_tile_over_a_dirty_workspace(tile_tokens, dtype):
    if "wgmma_spread" not in nv.kernels("linear", "cuda"):
        pytest.skip("needs Hopper")
    x, weight = random_values((300, 8272), dtype, "cuda"), random_weight((1300, 8272), "cuda")
    layer = layer_of(x, weight, x.new_empty((300, 1300)))
    copy_bytes = {"wgmma_spread": 0, "wgmma_shuffling": 300 * 8320 * 2}
    for name in list(copy_bytes)[: 1 + (tile_tokens <= LARGEST_SHUFFLED_TILE)]:
        size = workspace_bytes(tile_tokens, target_of(x.device)) + copy_bytes[name]
        buffer = torch.full((size + 64,), 0xFF, dtype=torch.uint8, device="cuda")
        out = layer.epilogue.out.fill_(torch.nan)
        launch_layer(name, layer, (tile_tokens,), buffer[:size])
        assert_accurate(out, exact_linear(x, weight))
        assert (buffer[size:] == 0xFF).all()
        # The flags that were raised are lowered, for whoever gets the workspace next.
        assert buffer[:SPREAD_FLAG_BYTES].view(torch.int64).unique().tolist() == [-1, 0]
        with pytest.raises((ValueError, RuntimeError), match="the workspace is too small"):
            launch_layer(name, layer, (tile_tokens,), buffer[:8192])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tile_tokens", [8, 16])
@pytest.mark.parametrize(
    ("n", "k"),
    [(40_000, 2048), (4096, 14336), (385, 8240), (386, 8240), (5120, 1216)],
    ids=["one sender", "three", "many", "paired rows", "short"],
)
def test_narrow_spreads_leave_no_parcel_for_the_next_launch(n, k, tile_tokens, dtype):
    if NARROW_SPREAD not in nv.kernels("linear", "cuda"):
        pytest.skip("needs Hopper")
    weight = random_weight((n, k), "cuda")
    size = workspace_bytes(tile_tokens, target_of(weight.device))
    buffer = torch.full((size + 64,), 0xFF, dtype=torch.uint8, device="cuda")
    for tokens in (1, 7, 13, 35):
        x = random_values((tokens, k), dtype, "cuda", tokens)
        around = x.new_full((tokens + 2, n + 2), torch.nan)
        layer = layer_of(x, weight, out := around[1:-1, :n])
        launch_layer(NARROW_SPREAD, layer, (tile_tokens,), buffer[:size])
        assert_accurate(out, exact_linear(x, weight))
        assert around.isnan().sum() == around.numel() - out.numel()
        assert buffer.view(torch.int64).unique().tolist() == [-1, 0]
    assert (buffer[size:] == 0xFF).all()
    with pytest.raises((ValueError, RuntimeError), match="the workspace is too small"):
        launch_layer(NARROW_SPREAD, layer, (tile_tokens,), buffer[: size // 4])


@pytest.mark.parametrize(("n", "k"), [(4096, 14336), (18944, 3584)])
def test_overlapping_launches_can_share_their_parcels_memory(n, k):
    """The allocator hands each the same workspace, and a stale parcel is of other tokens."""
    if choose(Linear(16, n, k), target_of(torch.device("cuda"))).kernel.name != NARROW_SPREAD:
        pytest.skip("needs Hopper")
    weight, inputs = random_weight((n, k), "cuda"), [tokens_of(16, k, seed) for seed in range(3)]
    graph, singly = torch.cuda.CUDAGraph(), [nv.linear(x, weight) for x in inputs]
    with torch.cuda.graph(graph):
        results = [nv.linear(x, weight) for x in inputs * 20]
    for x, result in zip(inputs, singly, strict=True):
        assert_accurate(result, exact_linear(x, weight))
    for _ in range(20):
        graph.replay()
        assert torch.equal(torch.stack(results), torch.stack(singly * 20))


@pytest.mark.parametrize("tokens", [40, 128])
def test_shuffling_waits_for_late_tokens_and_gives_the_same_bits(tokens):
    final, weight = tokens_of(tokens, 8192), random_weight((28672, 8192), "cuda")
    config = choose(Linear(tokens, 28672, 8192), target_of(final.device)).config
    if not getattr(config, "shuffled", False):
        pytest.skip("needs Hopper")
    x = torch.zeros_like(final)
    nv.linear(x, weight)
    copy_late(x, final)
    assert_accurate(nv.linear(x, weight), exact_linear(final, weight))
    assert_same_bits_over_runs(lambda: nv.linear(x, weight, gated=True, static_weight=True))


@pytest.mark.parametrize("octets", range(1, 9))
@pytest.mark.parametrize("tokens", [1, 3, 16])
def test_every_height_of_the_rings_panels(octets, tokens):
    if "ring" not in nv.kernels("linear", "cuda"):
        pytest.skip("needs TMA")
    n = 8 * octets * target_of(torch.device("cuda")).sm_count - 3
    x, weight = tokens_of(tokens, 4352), random_weight((n, 4352), "cuda", per_row=True)
    assert_accurate(nv.linear(x, weight, kernel="ring"), exact_linear(x, weight))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("n", "k", "middle"), [(2201, 6176, 6), (2202, 6160, 5)])
def test_a_lone_token_on_every_shape_of_ring(dtype, n, k, middle):
    """With few workers, the slots of the warps' sums go round many times."""
    workers = [(1, 3), (1, 264), (2, 60), (3, 40)]
    configs = [(warps, 3, *x, 1, False) for warps in (4, middle, 8) for x in workers]
    assert_each_writes_only_its_output("ring", configs, 1, n, k, dtype)


@pytest.mark.parametrize("static_weight", [False, True])
def test_skewed_rows_give_the_same_bits_over_1000_runs(linear_gpu, static_weight):
    x, weight = tokens_of(1, 7408), random_weight((9002, 7408), "cuda")
    assert_accurate(linear_gpu(x, weight), exact_linear(x, weight))
    assert_same_bits_over_runs(lambda: linear_gpu(x, weight, static_weight=static_weight))


@pytest.mark.parametrize("late", range(3), ids=["x", "global_scale", "bias"])
def test_a_lone_token_waits_though_its_weight_is_static(linear_gpu, late):
    x, weight, bias = tokens_of(1, 1024), random_weight((64, 1024), "cuda"), tokens_of(1, 64)[0]
    final = [x, weight.global_scale, bias]
    inputs = [torch.zeros_like(t) if i == late else t for i, t in enumerate(final)]
    arguments = (inputs[0], nv.NVFP4Tensor(weight.data, weight.scales, inputs[1]), inputs[2])
    linear_gpu(*arguments)
    copy_late(inputs[late], final[late])
    assert_accurate(linear_gpu(*arguments, static_weight=True), exact_linear(x, weight, bias))


def test_offsets_past_32_bits(linear_gpu):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB")
    x, tail = tokens_of(3, 16384), random_weight((100, 16384), "cuda")
    codes, scales = tail.data.new_zeros(540_000, 8192), tail.data.new_zeros(540_000, 1024)
    codes[-100:], scales[-100:] = tail.data, tail.scales
    result = linear_gpu(x, nv.NVFP4Tensor(codes, scales, tail.global_scale))
    assert_accurate(result[:, -100:], exact_linear(x, tail))
    assert not result[:, :-100].any()
    del codes, scales
    torch.cuda.empty_cache()


@pytest.mark.parametrize("late", range(5), ids=["x", "codes", "scales", "global_scale", "bias"])
def test_waits_for_a_slow_producer_on_a_side_stream(linear_gpu, late):
    x, weight, bias = tokens_of(4, 1024), random_weight((64, 1024), "cuda"), tokens_of(1, 64)[0]
    final = [x, weight.data, weight.scales, weight.global_scale, bias]
    inputs = [torch.zeros_like(t) if i == late else t for i, t in enumerate(final)]
    arguments = (inputs[0], nv.NVFP4Tensor(*inputs[1:4]), inputs[4])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        linear_gpu(*arguments)  # so that the next call finds its memory, and launches at once
        copy_late(inputs[late], final[late])
        result = linear_gpu(*arguments, static_weight=late in (0, 4))
    torch.cuda.synchronize()
    assert_accurate(result, exact_linear(x, weight, bias))


def test_allocates_only_its_output_and_partial_sums(linear_gpu):
    x, weight = tokens_of(16, 4096), random_weight((512, 4096), "cuda", per_row=True)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    linear_gpu(x, weight)
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"] - before
    chosen = choose(Linear(16, 512, 4096), target_of(x.device), linear_gpu.kernel)
    spreads = chosen.kernel.name.endswith("_spread") or getattr(chosen.config, "spread", False)
    assert allocations == 1 + spreads
