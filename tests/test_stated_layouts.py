"""A scale layout is the only one that the shape fits, or the one that is stated. Never a guess."""

import pytest
import torch
from support import NAN_SCALE, assert_accurate, padded_scales, shifted

import nvfp4_gemv as nv
from nvfp4_gemv.testing.reference import Operands, exact_values, random_fp4

OPS = ["gemv", "gemm", "grouped_gemm"]
ASKS = r'fits both layouts.*scale_layout="blocked".*scale_layout="linear"'


def multiply(op, *operands, **options):
    if op == "grouped_gemm":
        return nv.grouped_gemm(*zip(operands), alpha=1e-4, **options)[0]
    return getattr(nv, op)(*operands, alpha=1e-4, **options)


def forms(linear):
    """Batch-last scales as (layout, scales): flat and 2-D, compact or not."""
    rows, cols, batches = linear.shape
    matrices = {"blocked": padded_scales(linear, NAN_SCALE).view(-1, -(-cols // 4) * 4)}
    if batches == 1:
        matrices["linear"] = linear.view(rows, cols)
    for layout, matrix in matrices.items():
        flat = matrix.flatten()
        views = (matrix.T.contiguous().T, shifted(matrix, 1), flat.repeat_interleave(2)[::2])
        yield from ((layout, scales) for scales in (matrix, flat, *views))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("name", ["sfa", "sfb"])
def test_a_product_asks_about_scales_that_fit_both(device, op, name):
    plain = Operands.random(256, 128, 1, device, n=128)
    used = plain._replace(b=plain.b[:1], sfb=plain.sfb[:1]) if op == "gemv" else plain
    for layout, scales in forms(getattr(plain, name)):
        given = plain._replace(**{name: scales})
        stated = (layout, None) if name == "sfa" else (None, layout)
        assert_accurate(multiply(op, *given, scale_layout=stated), used.expected(1e-4))
        with pytest.raises(ValueError, match=f"{name} has shape .*{ASKS}"):
            multiply(op, *given)


@pytest.mark.parametrize("shape", [(130, 128, 1), (128, 96, 1), (1, 64, 1), (130, 96, 3)], ids=str)
def test_a_form_that_fits_one_layout_needs_no_keyword(gemv_backend, shape):
    if not gemv_backend.takes(shape[1]):
        pytest.skip("this kernel does not take that K")
    plain = Operands.random(*shape, gemv_backend.device)
    for (layout, sfa), (_, sfb) in zip(forms(plain.sfa), forms(plain.sfb), strict=True):
        for stated in (None, layout):
            result = gemv_backend(plain.a, plain.b, sfa, sfb, alpha=1e-4, scale_layout=stated)
            assert_accurate(result, plain.expected(1e-4))


def test_each_kernel_reads_each_stated_form(gemm_backend):
    plain = Operands.random(128, 128, 1, gemm_backend.device, n=8)
    a, b = plain.a[:, :, 0], plain.b[:, :, 0]
    for (layout, sfa), (_, sfb) in zip(forms(plain.sfa), forms(plain.sfb), strict=True):
        result = gemm_backend(a, b, sfa, sfb, alpha=1e-4, scale_layout=layout)
        assert_accurate(result, plain.expected(1e-4))


@pytest.mark.parametrize("op", OPS)
def test_flattened_batches_are_taken_only_as_blocked(op):
    plain = Operands.random(128, 64, 2, "cpu")
    for _, sfa in forms(plain.sfa):
        given = plain._replace(sfa=sfa)
        with pytest.raises(ValueError, match=r"fits both.*pass them as \[128, 4, 2\]"):
            multiply(op, *given)
        with pytest.raises(ValueError, match=r"expected \[128, 4, 2\] for linear"):
            multiply(op, *given, scale_layout="linear")
        result = multiply(op, *given, scale_layout=("blocked", "linear"))
        assert_accurate(result, plain.expected(1e-4))
    small = Operands.random(5, 64, 2, "cpu")
    with pytest.raises(ValueError, match=r"expected \[5, 4, 2\] for linear"):
        multiply(op, *small._replace(sfa=small.sfa.flatten()))


@pytest.mark.parametrize("op", OPS)
def test_a_keyword_that_is_wrong(op):
    plain = Operands.random(128, 64, 1, "cpu")
    mixed = (plain.a, plain.b[0, :, 0], nv.to_blocked(plain.sfa), plain.sfb[0, :, 0])
    for operands, stated, message in [
        (mixed, "blocked", r'sfb has shape \[4\].*fits linear.*=\("blocked", "linear"\)'),
        (plain, "blocked", r"sfa has shape \[128, 4, 1\].*fits linear"),
        (plain.blocked(), "linear", r"sfa has shape \[32, 4, 1, 4, 1, 1\].*fits blocked"),
        (plain, "swizzled", "scale_layout is 'swizzled'"),
        (plain, ("linear", True), "scale_layout is True"),
        (plain, ("linear",) * 3, "scale_layout has 3 items"),
    ]:
        with pytest.raises(ValueError, match=message):
            multiply(op, *operands, scale_layout=stated)


def test_a_list_is_not_taken_for_a_layout_for_each_group():
    groups = [Operands.random(128, 64, 1, "cpu", n=128)] * 2
    with pytest.raises(TypeError, match=r"tuple for \(sfa, sfb\), got list"):
        nv.grouped_gemm(*zip(*groups, strict=True), scale_layout=["linear", "blocked"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("op", OPS)
def test_compiled_products_ask_too(device, op):
    torch.compiler.reset()
    plain = Operands.random(128, 64, 1, device)
    compiled = torch.compile(multiply, fullgraph=True, backend="aot_eager")
    for layout, sfa in (("linear", plain.sfa), ("blocked", nv.to_blocked(plain.sfa))):
        given = plain._replace(sfa=sfa.view(128, 4))
        assert_accurate(compiled(op, *given, scale_layout=(layout, None)), plain.expected(1e-4))
    with pytest.raises(ValueError, match=ASKS):
        compiled(op, *given)


@pytest.mark.parametrize("shape", [(256, 128), (3, 128, 64), (1, 2, 1, 1, 128, 64)], ids=str)
def test_a_tensor_asks_about_scales_that_fit_both(device, shape):
    codes, linear = random_fp4(shape, device)
    blocked = nv.NVFP4Tensor(codes, linear, scale_layout="linear").to_layout("blocked").scales
    for layout, scales in (("linear", linear), ("blocked", blocked)):
        for given in (scales.view(linear.shape), scales.view(-1, shape[-1] // 16), scales.view(-1)):
            with pytest.raises(ValueError, match=ASKS):
                nv.NVFP4Tensor(codes, given)
            tensor = nv.NVFP4Tensor(codes, given, scale_layout=layout)
            assert torch.equal(tensor.dequantize(torch.float64), exact_values(codes, linear))


@pytest.mark.parametrize("shape", [(130, 64), (128, 80), (2, 64, 64), (0, 64), (128, 0)], ids=str)
def test_a_tensors_linear_scales_may_be_flat(shape):
    codes, linear = random_fp4(shape, "cpu")
    for given in (linear, linear.flatten()):
        tensor = nv.NVFP4Tensor(codes, given)
        assert tensor.scale_layout == "linear" and torch.equal(tensor.scales, linear)
