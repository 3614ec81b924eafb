"""gemv's results, on every kernel."""

import pytest
import torch
from support import NAN_SCALE, ONE_SCALE, assert_accurate, shifted, with_padding

import nvfp4_gemv as nv
from nvfp4_gemv.testing.reference import Operands, exact_values, safe_alpha


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", ["linear", "blocked"])
def test_matches_float64(gemv_backend, layout, dtype):
    for m, k, batches in [(130, 256, 3), (257, 2880, 2), (40, 11008, 1), (5, 96, 2), (600, 64, 2)]:
        if gemv_backend.takes(k):
            linear = Operands.random(m, k, batches, gemv_backend.device)
            operands = linear if layout == "linear" else linear.blocked()
            result = gemv_backend(*operands, alpha=safe_alpha(k), out_dtype=dtype)
            assert (result.shape, result.stride()) == ((m, 1, batches), (1, 1, m))
            assert result.dtype == dtype
            assert_accurate(result, linear.expected(safe_alpha(k)))


@pytest.mark.parametrize("m", [1, 7, 160, 352])
def test_sizes_that_fit_no_tile(gemv_backend, m):
    for k in filter(gemv_backend.takes, (16, 80, 176, 160, 192, 1088, 2112)):
        operands = Operands.random(m, k, 2, gemv_backend.device)
        assert_accurate(gemv_backend(*operands, alpha=1e-4), operands.expected(1e-4))


def test_each_operand_has_its_own_scale_layout(gemv_backend):
    linear = Operands.random(140, 192, 3, gemv_backend.device)
    blocked = linear.blocked()

    def six_d(flat, bands):
        return flat.view(3, bands, 3, 32, 4, 4).permute(3, 4, 1, 5, 2, 0)

    for sfa in (linear.sfa, blocked.sfa, six_d(blocked.sfa, 2)):
        for sfb in (linear.sfb, blocked.sfb, six_d(blocked.sfb, 1)):
            result = gemv_backend(linear.a, linear.b, sfa, sfb, alpha=1e-4)
            assert_accurate(result, linear.expected(1e-4))


def test_lower_ranks_and_torch_dtypes(gemv_backend):
    operands = Operands.random(20, 128, 1, gemv_backend.device)
    a, b = (x[:, :, 0].view(torch.float4_e2m1fn_x2) for x in operands[:2])
    sfa, sfb = (x[:, :, 0].view(torch.float8_e4m3fn) for x in operands[2:])
    for vector, scales, shape in [
        (b, sfb, (20, 1)),
        (b[0], sfb[0], (20,)),
        (shifted(operands.b[0, :, 0], 1), sfb[0], (20,)),
        (b[0], nv.to_blocked(sfb), (20,)),
    ]:
        result = gemv_backend(a, vector, sfa, scales, alpha=1e-4)
        assert (result.shape, result.dtype) == (shape, torch.float16)
        assert_accurate(result, operands.expected(1e-4))


@pytest.mark.parametrize("layout", ["linear", "blocked"])
def test_only_row_0_of_a_padded_b_counts(gemv_backend, layout):
    padded = Operands.random(70, 320, 2, gemv_backend.device, n=128)
    padded.sfb[1:] = NAN_SCALE
    expected = padded._replace(b=padded.b[:1], sfb=padded.sfb[:1]).expected(1e-4)
    operands = padded if layout == "linear" else padded.blocked()
    assert_accurate(gemv_backend(*operands, alpha=1e-4), expected)


@pytest.mark.parametrize("padding", [NAN_SCALE, 0x7E])
@pytest.mark.parametrize("m", [1, 17, 33, 127, 128, 301])
def test_blocked_padding_does_not_leak(gemv_backend, m, padding):
    for k in filter(gemv_backend.takes, (96, 464, 192, 1088)):
        linear = Operands.random(m, k, 2, gemv_backend.device)
        result = gemv_backend(*with_padding(linear, padding), alpha=1e-4)
        assert torch.equal(result, gemv_backend(*linear.blocked(), alpha=1e-4))
        assert_accurate(result, linear.expected(1e-4))


def test_stale_memory_does_not_leak(gemv_backend):
    for k in filter(gemv_backend.takes, (48, 464, 3696, 96, 3712)):
        operands = Operands.random(33, k, 2, gemv_backend.device)
        for size in (512, 4096, 128 * k, 1 << 21):
            torch.full((size,), 0xFF, dtype=torch.uint8, device=gemv_backend.device)
        assert_accurate(gemv_backend(*operands, alpha=1e-5), operands.expected(1e-5))


def test_sums_do_not_overflow_before_alpha(gemv_backend):
    def full(shape, byte):
        return torch.full(shape, byte, dtype=torch.uint8, device=gemv_backend.device)

    sixes, top_scales = full((3, 2048), 0x77), full((3, 256), 0x7E)
    ones = gemv_backend(sixes, full((2048,), 0x22), top_scales, full((256,), ONE_SCALE), alpha=1e-4)
    assert ones.tolist() == [1101.0] * 3
    largest = gemv_backend(sixes, sixes[0], top_scales, top_scales[0], alpha=2.0**-20)
    assert largest.tolist() == [4096 * 2688**2 / 2**20] * 3


