"""The gradients of `linear`, `grouped_linear` and `moe`, against float64 autograd."""

import functools
import math

import pytest
import torch
from hypothesis import strategies as st
from support import assert_accurate, blocked_with_nans, capture, copy_late, launched_kernels
from test_moe import mixture
from test_properties import for_examples, scattered, seeds, sizes

import nvfp4_gemv as nv
from nvfp4_gemv.core.formats import FLOAT_DTYPES, HALF_DTYPES
from nvfp4_gemv.ops import experts_gradient
from nvfp4_gemv.testing.gradient_reference import (
    exact_input_gradient,
    exact_transposed,
    exact_weights,
)
from nvfp4_gemv.testing.reference import Expected, random_values, random_weight

pytestmark = pytest.mark.filterwarnings("ignore:K is not contiguous")
FUNCTIONS = [
    {"activation": "silu"},
    {"activation": "gelu_tanh"},
    {"activation": "relu2"},
    {"activation": "silu", "clamp": 0.6},
    {"activation": "gelu_tanh", "clamp": 0.6},
    {"activation": nv.SwiGLU(0.7, 0.9, alpha=1.702, offset=1.0)},
    {"activation": nv.SwiGLU(0.4, 0.8, mode="after")},
    {"activation": nv.SwiGLU(0.7, 2.0, mode="tanh", alpha=1.5, offset=-0.5)},
    {"activation": nv.SwiGLU(0.7, mode="tanh")},
    {"activation": nv.SwiGLU(None, 0.5, mode="tanh")},
]


def gradients(layer, inputs, grad):
    """Those of the inputs that are not None."""
    leaves = [None if x is None else x.detach().requires_grad_() for x in inputs]
    return torch.autograd.grad(layer(*leaves), [x for x in leaves if x is not None], grad)


def exact_hidden(x, weight, bias, experts, dtype, nudge, activation=None, clamp=math.inf):
    """Each row through its expert, or zeros. Sums round to `dtype`, which decides what is clamped.

    Before that they move by `nudge` times the error that float32 may give them.
    """
    result = 0
    for expert, values in enumerate(exact_weights(weight)):
        sums = x @ values.T + (0 if bias is None else bias[expert])
        if activation:
            error = 2.0**-18 * (x.abs() @ values.abs().T + sums.abs())
            sums = sums + ((sums + nudge * error).to(dtype) - sums).detach()
        hidden = Expected(sums, sums).activated(activation, clamp).values
        result = result + hidden * (experts == expert)[:, None]
    return result


def assert_match(results, exact_layer, inputs, grad):
    """Within three units of rounding of the largest; the inputs' sizes put that near 1 or above."""
    wide = [None if x is None else x.double() for x in inputs]
    lower, upper = (
        gradients(functools.partial(exact_layer, nudge), wide, grad.double()) for nudge in (-1, 1)
    )
    given = [x for x in inputs if x is not None]
    for result, x, low, high in zip(results, given, lower, upper, strict=True):
        assert (result.shape, result.dtype) == (x.shape, x.dtype)
        eps = max(torch.finfo(grad.dtype).eps, torch.finfo(x.dtype).eps)
        largest = max([1, *low.abs().flatten().topk(min(1, x.numel())).values.tolist()])
        assert bool(((result - low).abs() <= 3 * eps * largest + (high - low).abs()).all())


def picker(data):
    return lambda *choices: data.draw(st.sampled_from(choices))


def in_any_form(data, weight):
    if data.draw(st.booleans(), label="blocked"):
        return blocked_with_nans(weight)
    parts = (scattered(data, part) for part in (weight.data, weight.scales, weight.global_scale))
    return nv.NVFP4Tensor(*parts, scale_layout="linear")


def draw_experts(data, device, n, k):
    """A weight, offsets that leave two rows over, and the number of rows."""
    counts = data.draw(st.lists(st.integers(0, 3) | sizes(140), min_size=1, max_size=4))
    weight = random_weight((len(counts), n, k), device, data.draw(seeds), per_row=True)
    scale = weight.global_scale
    if n:
        scale = picker(data)(scale, scale, scale[0], scale[:, :1], scale[0, 0, 0])
    offsets = torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32)
    weight = nv.NVFP4Tensor(weight.data, weight.scales, scale, scale_layout="linear")
    return weight, offsets, sum(counts) + 2


