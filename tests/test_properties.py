"""Random sizes, strides, offsets, layouts and dtypes, for every kernel of every operation.

Each tensor lies in a buffer of 0xFF, which is a NaN in every type of scale and value.
NVFP4_EXAMPLES sets the number of examples for each kernel.
"""

import os

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from support import NAN_SCALE, assert_accurate, padded_scales

import nvfp4_gemv as nv
from nvfp4_gemv.core.formats import FLOAT_DTYPES, HALF_DTYPES
from nvfp4_gemv.core.layouts import blocked_shape, blocked_strides
from nvfp4_gemv.testing.reference import (
    Expected,
    Operands,
    exact_experts,
    exact_linear,
    exact_moe,
    exact_values,
    random_values,
    random_weight,
)

pytestmark = pytest.mark.filterwarnings("ignore:K is not contiguous")
GUARD = 64
ALPHA = 2.0**-16
seeds = st.integers(0, 1000)
# Products are near 1, so the small limits bite.
limits = st.sampled_from([0.05, 0.6, 1.5, 25, None])
activations = st.sampled_from(["silu", "gelu_tanh", "relu2"]) | st.builds(
    nv.SwiGLU,
    limits,
    limits,
    mode=st.sampled_from(["before", "after", "tanh"]),
    alpha=st.sampled_from([1.0, 1.702, 0.3]),
    offset=st.sampled_from([0.0, 1.0, -0.4]),
)


