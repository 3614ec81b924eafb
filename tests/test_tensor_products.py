"""gemv, gemm and grouped_gemm of NVFP4Tensors."""

import dataclasses
import itertools

import pytest
import torch
from support import STOCK_CUTLASS, assert_accurate, capture

import nvfp4_gemv as nv
from nvfp4_gemv.testing.reference import Expected, exact_values, random_values, random_weight

LAYOUTS = list(itertools.product(["linear", "blocked"], repeat=2))


def operand(shape, device, scale_shape=(), seed=0):
    """Its global scales are far enough apart that no test passes with the wrong one."""
    scale = None
    if scale_shape is not None:
        scale = 2 ** (random_values(scale_shape, torch.float32, device, seed + 9).sin() * 2 - 9)
    return dataclasses.replace(random_weight(shape, device, seed), global_scale=scale)


def exact(a, b, alpha=1.0):
    left, right = (exact_values(x.data, x.scales) * x.scale_or_one().double() for x in (a, b))
    right = right.unsqueeze(-2) if right.dim() < left.dim() else right
    return Expected(alpha * left @ right.mT, abs(alpha) * left.abs() @ right.abs().mT)


@pytest.mark.parametrize(
    ("a_shape", "b_shape", "shape"),
    [
        ((256, 128), (128,), (256,)),
        ((130, 192), (1, 192), (130, 1)),
        ((3, 128, 64), (3, 64), (3, 128)),
        ((3, 5, 64), (3, 1, 64), (3, 5, 1)),
    ],
)
def test_gemv(gemv_backend, a_shape, b_shape, shape):
    a, b = operand(a_shape, gemv_backend.device), operand(b_shape, gemv_backend.device, (1,), 1)
    for left, right in LAYOUTS:
        result = gemv_backend(a.to_layout(left), b.to_layout(right))
        assert (result.shape, result.dtype) == (shape, torch.float16)
        assert_accurate(result, exact(a, b))


@pytest.mark.parametrize("batches", [(), (2,)])
def test_gemm(gemm_backend, batches):
    device = gemm_backend.device
    a, b = operand((*batches, 128, 128), device), operand((*batches, 9, 128), device, None, 1)
    for left, right in LAYOUTS:
        result = gemm_backend(a.to_layout(left), b.to_layout(right), out_dtype=torch.bfloat16)
        assert (result.shape, result.dtype) == ((*batches, 128, 9), torch.bfloat16)
        assert result.is_contiguous()
        assert_accurate(result, exact(a, b))


@pytest.mark.parametrize("scales", [(2.0**-112, 2.0**112), (2.0**112, 2.0**-112), (0.003, 0.007)])
def test_gemm_is_as_with_the_product_of_the_global_scales(gemm_backend, scales):
    a, b = (random_weight((rows, 256), gemm_backend.device, rows) for rows in (9, 128))
    a, b = (
        dataclasses.replace(x, global_scale=scale) for x, scale in zip((a, b), scales, strict=True)
    )
    options = {"scale_layout": "linear", "alpha": a.global_scale * b.global_scale}
    expected = gemm_backend(a.data, b.data, a.scales, b.scales, **options, out_dtype=torch.bfloat16)
    assert expected.isfinite().all()
    assert torch.equal(gemm_backend(a, b, out_dtype=torch.bfloat16), expected)


def test_alpha_comes_after_the_product_of_the_global_scales(device):
    a, b = (
        dataclasses.replace(random_weight((9, 64), device), global_scale=scale)
        for scale in (2.0**112, 2.0**-112)
    )
    options = {"alpha": 2.0**20, "out_dtype": torch.bfloat16}
    for result in (nv.gemm(a, b, **options), *nv.grouped_gemm([a], [b], **options)):
        assert_accurate(result, exact(a, b, 2.0**20))