def input_gradient(grad, weight, offsets):
    x = grad.new_zeros((len(grad), weight.shape[2]))
    return gradients(lambda x: nv.grouped_linear(x, weight, offsets), [x], grad)[0]


@for_examples
def test_the_transposed_product(device, data):
    n, k = data.draw(sizes(300), label="N"), 16 * data.draw(sizes(50), label="K / 16")
    weight, offsets, tokens = draw_experts(data, device, n, k)
    grad = random_values((tokens, n), picker(data)(*HALF_DTYPES), device)
    expected = exact_input_gradient(grad, weight, offsets)
    grad[-2:] = torch.nan
    arguments = scattered(data, grad), in_any_form(data, weight), scattered(data, offsets)
    assert_accurate(input_gradient(*arguments), expected)


@for_examples
def test_a_dense_layers_input(device, data):
    pick = picker(data)
    n, k = pick(1, 8, 8) * data.draw(sizes(100)), pick(16, 64, 64) * data.draw(sizes(12))
    weight = random_weight((n, k), device, data.draw(seeds), per_row=pick(False, True))
    grad = random_values((pick(1, 2), data.draw(sizes(200)), n), pick(*HALF_DTYPES), device)
    given, x = in_any_form(data, weight), grad.new_zeros((*grad.shape[:2], k))
    (result,) = gradients(lambda x: nv.linear(x, given), [x], scattered(data, grad))
    rows, info = grad.flatten(0, 1), torch.finfo(grad.dtype)
    values, magnitudes = exact_transposed(rows, weight)
    # Without wgmma, each weight is rounded to 16 bits.
    rounded = rows.double().abs() @ exact_weights(weight).abs().clamp(min=info.tiny)
    expected = Expected(values, magnitudes + 2.0**17 * info.eps * rounded)
    assert_accurate(result.flatten(0, 1), expected)


def test_a_dense_layer_has_a_second_derivative_and_takes_batches_of_gradients(device):
    weight = random_weight((16, 64), device)
    x = random_values((3, 64), torch.bfloat16, device).requires_grad_()
    y, values = nv.linear(x, weight), weight.dequantize(torch.bfloat16)
    grads = random_values((2, 3, 16), torch.bfloat16, device).requires_grad_()
    (batch,) = torch.autograd.grad(y, x, grads, retain_graph=True, is_grads_batched=True)
    torch.testing.assert_close(batch, grads @ values)
    (first,) = torch.autograd.grad(y, x, grads[0], create_graph=True)
    (second,) = torch.autograd.grad(first, grads, x)
    torch.testing.assert_close(second[0], x @ values.T)


@pytest.mark.parametrize("dtype", HALF_DTYPES)
@pytest.mark.parametrize(("scale", "size"), [(1e-9, 1e4), (30.0, 1e-4), (None, 0.01), (0.0, 1.0)])
def test_global_scales_far_from_float16s_range(device, dtype, scale, size):
    weight = random_weight((2, 100, 64), device)
    if scale is not None:
        scale = scale * torch.logspace(-3, 0, 100, device=device)[:, None]
    weight = nv.NVFP4Tensor(weight.data, weight.scales, scale, scale_layout="linear")
    offsets = torch.tensor([3, 9], dtype=torch.int32, device=device)
    grad = (size * random_values((9, 100), torch.float32, device)).to(dtype)
    assert_accurate(
        input_gradient(grad, weight, offsets), exact_input_gradient(grad, weight, offsets)
    )


@for_examples
def test_grouped_linear(device, monkeypatch, data):
    pick = picker(data)
    function, dtype = pick({}, *FUNCTIONS), pick(*HALF_DTYPES)
    gated = function.get("activation") not in (None, "relu2")
    n, k = pick(0, 1, 37, 136), pick(0, 48, 320)
    weight, offsets, tokens = draw_experts(data, device, n << gated, k)
    bias_dtype = pick(None, *FLOAT_DTYPES)
    bias = bias_dtype and random_values(weight.shape[:2], bias_dtype, device, 2)
    x, grad = (random_values((tokens, size), dtype, device, size) for size in (k, n))
    experts = torch.searchsorted(offsets, torch.arange(tokens, device=device), right=True)
    stored = in_any_form(data, weight)
    monkeypatch.setattr(experts_gradient, "SCRATCH_BYTES", pick(1 << 30, 300_000))

    def layer(x, bias):
        return nv.grouped_linear(x, stored, offsets, bias, **function)

    def exact_layer(nudge, x, bias):
        return exact_hidden(x, weight, bias, experts, dtype, nudge, **function)

    assert_match(gradients(layer, [x, bias], grad), exact_layer, [x, bias], grad)


