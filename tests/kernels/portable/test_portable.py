"""Each of the portable kernel's tiles, however its CTAs share them, and the route through torch."""

import pytest
import torch
from launches import layer_of, workspace_bytes
from support import (
    NAN_SCALE,
    assert_accurate,
    assert_same_bits_over_runs,
    padded_scales,
    use_config,
)

import nvfp4_gemv as nv
from nvfp4_gemv.backends.native import launch_layer
from nvfp4_gemv.backends.portable import slices
from nvfp4_gemv.backends.portable.tiled import EXPERT_TILES, GROUP_TILES, TILES, TileConfig
from nvfp4_gemv.testing.configs import in_each_config
from nvfp4_gemv.testing.reference import (
    Expected,
    Operands,
    exact_experts,
    exact_linear,
    random_values,
    random_weight,
    safe_alpha,
)

pytestmark = pytest.mark.gpu
# Whole tiles in rounds; two CTAs to a tile; and more CTAs than a warp can watch, or than stages.
GRIDS = [(5, False), (5, True), (7, True), (120, True)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tile", TILES)
def test_every_tile_on_every_grid(monkeypatch, tile, dtype):
    tokens, rows = tile
    # K whole, with scales skewed by two bytes, by any, and long enough for 40 CTAs to share a tile.
    for count, n, k in (
        (2 * tokens + 3, 5 * rows - 6, 2048),
        (tokens, 3 * rows, 1120),
        (tokens + 1, 2 * rows + 2, 1616),
        (3, 10, 24000),
    ):
        x, bias = (random_values(shape, dtype, "cuda") for shape in ((count, k), (n,)))
        weight = random_weight((n, k), "cuda", per_row=True)
        expected, blocked = exact_linear(x, weight, bias), weight.to_layout("blocked")
        blocked.scales.copy_(padded_scales(weight.scales, NAN_SCALE))
        for grid in GRIDS:
            use_config(monkeypatch, TileConfig(*tile, *grid))
            assert_accurate(nv.linear(x, weight, bias, kernel="portable"), expected)
            gated = nv.linear(x, blocked, bias, gated=True, kernel="portable")
            assert_accurate(gated, expected.gated())


@pytest.mark.parametrize("tile", [tile[:2] for tile in EXPERT_TILES])
def test_every_tile_of_experts(monkeypatch, tile):
    x, weight = (
        random_values((200, 1104), torch.float16, "cuda"),
        random_weight((5, 278, 1104), "cuda"),
    )
    for ends in ((3, 3, 20, 150, 199), (9, 34, 75, 124, 132), (0, 0, 0, 0, 0), (0, 1, 1, 1, 1)):
        offsets = torch.tensor(ends, dtype=torch.int32, device="cuda")
        for grid in GRIDS:
            use_config(monkeypatch, TileConfig(*tile, *grid))
            result = nv.grouped_linear(x, weight, offsets, kernel="portable")
            assert_accurate(result, exact_experts(x, weight, offsets))


@pytest.mark.parametrize("tile", GROUP_TILES, ids=lambda tile: f"{tile.tokens}x{tile.rows}")
@pytest.mark.parametrize("depths", [(1056, 1056, 1056), (1056, 80, 512)])
def test_every_tile_of_groups(monkeypatch, tile, depths):
    sizes = zip((5, 140, 300), depths, strict=True)
    groups = [Operands.random(m, k, 2, "cuda", n=258, seed=m) for m, k in sizes]
    for grid in GRIDS:
        use_config(monkeypatch, TileConfig(tile.tokens, tile.rows, *grid))
        results = nv.grouped_gemm(*zip(*groups, strict=True), alpha=1e-4, kernel="portable")
        for result, group in zip(results, groups, strict=True):
            assert_accurate(result, group.expected(1e-4))


def test_flags_are_lowered_for_whoever_gets_the_workspace_next():
    config, weight = TileConfig(16, 128, 64, True), random_weight((1000, 8192), "cuda")
    inputs = [random_values((16, 8192), torch.bfloat16, "cuda", seed) for seed in range(3)]
    layers = [layer_of(x, weight, x.new_empty(16, 1000)) for x in inputs]
    workspace = weight.data.new_zeros(workspace_bytes("portable", layers[0], config))
    for layer in layers:
        launch_layer("portable", layer, config, workspace)
        assert_accurate(layer.epilogue.out, exact_linear(layer.x, weight))
        assert not workspace[: 64 * 128].any()
        assert workspace[64 * 128 :].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", ["linear", "blocked"])
def test_slices_keep_the_whole_epilogue(monkeypatch, layout, dtype):
    use_config(monkeypatch, slices.SlicesConfig(256, 100))
    x, bias = (random_values(shape, dtype, "cuda") for shape in ((250, 1104), (602,)))
    weight = random_weight((602, 1104), "cuda", per_row=True)
    expected, given = exact_linear(x, weight, bias), weight.to_layout(layout)
    assert_accurate(nv.linear(x, given, bias, kernel="portable"), expected)
    assert_accurate(nv.linear(x, given, bias, gated=True, kernel="portable"), expected.gated())
    packed = nv.quantize(x, torch.rand(250, 1, device="cuda") + 0.01)
    wide = (
        nv.NVFP4Tensor(packed.data, packed.scales).dequantize(torch.float64) * packed.global_scale
    )
    assert_accurate(nv.linear(packed, given, kernel="portable"), exact_linear(wide, weight))


@pytest.mark.parametrize(("m", "n"), [(250, 601), (601, 250)])
def test_slices_of_a_gemm_with_beta(monkeypatch, m, n):
    use_config(monkeypatch, slices.SlicesConfig(256, 100))
    operands = Operands.random(m, 320, 1, "cuda", n=n)
    out = random_values((m, n, 1), torch.float16, "cuda")
    old, product = 0.5 * out.double(), operands.expected(1e-4)
    nv.gemm(*operands, out, alpha=1e-4, beta=0.5, kernel="portable")
    assert_accurate(out, Expected(product.values + old, product.magnitudes + old.abs()))


def test_slices_ignore_torchs_looser_settings(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    weight = random_weight((512, 4096), "cuda")
    for dtype in (torch.float16, torch.bfloat16):
        x = random_values((2048, 4096), dtype, "cuda")
        with torch.autocast("cuda", dtype):
            assert_accurate(nv.linear(x, weight, kernel="portable"), exact_linear(x, weight))


def test_slices_repeat_their_bits_in_bounded_memory():
    x, weight = (
        random_values((5000, 8192), torch.bfloat16, "cuda"),
        random_weight((9000, 8192), "cuda"),
    )
    nv.linear(x[:2048], weight, kernel="portable")  # cuBLAS keeps a workspace of its own
    torch.cuda.reset_peak_memory_stats()
    result = nv.linear(x, weight, kernel="portable")
    assert 2**20 < torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 128 << 20
    assert_accurate(result[-300:], exact_linear(x[-300:], weight))
    small = random_weight((512, 256), "cuda")
    assert_same_bits_over_runs(lambda: nv.linear(x[:2048, :256], small, kernel="portable"))


# The dequantised vector just fits the default 48 KB, just does not, or is at its longest.
@pytest.mark.parametrize("k", [16368, 19616, 24560, 24592, 28656, 28672])
def test_gemv_stages_long_vectors(k):
    operands, alpha = Operands.random(260, k, 2, "cuda"), safe_alpha(k)
    expected, staged = operands.expected(alpha), 0
    for choice, y in in_each_config(lambda: nv.gemv(*operands, alpha=alpha, kernel="portable")):
        assert_accurate(y, expected)
        staged += choice.config.stage_vector
    assert staged
