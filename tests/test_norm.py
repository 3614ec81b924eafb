"""The RMS norm of a decoding step."""

import pytest
import torch
from support import assert_same_bits_over_runs

from nvfp4_gemv.ops.norm import rms_norm
from nvfp4_gemv.testing.reference import exact_norm

# On the CPU it is torch's own.
pytestmark = pytest.mark.gpu


def check(x, weight, eps=1e-5):
    expected = exact_norm(x, weight, eps).values
    result = rms_norm(x, weight, eps)
    info = torch.finfo(x.dtype)
    assert (result.dtype, result.shape) == (x.dtype, x.shape)
    assert ((result - expected).abs() <= 0.51 * info.eps * expected.abs().clamp(info.tiny)).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("width", [8, 128, 132, 576, 4096, 4104, 16384])
def test_matches_float64(dtype, width):
    # Squares that overflow float16, and a row that only epsilon keeps small.
    sizes = torch.tensor([1, 1000, 1e-3, 0]).view(2, 2, 1)
    x, weight = torch.randn(2, 2, width) * sizes, torch.randn(width)
    check(x.to("cuda", dtype), weight.to("cuda", dtype))


def test_takes_any_view():
    x = torch.randn(3, 257).to("cuda", torch.bfloat16)
    check(x[:, :128], x[0, :128])
    check(x[1, :128], x[0, :128])
    check(x[0, :128], x[0, 1:129])
    check(x[:0, :128], x[0, :128])


def test_same_bits_over_1000_runs():
    x, weight = torch.randn(2, 8200).to("cuda", torch.bfloat16)
    assert_same_bits_over_runs(lambda: rms_norm(x, weight, 1e-5))
