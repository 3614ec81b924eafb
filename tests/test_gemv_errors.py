"""Bad input gets an error that names it, before anything is written."""

import itertools
import warnings

import pytest
import torch
from support import assert_accurate

import nvfp4_gemv as nv
from nvfp4_gemv.core.overlap import overlaps_itself
from nvfp4_gemv.ops import checks as operand_checks
from nvfp4_gemv.testing.reference import Operands


def u8(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


def half(*shape):
    return torch.zeros(shape, dtype=torch.float16)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"a": [1, 2]}, TypeError, "a must be a torch.Tensor, got list"),
        ({"sfb": None}, TypeError, "sfb must be a torch.Tensor, got NoneType"),
        ({"b": u8(1, 32).numpy()}, TypeError, "b must be a torch.Tensor, got ndarray"),
        ({"a": u8(8, 32).to_sparse()}, TypeError, "a must be a dense tensor"),
        ({"a": half(8, 32)}, TypeError, "a must be .*uint8, got torch.float16"),
        ({"sfa": u8(8, 4).view(torch.float8_e5m2)}, TypeError, "sfa must be .*e4m3fn.*e5m2"),
        ({"a": u8(32)}, ValueError, r"a has shape \[32\]; expected \[M, K/2\]"),
        ({"b": u8(1, 32, 1, 1)}, ValueError, r"b has shape \[1, 32, 1, 1\]"),
        ({"a": u8(8, 116)}, ValueError, "a has K = 232; expected a multiple of 16"),
        ({"b": u8(1, 40)}, ValueError, "b has K = 80; expected 64"),
        ({"b": u8(1, 32, 2)}, ValueError, "b has L = 2; expected 1"),
        ({"b": u8(2, 32), "sfb": u8(2, 4)}, ValueError, "b has N = 2; .*gemm"),
        ({"sfa": u8(8, 5)}, ValueError, r"sfa has shape \[8, 5\]; expected \[8, 4\]"),
        ({"sfa": u8(128, 8)}, ValueError, r"sfa has shape \[128, 8\]; .* or \[128, 4\]"),
        ({"sfa": u8(64)}, ValueError, r"sfa has shape \[64\]; .* or \[512\]"),
        ({"sfb": u8(32, 4, 1, 4, 2, 1)}, ValueError, r"sfb .* \[32, 4, 1, 4, 1, 1\]"),
        ({"b": u8(1, 32).to("meta")}, ValueError, "b is on meta; expected cpu"),
        ({"out": half(8)}, ValueError, r"out has shape \[8\]; expected \[8, 1\]"),
        ({"out": torch.zeros(8, 1)}, TypeError, "out must be .*got torch.float32"),
        ({"out": half(1, 1).expand(8, 1)}, ValueError, "out overlaps itself"),
        ({"out_dtype": torch.bfloat16}, ValueError, "out is torch.float16; expected .*bfloat16"),
        ({"out_dtype": torch.float32}, TypeError, "out_dtype must be"),
        ({"alpha": "2"}, TypeError, "alpha must be a number"),
        ({"alpha": torch.ones(2)}, ValueError, r"alpha has shape \[2\]; expected one element"),
        ({"alpha": half(1)}, TypeError, "alpha must be torch.float32"),
        ({"kernel": "fastest"}, ValueError, "kernel is 'fastest'; expected one of auto, .*cpu"),
        ({"kernel": "cutlass_1sm"}, ValueError, "kernel is 'cutlass_1sm'.* on the CPU"),
        ({"kernel": None}, TypeError, "kernel must be a str"),
    ],
)
def test_bad_arguments(change, error, message):
    out = half(8, 1) + 7
    good = {"a": u8(8, 32), "b": u8(1, 32), "sfa": u8(8, 4), "sfb": u8(1, 4), "out": out}
    with pytest.raises(error, match=message):
        nv.gemv(**good | change)
    assert (out == 7).all()


@pytest.mark.parametrize("name", ["a", "b", "sfa", "sfb", "alpha"])
def test_out_must_not_overlap_an_input(name):
    arguments = {"a": u8(2, 32), "b": u8(32), "sfa": u8(2, 4), "sfb": u8(4), "alpha": torch.ones(1)}
    out = arguments[name].view(-1).view(torch.float16)[-2:]
    with pytest.raises(ValueError, match=f"out shares memory with {name};"):
        nv.gemv(**arguments, out=out)


def test_out_may_lie_between_the_rows_of_an_input(device):
    operands = Operands.random(8, 64, 1, device)
    rows = torch.zeros(8, 48, 1, dtype=torch.uint8, device=device)
    rows[:, :32] = operands.a
    out = rows[:, 32:34, 0].view(torch.float16).unsqueeze(-1)
    nv.gemv(rows[:, :32], *operands[1:], out, alpha=1e-4)
    assert_accurate(out, operands.expected(1e-4))


def test_self_overlap_is_exact():
    shape = (3, 2, 2)
    for strides in itertools.product(range(7), repeat=3):
        offsets = torch.arange(100).as_strided(shape, strides).flatten().tolist()
        assert overlaps_itself(shape, strides) == (len(set(offsets)) < 12), strides


def test_a_strided_k_warns_once():
    operand_checks._warn_of_strided_k.cache_clear()
    with pytest.warns(UserWarning, match=r"a\.permute\(1, 2, 0\)") as caught:
        nv.gemv(*(x.contiguous() for x in Operands.random(11, 48, 2, "cpu")))
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        nv.gemv(*(x.contiguous() for x in Operands.random(12, 48, 2, "cpu")))
