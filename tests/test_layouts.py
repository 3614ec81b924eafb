import pytest
import torch

import nvfp4_gemv as nv


def random_scales(shape, device):
    return torch.randint(1, 127, shape, dtype=torch.uint8, device=device)


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (128, 4, 2), (129, 7, 3), (300, 180, 1), (256, 64, 2)]
)
def test_blocked_bytes_follow_the_formula(device, shape):
    rows, cols, batches = shape
    scales = random_scales((batches, rows, cols), device).permute(1, 2, 0)
    r, c, batch = torch.meshgrid(*(torch.arange(n, device=device) for n in shape), indexing="ij")
    bands, quads = -(-rows // 128), -(-cols // 4)
    tile = (batch * bands + r // 128) * quads + c // 4
    expected = torch.zeros(batches * bands * quads * 512, dtype=torch.uint8, device=device)
    expected[tile * 512 + r % 32 * 16 + r // 32 % 4 * 4 + c % 4] = scales

    assert torch.equal(nv.to_blocked(scales), expected)
    assert torch.equal(nv.to_blocked(scales.contiguous()), expected)
    six_d = expected.view(batches, bands, quads, 32, 4, 4).permute(3, 4, 1, 5, 2, 0)
    for blocked in (expected, six_d, six_d.contiguous(), expected.repeat_interleave(2)[::2]):
        restored = nv.from_blocked(blocked, rows, cols, batches)
        assert torch.equal(restored, scales)
        assert restored.permute(2, 0, 1).is_contiguous()


def test_a_single_matrix_keeps_its_rank_and_dtype(device):
    scales = random_scales((5, 3), device).view(torch.float8_e4m3fn)
    blocked = nv.to_blocked(scales)
    restored = nv.from_blocked(blocked, 5, 3)
    assert (blocked.shape, blocked.dtype, restored.dtype) == ((512,), scales.dtype, scales.dtype)
    assert torch.equal(restored.view(torch.uint8), scales.view(torch.uint8))
    assert nv.from_blocked(blocked, 5, 3, 1).shape == (5, 3, 1)


@pytest.mark.parametrize("shape", [(0, 4, 2), (3, 0, 2), (3, 4, 0)])
def test_empty(device, shape):
    blocked = nv.to_blocked(random_scales(shape, device))
    assert blocked.shape == (0,)
    assert nv.from_blocked(blocked, *shape).shape == shape


def test_bad_arguments():
    flat = torch.zeros(512, dtype=torch.uint8)
    with pytest.raises(ValueError, match=r"scales has shape \[512\]"):
        nv.to_blocked(flat)
    with pytest.raises(TypeError, match="scales must be"):
        nv.to_blocked(torch.zeros(4, 4))
    with pytest.raises(ValueError, match=r"blocked has shape \[512\]; expected \[1024\]"):
        nv.from_blocked(flat, 129, 4)
    with pytest.raises(ValueError, match="rows is -1"):
        nv.from_blocked(flat, -1, 4)
    with pytest.raises(TypeError, match="cols must be an int"):
        nv.from_blocked(flat, 1, 4.0)
