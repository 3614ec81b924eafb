"""torch.compile and opcheck."""

import pytest
import torch
from support import assert_accurate

import nvfp4_gemv as nv
from nvfp4_gemv.reference import Operands

# torch's own, raised while it loads the compiler.
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_gemv_compiles_whole(device):
    @torch.compile(fullgraph=True)
    def negated(a, b, sfa, sfb):
        return -nv.gemv(a, b, nv.to_blocked(sfa), sfb, alpha=1e-5)

    # The second shape makes the graph dynamic. No K is a multiple of 64, so the scales are padded.
    for m, k in ((33, 48), (40, 464), (50, 3696)):
        operands = Operands.random(m, k, 2, device)
        a, b = (x.view(torch.float4_e2m1fn_x2) for x in operands[:2])
        torch.full((1 << 20,), 0xFF, dtype=torch.uint8, device=device)
        result = negated(a, b, *operands[2:])
        assert torch.equal(result, -nv.gemv(*operands.blocked(), alpha=1e-5))
        assert_accurate(result, operands.expected(-1e-5))


def test_compiled_gemv_writes_out(device):
    operands = Operands.random(33, 64, 2, device)
    out = torch.zeros(33, 1, 2, dtype=torch.bfloat16, device=device)
    alpha = torch.full((1,), 1e-4, device=device)
    torch.compile(nv.gemv, fullgraph=True)(*operands, out, alpha=alpha)
    assert_accurate(out, operands.expected(1e-4))


def test_gemv_opcheck(device):
    operands = Operands.random(33, 64, 2, device)
    out = torch.zeros(33, 1, 2, dtype=torch.float16, device=device)
    options = (None, 1e-4, None, "auto")
    torch.library.opcheck(torch.ops.nvfp4_gemv.gemv, (*operands, *options))
    torch.library.opcheck(torch.ops.nvfp4_gemv.gemv_out, (*operands, out, *options))
