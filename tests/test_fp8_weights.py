"""Products with a weight that is stored in FP8."""

import pytest
import torch
from support import (
    assert_accurate,
    assert_same_bits_over_runs,
    capture,
    copy_late,
    launched_kernels,
    shifted,
)

from nvfp4_gemv._native import INSTRUCTION_SETS
from nvfp4_gemv.backends import fp8_weights
from nvfp4_gemv.backends.portable import slices
from nvfp4_gemv.bench.cpu import threads
from nvfp4_gemv.core import repeat
from nvfp4_gemv.core.formats import HALF_DTYPES
from nvfp4_gemv.ops.fp8_linear import FP8_SCALE_DTYPES, dequantize_fp8, fp8_linear
from nvfp4_gemv.testing.configs import dirty_memory
from nvfp4_gemv.testing.fp8_weights import exact_dense, exact_fp8_values, random_fp8_weight
from nvfp4_gemv.testing.reference import random_values

WHOLE = 1 << 40
BLOCKS = [(WHOLE, WHOLE), (1, WHOLE), (7, WHOLE), (128, 128), (1, 128), (1, 32), (48, 96)]
MANY = fp8_weights.KERNEL_TOKENS + 1
each_dtype = pytest.mark.parametrize("dtype", HALF_DTYPES, ids=str)
each_block = pytest.mark.parametrize("block", BLOCKS, ids=str)
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
each_path = pytest.mark.parametrize("device", [*INSTRUCTION_SETS, "torch", CUDA], indirect=True)
each_set = pytest.mark.parametrize("device", INSTRUCTION_SETS, indirect=True)


@pytest.fixture(params=["cpu", CUDA])
def device(request, monkeypatch):
    """It also takes an instruction set of the CPU, or "torch" for a build with no CPU library."""
    if request.param in INSTRUCTION_SETS:
        monkeypatch.setattr(fp8_weights, "_INSTRUCTION_SET", INSTRUCTION_SETS.index(request.param))
    elif request.param == "torch":
        monkeypatch.setattr(fp8_weights, "INSTRUCTION_SETS", ())
    return "cuda" if request.param == "cuda" else "cpu"


def check(x, weight, bias=None):
    """Only the slices for cuBLAS may round the weight, and only under several scales a row."""
    result, values = fp8_linear(x, *weight, bias), exact_fp8_values(*weight)
    assert (result.shape, result.dtype) == ((*x.shape[:-1], len(values)), x.dtype)
    error = exact_dense(x, values, bias).error(result)
    if x.is_cuda and x.shape[:-1].numel() >= MANY and weight[1].shape[1] > 1:
        error = min(error, exact_dense(x, values.float().to(x.dtype), bias).error(result))
    assert error <= 1


def layer(tokens, n, k, block, device, dtype=torch.bfloat16, scale_dtype=torch.float32):
    weight = random_fp8_weight(n, k, block, device, scale_dtype)
    return random_values((tokens, k), dtype, device), weight


@pytest.fixture
def no_wgmma(monkeypatch):
    """Hopper then takes the other GPUs' way."""
    monkeypatch.setattr("nvfp4_gemv.ops.fp8_linear._plan", lambda *_: None)
    with repeat.paused("testing"):
        yield


@pytest.fixture
def small_scratch(monkeypatch):
    monkeypatch.setattr(slices, "SCRATCH_BYTES", 1)
    monkeypatch.setattr(fp8_weights, "CHUNK_VALUES", 50_000)


@each_dtype
@each_block
@pytest.mark.parametrize("scale_dtype", FP8_SCALE_DTYPES, ids=str)
@each_path
def test_matches_float64(device, dtype, block, scale_dtype):
    for k in (384, 416):
        x, weight = layer(MANY, 133, k, block, device, dtype, scale_dtype)
        for tokens in (1, 8, 9, 16, 17, MANY - 1, MANY):
            check(x[:tokens], weight)