def test_offsets_that_fall_or_overshoot(device, monkeypatch):
    monkeypatch.setattr(experts_gradient, "SCRATCH_BYTES", 4000)
    weight = random_weight((5, 24, 64), device)
    x, bias, grad = (random_values(s, torch.float16, device) for s in ((9, 64), (5, 24), (9, 24)))

    def through(*ends):
        offsets = torch.tensor(ends, dtype=torch.int32, device=device)
        return gradients(lambda x, b: nv.grouped_linear(x, weight, offsets, b), [x, bias], grad)

    assert all(map(torch.equal, through(-(2**31), 5, 2, 2**31 - 1, 7), through(0, 5, 5, 9, 9)))


def moe_of(up, down, ids, **options):
    return lambda x, weights, *biases: nv.moe(x, up, down, ids, weights, biases=biases, **options)


def exact_moe_of(up, down, ids, dtype, **function):
    def layer(nudge, x, weights, up_bias, down_bias):
        rows, experts = x.repeat_interleave(ids.shape[1], 0), ids.flatten()
        rows = exact_hidden(rows, up, up_bias, experts, dtype, nudge, **function)
        rows = exact_hidden(rows, down, down_bias, experts, dtype, nudge)
        return (rows.view(*ids.shape, x.shape[1]) * weights[..., None]).sum(1)

    return layer


def trainable_mixture(device, *sizes, **options):
    """The frozen arguments, the others, and a gradient of the result."""
    x, up, down, ids, weights = mixture(device, *sizes, **options)
    biases = [random_values(w.shape[:2], x.dtype, device, 2) for w in (up, down)]
    return (up, down, ids), [x, weights, *biases], random_values(x.shape, x.dtype, device, 3)


@pytest.mark.parametrize("function", FUNCTIONS, ids=str)
def test_each_activation(device, function):
    options = {"dtype": torch.float16, "gated": function["activation"] != "relu2"}
    frozen, inputs, grad = trainable_mixture(device, 20, 2, 3, 64, 32, **options)
    results = gradients(moe_of(*frozen, **function), inputs, grad)
    assert_match(results, exact_moe_of(*frozen, grad.dtype, **function), inputs, grad)


@for_examples
def test_moe(device, monkeypatch, data):
    pick = picker(data)
    function, dtype, experts = pick(*FUNCTIONS), pick(*HALF_DTYPES), pick(3, 1, 9)
    tokens, top_k = pick(40, 7, 1, 0), pick(2, 1, 5)
    h, i = pick((48, 80), (544, 96), (128, 272), (64, 0))
    options = {"dtype": dtype, "gated": function["activation"] != "relu2"}
    (up, down, _), (x, _, *biases), grad = trainable_mixture(
        device, tokens, 1, experts, h, i, **options
    )
    down = random_weight(down.shape, device, 1, per_row=pick(False, True))
    ids = torch.randint(-1, experts + 1, (top_k, tokens), generator=torch.manual_seed(h)).T
    ids = ids.to(device, pick(torch.int32, torch.int64))
    weights = random_values(ids.shape, pick(dtype, torch.float32, torch.float64), device)
    inputs = [x, weights, *(pick(None, bias, bias.float()) for bias in biases)]
    layer = moe_of(in_any_form(data, up), in_any_form(data, down), ids, **function)
    monkeypatch.setattr(experts_gradient, "SCRATCH_BYTES", pick(1 << 30, 300_000))
    strays = weights.masked_fill((ids < 0) | (ids == experts), torch.nan)
    results = gradients(layer, [scattered(data, x), strays, *inputs[2:]], scattered(data, grad))
    assert_match(results, exact_moe_of(up, down, ids, dtype, **function), inputs, grad)


def test_any_one_input_gets_its_gradient(device):
    frozen, inputs, grad = trainable_mixture(device, 5, 2, 3, 64, 32)
    layer = moe_of(*frozen)
    for x, expected in zip(inputs, gradients(layer, inputs, torch.ones_like(grad)), strict=True):
        x.requires_grad_()
        layer(*inputs).sum().backward()
        assert torch.equal(x.requires_grad_(False).grad, expected)


