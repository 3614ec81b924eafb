"""What only a GPU can show of linear: streams, graphs, races, memory and large problems."""

import pytest
import torch
from support import assert_accurate, assert_same_bits_over_runs, copy_late

import nvfp4_gemv as nv
from nvfp4_gemv import dispatch
from nvfp4_gemv.core.problems import Linear
from nvfp4_gemv.testing.reference import exact_linear, random_values, random_weight

pytestmark = pytest.mark.gpu


def tokens_of(count, k, seed=0):
    return random_values((count, k), torch.bfloat16, "cuda", seed)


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
    plan = dispatch.plan(Linear(16, 512, 4096), x.device, linear_gpu.kernel)
    assert allocations == 1 + getattr(plan.choice.config, "stream_k", False)
