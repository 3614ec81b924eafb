"""The wgmma kernels, in every tile and schedule."""

import itertools

import pytest
import torch
from launches import assert_each_writes_only_its_output, skip_without
from support import assert_accurate, assert_same_bits_over_runs, capture, copy_late, use_config

import nvfp4_gemv as nv
from nvfp4_gemv.backends.wgmma.dense import LARGEST_SHUFFLED_TILE, has_room
from nvfp4_gemv.backends.wgmma.tiles import (
    NARROW_TILES,
    NATURAL,
    SHUFFLED_ALREADY,
    SHUFFLED_BY_COPY,
    WIDE_TILES,
    WgmmaConfig,
)
from nvfp4_gemv.testing.reference import (
    Operands,
    exact_linear,
    random_values,
    random_weight,
)

pytestmark = pytest.mark.gpu
FLAG_BYTES = 10240  # kStreamKFlagBytes in csrc/sm90a/schedule/handoff.cuh
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])


@pytest.fixture(autouse=True)
def hopper():
    skip_without("wgmma")


def tokens_of(count, k, seed=0):
    return random_values((count, k), torch.bfloat16, "cuda", seed)


@each_dtype
@pytest.mark.parametrize("tile", WIDE_TILES)
def test_every_split_of_every_wide_tile(tile, dtype):
    configs = [WgmmaConfig(tile, splits) for splits in range(1, 9) if has_room(tile, splits)]
    for n, k in ((4480, 2048), (385, 2112)):
        assert_each_writes_only_its_output("wgmma", configs, 1100, n, k, dtype)


@each_dtype
@pytest.mark.parametrize("tokens", [1, 7, 13, 35])
def test_every_narrow_configuration(tokens, dtype):
    fields = itertools.product(NARROW_TILES, range(1, 9), (1, 2))
    configs = [WgmmaConfig(tile, splits, ctas_per_sm=ctas) for tile, splits, ctas in fields]
    # At an odd multiple of 16, TMA takes rows in pairs if they are even in number.
    for n, k in ((40_000, 2048), (385, 2096), (386, 2096)):
        assert_each_writes_only_its_output("wgmma_narrow", configs, tokens, n, k, dtype)


@pytest.mark.parametrize("stages", [1, 2, 3, 8, 9, 13, 41])
@pytest.mark.parametrize("tile", [8, 16, 32, 64, 128])
def test_queues_of_every_depth_fill_and_go_round(tile, stages):
    """The depth follows a CTA's stages. With the larger N they are of several tiles."""
    name, configs = "wgmma", [WgmmaConfig(tile)]
    if tile in NARROW_TILES:
        name, configs = "wgmma_narrow", [*configs, WgmmaConfig(tile, ctas_per_sm=2)]
    for n in (256, 40_000 // stages + 17_000):
        assert_each_writes_only_its_output(name, configs, tile, n, 256 * stages, torch.bfloat16)


@each_dtype
@pytest.mark.parametrize("tile", WIDE_TILES)
def test_wide_stream_k_lowers_the_flags_of_a_dirty_workspace(tile, dtype):
    for order in (NATURAL, SHUFFLED_BY_COPY)[: 1 + (tile <= LARGEST_SHUFFLED_TILE)]:
        config = WgmmaConfig(tile, stream_k=True, token_order=order)
        left = assert_each_writes_only_its_output("wgmma", [config], 300, 1300, 8272, dtype, True)
        assert left[:FLAG_BYTES].view(torch.int64).unique().tolist() == [-1, 0]


@pytest.mark.parametrize("n", [100, 640, 2900, 7000])
def test_stream_k_repeats_a_pattern_for_tokens_that_outgrow_the_cache(n):
    configs = [WgmmaConfig(tile, stream_k=True) for tile in WIDE_TILES]
    assert_each_writes_only_its_output("wgmma", configs, 1300, n, 8272, torch.bfloat16)


@each_dtype
@pytest.mark.parametrize("tile", NARROW_TILES)
@pytest.mark.parametrize(
    ("n", "k"),
    [(40_000, 2048), (4096, 14336), (385, 8240), (386, 8240), (5120, 1216)],
    ids=["one sender", "three", "many", "paired rows", "short"],
)
def test_narrow_stream_k_leaves_no_sums_for_the_next_launch(n, k, tile, dtype):
    configs = [WgmmaConfig(tile, stream_k=True)]
    lefts = [
        assert_each_writes_only_its_output("wgmma_narrow", configs, tokens, n, k, dtype, True)
        for tokens in (1, 7, 13, 35)
    ]
    assert torch.cat(lefts).view(torch.int64).unique().tolist() == [-1, 0]


@pytest.mark.parametrize(("n", "k"), [(4096, 14336), (18944, 3584)])
def test_overlapping_launches_can_share_a_workspace(monkeypatch, n, k):
    """The allocator hands each the same one, in which stale sums would be of other tokens."""
    use_config(monkeypatch, WgmmaConfig(16, stream_k=True), dirty=False)
    weight, inputs = random_weight((n, k), "cuda"), [tokens_of(16, k, seed) for seed in range(3)]
    singly = [nv.linear(x, weight, kernel="wgmma_narrow") for x in inputs]
    graph, results = capture(
        lambda: [nv.linear(x, weight, kernel="wgmma_narrow") for x in inputs * 20]
    )
    for x, result in zip(inputs, singly, strict=True):
        assert_accurate(result, exact_linear(x, weight))
    for _ in range(20):
        graph.replay()
        assert torch.equal(torch.stack(results), torch.stack(singly * 20))


@pytest.mark.parametrize(("tokens", "tile"), [(40, 64), (128, 128)])
def test_shuffling_waits_for_late_tokens_and_gives_the_same_bits(monkeypatch, tokens, tile):
    config = WgmmaConfig(tile, stream_k=True, token_order=SHUFFLED_BY_COPY)
    use_config(monkeypatch, config, dirty=False)
    final, weight = tokens_of(tokens, 8192), random_weight((28672, 8192), "cuda")
    x = torch.zeros_like(final)
    nv.linear(x, weight, kernel="wgmma")
    copy_late(x, final)
    assert_accurate(nv.linear(x, weight, kernel="wgmma"), exact_linear(final, weight))
    options = {"gated": True, "static_weight": True, "kernel": "wgmma"}
    assert_same_bits_over_runs(lambda: nv.linear(x, weight, **options))


@pytest.mark.parametrize("order", [NATURAL, SHUFFLED_ALREADY])
@pytest.mark.parametrize("stream_k", [False, True])
@pytest.mark.parametrize("tile", [256, 96])
def test_groups_mix_every_size_of_tile(monkeypatch, tile, stream_k, order):
    use_config(monkeypatch, WgmmaConfig(tile, stream_k=stream_k, token_order=order))
    sizes = enumerate((5, 250, 64, 190, 90, 129, 128, 300))
    groups = [Operands.random(m, 768 + 64 * i, 1, "cuda", n=4000, seed=i) for i, m in sizes]
    results = nv.grouped_gemm(*zip(*groups, strict=True), alpha=1e-4, kernel="wgmma")
    for result, group in zip(results, groups, strict=True):
        assert_accurate(result, group.expected(1e-4))
