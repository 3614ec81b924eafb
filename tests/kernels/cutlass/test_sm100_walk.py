"""The SM100 launch arguments, evaluated on the host. test_gemv.py runs the wrapper over them."""

import pytest
import torch
from support import NAN_SCALE, assert_accurate

import nvfp4_gemv as nv
from nvfp4_gemv.testing.reference import Expected, Operands

pytestmark = [pytest.mark.sm100_build, pytest.mark.parametrize("sm_count", [1, 2])]


def walk(operands, sm_count, out=None, *, alpha=1e-4, beta=0.0, dtype=torch.float16):
    if out is None:
        (m, _, batches), n = operands.a.shape, len(operands.b)
        out = torch.full((batches, m, n), torch.nan, dtype=dtype).permute(1, 2, 0)
    torch.ops.nvfp4_gemv.cutlass_gemm(*operands, out, None, alpha, beta, sm_count)
    return out


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("m", "n", "k", "batches"),
    [(128, 128, 256, 1), (300, 128, 352, 3), (1, 8, 32, 2), (130, 392, 96, 2), (700, 136, 576, 1)],
)
def test_product_for_any_n(sm_count, dtype, m, n, k, batches):
    operands = Operands.random(m, k, batches, "cpu", n=n)
    assert_accurate(walk(operands.blocked(), sm_count, dtype=dtype), operands.expected(1e-4))


def test_beta_and_a_padded_output(sm_count):
    operands = Operands.random(70, 128, 2, "cpu", n=16)
    buffer = torch.randn(2, 75, 24).half()
    before = buffer.clone()
    out = buffer.permute(1, 2, 0)[:70, :16]
    values, magnitudes = operands.expected(1e-4)
    expected = Expected(values + 0.5 * out, magnitudes + 0.5 * out.abs())
    assert_accurate(walk(operands.blocked(), sm_count, out, beta=0.5), expected)
    assert torch.equal(buffer[:, 70:], before[:, 70:])
    assert torch.equal(buffer[:, :, 16:], before[:, :, 16:])


def test_reads_scales_to_the_padded_end_of_k(sm_count):
    """As the MMA does. This is what the wrapper's zeroed copy guards against."""
    operands = Operands.random(4, 96, 1, "cpu", n=8)
    padded = torch.nn.functional.pad(operands.sfa, (0, 0, 0, 2))
    padded[2, 7] = NAN_SCALE
    result = walk(operands.blocked()._replace(sfa=nv.to_blocked(padded)), sm_count)
    assert result.isnan().all(1).flatten().tolist() == [False, False, True, False]


def test_more_batches_than_a_grid_holds(sm_count):
    operands = Operands.random(1, 32, 65540, "cpu", n=8)
    assert_accurate(walk(operands.blocked(), sm_count), operands.expected(1e-4))


def test_more_row_tiles_than_the_grids_y_holds(sm_count):
    band = Operands.random(1, 32, 1, "cpu", n=8)
    rows = 256 * 65536
    a = band.a.expand(rows, -1, -1)
    sfa = nv.to_blocked(band.sfa.expand(128, -1, -1)).repeat(rows // 128)
    result = walk(band.blocked()._replace(a=a, sfa=sfa), sm_count)
    assert_accurate(result[-1:], band.expected(1e-4))
    assert bool((result == result[0]).all())


@pytest.mark.parametrize(("n", "k"), [(12, 64), (8, 48)])
def test_can_implement_is_checked(sm_count, n, k):
    with pytest.raises(RuntimeError, match="CUTLASS cannot implement"):
        walk(Operands.random(4, k, 1, "cpu", n=n).blocked(), sm_count)


def test_linear_scales_are_refused(sm_count):
    with pytest.raises(ValueError, match="blocked scales"):
        walk(Operands.random(4, 64, 1, "cpu", n=8), sm_count)