@pytest.mark.parametrize(
    ("n", "k"),
    [(1, 1), (5, 100), (40, 48), (1, 32), (31, 4224), (4500, 1152), (20001, 128), (20001, 160)],
)
@pytest.mark.parametrize("block", [(1, WHOLE), (128, 128), (3, 5)], ids=str)
@each_path
def test_takes_any_size(device, n, k, block):
    x, weight = layer(MANY, n, k, block, device)
    for tokens in (3, 16, MANY):
        check(x[:tokens], weight, random_values((n,), torch.float32, device))


@each_block
@pytest.mark.usefixtures("small_scratch", "no_wgmma")
@each_path
def test_slices_join_up(device, block):
    x, weight = layer(300, 555, 288, block, device, torch.float16)
    check(x, weight)
    check(x, weight, random_values((555,), torch.bfloat16, device))


@pytest.mark.parametrize("tokens", [4, 2 * MANY])
@each_path
def test_takes_any_view(device, tokens):
    x, (codes, scales, block) = layer(tokens, 40, 256, (1, 128), device)
    bias = random_values((40, 2), torch.float16, device)[:, 1]
    for view in (shifted(x, 1), x.T.contiguous().T, x[::2], x[0], x.view(2, -1, 256)):
        check(view, (codes, scales, block), bias)
    for view in (shifted(codes, 1), codes.T.contiguous().T):
        check(x, (view, scales, block))
    for view in (shifted(scales, 1), scales.T.contiguous().T):
        check(x, (codes, view, block))


@pytest.mark.parametrize(("tokens", "n", "k"), [(0, 8, 32), (2, 0, 32), (2, 8, 0)])
def test_empty_inputs(device, tokens, n, k):
    x, weight = layer(tokens, n, k, (128, 128), device)
    check(x, weight)
    check(x, weight, random_values((n,), torch.float32, device))
    assert dequantize_fp8(*weight, x.dtype).shape == (n, k)
    fp8_linear(x.requires_grad_(), *weight).sum().backward()
    assert x.grad.shape == x.shape and not x.grad.any()


@each_set
@each_dtype
@pytest.mark.parametrize("block", [(1, WHOLE), (5, 32), (48, 96), (128, 128), (1, 2048)], ids=str)
def test_the_cpu_library_takes_long_rows_at_any_address(monkeypatch, device, dtype, block):
    monkeypatch.delattr(fp8_weights, "_widened")
    x, (codes, scales, _) = layer(35, 101, 4192, block, device, dtype)
    weight = shifted(codes, 1), scales, block
    for tokens in (1, 2, 7, 35):
        check(x[:tokens], weight)
    assert_same(dequantize_fp8(*weight, dtype), exact_fp8_values(*weight).float().to(dtype))