@pytest.mark.parametrize(("m", "n"), [(5, 130), (130, 5), (1, 70), (140, 136)])
def test_a_global_scale_for_each_batch_or_row(gemm_backend, m, n):
    device = gemm_backend.device
    if not gemm_backend.takes(128, min(m, n), max(m, n), 3):
        pytest.skip("too many tokens for this kernel")
    for a_scale, b_scale in [
        ((3, 1, 1), None),
        ((), (3, 1, 1)),
        ((m, 1), (3, n, 1)),
        ((3, m, 1), (n, 1)),
    ]:
        a, b = operand((3, m, 128), device, a_scale), operand((3, n, 128), device, b_scale, 1)
        if gemm_backend.kernel in STOCK_CUTLASS:
            with pytest.raises(ValueError, match="expects single global scales"):
                gemm_backend(a, b)
            continue
        result = gemm_backend(a.to_layout("blocked"), b, alpha=2.0**-6)
        assert_accurate(result, exact(a, b, 2.0**-6))


@pytest.mark.parametrize(
    ("a_shape", "a_scale", "b_shape", "b_scale"),
    [
        ((70, 64), (70, 1), (64,), ()),
        ((3, 70, 64), (), (3, 64), (3, 1)),
        ((3, 3, 64), (3, 1), (3, 64), (3, 1)),
        ((3, 70, 64), (3, 1, 1), (3, 64), (1, 1)),
    ],
)
def test_gemv_with_a_global_scale_for_each_batch_or_row(device, a_shape, a_scale, b_shape, b_scale):
    a, b = operand(a_shape, device, a_scale), operand(b_shape, device, b_scale, 1)
    for layout in ("linear", "blocked"):
        result = nv.gemv(a.to_layout(layout), b.to_layout(layout))
        assert result.shape == a_shape[:-1]
        assert_accurate(result, exact(a, b))


@pytest.mark.parametrize("scale_shape", [(), (2, 40, 1)])
def test_alpha_beta_and_out(device, scale_shape):
    a, b = operand((2, 40, 64), device, scale_shape), operand((2, 7, 64), device, seed=1)
    before = a.global_scale.clone()
    for alpha in (-0.3, torch.full((1, 1, 1, 1), -0.3, device=device)):
        out = random_values((7, 2, 40), torch.bfloat16, device).permute(1, 2, 0)
        old, (values, magnitudes) = 0.5 * out.double(), exact(a, b, -0.3)
        assert nv.gemm(a, b, out=out, alpha=alpha, beta=0.5) is out
        assert_accurate(out, Expected(values + old, magnitudes + old.abs()))
    assert torch.equal(a.global_scale, before)


@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 64), (4, 0, 64), (4, 3, 0)])
def test_nothing_to_do(device, m, n, k, per_row):
    a, b = operand((m, k), device, (m, 1) if per_row else ()), operand((n, k), device)
    result = nv.gemm(a, b.to_layout("blocked"))
    assert result.shape == (m, n) and not result.any()
    assert (nv.gemm(a, b, out=result.fill_(3), beta=2) == 6).all()


def groups(device, last_scale=()):
    shapes = [((128, 64), (128, 64)), ((0, 64), (8, 64)), ((40, 128), (128,))]
    pairs = [
        (operand(x, device, (), i), operand(y, device, (), i + 4))
        for i, (x, y) in enumerate(shapes)
    ]
    pairs.append((operand((2, 128, 64), device, last_scale), operand((2, 16, 64), device, (), 8)))
    return [list(side) for side in zip(*pairs, strict=True)]


def check_groups(multiply, a, b):
    alphas = [0.5, 1.0, -2.0, 0.25]
    tensor = torch.tensor(alphas, device=a[0].device)
    mixed = [x.to_layout("linear" if i % 2 else "blocked") for i, x in enumerate(a)]
    for alpha in (alphas, tensor, [*tensor[:2], *alphas[2:]]):
        results = multiply(mixed, b, alpha=alpha)
        assert [x.shape for x in results] == [(128, 128), (0, 8), (40,), (2, 128, 16)]
        for result, *group in zip(results, a, b, alphas, strict=True):
            assert_accurate(result, exact(*group))
    out = [torch.full_like(x, torch.nan) for x in results]
    assert multiply(mixed, b, out=out, alpha=alphas)[3] is out[3]
    assert all(map(torch.equal, out, results))


def test_each_group_has_its_own_layout_and_scales(grouped_backend):
    check_groups(grouped_backend, *groups(grouped_backend.device))
    assert grouped_backend([], []) == []