def for_examples(test):
    settings = hypothesis.settings(
        max_examples=int(
            os.environ.get("NVFP4_EXAMPLES", 150 if torch.cuda.is_available() else 25)
        ),
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    return settings(hypothesis.given(data=st.data())(test))


def sizes(largest):
    edges = [edge + step for edge in (8, 16, 64, 128, 256) for step in (-1, 0, 1)]
    return st.integers(0, largest) | st.sampled_from([x for x in edges if x <= largest])


def draw_k(data, backend, largest=4608):
    step = next(step for step in (16, 32, 64) if backend.takes(step, 2))
    return step * data.draw(st.integers(0, 20) | st.integers(1, largest // step), label="K / step")


def scattered(data, tensor):
    """The same values, usually in the same order of dimensions, with gaps around and between."""
    usual = sorted(range(tensor.dim()), key=tensor.stride)
    order = data.draw(st.sampled_from([usual, usual, usual, usual[::-1]]), label="order")
    gaps = st.sampled_from([0, 0, 16, 16, 48, 4, 1])
    strides, span = [0] * tensor.dim(), 1
    for axis in order:
        strides[axis] = span
        span = span * max(1, tensor.shape[axis]) + data.draw(gaps, label="gap")
    offset = GUARD + data.draw(gaps, label="offset")
    size = (offset + span + GUARD) * tensor.element_size()
    buffer = torch.full((size,), 0xFF, dtype=torch.uint8, device=tensor.device).view(tensor.dtype)
    return buffer.as_strided(tensor.shape, strides, offset).copy_(tensor)


def assert_guards_intact(out):
    whole = torch.empty(0, dtype=torch.int16, device=out.device).set_(out.untyped_storage()).clone()
    whole.as_strided(out.shape, out.stride(), out.storage_offset()).fill_(-1)
    assert bool((whole == -1).all())


def in_any_form(data, plain):
    tensors = []
    for codes in plain[:2]:
        dtype = data.draw(st.sampled_from([torch.uint8, torch.float4_e2m1fn_x2]))
        tensors.append(scattered(data, codes).view(dtype))
    for linear in plain[2:]:
        form = data.draw(st.sampled_from(["linear", "flat", "2-D", "6-D"]), label="form")
        rows, cols, batches = linear.shape
        flat = padded_scales(linear, NAN_SCALE)
        if form == "linear":
            scales = scattered(data, linear)
        elif form == "6-D" or flat.numel() == linear.numel():  # the others would need a keyword
            shape = blocked_shape(rows, cols, batches)
            scales = scattered(data, flat).as_strided(shape, blocked_strides(rows, cols))
        else:
            scales = scattered(data, flat if form == "flat" else flat.view(-1, -(-cols // 4) * 4))
        tensors.append(scales.view(data.draw(st.sampled_from([torch.uint8, torch.float8_e4m3fn]))))
    return tensors


def draw_product(data, backend, n, dtype, largest_k=4608):
    """The operands, an `out` that is full of noise, and the product."""
    k, batches = draw_k(data, backend, largest_k), data.draw(st.integers(1, 3), label="L")
    m = data.draw(sizes(300 if backend.takes(k, n) else 16), label="M")
    hypothesis.assume(backend.takes(k, min(m, n), max(m, n), batches))
    plain = Operands.random(m, k, batches, backend.device, n=n, seed=data.draw(seeds))
    out = scattered(data, random_values((batches, m, n), dtype, backend.device).permute(1, 2, 0))
    return in_any_form(data, plain), out, plain.expected(ALPHA)


@for_examples
def test_gemv(gemv_backend, data):
    operands, out, expected = draw_product(
        data, gemv_backend, 1, data.draw(st.sampled_from(HALF_DTYPES))
    )
    assert_accurate(gemv_backend(*operands, out, alpha=ALPHA), expected)
    assert_guards_intact(out)


@for_examples
def test_gemm(gemm_backend, data):
    n, dtype = data.draw(sizes(270), label="N"), data.draw(st.sampled_from(HALF_DTYPES))
    operands, out, product = draw_product(data, gemm_backend, n, dtype, 1536)
    beta = data.draw(st.sampled_from([0.0, -0.75]), label="beta")
    old = beta * out.double()
    if beta == 0:
        out.fill_(torch.nan)
    alpha = data.draw(
        st.sampled_from([ALPHA, torch.tensor(ALPHA, device=out.device)]), label="alpha"
    )
    gemm_backend(*operands, out, alpha=alpha, beta=beta)
    assert_accurate(out, Expected(product.values + old, product.magnitudes + old.abs()))
    assert_guards_intact(out)


@for_examples
def test_grouped_gemm(grouped_backend, data):
    dtype = data.draw(st.sampled_from(HALF_DTYPES))
    columns = data.draw(st.lists(sizes(270), min_size=1, max_size=3), label="each N")
    groups = [draw_product(data, grouped_backend, n, dtype, 1024) for n in columns]
    operands, outs, _ = zip(*groups, strict=True)
    grouped_backend(*zip(*operands, strict=True), outs, alpha=ALPHA)
    for _, out, expected in groups:
        assert_accurate(out, expected)
        assert_guards_intact(out)


def draw_layer(data, backend, gated, tokens, *experts):
    k = draw_k(data, backend)
    n = data.draw(sizes(300), label="N") * (1 + gated)
    hypothesis.assume(backend.takes(k, tokens, n, *experts))
    x = random_values((tokens, k), data.draw(st.sampled_from(HALF_DTYPES)), backend.device)
    per_row = data.draw(st.booleans(), label="a scale for each row")
    weight = random_weight((*experts, n, k), backend.device, data.draw(seeds), per_row=per_row)
    parts = (scattered(data, part) for part in (weight.data, weight.scales, weight.global_scale))
    return scattered(data, x), nv.NVFP4Tensor(*parts, scale_layout="linear")


@for_examples
def test_linear(linear_backend, data):
    tokens = data.draw(sizes(300 if linear_backend.takes(64, 300) else 16), label="tokens")
    gated = data.draw(st.booleans(), label="gated")
    x, weight = draw_layer(data, linear_backend, gated, tokens)
    dtype = data.draw(st.sampled_from([None, *FLOAT_DTYPES]), label="bias")
    bias = dtype and scattered(data, random_values(weight.shape[:1], dtype, x.device))
    expected = exact_linear(x, weight, bias)
    assert_accurate(
        linear_backend(x, weight, bias, gated=gated), expected.gated() if gated else expected
    )


@for_examples
def test_grouped_linear(experts_backend, data):
    counts = data.draw(
        st.lists(st.integers(0, 3) | sizes(140), min_size=1, max_size=5), label="counts"
    )
    activation = data.draw(st.none() | activations, label="activation")
    gated = activation not in (None, "relu2")
    x, weight = draw_layer(data, experts_backend, gated, sum(counts) + 2, len(counts))
    offsets = torch.tensor(counts, device=x.device).cumsum(0, dtype=torch.int32)
    expected = exact_experts(x, weight, offsets)
    x[-2:] = torch.nan
    result = experts_backend(x, weight, scattered(data, offsets), activation=activation)
    assert_accurate(result, expected.activated(activation))


@for_examples
def test_moe(experts_backend, data):
    device, dtype = experts_backend.device, data.draw(st.sampled_from(HALF_DTYPES))
    tokens, experts = data.draw(sizes(70), label="T"), data.draw(st.integers(1, 4), label="E")
    h, i = (draw_k(data, experts_backend, 512) for _ in range(2))
    hypothesis.assume(h > 0)
    activation = data.draw(activations, label="activation")
    up = random_weight((experts, i if activation == "relu2" else 2 * i, h), device, per_row=True)
    down = random_weight((experts, h, i), device, data.draw(seeds))
    x = scattered(data, random_values((tokens, h), dtype, device))
    weights = random_values((tokens, data.draw(st.integers(1, 3))), torch.float32, device)
    ids = (weights.abs() * 1000).long() % (experts + 1) - 1
    biases = [
        kind and scattered(data, random_values(weight.shape[:2], kind, device))
        for weight in (up, down)
        for kind in [data.draw(st.sampled_from([None, *FLOAT_DTYPES]), label="bias")]
    ]
    terms = {"activation": activation, "biases": biases}
    routing = (scattered(data, part) for part in (ids, weights))
    result = nv.moe(x, up, down, *routing, kernel=experts_backend.kernel, **terms)
    assert_accurate(result, exact_moe(x, up, down, ids, weights, **terms))


@for_examples
def test_conversions(device, data):
    shape = (data.draw(st.integers(1, 3)), data.draw(sizes(140)), 16 * data.draw(sizes(40)))
    x = random_values(shape, data.draw(st.sampled_from(FLOAT_DTYPES)), "cpu", data.draw(seeds))
    packed, plain = nv.quantize(scattered(data, x.to(device))), nv.quantize(x)
    codes, scales = (
        scattered(data, part.view(torch.uint8)) for part in (packed.data, packed.scales)
    )
    assert torch.equal(codes.cpu(), plain.data)
    assert torch.equal(scales.cpu(), plain.scales.view(torch.uint8))
    values = nv.NVFP4Tensor(codes, scales, scale_layout="linear").dequantize()
    assert torch.equal(values.double(), exact_values(codes, scales))
    batch_last = scales.permute(1, 2, 0)
    blocked = scattered(data, nv.to_blocked(batch_last))
    assert torch.equal(nv.from_blocked(blocked, *batch_last.shape), batch_last)