@each_set
@pytest.mark.parametrize("tokens", [2, 40])
@pytest.mark.parametrize("power", [-128, -95, 95, 124])
def test_tokens_at_both_ends_of_bfloat16(device, tokens, power):
    x, (codes, scales, block) = layer(tokens, 8, 64, (1, 32), device)
    check(
        (x.double().sign() * 2.0**power).bfloat16(), (codes, scales * 2.0 ** (-power // 2), block)
    )


@each_set
@pytest.mark.parametrize("tokens", [2, 40])
def test_a_huge_value_changes_no_other_token(device, tokens):
    x, weight = layer(tokens, 100, 512, (1, 32), device)
    bias = -(exact_fp8_values(*weight) @ x[0].double()).float()  # leaves the sums' errors
    usual = fp8_linear(x, *weight, bias)
    x[-1, 0] = 2.0**100
    assert torch.equal(fp8_linear(x, *weight, bias)[:-1], usual[:-1])
    check(x, weight)


@each_set
def test_the_bits_do_not_depend_on_the_threads(device):
    x, weight = layer(259, 500, 544, (128, 128), device)
    results = []
    for count in (1, 2, 5):
        with threads(count):
            results.append(fp8_linear(x, *weight))
    assert all(torch.equal(result, results[0]) for result in results)


def assert_same(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@each_dtype
@pytest.mark.parametrize("k", [32, 128])
@each_path
def test_every_code_is_exact(device, dtype, k):
    codes = torch.diag(torch.ones(k, dtype=torch.uint8)).repeat(256 // k, 1)
    codes = (codes * torch.arange(256).byte()[:, None]).view(torch.float8_e4m3fn).to(device)
    weight = codes, torch.ones(1, 1, device=device), (256, k)
    values = exact_fp8_values(*weight)
    assert values.isnan().sum() == 2
    assert_same(dequantize_fp8(*weight, dtype).double(), values)
    for tokens in (1, MANY):
        x = torch.ones(tokens, k, dtype=dtype, device=device)
        assert_same(fp8_linear(x, *weight)[0].double(), values.sum(1))


@each_path
def test_every_e8m0_scale_is_exact(device):
    scales = torch.arange(256, device=device).byte().view(torch.float8_e8m0fnu)[:, None]
    weight = torch.ones(256, 32, device=device).to(torch.float8_e4m3fn), scales, (1, 32)
    expected = torch.tensor([2.0**x for x in range(-127, 128)] + [torch.nan]).bfloat16()
    x = torch.eye(1, 32, dtype=torch.bfloat16, device=device)
    for tokens in (1, MANY) if device == "cpu" else (1,):
        assert_same(fp8_linear(x.repeat(tokens, 1), *weight)[0].cpu(), expected)
    assert_same(dequantize_fp8(*weight, x.dtype)[:, 0].cpu(), expected)


@each_block
@pytest.mark.parametrize("scale_dtype", FP8_SCALE_DTYPES, ids=str)
@pytest.mark.usefixtures("small_scratch")
@each_path
def test_dequantize_rounds_the_float32_product(device, block, scale_dtype):
    for k in (416, 100):
        weight = random_fp8_weight(133, k, block, device, scale_dtype)
        for dtype in (torch.float32, *HALF_DTYPES):
            assert_same(dequantize_fp8(*weight, dtype), exact_fp8_values(*weight).float().to(dtype))


@each_dtype
@each_block
@pytest.mark.usefixtures("small_scratch")
def test_gradients(device, dtype, block):
    x, weight = layer(6, 133, 608, block, device, dtype)
    x = x.view(2, 3, -1).requires_grad_()
    bias = random_values((133,), torch.float32, device).requires_grad_()
    grad = random_values((2, 3, 133), dtype, device, 1)
    fp8_linear(x, *weight, bias).backward(grad)
    assert_accurate(x.grad, exact_dense(grad, exact_fp8_values(*weight).float().to(dtype).T))
    torch.testing.assert_close(bias.grad, grad.float().sum((0, 1)))


class Layer(torch.nn.Module):
    def __init__(self, codes, scales, block):
        super().__init__()
        self.codes, self.scales = torch.nn.Buffer(codes), torch.nn.Buffer(scales)
        self.block = block

    def forward(self, x):
        return fp8_linear(x, self.codes, self.scales, self.block)


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float8_e8m0fnu], ids=str)
def test_compiles_and_exports(device, scale_dtype):
    torch.compiler.reset()
    x, weight = layer(MANY, 40, 256, (1, 32), device, scale_dtype=scale_dtype)
    eager = Layer(*weight)
    compiled = torch.compile(eager, fullgraph=True, dynamic=True)
    shapes = ({0: torch.export.Dim("tokens")},)
    exported = torch.export.export(eager, (x,), dynamic_shapes=shapes).module()
    for tokens in (x[:3].clone().requires_grad_(), x.requires_grad_()):
        results = [run(tokens) for run in (eager, compiled, exported)]
        grads = [torch.autograd.grad(y, tokens, y.detach())[0] for y in results]
        assert all(torch.equal(same[0], y) for same in (results, grads) for y in same[1:])


@pytest.mark.parametrize("k", [100, 256])
def test_follows_autocast(device, k):
    x, weight = layer(MANY, 40, k, (1, k), device, torch.float32)
    with torch.autocast(device, torch.bfloat16):
        result = fp8_linear(x, *weight)
    assert_same(result, fp8_linear(x.bfloat16(), *weight))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("x", torch.ones(2, 64), "x must be torch.float16 or"),
        ("x", torch.ones(2, 32).half(), "x has K = 32; expected 64"),
        ("codes", None, "codes must be a torch.Tensor"),
        ("codes", torch.ones(8, 64).to(torch.float8_e5m2), "codes must be torch.float8_e4m3fn"),
        ("codes", torch.ones(64).to(torch.float8_e4m3fn), r"expected \[N, K\]"),
        ("scales", torch.ones(8, 2).double(), "scales must be"),
        ("scales", torch.ones(2, 8), r"scales has shape \[2, 8\]; expected \[8, 2\]"),
        ("scales", torch.ones(8, 2, device="meta"), "scales is on meta"),
        ("block", (0, 32), "expected positive numbers"),
        ("bias", torch.ones(7), r"bias has shape \[7\]; expected \[8\]"),
    ],
)
def test_bad_input_is_named(name, value, message):
    x, (codes, scales, block) = layer(2, 8, 64, (1, 32), "cpu")
    arguments = {"x": x, "codes": codes, "scales": scales, "block": block, name: value}
    with pytest.raises((TypeError, ValueError), match=message):
        fp8_linear(**arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("setting", "value", "k"), [("allow_fp16_accumulation", True, 4096), ("allow_tf32", True, 4100)]
)
def test_torchs_settings_cost_no_accuracy(monkeypatch, setting, value, k):
    monkeypatch.setattr(torch.backends.cuda.matmul, setting, value)
    check(*layer(MANY, 256, k, (1, k), "cuda", torch.float16))


