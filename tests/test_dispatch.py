"""Kernel choice for every GPU, with none present."""

import itertools

import pytest

import nvfp4_gemv as nv
from nvfp4_gemv.dispatch import Target
from nvfp4_gemv.dispatch.experts import choose_experts
from nvfp4_gemv.dispatch.gemm import GroupedProblem, choose_gemm, choose_grouped_gemm
from nvfp4_gemv.dispatch.gemv import GemvProblem, choose_gemv, portable_config
from nvfp4_gemv.dispatch.linear import choose_linear
from nvfp4_gemv.dispatch.ring import ring_config
from nvfp4_gemv.dispatch.target import LinearProblem

DEFAULT_BUILD = ("80", "90a", "100f", "120f")
H100_CLUSTERS = (132, 66, 39, 30, 22, 17, 15, 15)
LARGE = GemvProblem(7168, 16384, 1, blocked=True)


def gpu(major, minor=0, architectures=DEFAULT_BUILD):
    return Target((major, minor), 132, architectures, H100_CLUSTERS if major == 9 else ())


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
    assert choose_gemv(LARGE, gpu(*capability)).name == kernel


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
            choose_gemv(LARGE, target, name)


def test_cutlass_is_the_default_for_blocked_scales_and_whole_quads():
    assert choose_gemv(LARGE._replace(m=100), gpu(10)) == ("cutlass_1sm", (1,))
    assert choose_gemv(LARGE._replace(m=256), gpu(10)) == ("cutlass_2sm", (2,))
    for problem in (LARGE._replace(blocked=False), LARGE._replace(k=96)):
        assert choose_gemv(problem, gpu(10)).name == "portable"
        assert choose_gemv(problem, gpu(10), "cutlass_1sm").name == "cutlass_1sm"


def test_a_named_kernel_never_falls_back():
    with pytest.raises(ValueError, match="K is 48; kernel 'cutlass_2sm' expects a multiple of 32"):
        choose_gemv(LARGE._replace(k=48), gpu(10), "cutlass_2sm")
    for name, major in (("cutlass_1sm", 9), ("cutlass_1sm", 12), ("ring", 8), ("cpu", 9)):
        with pytest.raises(ValueError, match=f"kernel is '{name}'"):
            choose_gemv(LARGE, gpu(major), name)


def test_portable_configurations_are_valid_and_varied():
    sizes = itertools.product((1, 300, 700, 1500, 10**6), (0, 16, 80, 256, 4096, 2**20), (1, 70000))
    configs = {portable_config(GemvProblem(*size, False), gpu(8)) for size in sizes}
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
    assert choose_gemv(LARGE, gpu(9)).config[2] == 1
    assert choose_gemv(LARGE._replace(m=400, k=73728), gpu(9)).config[2] > 4
    for m, k in itertools.product((1, 100, 300, 1000), range(64, 20000, 192)):
        warps, _, splits, _ = choose_gemv(GemvProblem(m, k, 1, False), gpu(9), "ring").config
        assert_every_split_has_work(k, warps, splits)
        for tokens in (1, 16):
            warps, _, splits, *_ = choose_linear(LinearProblem(tokens, m, k), gpu(9)).config
            assert_every_split_has_work(k, warps, splits)


@pytest.mark.parametrize(
    ("major", "few", "many"),
    [
        (8, "portable", "portable"),
        (9, "ring", "wgmma"),
        (10, "ring", "portable"),
        (12, "ring", "portable"),
    ],
)
def test_linear_for_each_gpu(major, few, many):
    def name(tokens, k):
        return choose_linear(LinearProblem(tokens, 4096, k), gpu(major)).name

    assert (name(16, 4096), name(17, 4096)) == (few, many)
    assert name(1, 4112) == name(100, 4112) == "portable"


def test_the_ring_refuses_many_tokens():
    with pytest.raises(ValueError, match="there are 17 tokens; kernel 'ring' expects at most 16"):
        choose_linear(LinearProblem(17, 64, 64), gpu(9), "ring")


def test_wgmma_splits_k_only_where_the_grid_is_short():
    assert choose_linear(LinearProblem(2048, 4096, 4096), gpu(9)).config == (256, 1)
    assert choose_linear(LinearProblem(64, 4096, 14336), gpu(9), "wgmma").config == (64, 3)


@pytest.mark.parametrize(
    ("tokens", "n", "k", "kernel"),
    [
        (64, 18944, 3584, "wgmma_spread"),  # a second round of tiles would be nearly empty
        (128, 5120, 13824, "wgmma_spread"),  # one more tile than there are clusters of three
        (128, 8192, 28672, "wgmma"),
        (128, 1024, 4096, "wgmma"),
        (16, 5120, 13824, "ring"),
    ],
)
def test_linear_spreads_where_whole_tiles_leave_sms_idle(tokens, n, k, kernel):
    assert choose_linear(LinearProblem(tokens, n, k), gpu(9)).name == kernel


def test_the_token_ring_splits_k_to_even_out_long_rows():
    shapes = ((3584, 18944), (3584, 3584), (4096, 14336))
    assert [choose_linear(LinearProblem(8, *x), gpu(9)).config[2] for x in shapes] == [2, 1, 1]


@pytest.mark.parametrize(
    ("major", "kernel"),
    [(8, "portable"), (9, "wgmma"), (10, "cutlass_1sm"), (12, "portable")],
)
def test_gemms_for_each_gpu(major, kernel):
    problem = LinearProblem(128, 4096, 7168)
    assert choose_gemm(problem, gpu(major)).name == kernel
    assert choose_gemm(problem._replace(k=48), gpu(major)).name == "portable"
    assert choose_grouped_gemm(GroupedProblem((problem,) * 4, True), gpu(major)).name == kernel
    mixed = GroupedProblem((problem, problem._replace(k=48)), False)
    assert choose_grouped_gemm(mixed, gpu(major)).name == "portable"


def test_groups_of_mixed_sizes_get_the_tile_that_cuts_none():
    groups = tuple(LinearProblem(m, 4096, 7168) for m in (80, 176, 128, 72, 64, 248, 96, 160))
    assert choose_grouped_gemm(GroupedProblem(groups, False), gpu(9)) == ("wgmma_spread", (256,))


def test_experts_by_their_mean_number_of_tokens():
    choices = [choose_experts(LinearProblem(t, 1536, 2048, 128), gpu(9)) for t in (8, 1024, 12800)]
    assert [(name, config[-1]) for name, config in choices] == [
        ("ring", 8),
        ("ring", 16),
        ("wgmma", 128),
    ]


def test_kernels():
    assert nv.kernels("gemv", "cpu") == ["auto", "cpu"]
    with pytest.raises(ValueError, match="op is 'conv'"):
        nv.kernels("conv", "cpu")
    with pytest.raises(ValueError, match="the device is meta"):
        nv.kernels("gemv", "meta")
    with pytest.raises(ValueError, match="the device is cuda:99"):
        nv.kernels("gemv", "cuda:99")
