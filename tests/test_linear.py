"""linear's results, on every kernel."""

import pytest
import torch
from support import NAN_SCALE, ONE_SCALE, assert_accurate, padded_scales, shifted

import nvfp4_gemv as nv
from nvfp4_gemv.testing.reference import (
    exact_experts,
    exact_linear,
    exact_values,
    random_values,
    random_weight,
)

DTYPES = [torch.bfloat16, torch.float16]


def problem(backend, tokens, n, k, dtype=torch.bfloat16):
    x = random_values((tokens, k), dtype, backend.device)
    weight = random_weight((n, k), backend.device, per_row=True)
    return x, weight, random_values((n,), dtype, backend.device, seed=1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_token_count(linear_backend, dtype):
    for tokens in (*range(1, 19), 31, 33, 64, 65, 97, 128, 129, 161, 193, 256, 257, 600):
        if linear_backend.takes(1088, tokens):
            arguments = problem(linear_backend, tokens, 200, 1088, dtype)
            result = linear_backend(*arguments)
            assert (result.shape, result.dtype) == ((tokens, 200), dtype)
            assert_accurate(result, exact_linear(*arguments))


@pytest.mark.parametrize("n", [1, 7, 160, 352])
def test_sizes_that_fit_no_tile(linear_backend, n):
    for k in (16, 80, 176, 96, 2080, 3696, 64, 320, 2112, 2880, 4096, 11008):
        for tokens in (1, 13, 40):
            if linear_backend.takes(k, tokens, n):
                arguments = problem(linear_backend, tokens, n, k)
                assert_accurate(linear_backend(*arguments), exact_linear(*arguments))


@pytest.mark.parametrize("n", [1100, 2500, 8000, 9001])
def test_each_way_to_share_out_few_tokens(linear_backend, n):
    for k in (1024, 1216, 6400) if linear_backend.device == "cuda" else (1216,):
        for tokens in (1, 2, 5, 9, 16):
            arguments = problem(linear_backend, tokens, n, k)
            assert_accurate(linear_backend(*arguments), exact_linear(*arguments))


@pytest.mark.parametrize("leading", [(), (2, 3), (1, 2, 1, 2), (0,), (2, 0)])
def test_any_leading_shape(linear_backend, leading):
    _, weight, bias = problem(linear_backend, 1, 24, 128)
    x = random_values((*leading, 128), torch.float16, linear_backend.device)
    result = linear_backend(x, weight, bias)
    assert result.shape == (*leading, 24)
    assert_accurate(result, exact_linear(x, weight, bias))


@pytest.mark.parametrize("dtype", DTYPES)
def test_gated(linear_backend, dtype):
    for tokens, n, k in (
        (1, 2, 16),
        (1, 9002, 256),
        (7, 202, 8192),
        (16, 350, 64),
        (97, 258, 4096),
    ):
        if linear_backend.takes(k, tokens):
            arguments = problem(linear_backend, tokens, n, k, dtype)
            result = linear_backend(*arguments, gated=True)
            assert result.shape == (tokens, n // 2)
            assert_accurate(result, exact_linear(*arguments).gated())
    with pytest.raises(ValueError, match="N = 7; expected an even number"):
        linear_backend(*problem(linear_backend, 1, 7, 64), gated=True)


def test_gated_has_a_gradient(device):
    weight = random_weight((24, 64), device, per_row=True)
    x = random_values((3, 64), torch.float16, device).requires_grad_()
    nv.linear(x, weight, gated=True).sum().backward()
    wide = x.detach().double().requires_grad_()
    product = wide @ weight.dequantize(torch.float64).T
    (torch.nn.functional.silu(product[:, 0::2]) * product[:, 1::2]).sum().backward()
    assert (x.grad - wide.grad).norm() < 0.005 * wide.grad.norm()


def test_an_empty_weight(linear_backend):
    assert linear_backend(*problem(linear_backend, 3, 0, 64)).shape == (3, 0)
    x, weight, bias = problem(linear_backend, 3, 5, 0)
    assert torch.equal(linear_backend(x, weight, bias), bias.expand(3, 5))


@pytest.mark.parametrize("scale_shape", [None, (), (1,), (1, 1), (50, 1)])
def test_each_form_of_global_scale_and_bias(linear_backend, scale_shape):
    x, weight, bias = problem(linear_backend, 5, 50, 256)
    scale = None if scale_shape is None else torch.rand(scale_shape, device=x.device) / 1000
    weight = nv.NVFP4Tensor(weight.data.view(torch.float4_e2m1fn_x2), weight.scales, scale)
    for own in (None, bias.float(), bias.half(), bias.repeat_interleave(2)[::2]):
        assert_accurate(linear_backend(x, weight, own), exact_linear(x, weight, own))


def test_fused_parts_keep_their_global_scales(linear_backend):
    x, weight, _ = problem(linear_backend, 4, 96, 256)
    scales = torch.tensor([1e-3, 2e-3], device=x.device)
    fused = nv.NVFP4Tensor(weight.data, weight.scales, scales.repeat_interleave(48)[:, None])
    parts = map(nv.NVFP4Tensor, weight.data.chunk(2), weight.scales.chunk(2), scales)
    separate = torch.cat([linear_backend(x, part) for part in parts], dim=1)
    assert torch.equal(linear_backend(x, fused), separate)


def test_sums_do_not_overflow_before_the_global_scale(linear_backend):
    sixes = torch.full((3, 2048), 0x77, dtype=torch.uint8, device=linear_backend.device)
    weight = nv.NVFP4Tensor(sixes, torch.full_like(sixes[:, :256], 0x7E), 1e-4)
    assert linear_backend(sixes.new_ones(4096).half(), weight).tolist() == [1101.0] * 3


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_code_and_scale_decodes_exactly(linear_backend, dtype):
    device = linear_backend.device
    scales = (torch.arange(127, device=device)[:, None] + 5 * torch.arange(8, device=device)) % 127
    scales = scales.byte().repeat_interleave(16, 0)
    codes = (torch.arange(16, device=device)[:, None] + torch.arange(128, device=device)) % 16
    packed = (codes[:, 0::2] | codes[:, 1::2] << 4).byte().repeat(127, 1)
    weight = nv.NVFP4Tensor(packed, scales)
    one_hot = torch.eye(128, dtype=dtype, device=device)
    for tokens in (1, 8, 16, 128):
        if linear_backend.takes(128, tokens):
            result = torch.cat([linear_backend(x, weight) for x in one_hot.split(tokens)])
            assert torch.equal(result.double(), exact_values(packed, scales).T)


def identity(size, device):
    weight = nv.quantize(torch.eye(size, device=device) * 6, 1.0)
    return nv.NVFP4Tensor(weight.data & 0x22, weight.scales, scale_layout="linear")  # 6 becomes 1


@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.parametrize(
    ("dtype", "value"),
    [(torch.float16, 1 + 2**-10), (torch.bfloat16, 2.0**120), (torch.bfloat16, 2.0**-120)],
)
def test_activations_keep_their_precision_and_range(linear_backend, dtype, value, tokens):
    x = torch.full((tokens, 64), value, dtype=dtype, device=linear_backend.device)
    assert torch.equal(linear_backend(x, identity(64, x.device)), x)


@pytest.mark.parametrize(
    ("dtype", "least", "most"),
    [(torch.float16, -24, 14), (torch.bfloat16, -100, 10), (torch.bfloat16, 17, 127)],
)
def test_small_values_survive_beside_large_ones(linear_backend, dtype, least, most):
    """The ring scales a lone token by the largest of its neighbouring values."""
    powers = least + 41 * torch.arange(1024) % (most - least + 1)
    mantissas = 1 + torch.arange(1024) % 127 / 128
    x = (mantissas * 2.0**powers * (-1) ** torch.arange(1024)).to(linear_backend.device, dtype)
    assert torch.equal(linear_backend(x, identity(1024, x.device)), x)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_lone_token_keeps_its_nans_and_infinities(linear_backend, dtype):
    x, weight, _ = problem(linear_backend, 1, 40, 1056, dtype)
    weight.scales[7, 19] = NAN_SCALE
    assert linear_backend(x, weight).isnan().nonzero().tolist() == [[0, 7]]
    weight.scales.fill_(ONE_SCALE)
    signs = exact_values(weight.data, weight.scales)[:, 300].sign()
    for value in (torch.inf, torch.nan):
        x[0, 300] = value
        expected = (signs * value).to(dtype)
        torch.testing.assert_close(linear_backend(x, weight)[0], expected, equal_nan=True)


def test_a_nan_stays_in_its_row_and_its_token(linear_backend):
    x, weight, _ = problem(linear_backend, 9, 40, 320)
    weight.scales[7, 19] = NAN_SCALE
    x[2, 300] = torch.nan
    expected = torch.zeros(9, 40, dtype=torch.bool, device=x.device)
    expected[2] = expected[:, 7] = True
    assert torch.equal(linear_backend(x, weight).isnan(), expected)


def _in_wider_rows(tensor, extra):
    wide = tensor.new_empty(tensor.shape[0] + 1, tensor.shape[1] + extra)
    wide.view(torch.uint8).fill_(NAN_SCALE if tensor.dtype == torch.uint8 else 0xFF)
    return wide[:-1, :-extra].copy_(tensor)


VIEWS = {
    "aligned-slice": lambda t: _in_wider_rows(t, 32),
    "odd-slice": lambda t: _in_wider_rows(t, 3),
    "transposed": lambda t: t.T.contiguous().T,
    "off-by-1": lambda t: shifted(t, 1),
    "expanded": lambda t: t[:1].expand_as(t),
}


@pytest.mark.filterwarnings("ignore:K is not contiguous")
@pytest.mark.parametrize("view", VIEWS)
def test_views_give_the_bits_of_their_copies(linear_backend, view):
    x, weight, bias = problem(linear_backend, 11, 37, 576)

    def run(x, codes, scales):
        return linear_backend(x, nv.NVFP4Tensor(codes, scales, 1e-4), bias, static_weight=True)

    for index in range(3):
        tensors = [x, weight.data, weight.scales]
        tensors[index] = VIEWS[view](tensors[index])
        copies = [t.clone(memory_format=torch.contiguous_format) for t in tensors]
        if x.is_cuda:
            torch.cuda.synchronize()
        assert torch.equal(run(*tensors), run(*copies)), index


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_lone_token_at_an_odd_multiple_of_16(linear_backend, dtype):
    """Codes are aligned only to 8 bytes there, and scales not at all. Views have NaNs beside."""
    x, weight, bias = problem(linear_backend, 1, 202, 2320, dtype)
    expected = exact_linear(x, weight, bias)
    for blocked in blocked_forms(weight):
        assert_accurate(linear_backend(x, blocked, bias), expected)
    for offset in range(8):
        codes = shifted(_in_wider_rows(weight.data, 8 + offset % 2 * 8), offset // 4 * 8)
        scales = shifted(_in_wider_rows(weight.scales, 1 + offset // 2), offset)
        view = nv.NVFP4Tensor(codes, scales, weight.global_scale)
        assert_accurate(linear_backend(x, view, bias), expected)
    weight.scales[7, -1] = weight.scales[100, 0] = NAN_SCALE
    assert linear_backend(x, weight).isnan().nonzero().tolist() == [[0, 7], [0, 100]]


def test_beyond_the_grid_limit(linear_backend):
    for tokens, n in ((2, 151936), (70000, 8)):
        if linear_backend.takes(64, tokens):
            arguments = problem(linear_backend, tokens, n, 64)
            assert_accurate(linear_backend(*arguments), exact_linear(*arguments))


@pytest.mark.parametrize("dtype", DTYPES)
def test_gradients_reach_x_and_the_bias(device, dtype, monkeypatch):
    monkeypatch.setattr("nvfp4_gemv.backends.portable.transposed.SLICE_VALUES", 48 * 32)
    weight = random_weight((48, 80), device, per_row=True)
    x, bias = (random_values(s, dtype, device).requires_grad_() for s in ((2, 3, 80), (48,)))
    grad = random_values((2, 3, 48), dtype, device, seed=1)
    actual = torch.autograd.grad(nv.linear(x, weight, bias), (x, bias), grad)
    expected = (grad.float() @ weight.dequantize(), grad.float().sum((0, 1)))
    for got, wanted in zip(actual, expected, strict=True):
        assert got.dtype == dtype
        assert (got - wanted).norm() < torch.finfo(dtype).eps * wanted.norm()


def test_autocast_and_matmul_settings(device):
    weight = random_weight((24, 64), device)
    x = random_values((3, 64), torch.float32, device)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, dtype=torch.float16):
            result = nv.linear(x, weight)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert result.dtype == torch.float16
    assert_accurate(result, exact_linear(x.half(), weight))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(2, 64)}, TypeError, "x must be .*bfloat16, got torch.float32"),
        ({"x": [1.0]}, TypeError, "x must be a torch.Tensor"),
        ({"x": torch.zeros(2, 232).half()}, ValueError, "x has K = 232; expected 64"),
        ({"x": torch.zeros(()).half()}, ValueError, r"x has shape \[\]"),
        ({"x": torch.zeros(2, 64, device="meta").half()}, ValueError, "x is on meta; expected cpu"),
        ({"weight": torch.zeros(8, 64)}, TypeError, "weight must be an NVFP4Tensor, got Tensor"),
        ({"weight": random_weight((2, 8, 64), "cpu")}, ValueError, "weight has 3 dimensions"),
        ({"bias": torch.zeros(9)}, ValueError, r"bias has shape \[9\]; expected \[8\]"),
        ({"bias": torch.zeros(8).long()}, TypeError, "bias must be"),
        ({"bias": 1.0}, TypeError, "bias must be a torch.Tensor"),
        ({"bias": torch.zeros(8, device="meta")}, ValueError, "bias is on meta"),
        ({"kernel": "wgmma"}, ValueError, "kernel is 'wgmma'.* on the CPU"),
    ],
)
def test_bad_arguments(change, error, message):
    good = {"x": torch.zeros(2, 64).half(), "weight": random_weight((8, 64), "cpu")}
    with pytest.raises(error, match=message):
        nv.linear(**good | change)