@pytest.mark.gpu
@each_dtype
@pytest.mark.usefixtures("no_wgmma")
def test_a_tensors_scale_goes_through_cublas(dtype):
    """So long a K invites split-K. torch must find its handle as it left it."""
    x, (codes, scale, block) = layer(MANY, 64, 32768, (WHOLE, WHOLE), "cuda", dtype)
    weight, before = (codes, shifted(scale, 1), block), x @ x.T
    assert not any("finish" in name for name in launched_kernels(lambda: fp8_linear(x, *weight)))
    with dirty_memory():
        check(x, weight)
    check(x[:1].expand_as(x), weight)
    assert_same(x @ x.T, before)
    assert_same_bits_over_runs(lambda: fp8_linear(x, *weight), 100)


@pytest.mark.gpu
@pytest.mark.parametrize("block", [(WHOLE, WHOLE), (1, WHOLE), (128, 128), (1, 32)], ids=str)
def test_few_tokens_take_one_launch(block):
    x, (codes, scales, _) = layer(16, 256, 512, block, "cuda", scale_dtype=torch.float8_e8m0fnu)
    codes = torch.nn.Parameter(codes, requires_grad=False)
    (name,) = launched_kernels(lambda: fp8_linear(x, codes, scales, block, x[0, :256]))
    assert "fp8_linear_kernel" in name


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "k"), [(1, 4096), (16, 4128), (MANY, 512), (2, 100)])
def test_same_bits_over_1000_runs_of_a_graph(tokens, k):
    x, weight = layer(tokens, 1000, k, (1, k), "cuda")
    assert_same_bits_over_runs(lambda: fp8_linear(x, *weight))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, MANY])
@pytest.mark.parametrize("late", range(3))
def test_waits_for_the_kernel_ahead(tokens, late):
    x, (codes, scales, block) = layer(tokens, 64, 256, (1, 128), "cuda")
    inputs = [x, codes, scales]
    expected, source = fp8_linear(*inputs, block), inputs[late].clone()
    copy_late(inputs[late], source)  # compiles it

    def run():
        inputs[late].view(torch.uint8).zero_()
        copy_late(inputs[late], source)
        return fp8_linear(*inputs, block)

    graph, result = capture(run)
    graph.replay()
    assert_same(result, expected)


@pytest.mark.gpu
@pytest.mark.usefixtures("no_wgmma")
def test_scratch_is_bounded():
    x, weight = layer(4096, 32768, 4096, (1, 4096), "cuda")
    fp8_linear(x[:MANY], *weight)  # cuBLAS keeps a workspace
    torch.cuda.reset_peak_memory_stats()
    out = fp8_linear(x, *weight)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 130 << 20
    assert_accurate(out[-2:], exact_dense(x[-2:], exact_fp8_values(*weight)))
