"""Every kernel applies each term of the epilogue as plain torch does, or refuses it."""

import pytest
import torch
from support import backend_params, use_backend

import nvfp4_gemv as nv
from nvfp4_gemv import dispatch
from nvfp4_gemv.core.epilogue import Activation, Epilogue
from nvfp4_gemv.core.operands import Layer, Matrix, Operand, Product
from nvfp4_gemv.core.problems import Experts, Gemm, Gemv, GroupedGemm, Linear
from nvfp4_gemv.testing.reference import exact_values, random_values

N, K = 138, 256


def terms_for(tokens, n, device):
    def values(count):
        return 1 + 0.2 * random_values((count,), torch.float32, device, count)

    return {
        "alpha": {"alpha": -0.5},
        "row_scales": {"row_scales": values(n)},
        "token_scales": {"token_scales": values(tokens)},
        "bias": {"bias": values(n)},
        "beta": {"beta": 0.75},
        "gated": {"gated": True, "activation": Activation.GELU_TANH},
        "activation": {"activation": Activation.SQUARED_RELU},
        "clamp": {"clamp": 0.25, "gated": True},
        "gate_clamp": {"gate_clamp": 0.5, "gated": True},
        "slope": {"slope": 1.702, "gated": True},
        "offset": {"offset": 1.0, "clamp": 0.25, "gated": True},
    }


SOFT = {"gated": True, "activation": Activation.SOFT_CAPPED}
SOFT_CAPS = {
    "both soft caps": SOFT | {"gate_clamp": 0.5, "clamp": 2.0, "slope": 1.5, "offset": -0.5},
    "the gate's soft cap": SOFT | {"gate_clamp": 0.5},
    "the value's soft cap": SOFT | {"clamp": 0.5},
}
LIMITS = {"clamp", "gate_clamp", "offset", *SOFT_CAPS}
REFUSES_NOTHING_BUT = {"linear": LIMITS, "gemm": LIMITS, "grouped_linear": {"beta"}}


def test_each_term_has_a_case():
    assert ["out", *terms_for(1, 2, "cpu")] == list(Epilogue._fields)


def matrix_of(rows, device, seed):
    packed = nv.quantize(random_values((rows, K), torch.float32, device, seed) / 4, 1.0)
    info = Operand(rows, K, 1, False, False, False)
    return Matrix(info, packed.data, packed.scales), exact_values(packed.data, packed.scales)


@pytest.mark.parametrize("tokens", [1, 7, 16, 70])
@pytest.mark.parametrize(
    ("op", "param"),
    [
        pytest.param(op, *param.values, marks=param.marks, id=f"{op}-{param.id}")
        for op in ("linear", "grouped_linear", "gemm", "grouped_gemm", "gemv")
        for param in backend_params(op)
        if param.id != "cuda-auto"
    ],
)
def test_a_term_is_applied_or_refused(monkeypatch, op, param, tokens):
    for backend in use_backend(op, param, monkeypatch):
        if backend.takes(K, tokens):
            check_each_term(backend, tokens)


def check_each_term(backend, tokens):
    op, device = backend.op, torch.device(backend.device, 0 if backend.device == "cuda" else None)
    n = 1 if op == "gemv" else N
    (a, x), (b, weight) = matrix_of(tokens, device, 1), matrix_of(n, device, 2)
    problem = {
        "linear": Linear(tokens, n, K),
        "grouped_linear": Experts(tokens, n, K, 1),
        "gemm": Gemm(tokens, n, K),
        "grouped_gemm": GroupedGemm((Gemm(tokens, n, K),)),
        "gemv": Gemv(tokens, K),
    }[op]
    plan, refused = dispatch.plan(problem, device, backend.kernel), set()
    for name, terms in (terms_for(tokens, n, device) | SOFT_CAPS).items():
        if n == 1 and "gated" in terms:
            continue
        out = random_values((tokens, n >> ("gated" in terms)), torch.bfloat16, device)
        epilogue, expected = Epilogue(out, **terms), out.float()
        epilogue._replace(out=expected).store((x @ weight.T).float()[None], slice(0, 1))
        operands = Product(a, b, epilogue)
        if op == "linear":
            operands = Layer(x.bfloat16(), b, epilogue)
        elif op == "grouped_linear":
            stack = Matrix(b.info, b.codes[..., None], b.scales[..., None])
            offsets = torch.tensor([tokens], dtype=torch.int32, device=device)
            operands = Layer(x.bfloat16(), stack, epilogue, offsets=offsets)
        try:
            plan.launch([operands] if op == "grouped_gemm" else operands)
        except (ValueError, RuntimeError):
            refused.add(name)
        else:
            torch.testing.assert_close(out.float(), expected, rtol=2**-7, atol=1e-4, msg=name)
    assert "alpha" not in refused
    if op in REFUSES_NOTHING_BUT and not backend.kernel.endswith("sm"):
        assert refused <= REFUSES_NOTHING_BUT[op]
