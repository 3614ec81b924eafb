"""NVFP4Tensor in both scale layouts."""

import copy
import dataclasses
import io
import typing

import pytest
import torch
from torch.utils import _pytree

import nvfp4_gemv as nv
from nvfp4_gemv.testing.reference import exact_values, random_fp4, random_values, random_weight

# The last two need no padding, so that their blocked scales have the linear ones' shape.
SHAPES = [(48,), (5, 16), (130, 80), (3, 129, 48), (2, 3, 7, 32), (256, 128), (2, 128, 64)]
FORMS = {
    "flat": torch.flatten,
    "2-D": lambda scales: scales.flatten(0, -2),
    "batched": lambda scales: scales,
    "strided": lambda scales: scales.mT.contiguous().mT,
}


def swizzled(scales):
    """vLLM's form by the formula of docs/formats.md, with NaN in the padding."""
    *leading, rows, cols = torch.atleast_2d(scales).shape
    bands, quads = -(-rows // 128), -(-cols // 4)
    r, c = torch.arange(rows)[:, None], torch.arange(cols)
    places = (r // 128 * quads + c // 4) * 512 + r % 32 * 16 + r // 32 % 4 * 4 + c % 4
    flat = torch.full((*leading, bands * quads * 512), 0x7F, dtype=torch.uint8)
    flat[..., places] = scales.view(torch.uint8).cpu()
    return flat.view(*leading, 128 * bands, 4 * quads).to(scales.device).view(scales.dtype)


def both_layouts(shape, device="cpu", form="batched"):
    plain = random_weight(shape, device, per_row=True)
    scales = FORMS[form](swizzled(plain.scales))
    return plain, nv.NVFP4Tensor(plain.data, scales, plain.global_scale, scale_layout="blocked")


def assert_same(tensor, plain, layout):
    assert (tensor.scale_layout, tensor.shape) == (layout, plain.shape)
    assert torch.equal(tensor.dequantize().cpu(), plain.dequantize().cpu())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_each_form_of_blocked_scales_is_read(device, shape, form):
    codes, linear = random_fp4(shape, device)
    given = FORMS[form](swizzled(linear))
    tensor = nv.NVFP4Tensor(codes, given, scale_layout="blocked")
    assert tensor.scales is given
    assert torch.equal(tensor.dequantize(torch.float64), exact_values(codes, linear))
    assert torch.equal(tensor.to_layout("linear").scales, linear)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_to_layout_converts_only_the_scales(device, shape, dtype):
    codes, linear = random_fp4(shape, device)
    plain = nv.NVFP4Tensor(codes, linear.view(dtype), 0.5, scale_layout="linear")
    blocked = plain.to_layout("blocked")
    expected = swizzled(linear).flatten()
    assert torch.equal(blocked.scales.view(torch.uint8), expected.where(expected != 0x7F, 0))
    assert blocked.data is plain.data and blocked.global_scale is plain.global_scale
    assert blocked.scales.dtype == blocked.to_layout("linear").scales.dtype == dtype
    assert blocked.to_layout("blocked") is blocked and plain.to_layout("linear") is plain


@pytest.mark.parametrize("shape", [(0,), (0, 32), (3, 0), (0, 5, 32), (2, 0, 32)], ids=str)
def test_empty(device, shape):
    blocked = nv.quantize(torch.zeros(shape, device=device)).to_layout("blocked")
    assert blocked.scales.shape == (0,)
    assert blocked.dequantize().shape == shape


@pytest.mark.parametrize("layout", ["linear", "blocked"])
@pytest.mark.parametrize(("start", "stop"), [(0, 160), (16, 48), (64, 128), (144, 992), (32, 32)])
def test_columns(device, layout, start, stop):
    plain = random_weight((2, 130, 160), device)
    part = plain.to_layout(layout).columns(start, stop)
    assert part.scale_layout == layout
    assert torch.equal(part.dequantize(), plain.dequantize()[..., start:stop])


def test_copies_keep_the_layout(device):
    plain, blocked = both_layouts((256, 128))
    file = io.BytesIO()
    torch.save(blocked, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    for other in (
        loaded,
        blocked.to(device),
        copy.deepcopy(blocked),
        dataclasses.replace(blocked, data=blocked.data.clone()),
        nv.NVFP4Tensor.unchecked(*_pytree.tree_leaves(blocked), scale_layout="blocked"),
        _pytree.tree_map(lambda leaf: leaf.to(device), blocked),
    ):
        assert_same(other, plain, "blocked")
        assert other.scales.shape == blocked.scales.shape


@pytest.mark.parametrize("global_scale", [None, 0.25])
def test_a_serialized_tree_spec_keeps_the_layout(global_scale):
    plain = nv.NVFP4Tensor(*random_fp4((128, 64), "cpu"), global_scale, scale_layout="linear")
    blocked = plain.to_layout("blocked")
    assert _pytree.tree_structure(plain) != _pytree.tree_structure(blocked)
    for tensor in (plain, blocked):
        leaves, spec = _pytree.tree_flatten(tensor)
        restored = _pytree.treespec_loads(_pytree.treespec_dumps(spec))
        assert_same(_pytree.tree_unflatten(leaves, restored), plain, tensor.scale_layout)


def test_compiled_code_tells_the_layouts_apart(device):
    def rebuild(tensor):
        own = nv.NVFP4Tensor(tensor.data, tensor.scales, scale_layout=tensor.scale_layout)
        return own.columns(16, 96).dequantize(), tensor.to_layout("blocked")

    compiled = torch.compile(rebuild, fullgraph=True, backend="aot_eager")
    plain, blocked = both_layouts((256, 128), device)
    for tensor in (plain, blocked):
        values, converted = compiled(tensor)
        assert torch.equal(values.double(), exact_values(plain.data, plain.scales)[:, 16:96])
        assert_same(converted, plain, "blocked")


def test_repr_and_type_hints():
    plain, blocked = both_layouts((5, 16))
    assert repr(plain) == "NVFP4Tensor(shape=[5, 16], device='cpu')"
    assert repr(blocked) == "NVFP4Tensor(shape=[5, 16], device='cpu', scale_layout='blocked')"
    assert typing.get_type_hints(nv.NVFP4Tensor)["scales"] is torch.Tensor


@pytest.mark.parametrize("shape", [(130, 80), (256, 128)], ids=str)
def test_a_module_stores_a_blocked_weight_as_linear(device, shape):
    ours, theirs = (nv.NVFP4Linear(weight) for weight in both_layouts(shape, device))
    x = random_values((3, shape[1]), torch.bfloat16, device)
    assert torch.equal(ours(x), theirs(x))
    assert torch.equal(*(m.state_dict()["weight_scale"].view(torch.uint8) for m in (ours, theirs)))


@pytest.mark.parametrize("form", FORMS)
def test_from_blocked_takes_vllms_form(device, form):
    _, linear = random_fp4((3, 130, 80), device)
    one, three = (FORMS[form](swizzled(scales)) for scales in (linear[0], linear))
    assert torch.equal(nv.from_blocked(one, 130, 5), linear[0])
    assert torch.equal(nv.from_blocked(three, 130, 5, 3), linear.permute(1, 2, 0))
    with pytest.raises(ValueError, match=r"blocked has shape .* or \[256, 8\]"):
        nv.from_blocked(three, 130, 5)


@pytest.mark.parametrize("form", FORMS)
def test_padded_blocked_scales_need_no_keyword(form):
    plain, blocked = both_layouts((3, 130, 80), form=form)
    assert_same(nv.NVFP4Tensor(plain.data, blocked.scales, plain.global_scale), plain, "blocked")


def test_bad_arguments():
    plain, blocked = both_layouts((130, 80))
    with pytest.raises(ValueError, match=r"expected \[130, 5\] for linear, or \[2048\] or"):
        nv.NVFP4Tensor(plain.data, plain.scales[1:])
    for scales in (plain.scales, blocked.scales.T, blocked.scales.flatten()[1:]):
        with pytest.raises(ValueError, match=r"expected \[2048\] or \[256, 8\] for blocked"):
            nv.NVFP4Tensor(plain.data, scales, scale_layout="blocked")
    with pytest.raises(ValueError, match="scale_layout is 'swizzled'; expected 'linear' or"):
        nv.NVFP4Tensor(plain.data, plain.scales, scale_layout="swizzled")
    with pytest.raises(ValueError, match="layout is None"):
        plain.to_layout(None)
    with pytest.raises(TypeError, match="positional"):
        nv.NVFP4Tensor(plain.data, blocked.scales, None, "blocked")


@pytest.mark.parametrize("layout", ["linear", "blocked"])
def test_rows_size_and_device(device, layout):
    values = torch.randn(3, 10, 32, device=device)
    tensor = nv.quantize(values, torch.rand(3, 1, 1, device=device) / 100 + 0.01).to_layout(layout)
    whole = tensor.dequantize()
    for part, expected in ((tensor[1:], whole[1:]), (tensor[-1][2:9:3], whole[-1, 2:9:3])):
        assert part.scale_layout == layout
        assert torch.equal(part.cpu().dequantize(), expected.cpu())
    assert tensor.nbytes == 3 * (10 * 16 + (10 * 2 if layout == "linear" else 512) + 4)
    with pytest.raises(TypeError, match="rows must be an integer or a slice"):
        tensor[:, 1]
    with pytest.raises(IndexError, match="has no rows"):
        tensor[0][0][0]