def blocked_forms(weight):
    """Flat, and vLLM's, with NaNs for padding."""
    batches = weight.scales.reshape(-1, *weight.scales.shape[-2:])
    flat = padded_scales(batches.permute(1, 2, 0), NAN_SCALE)
    matrices = flat.view(*weight.shape[:-2], -(-weight.shape[-2] // 128) * 128, -1)
    for scales in (flat, matrices, shifted(matrices, 1), matrices.mT.contiguous().mT):
        yield nv.NVFP4Tensor(weight.data, scales, weight.global_scale, scale_layout="blocked")


def test_blocked_scales(linear_backend):
    # At 128 by 256 both layouts have one shape.
    for tokens, n, k in ((3, 128, 256), (13, 202, 1088), (70, 300, 176), (150, 258, 2112)):
        if linear_backend.takes(k, tokens):
            x, weight, bias = problem(linear_backend, tokens, n, k)
            for blocked in blocked_forms(weight):
                assert_accurate(linear_backend(x, blocked, bias), exact_linear(x, weight, bias))


def test_blocked_scales_for_experts(experts_backend):
    device = experts_backend.device
    x, weight = (
        random_values((30, 320), torch.float16, device),
        random_weight((3, 130, 320), device),
    )
    offsets = torch.tensor([2, 2, 30], dtype=torch.int32, device=device)
    for blocked in blocked_forms(weight):
        assert_accurate(experts_backend(x, blocked, offsets), exact_experts(x, weight, offsets))


@pytest.mark.parametrize("leading", [(), (10,), (2, 5)])
def test_blocked_scales_with_nvfp4_activations(gemm_backend, leading):
    x, weight = (random_weight((*s, 192), gemm_backend.device, len(s)) for s in (leading, (50,)))
    expected = exact_linear(exact_values(x.data, x.scales) * x.global_scale.double(), weight)
    for blocked in blocked_forms(weight):
        result = nv.linear(x.to_layout("blocked"), blocked, kernel=gemm_backend.kernel)
        assert_accurate(result, expected)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # torch's own, as it loads the compiler
def test_blocked_scales_compile_and_have_a_gradient(device):
    weight = random_weight((128, 64), device)
    x = random_values((3, 64), torch.float16, device).requires_grad_()
    wanted = torch.autograd.grad(nv.linear(x, weight).sum(), x)[0]
    for linear in (nv.linear, torch.compile(nv.linear, fullgraph=True, backend="aot_eager")):
        result = linear(x, list(blocked_forms(weight))[1])
        assert_accurate(result.detach(), exact_linear(x, weight))
        assert torch.equal(torch.autograd.grad(result.sum(), x)[0], wanted)
