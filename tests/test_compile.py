"""torch.compile and opcheck."""

import pytest
import torch
from support import assert_accurate

import nvfp4_gemv as nv
from nvfp4_gemv.testing.reference import Operands, random_values, random_weight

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


def test_products_opcheck(device):
    operands = Operands.random(33, 64, 2, device)
    out = torch.zeros(33, 1, 2, dtype=torch.float16, device=device)
    for op, beta in (("gemv", 0.0), ("gemm", 0.5)):
        torch.library.opcheck(
            torch.ops.nvfp4_gemv.product, (op, *operands, out, None, 1e-4, beta, None, "auto")
        )
    lists = [[tensor] for tensor in (*operands, out)]
    torch.library.opcheck(
        torch.ops.nvfp4_gemv.grouped_gemm, (*lists, [], [-1], [1e-4], None, "auto")
    )


def test_a_layer_compiles_whole_with_its_gradient(device):
    weight = random_weight((24, 464), device, per_row=True)
    module = nv.NVFP4Linear(weight, random_values((24,), torch.bfloat16, device))
    compiled = torch.compile(module, fullgraph=True)
    for tokens in (3, 40):
        x = random_values((2, tokens, 464), torch.bfloat16, device).requires_grad_()
        results = compiled(x), module(x)
        assert torch.equal(*results)
        assert torch.equal(*(torch.autograd.grad(y, x, torch.ones_like(y))[0] for y in results))


def test_quantize_and_linear_compile_whole(device):
    def run(x, dense, packed):
        return nv.linear(x, nv.quantize(dense)), nv.linear(x, packed), packed.dequantize()

    x, dense = (random_values((rows, 64), torch.float16, device) for rows in (3, 24))
    arguments = (x, dense, random_weight((8, 64), device))
    assert all(map(torch.equal, torch.compile(run, fullgraph=True)(*arguments), run(*arguments)))


def test_linear_and_conversions_opcheck(device):
    weight = random_weight((24, 64), device)
    packed = (weight.data, weight.scales, weight.global_scale)
    x, bias = (random_values(s, torch.float16, device).requires_grad_() for s in ((3, 64), (24,)))
    torch.library.opcheck(torch.ops.nvfp4_gemv.linear, (x, *packed, bias, False, False, "auto"))
    torch.library.opcheck(torch.ops.nvfp4_gemv.quantize, (x.detach(), weight.global_scale))
    torch.library.opcheck(torch.ops.nvfp4_gemv.quantize, (x.detach(), weight.global_scale, True))
    torch.library.opcheck(torch.ops.nvfp4_gemv.dequantize, (*packed, torch.bfloat16))


def test_matrices_and_experts_compile_whole(device):
    def run(groups, out, x, experts, offsets, packed_x, weight):
        return (
            nv.gemm(*groups[0], out.clone(), alpha=1e-4, beta=0.5),
            *nv.grouped_gemm(*zip(*groups, strict=True), alpha=[1e-4, weight.global_scale]),
            nv.grouped_linear(x, experts, offsets),
            nv.linear(x, weight, gated=True),
            nv.linear(packed_x, weight),
        )

    groups = [tuple(Operands.random(m, 64, 1, device, n=24)) for m in (5, 40)]
    x, experts = random_values((5, 64), torch.float16, device), random_weight((3, 24, 64), device)
    offsets = torch.tensor([1, 1, 4], dtype=torch.int32, device=device)
    out, weight = random_values((5, 24, 1), torch.float16, device), random_weight((8, 64), device)
    arguments = (groups, out, x, experts, offsets, nv.quantize(x), weight)
    assert all(map(torch.equal, torch.compile(run, fullgraph=True)(*arguments), run(*arguments)))
    packed = (experts.data, experts.scales, experts.global_scale)
    torch.library.opcheck(
        torch.ops.nvfp4_gemv.grouped_linear, (x, *packed, offsets, "silu", (), "auto")
    )