@pytest.mark.parametrize("swap", [False, True], ids=["in-a", "in-b"])
def test_every_code_and_scale_decodes_exactly(gemv_backend, swap):
    """Each product has one term that is not zero, at a place that moves through the row."""
    index = torch.arange(16 * 127, device=gemv_backend.device)
    if gemv_backend.is_host_walk:
        index = index[::7]
    place = index % 61
    operands = []
    for code, scale in ((index % 16, index // 16), (2 + 0 * index, ONE_SCALE + 0 * index)):
        codes = torch.zeros(len(index), 32, dtype=torch.uint8, device=index.device)
        codes.scatter_(1, place[:, None] // 2, (code << place % 2 * 4).byte()[:, None])
        operands.append((codes, scale.byte()[:, None].repeat(1, 4)))
    expected = exact_values(*operands[0]).sum(1)
    (a, sfa), (b, sfb) = operands[::-1] if swap else operands
    result = gemv_backend(*(x.T[None] for x in (a, b, sfa, sfb)))
    assert torch.equal(result.flatten().double(), expected)


def test_a_nan_scale_spoils_only_its_row(gemv_backend):
    operands = Operands.random(40, 256, 1, gemv_backend.device)
    operands.sfa[9, 5] = NAN_SCALE
    assert gemv_backend(*operands, alpha=1e-4).flatten().isnan().nonzero().tolist() == [[9]]


def test_alpha_as_a_tensor(gemv_backend):
    operands = Operands.random(40, 256, 2, gemv_backend.device)
    alpha = torch.tensor([-3e-5], device=gemv_backend.device)
    assert_accurate(gemv_backend(*operands, alpha=alpha), operands.expected(-3e-5))


@pytest.mark.parametrize("shape", [(0, 64, 2), (5, 64, 0), (5, 0, 2)])
def test_nothing_to_do(gemv_backend, shape):
    linear = Operands.random(*shape, gemv_backend.device)
    for operands in (linear, linear.blocked()):
        result = gemv_backend(*operands)
        assert result.shape == (shape[0], 1, shape[2])
        assert not result.any()


def _in_wider_rows(x, extra):
    wide = x.new_full((x.shape[2], x.shape[0] + 1, x.shape[1] + extra), NAN_SCALE)
    return wide.permute(1, 2, 0)[:-1, :-extra].copy_(x)


VIEWS = {
    "aligned-slice": lambda x: _in_wider_rows(x, 32),
    "odd-slice": lambda x: _in_wider_rows(x, 3),
    "k-strided": lambda x: x.contiguous(),
    "batches-inside-rows": lambda x: x.permute(0, 2, 1).contiguous().permute(0, 2, 1),
    "off-by-1": lambda x: shifted(x, 1),
    "off-by-8": lambda x: shifted(x, 8),
    "expanded-batches": lambda x: x[:, :, :1].expand_as(x),
    "expanded-rows": lambda x: x[:1].expand_as(x),
}


@pytest.mark.filterwarnings("ignore:K is not contiguous")
@pytest.mark.parametrize("view", VIEWS)
def test_views_give_the_bits_of_their_copies(gemv_backend, view):
    operands = Operands.random(37, 512, 3, gemv_backend.device)
    for name, tensor in operands._asdict().items():
        viewed = operands._replace(**{name: VIEWS[view](tensor)})
        copies = Operands(*(x.permute(2, 0, 1).contiguous().permute(1, 2, 0) for x in viewed))
        result = gemv_backend(*viewed, alpha=1e-4)
        assert torch.equal(result, gemv_backend(*copies, alpha=1e-4)), name
        assert_accurate(result, copies.expected(1e-4))


def test_blocked_scales_that_are_not_compact(gemv_backend):
    operands = Operands.random(37, 128, 2, gemv_backend.device).blocked()
    six_d = operands.sfa.view(2, 1, 2, 32, 4, 4).permute(3, 4, 1, 5, 2, 0)
    for sfa in (
        shifted(operands.sfa, 1),
        operands.sfa.repeat_interleave(2)[::2],
        six_d.contiguous(),
    ):
        result = gemv_backend(*operands._replace(sfa=sfa), alpha=1e-4)
        assert torch.equal(result, gemv_backend(*operands, alpha=1e-4))


@pytest.mark.parametrize("strides", [(1, 1, 21), (3, 7, 1), (2, 1, 50)])
def test_writes_out_and_nothing_else(gemv_backend, strides):
    operands = Operands.random(21, 128, 3, gemv_backend.device)
    before = [x.clone() for x in operands]
    buffer = torch.full((200,), torch.nan, dtype=torch.bfloat16, device=gemv_backend.device)
    out = buffer.as_strided((21, 1, 3), strides, 1)
    assert gemv_backend(*operands, out, alpha=1e-4) is out
    assert_accurate(out, operands.expected(1e-4))
    assert buffer.isnan().sum() == 200 - 63
    assert all(map(torch.equal, operands, before))


@pytest.mark.parametrize("shape", [(151936, 64, 1), (2, 64, 70000)])
def test_beyond_the_grid_limit(gemv_backend, shape):
    operands = Operands.random(*shape, gemv_backend.device)
    assert_accurate(gemv_backend(*operands, alpha=1e-4), operands.expected(1e-4))


def test_gpumode_task(device):
    operands = Operands.random(256, 256, 2, device, n=128)
    operands.sfa.clamp_(max=ONE_SCALE)
    operands.sfb.clamp_(max=ONE_SCALE)
    a, b = (x.view(torch.float4_e2m1fn_x2) for x in operands[:2])
    sfa, sfb = (x.view(torch.float8_e4m3fn) for x in operands[2:])
    views = [
        nv.to_blocked(x).view(2, -1, 4, 32, 4, 4).permute(3, 4, 1, 5, 2, 0) for x in (sfa, sfb)
    ]
    c = torch.randn(2, 256, 1, device=device).half().permute(1, 2, 0)
    assert nv.gpumode.gemv((a, b, sfa.cpu(), sfb.cpu(), *views, c)) is c
    assert_accurate(c, operands._replace(b=operands.b[:1], sfb=operands.sfb[:1]).expected())
