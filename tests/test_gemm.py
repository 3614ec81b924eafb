"""gemm's results on every kernel, and linear's with NVFP4 activations."""

import pytest
import torch
from support import (
    NAN_SCALE,
    STOCK_CUTLASS,
    assert_accurate,
    assert_same_bits_over_runs,
    copy_late,
    shifted,
    with_padding,
)

import nvfp4_gemv as nv
from nvfp4_gemv import dispatch
from nvfp4_gemv.backends.target import target_of
from nvfp4_gemv.core.problems import Gemm
from nvfp4_gemv.testing.configs import in_each_config
from nvfp4_gemv.testing.reference import (
    Expected,
    Operands,
    exact_linear,
    exact_values,
    random_values,
    random_weight,
)

SHAPES = [
    (1, 1, 64, 1),
    (7, 352, 192, 2),
    (160, 7, 320, 3),
    (130, 262, 1088, 2),
    (300, 136, 96, 1),
    (258, 70, 576, 2),
    (7, 160, 176, 1),
]


def problems(backend, shapes=SHAPES):
    for m, n, k, batches in shapes:
        if backend.takes(k, min(m, n), max(m, n), batches):
            yield Operands.random(m, k, batches, backend.device, n=n)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", ["linear", "blocked"])
def test_matches_float64(gemm_backend, layout, dtype):
    for plain in problems(gemm_backend):
        operands = plain if layout == "linear" else with_padding(plain, NAN_SCALE)
        result = gemm_backend(*operands, alpha=1e-4, out_dtype=dtype)
        (m, _, batches), n = plain.a.shape, len(plain.b)
        assert (result.shape, result.stride()) == ((m, n, batches), (n, 1, m * n))
        assert_accurate(result, plain.expected(1e-4))


def test_b_may_be_a_vector(gemm_backend):
    plain = Operands.random(130, 2048, 1, gemm_backend.device)
    vector = (plain.a[:, :, 0], plain.b[0, :, 0], plain.sfa[:, :, 0], plain.sfb[0, :, 0])
    for _, result in in_each_config(lambda: gemm_backend(*vector, alpha=1e-5)):
        assert result.shape == (130,)
        assert_accurate(result, plain.expected(1e-5))


@pytest.mark.parametrize("beta", [0.0, -0.75])
@pytest.mark.parametrize("order", ["rows", "columns", "odd"])
def test_beta_and_any_out(gemm_backend, order, beta):
    for operands in problems(gemm_backend):
        (m, _, batches), n = operands.a.shape, len(operands.b)
        strides = {"rows": (n + 8, 1), "columns": (1, m + 2), "odd": (2 * n + 1, 2)}[order]
        step = 16 * (m + 2) * (n + 8)
        buffer = torch.full((batches * step + 9,), torch.nan, device=gemm_backend.device).half()
        out = buffer.as_strided((m, n, batches), (*strides, step), 1 if order == "odd" else 8)
        old = random_values(out.shape, torch.float16, out.device)
        if beta:
            out.copy_(old)
        alpha = torch.full((1,), 1e-4, device=out.device)
        assert gemm_backend(*operands, out, alpha=alpha, beta=beta) is out
        values, magnitudes = operands.expected(1e-4)
        assert_accurate(
            out, Expected(values + beta * old.double(), magnitudes + (beta * old).abs())
        )
        assert buffer.isnan().sum() == len(buffer) - out.numel()


def test_lower_ranks_and_views(gemm_backend):
    operands = Operands.random(40, 128, 1, gemm_backend.device, n=9)
    a, b, sfa, sfb = (shifted(x[:, :, 0], 1) for x in operands)
    expected = operands.expected(1e-4)
    result = gemm_backend(a.view(torch.float4_e2m1fn_x2), b, sfa, sfb, alpha=1e-4)
    assert result.shape == (40, 9)
    assert_accurate(result, expected)
    column = gemm_backend(a, b[2], sfa, sfb[2], alpha=1e-4)
    assert column.shape == (40,)
    assert_accurate(column, Expected(*(part[:, 2] for part in expected)))


def test_nothing_to_do(gemm_backend):
    for m, n, k, batches in [(0, 4, 64, 1), (4, 0, 64, 1), (4, 4, 64, 0), (4, 4, 0, 2)]:
        operands = Operands.random(m, k, batches, gemm_backend.device, n=n)
        out = gemm_backend(*operands)
        assert out.shape == (m, n, batches)
        assert not out.any()
        assert (gemm_backend(*operands, out.fill_(3), beta=2.0) == 6).all()


