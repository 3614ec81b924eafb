"""Kernel choice for every GPU, with none present. choices.txt has the usual layers' choices."""

import itertools
from dataclasses import replace

import pytest
import torch
from costs.snapshot import GPUS

import nvfp4_gemv as nv
from nvfp4_gemv._native import INSTRUCTION_SETS, Gpu
from nvfp4_gemv.backends import KERNELS
from nvfp4_gemv.backends.portable.slices import SlicesConfig
from nvfp4_gemv.backends.ring.shape import whole_ring
from nvfp4_gemv.backends.target import Target
from nvfp4_gemv.core.problems import (
    Experts,
    Fp8Linear,
    Gemm,
    Gemv,
    GroupedGemm,
    Linear,
    Moe,
    Nvfp4Experts,
    Nvfp4Linear,
)
from nvfp4_gemv.dispatch import plan_moe
from nvfp4_gemv.dispatch.choice import candidates, choose, estimates

DEFAULT_BUILD = ("80", "90a", "100f", "120f")
LARGE = Gemv(7168, 16384, 1, blocked=True)


def gpu(major, minor=0, architectures=DEFAULT_BUILD):
    if major == 9:
        return replace(GPUS["H100"], architectures=architectures)
    target = Target.of_gpu(Gpu(major, minor, 132, 101_376 if major in (8, 12) else 232_448, 3e6))
    return replace(target, architectures=architectures)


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
    assert any(x.startswith("wgmma(tile_tokens=256, splits=1, ") for x in printed)
    assert len(set(printed)) == len(printed) > 3


def test_the_least_estimate_wins_among_all_kernels_or_within_a_named_one():
    problem, target = Linear(8, 4096, 4096), gpu(9)
    times = estimates(problem, target)
    assert times[choose(problem, target)] == min(times.values())
    for name in ("ring", "wgmma", "wgmma_narrow", "portable"):
        own = [time for choice, time in times.items() if choice.kernel.name == name]
        assert times[choose(problem, target, name)] == min(own)


def test_estimates_follow_the_memory_rate_and_the_sms():
    def least(problem, **changes):
        return min(estimates(problem, replace(gpu(8), **changes)).values())

    streamed, computed = Linear(1, 28672, 8192), Linear(512, 28672, 8192)
    assert least(streamed, memory_rate=5e5) > 1.7 * least(streamed, memory_rate=1e6)
    assert least(computed, sm_count=50) > 1.7 * least(computed, sm_count=100)


@pytest.mark.parametrize("batches", [1, 8])
def test_a_large_gemv_on_blocked_scales_is_cutlasss_on_a_b200(batches):
    problem = replace(LARGE, batches=batches)
    assert name_for(problem, GPUS["B200"]) == "cutlass_2sm"
    assert not name_for(replace(problem, blocked=False), GPUS["B200"]).startswith("cutlass")


@pytest.mark.parametrize("name", ["B200", "RTX 5090"])
def test_many_nvfp4_tokens_take_the_fp4_tensor_cores(name):
    product = Gemm(512, 4096, 7168, blocked=True)
    for problem in (
        Nvfp4Linear(512, 4096, 4096, blocked=True),
        Nvfp4Experts(8192, 1536, 2048, 128, True, 8),
        product,
        GroupedGemm((product,) * 4),
    ):
        assert name_for(problem, GPUS[name]).startswith("cutlass"), problem
    assert name_for(replace(product, k=48), GPUS[name]) == "portable"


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
        warps = whole_ring(k, gpu(9)).warps
        assert warps <= 16
        assert -k % (128 * warps) <= k // 8


def test_a_halved_ring_cuts_k_into_equal_slabs():
    for k in range(1024, 4096, 64):
        for problem in (Gemv(16384, k), Linear(1, 16384, k), Experts(2, 16384, k, 8)):
            configs = [x.config for x in candidates(problem, gpu(9), "ring")]
            (halved,) = (x for x in configs if x.workers > gpu(9).sm_count)
            assert -k % (128 * halved.warps) <= k // 2, problem