def test_a_group_with_a_global_scale_for_each_row(device):
    check_groups(nv.grouped_gemm, *groups(device, (2, 128, 1)))


def every_product(a, b, out):
    vector = nv.NVFP4Tensor(b[3].data[:, 0], b[3].scales[:, 0], b[3].global_scale)
    return [
        nv.gemv(a[2], b[2]),
        nv.gemv(a[3], vector, alpha=0.5),
        nv.gemm(a[3].to_layout("blocked"), b[3], out=out),
        *nv.grouped_gemm(a, b, alpha=[1.0, 2.0, 3.0, b[0].global_scale]),
    ]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("scale_shape", [(), (2, 128, 1)])
def test_compiles_whole(device, scale_shape):
    torch.compiler.reset()
    a, b = groups(device, scale_shape)
    out = torch.zeros(2, 128, 16, dtype=torch.float16, device=device)
    expected = every_product(a, b, out.clone())
    results = torch.compile(every_product, fullgraph=True, backend="aot_eager")(a, b, out)
    assert all(map(torch.equal, [*results, out], [*expected, expected[2]]))


@pytest.mark.gpu
@pytest.mark.parametrize("scale_shape", [(), (2, 128, 1)])
def test_a_graph_follows_the_global_scales(scale_shape):
    a, b = groups("cuda", scale_shape)
    out = torch.zeros(2, 128, 16, dtype=torch.float16, device="cuda")
    graph, results = capture(lambda: every_product(a, b, out))
    for x in (*a, *b):
        x.global_scale.mul_(0.75)
    graph.replay()
    assert all(map(torch.equal, results, every_product(a, b, out.clone())))


A, B, STACK = (operand(shape, "cpu") for shape in ((8, 64), (4, 64), (4, 8, 64)))
BY_ROW = operand((8, 64), "cpu", (8, 1))
OUT = torch.zeros(8, 4, dtype=torch.float16)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nv.gemm(A, B, A.scales, B.scales), TypeError, "a is an NVFP4Tensor, which has"),
        (lambda: nv.gemm(A, B, OUT), TypeError, "out as a keyword"),
        (lambda: nv.gemm(A.data, B, A.scales), TypeError, "b is an NVFP4Tensor"),
        (lambda: nv.gemm(A, B.data), TypeError, "b must be an NVFP4Tensor, or codes that come"),
        (lambda: nv.gemm(A, B, scale_layout="linear"), ValueError, "NVFP4Tensor has its own"),
        (lambda: nv.gemv(A, operand((128, 64), "cpu")), ValueError, r"\[64\] or \[1, 64\]"),
        (lambda: nv.gemm(STACK, B), ValueError, r"b has shape \[4, 64\]; expected \[4, N, 64\]"),
        (lambda: nv.gemm(A, B.columns(0, 32)), ValueError, r"b has shape \[4, 32\]"),
        (lambda: nv.gemv(operand((64,), "cpu"), B), ValueError, r"a has shape \[64\]"),
        (lambda: nv.gemm(A, B.to("meta")), ValueError, "b is on meta"),
        (lambda: nv.gemm(A, B, out=OUT.T), ValueError, r"out has shape \[4, 8\]; expected \[8, 4"),
        (lambda: nv.gemm(A, B, out_dtype=torch.float32), TypeError, "out_dtype must be"),
        (lambda: nv.gemm(BY_ROW, B, out=OUT.float()), TypeError, "out must be"),
        (lambda: nv.gemm(BY_ROW, B, out=OUT[:1].expand(8, 4)), ValueError, "overlaps itself"),
        (lambda: nv.grouped_gemm([A, A], [B, B.data]), TypeError, "group 1: b must be an NVFP4"),
        (lambda: nv.grouped_gemm([A, STACK], [B, B]), ValueError, "group 1: b has shape"),
        (lambda: nv.grouped_gemm([A], [B], [OUT]), TypeError, "group 0: a is an NVFP4Tensor"),
        (
            lambda: nv.grouped_gemm([A, BY_ROW], [B, B], out=[OUT, OUT]),
            ValueError,
            "group 1's out shares memory with group 0's out",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert not OUT.any()
