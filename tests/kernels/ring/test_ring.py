"""The TMA ring, in shapes that dispatch would seldom give it."""

import pytest
import torch
from launches import assert_each_writes_only_its_output, skip_without
from support import assert_accurate

import nvfp4_gemv as nv
from nvfp4_gemv.backends.target import target_of
from nvfp4_gemv.testing.reference import exact_linear, random_values, random_weight

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("octets", range(1, 9))
@pytest.mark.parametrize("tokens", [1, 3, 16])
def test_every_height_of_the_rings_panels(octets, tokens):
    skip_without("ring")
    n = 8 * octets * target_of(torch.device("cuda")).sm_count - 3
    x, weight = (
        random_values((tokens, 4352), torch.bfloat16, "cuda"),
        random_weight((n, 4352), "cuda", per_row=True),
    )
    assert_accurate(nv.linear(x, weight, kernel="ring"), exact_linear(x, weight))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("n", "k", "middle"), [(2201, 6176, 6), (2202, 6160, 5)])
def test_a_lone_token_on_every_shape_of_ring(dtype, n, k, middle):
    """With few workers, the slots of the warps' sums go round many times."""
    workers = [(1, 3), (1, 264), (2, 60), (3, 40)]
    configs = [(warps, 3, *x, 1, False) for warps in (4, middle, 8) for x in workers]
    assert_each_writes_only_its_output("ring", configs, 1, n, k, dtype)
