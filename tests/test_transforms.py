"""Forward-mode AD and `torch.func` give the right derivative, or an error."""

import dataclasses

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jvp, vmap

import nvfp4_gemv as nv
from nvfp4_gemv.ops.fp8_linear import fp8_linear
from nvfp4_gemv.testing.reference import random_values, random_weight

pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script`")
X, BIAS, ONE = torch.linspace(-1, 1, 64).view(2, 32).bfloat16(), torch.ones(32), torch.ones(())
STACK = nv.quantize(torch.arange(2048.0).sin().view(2, 32, 32))
WEIGHT, TOKENS, OUT = STACK[0], nv.quantize(X), torch.zeros(2, 32).half()
RAW = TOKENS.data, WEIGHT.data, TOKENS.scales, WEIGHT.scales
FP8 = {"codes": WEIGHT.dequantize().to(torch.float8_e4m3fn), "block": (32, 32)}
ENDS, IDS = torch.tensor([1, 2], dtype=torch.int32), torch.tensor([[0], [1]])


def scaled(tensor, scale):
    return dataclasses.replace(tensor, global_scale=scale)


def moe(x=X, weights=IDS + 0.5, **options):
    return nv.moe(x, STACK, STACK, IDS, weights, activation="relu2", **options)


# The argument's name, a value for it, and a call that takes that value.
CALLS = [
    ("x", X, lambda x: nv.linear(x, WEIGHT)),
    ("bias", BIAS, lambda x: nv.linear(X, WEIGHT, x)),
    ("bias", BIAS, lambda x: nv.linear(TOKENS, WEIGHT, x)),
    ("weight", ONE, lambda x: nv.linear(X, scaled(WEIGHT, x))),
    ("input_scale", ONE, lambda x: nv.linear(X, WEIGHT, activations="nvfp4", input_scale=x)),
    ("x", X, lambda x: nv.grouped_linear(x, STACK, ENDS)),
    ("bias", BIAS, lambda x: nv.grouped_linear(X, STACK, ENDS, x.expand(2, 32))),
    ("x", X, moe),
    ("expert_weights", IDS + 0.5, lambda x: moe(weights=x)),
    ("biases", BIAS, lambda x: moe(biases=(None, x.expand(2, 32)))),
    ("bias", BIAS, lambda x: fp8_linear(X, scales=ONE.view(1, 1), bias=x, **FP8)),
    ("scales", ONE, lambda x: fp8_linear(X, scales=x.view(1, 1), **FP8)),
    ("alpha", ONE, lambda x: nv.gemv(WEIGHT, TOKENS[0], alpha=x)),
    ("alpha", ONE, lambda x: nv.gemm(*RAW, alpha=x)),
    ("out", OUT, lambda x: nv.gemm(*RAW, x, beta=1.0)),
    ("alpha", ONE, lambda x: nv.grouped_gemm([TOKENS], [WEIGHT], alpha=[x])),
    ("x", X, nv.quantize),
    ("global_scale", ONE, lambda x: scaled(WEIGHT, x).dequantize()),
]


@pytest.mark.parametrize(("name", "value", "call"), CALLS, ids=[x[0] for x in CALLS])
def test_a_tangent_is_refused(name, value, call):
    with forward_ad.dual_level():
        for _ in range(3):  # the last is repeated from a recording
            call(value.clone())
        with pytest.raises(ValueError, match=f"^{name} has a tangent"):
            call(forward_ad.make_dual(value.clone(), value.clone()))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: vmap(lambda row: nv.linear(row, WEIGHT))(x),
        lambda x: jvp(lambda factor: factor * nv.linear(x, WEIGHT), (ONE,), (ONE,))[1],
        lambda x: grad(lambda factor: (factor * nv.linear(x, WEIGHT)).sum())(ONE),
    ],
    ids=["vmap", "jvp", "grad"],
)
def test_a_tangent_from_outside_another_transform_is_refused(function):
    with pytest.raises(ValueError, match="x has a tangent"):
        jvp(function, (X,), (X,))


def test_a_tangent_passes_through_a_dense_layers_backward_pass(device):
    weight = random_weight((16, 64), device)
    x = random_values((3, 64), torch.bfloat16, device).requires_grad_()
    y, (grad, tangent) = nv.linear(x, weight), random_values((2, 3, 16), torch.bfloat16, device)
    with forward_ad.dual_level():
        for _ in range(3):  # a call is recorded the second time
            dual = forward_ad.make_dual(grad.clone(), tangent)
            (result,) = torch.autograd.grad(y, x, dual, retain_graph=True)
            expected = tangent @ weight.dequantize(torch.bfloat16)
            torch.testing.assert_close(forward_ad.unpack_dual(result).tangent, expected)


def test_a_tangent_may_join_after_a_product():
    tangent = jvp(lambda factor: factor * nv.linear(X + 0, WEIGHT), (ONE,), (ONE,))[1]
    assert torch.equal(tangent, nv.linear(X, WEIGHT))
