"""Kernel choice for every GPU, with none present."""

import itertools
from dataclasses import replace

import pytest
from nvfp4_gemv.backends.slices import SlicesConfig

import nvfp4_gemv as nv
from nvfp4_gemv._native import Gpu
from nvfp4_gemv.backends import KERNELS
from nvfp4_gemv.backends.ring import ring_config
from nvfp4_gemv.backends.target import Target
from nvfp4_gemv.core.problems import (
    Experts,
    Fp8Linear,
    Gemm,
    Gemv,
    GroupedGemm,
    Linear,
    Nvfp4Experts,
    Nvfp4Linear,
)
from nvfp4_gemv.dispatch.choice import candidates, choose, choose_if_suited

DEFAULT_BUILD = ("80", "90a", "100f", "120f")
H100_CLUSTERS = (132, 66, 39, 30, 22, 17, 15, 15)
LARGE = Gemv(7168, 16384, 1, blocked=True)


def gpu(major, minor=0, architectures=DEFAULT_BUILD):
    target = Target.of_gpu(Gpu(major, minor, 132, 101_376 if major in (8, 12) else 232_448))
    capacity = H100_CLUSTERS if major == 9 else ()
    return replace(target, architectures=architectures, cluster_capacity=capacity)


def name_for(*arguments):
    return choose(*arguments).kernel.name


def test_what_each_gpu_has():
    def facts(target):
        return [name for name, value in vars(target).items() if value is True]

    assert facts(gpu(8, 6)) == []
    assert facts(gpu(8, 9)) == ["fp8_tensor_cores"]
    assert facts(gpu(9)) == ["tma", "clusters", "wgmma", "fp8_tensor_cores"]
    assert facts(gpu(12)) == ["tma", "clusters", "fp8_tensor_cores", "fp4_tensor_cores"]


def test_each_kernel_has_one_name_and_its_candidates_print():
    assert len({(kernel.op, kernel.name) for kernel in KERNELS}) == len(KERNELS)
    printed = [str(choice) for choice in candidates(Linear(2048, 4096, 4096), gpu(9))]
    assert "wgmma(tile_tokens=256, splits=1)" in printed
    assert len(set(printed)) == len(printed) > 3


@pytest.mark.parametrize(
    ("capability", "kernel"),
    [
        ((8, 0), "portable"),
        ((8, 6), "portable"),
        ((8, 9), "portable"),
        ((9, 0), "ring"),
        ((10, 0), "cutlass_2sm"),
        ((10, 3), "cutlass_2sm"),
        ((12, 0), "portable"),
        ((12, 1), "portable"),
    ],
)
def test_default_for_each_gpu(capability, kernel):
    assert name_for(LARGE, gpu(*capability)) == kernel


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (gpu(7, 5), "capability 7.5; expected 8.0 to 12.x"),
        (gpu(13), "capability 13.0; expected 8.0 to 12.x"),
        (gpu(11), "NVFP4_GEMV_ARCHS=110f"),
        (gpu(9, architectures=("80",)), "built for sm_80; .*NVFP4_GEMV_ARCHS=90a"),
        (gpu(10, architectures=()), "built for the CPU only"),
    ],
)
def test_a_gpu_with_no_code_gets_an_error(target, message):
    for name in ("auto", "portable"):
        with pytest.raises(ValueError, match=message):
            choose(LARGE, target, name)


def test_cutlass_is_the_default_for_blocked_scales_and_whole_quads():
    assert str(choose(replace(LARGE, m=100), gpu(10))) == "cutlass_1sm(sms=1)"
    assert str(choose(replace(LARGE, m=256), gpu(10))) == "cutlass_2sm(sms=2)"
    for problem in (replace(LARGE, blocked=False), replace(LARGE, k=96)):
        assert name_for(problem, gpu(10)) == "portable"
        assert name_for(problem, gpu(10), "cutlass_1sm") == "cutlass_1sm"


def test_a_named_kernel_never_falls_back():
    with pytest.raises(ValueError, match="K is 48; kernel 'cutlass_2sm' expects a multiple of 32"):
        choose(replace(LARGE, k=48), gpu(10), "cutlass_2sm")
    for name, major in (("cutlass_1sm", 9), ("cutlass_1sm", 12), ("ring", 8), ("cpu", 9)):
        with pytest.raises(ValueError, match=f"kernel is '{name}'"):
            choose(LARGE, gpu(major), name)


