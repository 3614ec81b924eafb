"""What only a GPU can show: streams, graphs, races, memory and large problems."""

import math

import pytest
import torch
from support import assert_accurate, assert_same_bits_over_runs, capture, copy_late

import nvfp4_gemv as nv
from nvfp4_gemv.bench.gemv import GPU_MODE_SHAPES
from nvfp4_gemv.testing.reference import Operands, safe_alpha

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "shape",
    [
        (7168, 2048, 4),
        (4096, 7168, 2),
        (1000, 2880, 11),
        (300, 65536, 1),
        (20000, 256, 2),
        (500, 768, 2),
    ],
)
@pytest.mark.parametrize("layout", ["linear", "blocked"])
def test_accurate_and_same_bits_over_1000_runs(gemv_gpu, shape, layout):
    linear = Operands.random(*shape, "cuda")
    operands = linear if layout == "linear" else linear.blocked()
    alpha = safe_alpha(shape[1])
    assert_accurate(gemv_gpu(*operands, alpha=alpha), linear.expected(alpha))
    gemv_gpu.skip_if_too_large_to_emulate(1000 * math.prod(shape))
    assert_same_bits_over_runs(lambda: gemv_gpu(*operands, alpha=alpha))


@pytest.mark.parametrize("shape", GPU_MODE_SHAPES)
def test_gpu_modes_benchmark_shapes(gemv_gpu, shape):
    linear, alpha = Operands.random(*shape, "cuda"), safe_alpha(shape[1])
    assert_accurate(gemv_gpu(*linear.blocked(), alpha=alpha), linear.expected(alpha))


def test_offsets_past_32_bits(gemv_gpu):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB")
    tail = Operands.random(128, 16384, 1, "cuda")
    for rows, batches in ((540_000, 1), (4096, 132)):
        a = torch.zeros(batches, rows, 8192, dtype=torch.uint8, device="cuda").permute(1, 2, 0)
        sfa = torch.zeros(batches, rows, 1024, dtype=torch.uint8, device="cuda").permute(1, 2, 0)
        assert a.numel() > 2**32
        a[-128:, :, -1:], sfa[-128:, :, -1:] = tail.a, tail.sfa
        b, sfb = tail.b.expand(-1, -1, batches), tail.sfb.expand(-1, -1, batches)
        result = gemv_gpu(a, b, sfa, sfb, alpha=1e-5)
        assert_accurate(result[-128:, :, -1], tail.expected(1e-5))
        assert not result[:-128].any()
        del a, sfa
    torch.cuda.empty_cache()


def test_the_ring_reaches_blocked_scales_past_32_bits_in_one_row():
    if "ring" not in nv.kernels("gemv", "cuda") or torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs the ring, and 12 GiB")
    tail, k = Operands.random(1, 2048, 1, "cuda"), 2**29 + 2048

    def after_zeros(end, size):
        whole = torch.zeros(size, dtype=torch.uint8, device="cuda")
        whole[-end.numel() :] = end.flatten()
        return whole

    a, b = after_zeros(tail.a, k // 2), after_zeros(tail.b, k // 2)
    sfa, sfb = after_zeros(tail.blocked().sfa, 8 * k), after_zeros(tail.sfb, k // 16)
    result = nv.gemv(a[None], b, sfa, sfb, alpha=1e-5, kernel="ring")
    assert_accurate(result, tail.expected(1e-5))
    del a, b, sfa, sfb
    torch.cuda.empty_cache()


def test_a_graph_follows_its_inputs(gemv_gpu):
    operands, fresh = (Operands.random(333, 1344, 2, "cuda", seed=seed) for seed in (0, 1))
    alpha = torch.ones((), device="cuda")
    graph, result = capture(lambda: gemv_gpu(*operands, alpha=alpha))
    torch._foreach_copy_(list(operands), list(fresh))
    alpha.fill_(2.0**-15)
    graph.replay()
    assert_accurate(result, fresh.expected(2.0**-15))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_host_sync(gemv_gpu):
    operands = Operands.random(77, 448, 2, "cuda")
    alpha = torch.full((1,), 1e-4, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = gemv_gpu(*operands.blocked(), alpha=alpha)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_accurate(result, operands.expected(1e-4))


@pytest.mark.parametrize("late", range(5), ids=["a", "b", "sfa", "sfb", "alpha"])
def test_waits_for_a_slow_producer_on_a_side_stream(gemv_gpu, late):
    operands = Operands.random(64, 1024, 2, "cuda")
    final = [*operands, torch.full((1,), 1e-4, device="cuda")]
    inputs = [torch.zeros_like(x) if i == late else x for i, x in enumerate(final)]
    out = gemv_gpu(*inputs[:4], alpha=inputs[4])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        copy_late(inputs[late], final[late])
        gemv_gpu(*inputs[:4], out, alpha=inputs[4])
    torch.cuda.synchronize()
    assert_accurate(out, operands.expected(1e-4))


def test_runs_on_the_tensors_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    operands = Operands.random(4096, 4096, 1, "cuda:1")
    assert_accurate(nv.gemv(*operands, alpha=1e-5), operands.expected(1e-5))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("layout", ["linear", "blocked"])
def test_allocates_only_its_output(gemv_gpu, layout):
    if "cutlass_1sm" in nv.kernels("gemv", "cuda") and gemv_gpu.kernel not in ("portable", "ring"):
        pytest.skip("the CUTLASS route pads B")
    linear = Operands.random(1000, 2880, 3, "cuda", n=128)
    operands = linear if layout == "linear" else linear.blocked()
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    out = gemv_gpu(*operands)
    gemv_gpu(*operands, out)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before + 1


def test_mixed_devices_are_refused():
    operands = Operands.random(8, 64, 1, "cuda")
    for name, tensor in list(operands._asdict().items())[1:]:
        with pytest.raises(ValueError, match=f"{name} is on cpu; expected cuda"):
            nv.gemv(*operands._replace(**{name: tensor.cpu()}))
    with pytest.raises(ValueError, match="alpha is on cpu"):
        nv.gemv(*operands, alpha=torch.ones(1))