def test_beyond_the_grid_limit(gemm_backend):
    shapes = [(151936, 2, 64, 1)] + [(2, 3, 64, 70000)] * (not gemm_backend.is_host_walk)
    for operands in problems(gemm_backend, shapes):
        assert_accurate(gemm_backend(*operands, alpha=1e-4), operands.expected(1e-4))


def test_gpumode_task(device):
    plain = Operands.random(128, 256, 1, device, n=256)
    plain.sfa.clamp_(max=0x38)
    plain.sfb.clamp_(max=0x38)
    c = random_values((128, 256, 1), torch.float16, device)
    assert nv.gpumode.gemm((*plain, *plain.blocked()[2:], c)) is c
    assert_accurate(c, plain.expected())


def test_bad_beta():
    operands = Operands.random(4, 64, 1, "cpu", n=4)
    with pytest.raises(ValueError, match=r"beta is 0\.5; expected 0, or an out"):
        nv.gemm(*operands, beta=0.5)
    with pytest.raises(TypeError, match="beta must be a number"):
        nv.gemm(*operands, beta=torch.ones(1))


@pytest.mark.parametrize("per_row", [False, True])
def test_linear_with_nvfp4_activations(gemm_backend, per_row):
    device = gemm_backend.device
    x, weight = (
        random_weight(shape, device, 1, per_row=per_row) for shape in ((2, 5, 192), (50, 192))
    )
    values = exact_values(x.data, x.scales) * x.global_scale.double()
    for bias in (None, random_values((50,), torch.bfloat16, device) / 50):
        if per_row and gemm_backend.kernel in STOCK_CUTLASS:
            with pytest.raises(ValueError, match="expects single global scales"):
                nv.linear(x, weight, bias, kernel=gemm_backend.kernel)
            continue
        result = nv.linear(x, weight, bias, kernel=gemm_backend.kernel)
        assert (result.shape, result.dtype) == ((2, 5, 50), torch.bfloat16)
        assert_accurate(result, exact_linear(values, weight, bias))


@pytest.mark.parametrize("shape", [(128, 4096, 2048, 1), (2000, 12, 1024, 3), (300, 12, 512, 2)])
def test_same_bits_over_1000_runs(gemm_gpu, shape):
    m, n, k, batches = shape
    if not gemm_gpu.takes(k, min(m, n)):
        pytest.skip("too many tokens for this kernel")
    plain = Operands.random(m, k, batches, "cuda", n=n)
    operands = plain.blocked()
    assert_accurate(gemm_gpu(*operands, alpha=1e-5), plain.expected(1e-5))
    gemm_gpu.skip_if_too_large_to_emulate(1000 * max(m, n) * k * batches)
    assert_same_bits_over_runs(lambda: gemm_gpu(*operands, alpha=1e-5))


@pytest.mark.parametrize("late", range(4), ids=["a", "b", "sfa", "sfb"])
def test_waits_for_a_slow_producer(gemm_gpu, late):
    final = Operands.random(8, 1024, 1, "cuda", n=64)
    inputs = [torch.zeros_like(x) if i == late else x for i, x in enumerate(final)]
    out = gemm_gpu(*inputs)
    copy_late(inputs[late], final[late])
    assert_accurate(gemm_gpu(*inputs, out, alpha=1e-4), final.expected(1e-4))


@pytest.mark.parametrize("late", [0, 2])
def test_a_guess_at_the_smaller_operand_is_corrected(gemm_gpu, late):
    final = Operands.random(16, 2048, 1, "cuda", n=300)
    given = list(final)
    given[late] = final[late].clone()
    given[late][5:9, 64:100] = 1
    gemm_gpu(*given)
    copy_late(given[late], final[late])
    assert_accurate(gemm_gpu(*given, alpha=1e-4), final.expected(1e-4))


def test_scratch_is_the_dequantised_smaller_operand_and_partial_sums(gemm_gpu):
    operands = Operands.random(4096, 2048, 1, "cuda", n=16).blocked()
    out = gemm_gpu(*operands)
    torch.cuda.reset_peak_memory_stats()
    gemm_gpu(*operands, out)
    target = target_of(out.device)
    config = dispatch.plan(
        Gemm(4096, 16, 2048, blocked=True), out.device, gemm_gpu.kernel
    ).choice.config
    is_shared = getattr(config, "stream_k", False) or (
        target.fp4_tensor_cores and getattr(config, "splits", 1) > 1
    )
    sums = is_shared * 17 * 1024 * target.sm_count
    # What was asked for: the allocator may hand out a larger block that an earlier test freed.
    requested = torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"]
    scratch = requested["peak"] - requested["current"]
    assert scratch <= 16 * 2048 * 2 + sums
