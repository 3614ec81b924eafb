"""CUTLASS never gets a small tensor that is not dense, whose map could fault on Blackwell."""

import pytest
import torch
from support import assert_accurate, use_backend
from torch.utils._python_dispatch import TorchDispatchMode

from nvfp4_gemv.testing.reference import Operands

pytestmark = pytest.mark.sm100_build


class CutlassArguments(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if "cutlass" in operator.name():
            self.a, self.b, _, _, self.out = (
                x[0] if isinstance(x, list) else x for x in arguments[:5]
            )
        return operator(*arguments, **keywords or {})


@pytest.fixture(params=["gemm", "grouped_gemm"])
def seen_by_cutlass(request, monkeypatch):
    def run(plain, out):
        given = [*plain.blocked(), out]
        with CutlassArguments() as seen:
            backend(*(given if request.param == "gemm" else zip(given)), alpha=1e-4)
        assert_accurate(out, plain.expected(1e-4))
        return seen.a, seen.b, seen.out

    for backend in use_backend(request.param, ("cpu", "cutlass_1sm"), monkeypatch):  # noqa: B007
        yield run


def sliced(tensor, width):
    rows, columns, batches = tensor.shape
    return tensor.new_zeros(batches, rows, width).permute(1, 2, 0)[:, :columns].copy_(tensor)


@pytest.mark.parametrize(("width", "copied"), [(64, True), (32768, False)])
def test_column_slices_are_copied_only_if_small(seen_by_cutlass, width, copied):
    plain = Operands.random(8, 64, 1, "cpu", n=8)
    given = [sliced(x, width) for x in (plain.a, plain.b, torch.zeros(8, 8, 1).half())]
    seen = seen_by_cutlass(Operands(*given[:2], *plain[2:]), given[2])
    assert [x.is_contiguous() for x in seen] == [copied] * 3
    assert [x.data_ptr() != y.data_ptr() for x, y in zip(seen, given, strict=True)] == [copied] * 3


def test_an_expanded_batch_is_copied_unless_each_has_its_own_map(seen_by_cutlass, request):
    plain = Operands.random(8, 64, 3, "cpu", n=8)
    plain = plain._replace(a=plain.a[:, :, :1].expand_as(plain.a))
    a, b, _ = seen_by_cutlass(plain, torch.zeros(3, 8, 8).half().permute(1, 2, 0))
    assert (a.stride(2) == 0) == ("grouped" in request.node.name)
    assert b.data_ptr() == plain.b.data_ptr()