def test_a_token_with_no_expert_spoils_nothing(device):
    frozen, inputs, grad = trainable_mixture(device, 5, 2, 3, 64, 32)
    frozen[2][-1] = -1
    clean = gradients(moe_of(*frozen), inputs, grad)
    inputs[0][-1] = inputs[1][-1] = grad[-1] = torch.nan
    assert all(map(torch.equal, gradients(moe_of(*frozen), inputs, grad), clean))
    assert not clean[0][-1].any() and not clean[1][-1].any()


@pytest.mark.parametrize("activations", ["nvfp4", "fp8"])
def test_gradients_ignore_rounding_and_autocast(device, activations):
    frozen, inputs, grad = trainable_mixture(device, 40, 2, 3, 256, 128)
    with torch.autocast(device, torch.bfloat16):
        results = gradients(moe_of(*frozen, activations=activations), inputs, grad)
    assert all(map(torch.equal, results, gradients(moe_of(*frozen), inputs, grad)))


def test_a_second_derivative_is_refused():
    frozen, inputs, grad = trainable_mixture("cpu", 5, 2, 3, 64, 32)
    x = inputs[0].requires_grad_()
    (first,) = torch.autograd.grad(moe_of(*frozen)(*inputs), x, grad, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        first.sum().backward()


def both_layers(up, down, ids):
    offsets = torch.arange(len(up.data), dtype=torch.int32, device=ids.device)

    def layer(x, weights, up_bias, down_bias):
        mixed = nv.moe(x, up, down, ids, weights, biases=(up_bias, down_bias), clamp=0.5)
        hidden = nv.grouped_linear(mixed, up, offsets, up_bias, gated=True)
        return nv.grouped_linear(hidden, down, offsets)

    return layer


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiles_whole(device):
    torch.compiler.reset()
    for tokens in (3, 40):  # the second makes the graph dynamic
        (up, down, ids), inputs, grad = trainable_mixture(device, tokens, 2, 4, 64, 32)
        layer = both_layers(up, down.to_layout("blocked"), ids)
        compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
        assert all(map(torch.equal, *(gradients(f, inputs, grad) for f in (compiled, layer))))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [3, 600])
def test_a_graph_follows_its_ids_with_the_same_bits(tokens):
    frozen, inputs, grad = trainable_mixture("cuda", tokens, 2, 8, 512, 64)
    step, ids = functools.partial(gradients, both_layers(*frozen), inputs, grad), frozen[2]
    step()  # cuBLAS cannot start inside a capture
    graph, results = capture(step)
    for _ in range(3):
        copy_late(ids, (ids * 3 + 2) % 9 - 1)
        eager = step()
        graph.replay()
        assert all(map(torch.equal, results, eager))


def test_the_backward_pass_ignores_autocast(device):
    x = random_values((6, 64), torch.float16, device).requires_grad_()
    offsets = torch.tensor([2, 6], dtype=torch.int32, device=device)
    total = nv.grouped_linear(x, random_weight((2, 32, 64), device), offsets, gated=True).sum()
    (plain,) = torch.autograd.grad(total, x, retain_graph=True)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert torch.equal(torch.autograd.grad(total, x)[0], plain)


@pytest.mark.gpu
def test_no_launch_is_for_one_expert():
    frozen, inputs, grad = trainable_mixture("cuda", 256, 4, 64, 512, 256)
    inputs[2:] = None, None
    step = functools.partial(gradients, moe_of(*frozen), inputs, grad)
    assert len(launched_kernels(step)) < 40
    assert_match(step(), exact_moe_of(*frozen, grad.dtype, activation="silu"), inputs, grad)


@pytest.mark.gpu
@pytest.mark.parametrize("function", FUNCTIONS, ids=str)
@pytest.mark.parametrize(("h", "i"), [(4096, 64), (256, 2048)])
def test_scratch_is_bounded(monkeypatch, function, h, i):
    monkeypatch.setattr(experts_gradient, "SCRATCH_BYTES", 1 << 27)
    gated = function["activation"] != "relu2"
    frozen, inputs, grad = trainable_mixture("cuda", 4000, 4, 4, h, i, gated=gated)
    result = moe_of(*frozen, **function)(*(x.requires_grad_() for x in inputs))
    torch.autograd.grad(result, inputs, grad, retain_graph=True)  # cuBLAS keeps a workspace
    torch.cuda.reset_peak_memory_stats()
    results = torch.autograd.grad(result, inputs, grad)
    assert results[0].any()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 1 << 27