def test_every_part_of_the_rings_split_k_has_work():
    for m, k in itertools.product((1, 100, 300, 1000), range(64, 20000, 192)):
        for problem in (Gemv(m, k), Linear(1, m, k), Linear(16, m, k)):
            for _, (warps, _, splits, *_) in candidates(problem, gpu(9), "ring"):
                share = -(-k // (splits * warps * 128)) * warps * 128
                assert (splits - 1) * share < k


def moe_plan_on(monkeypatch, name, tokens, kernel="auto", activations=None, inner=768):
    for module in ("moe", "plans"):
        monkeypatch.setattr(f"nvfp4_gemv.dispatch.{module}.target_of", lambda _: GPUS[name])
    parts = (Experts(8 * tokens, n, k, 128, True, 8) for n, k in ((2 * inner, 2048), (2048, inner)))
    return plan_moe(Moe(*parts), torch.device("cuda", 0), kernel, activations)


def test_moe_takes_a_kernel_that_only_rounded_tokens_have(monkeypatch):
    plan = moe_plan_on(monkeypatch, "B200", 64, "cutlass", "nvfp4")
    assert plan.first.choice.kernel.name == plan.second.choice.kernel.name == "cutlass"


def test_a_servers_batch_is_one_kernel_on_hopper_and_fp8_only_where_it_pays(monkeypatch):
    def whole(*arguments):
        plan = moe_plan_on(monkeypatch, "H100", *arguments)
        assert plan.second is None
        return plan.first.choice.kernel.op, plan.first.choice.config.light

    assert whole(256) == whole(256, "auto", "fp8") == ("moe", True)
    assert whole(2048) == ("moe", False)
    assert whole(8192, "auto", "fp8") == ("moe_fp8", False)


def test_hundreds_of_tokens_an_expert_are_sorted_first_where_that_clearly_pays(monkeypatch):
    assert not moe_plan_on(monkeypatch, "H100", 8192).sorts
    plan = moe_plan_on(monkeypatch, "H100", 8192, inner=2048)
    assert plan.sorts and plan.first.choice.kernel.name == "wgmma"


def test_the_ring_refuses_many_tokens():
    with pytest.raises(ValueError, match="there are 17 tokens; kernel 'ring' expects at most 16"):
        choose(Linear(17, 64, 64), gpu(9), "ring")


@pytest.mark.parametrize(
    ("capability", "kernels"),
    [
        ((8, 6), set()),
        ((8, 9), {"portable"}),
        ((9, 0), {"portable", "wgmma"}),
        ((12, 0), {"portable"}),
    ],
)
def test_fp8_needs_its_tensor_cores(capability, kernels):
    found = candidates(Fp8Linear(4096, 4096, 4096), gpu(*capability))
    assert {choice.kernel.name for choice in found} == kernels


@pytest.mark.parametrize("sms", [46, 108, 128, 170])
def test_the_portable_grid_follows_the_sms(sms):
    target = replace(gpu(8), sm_count=sms)
    for tokens, ctas_per_sm in ((1, 1), (16, 1), (64, 1), (512, 2)):
        ctas = choose(Linear(tokens, 28672, 4096), target).config.ctas
        assert 0.9 * sms < ctas / ctas_per_sm <= sms


def test_slices_are_bounded():
    for k in (64, 4096, 28672):
        configs = [x.config for x in candidates(Linear(4096, 8192, k), gpu(8))]
        sliced = [x for x in configs if isinstance(x, SlicesConfig)]
        assert sliced
        assert all(x.slice_rows * (2 * k + 4 * x.slice_tokens) <= 128 << 20 for x in sliced)


def test_kernels():
    assert nv.kernels("gemv", "cpu") == ["auto", *INSTRUCTION_SETS, "cpu"]
    with pytest.raises(ValueError, match="op is 'conv'"):
        nv.kernels("conv", "cpu")
    with pytest.raises(ValueError, match="the device is meta"):
        nv.kernels("gemv", "meta")
    with pytest.raises(ValueError, match="the device is cuda:99"):
        nv.kernels("gemv", "cuda:99")