def test_portable_configurations_are_valid_and_varied():
    sizes = itertools.product((1, 300, 700, 1500, 10**6), (0, 16, 80, 256, 4096, 2**20), (1, 70000))
    configs = {x.config for size in sizes for x in candidates(Gemv(*size), gpu(8))}
    for config in configs:
        assert config.threads % config.lanes_per_row == 0
        assert config.threads in (128, 256, 512)
        assert config.rows_per_lane in ((2,) if config.stage_vector else (2, 3, 4))
    assert any(config.stage_vector for config in configs)
    assert any(config.lanes_per_row < 32 for config in configs)
    assert any(config.lanes_per_row == config.threads for config in configs)


def test_ring_slabs_fit_k():
    for k in range(1024, 40000, 64):
        warps = ring_config(k, 132).warps
        assert warps <= 16
        assert -k % (128 * warps) <= k // 8


def assert_every_split_has_work(k, warps, splits):
    share = -(-k // (splits * warps * 128)) * warps * 128
    assert (splits - 1) * share < k


def test_the_ring_splits_k_only_for_few_rows():
    assert choose(LARGE, gpu(9)).config.splits == 1
    assert choose(replace(LARGE, m=400, k=73728), gpu(9)).config.splits > 4
    for m, k in itertools.product((1, 100, 300, 1000), range(64, 20000, 192)):
        warps, _, splits, _ = choose(Gemv(m, k, 1, False), gpu(9), "ring").config
        assert_every_split_has_work(k, warps, splits)
        for tokens in (1, 16):
            warps, _, splits, *_ = choose(Linear(tokens, m, k), gpu(9), "ring").config
            assert_every_split_has_work(k, warps, splits)


@pytest.mark.parametrize(
    ("major", "few", "many"),
    [
        (8, "portable", "portable"),
        (9, "wgmma_narrow", "wgmma"),
        (10, "ring", "portable"),
        (12, "ring", "portable"),
    ],
)
def test_linear_for_each_gpu(major, few, many):
    def name(tokens, k):
        return name_for(Linear(tokens, 4096, k), gpu(major))

    assert (name(16, 4096), name(17, 4096)) == (few, many)
    assert (name(16, 4128), name(100, 4128)) == (few, many)
    assert (name(1, 4112), name(100, 4112)) == (few.replace("wgmma_narrow", "ring"), many)
    assert name(4, 4112) == name(16, 4112) == few.replace("ring", "portable")


@pytest.mark.parametrize(
    ("tokens", "n", "k", "kernel"),
    [
        (1, 512, 8192, "ring"),
        (1, 3072, 384, "portable"),
        (1, 7168, 256, "wgmma_narrow"),
        (1, 32768, 1024, "ring"),
        (8, 8192, 256, "wgmma_narrow"),
        (16, 64, 2048, "portable"),
        (16, 2048, 8192, "wgmma_narrow"),
        (16, 896, 29568, "ring"),
        (32, 128, 8192, "portable"),
        (32, 1024, 4096, "wgmma"),
        (2048, 64, 4096, "portable"),
    ],
)
def test_small_layers_take_the_kernel_that_was_fastest_on_hopper(tokens, n, k, kernel):
    assert name_for(Linear(tokens, n, k), gpu(9)) == kernel


def test_the_ring_refuses_many_tokens():
    with pytest.raises(ValueError, match="there are 17 tokens; kernel 'ring' expects at most 16"):
        choose(Linear(17, 64, 64), gpu(9), "ring")


def test_wgmma_splits_k_only_where_the_grid_is_short():
    assert choose(Linear(2048, 4096, 4096), gpu(9)).config == (256, 1)
    assert choose(Linear(64, 4096, 14336), gpu(9), "wgmma").config == (64, 3)


@pytest.mark.parametrize(
    ("tokens", "n", "k", "kernel"),
    [
        (64, 18944, 3584, "wgmma_spread"),  # a second round of tiles would be nearly empty
        (128, 5120, 13824, "wgmma_spread"),  # one more tile than there are clusters of three
        (256, 8192, 28672, "wgmma"),
        (128, 1024, 4096, "wgmma"),
        (16, 5120, 13824, "wgmma_narrow_spread"),
        (16, 4096, 14336, "wgmma_narrow_spread"),  # clusters of three fill only 96 SMs
        (16, 6144, 4096, "wgmma_narrow"),  # so do pairs, but two stages do not pay for parcels
        (16, 1024, 8192, "wgmma_narrow"),  # an owner would collect from 15 others
        (16, 8192, 28672, "wgmma_narrow"),  # pairs already fill 128 SMs
        (16, 28672, 4096, "wgmma_narrow_spread"),
        (16, 18944, 3584, "wgmma_narrow_spread"),
        (8, 18944, 3584, "wgmma_narrow_spread"),
        (8, 4096, 14336, "ring"),
        (1, 18944, 3584, "ring"),
    ],
)
def test_linear_spreads_where_whole_tiles_leave_sms_idle(tokens, n, k, kernel):
    assert name_for(Linear(tokens, n, k), gpu(9)) == kernel


def test_tokens_are_shuffled_only_where_the_weight_pays_for_the_launch():
    def shuffles(*sizes):
        return getattr(choose(Linear(*sizes), gpu(9)).config, "shuffled", False)

    assert shuffles(64, 28672, 4096) and shuffles(128, 8192, 28672)
    # A GPU test needs these two, and would be skipped without them.
    assert shuffles(40, 28672, 8192) and shuffles(128, 28672, 8192)
    assert not any((shuffles(64, 4096, 14336), shuffles(256, 28672, 4096)))


@pytest.mark.parametrize(
    ("problem", "kernel"),
    [
        (Linear(16, 16384, 4096), "wgmma_narrow"),
        (Linear(8, 28672, 4096), "ring"),
        (Linear(2, 7168, 2304), "wgmma_narrow"),  # the ring's slabs would be half empty
        (Linear(8, 3072, 8192), "wgmma_narrow"),  # and so would every other stage
        (Linear(4, 512, 8192), "ring"),
        (Experts(256, 1536, 2048, 128, top_k=8), "wgmma_narrow"),
        (Experts(256, 32, 4096, 128, top_k=8), "ring"),  # its tiles would be mostly empty
        (Experts(8, 2048, 768, 128), "wgmma_narrow"),
        (Experts(32, 2048, 7168, 64), "ring"),  # one expert may have them all
        (Experts(8, 2048, 7168, 64), "ring_direct"),
        (Linear(1, 16383, 1056, 4), "wgmma_narrow"),  # the ring refuses such batches
        (Linear(16, 8191, 3696), "portable"),  # TMA takes such rows only in pairs
        (Linear(16, 8192, 3696), "wgmma_narrow"),
        (Linear(1, 8191, 3696), "portable"),
        (Linear(1, 8192, 3696), "ring"),
    ],
)
def test_narrow_tiles_need_short_rows_or_enough_of_them(problem, kernel):
    assert name_for(problem, gpu(9)) == kernel


def test_narrow_tiles_split_k_as_far_as_clusters_fit():
    shapes = ((1024, 8192), (4096, 4096), (8192, 28672), (28672, 4096))
    configs = [choose(Linear(16, *x), gpu(9), "wgmma_narrow").config for x in shapes]
    assert [config.splits for config in configs] == [8, 3, 2, 1]


def test_one_vector_takes_two_ctas_an_sm_only_for_many_short_rows():
    shapes = ((28672, 2048), (2048, 2048), (28672, 16384))
    for n, k in shapes:
        for problem in (Linear(1, n, k), Gemv(n, k)):
            workers = choose(problem, gpu(9), "ring").config.workers
            assert (workers > 132) == ((n, k) == shapes[0])


def test_the_token_ring_splits_k_to_even_out_long_rows():
    shapes = ((3584, 18944), (3584, 3584), (4096, 14336))
    assert [choose(Linear(8, *x), gpu(9), "ring").config.splits for x in shapes] == [2, 1, 1]


@pytest.mark.parametrize(
    ("major", "kernel"),
    [(8, "portable"), (9, "wgmma"), (10, "cutlass"), (12, "cutlass")],
)
def test_gemms_for_each_gpu(major, kernel):
    problem = Gemm(128, 4096, 7168, blocked=True)
    assert name_for(problem, gpu(major)) == ("wgmma_spread" if major == 9 else kernel)
    any_k = "wgmma" if major == 9 else "portable"
    assert name_for(replace(problem, k=48), gpu(major)) == any_k
    assert name_for(GroupedGemm((problem,) * 4), gpu(major)) == kernel
    mixed = GroupedGemm((problem, replace(problem, k=48)))
    assert name_for(mixed, gpu(major)).startswith(any_k)


@pytest.mark.parametrize(
    ("problem", "choice"),
    [
        (Gemm(128, 4096, 7168), "cutlass(tile_rows=128, tile_tokens=64, splits=2)"),
        (Gemm(1024, 4096, 4096), "cutlass_2sm(sms=2)"),
        (Gemm(4096, 4096, 4096), "cutlass(tile_rows=256, tile_tokens=256, splits=1)"),
        (
            Nvfp4Linear(1, 1024, 8192, blocked=True),
            "cutlass(tile_rows=128, tile_tokens=64, splits=8)",
        ),
        (Nvfp4Linear(1024, 4096, 4096), "cutlass(tile_rows=256, tile_tokens=128, splits=1)"),
        (
            Nvfp4Experts(64, 1536, 2048, 128, True),
            "cutlass(tile_rows=128, tile_tokens=64, splits=1)",
        ),
    ],
)
def test_tiles_on_sm100(problem, choice):
    assert str(choose(problem, replace(gpu(10), sm_count=148))) == choice


def test_sm120_streams_few_tokens_and_gives_the_rest_to_its_tensor_cores():
    for tokens, kernel in ((16, "ring"), (17, "cutlass")):
        assert name_for(Nvfp4Linear(tokens, 4096, 4096, blocked=True), gpu(12)) == kernel
        assert name_for(Gemm(tokens, 4096, 4096, blocked=True), gpu(12)) == kernel
        assert name_for(Nvfp4Experts(8 * tokens, 1536, 2048, 128, True, 8), gpu(12)) == kernel
    for problem in (Gemm(64, 64, 64, 70000), Gemm(32, 1024, 14336, blocked=True)):
        assert name_for(problem, gpu(12)) == "portable"


def test_groups_that_the_cards_kernels_would_copy_stay_on_the_tensor_cores():
    whole, ragged = (Gemm(2048, n, 2048, blocked=True) for n in (152, 150))
    assert name_for(GroupedGemm((whole, whole)), gpu(10)) == "cutlass_2sm"
    for other in (ragged, Gemm(8, 8, 64)):
        assert name_for(GroupedGemm((whole, other)), gpu(10)) == "cutlass"


@pytest.mark.parametrize(
    ("capability", "kernel"),
    [((8, 6), None), ((8, 9), "portable"), ((9, 0), "wgmma"), ((12, 0), "portable")],
)
def test_fp8_needs_its_tensor_cores_and_many_tokens(capability, kernel):
    few, many = (
        choose_if_suited(Fp8Linear(tokens, 4096, 4096), gpu(*capability), "auto")
        for tokens in (64, 4096)
    )
    assert (few, many and many.kernel.name) == (None, kernel)


def test_fp8_needs_enough_work_to_pay_for_its_launch():
    small, large = (Fp8Linear(192, n, 4096) for n in (4096, 6144))
    assert choose_if_suited(small, gpu(9), "auto") is None
    assert choose_if_suited(large, gpu(9), "auto").kernel.name == "wgmma"


def test_groups_of_mixed_sizes_get_the_tile_that_cuts_none():
    groups = tuple(Gemm(m, 4096, 7168) for m in (80, 176, 128, 72, 64, 248, 96, 160))
    assert str(choose(GroupedGemm(groups), gpu(9))) == "wgmma_spread(tile_tokens=256)"


def test_experts_leave_the_ring_where_one_busy_expert_would_make_it_slow():
    def chosen(*sizes):
        return str(choose(Experts(*sizes), gpu(9)))

    assert chosen(32, 1536, 2048, 128).startswith("ring(")
    for sizes in ((1024, 1536, 2048, 128), (2048, 7168, 256, 256), (128, 14336, 4096, 64)):
        assert chosen(*sizes) == "wgmma(tile_tokens=0)"


@pytest.mark.parametrize("major", [8, 9, 10, 12])
def test_few_rows_take_a_narrow_tile(major):
    kernel, config = choose(Linear(2048, 8, 4096), gpu(major))
    assert (kernel.name, config.tile_rows) == ("portable", 32)


@pytest.mark.parametrize("sms", [46, 108, 128, 170])
def test_the_portable_grid_follows_the_sms(sms):
    target = replace(gpu(8), sm_count=sms)
    for tokens, ctas_per_sm in ((1, 1), (16, 1), (64, 1), (512, 2)):
        ctas = choose(Linear(tokens, 28672, 4096), target).config.ctas
        assert 0.9 * sms < ctas / ctas_per_sm <= sms


def test_very_many_tokens_go_to_torch_in_bounded_slices():
    for major, tokens, sliced in ((8, 512, False), (8, 1024, True), (10, 256, True)):
        for k in (64, 4096, 28672):
            config = choose(Linear(tokens, 8192, k), gpu(major)).config
            assert isinstance(config, SlicesConfig) == sliced
            assert not sliced or config.slice_rows * (2 * k + 4 * config.slice_tokens) <= 128 << 20


def test_kernels():
    assert nv.kernels("gemv", "cpu") == ["auto", "cpu"]
    with pytest.raises(ValueError, match="op is 'conv'"):
        nv.kernels("conv", "cpu")
    with pytest.raises(ValueError, match="the device is meta"):
        nv.kernels("gemv", "meta")
    with pytest.raises(ValueError, match="the device is cuda:99"):
        nv.kernels("gemv", "cuda:99")
