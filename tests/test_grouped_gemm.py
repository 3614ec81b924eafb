import pytest
import torch
from support import (
    NAN_SCALE,
    assert_accurate,
    assert_same_bits_over_runs,
    capture,
    with_padding,
)

import nvfp4_gemv as nv
from nvfp4_gemv.testing.reference import Operands

# M, N, K, L.
MIXED = [
    (80, 136, 256, 1),
    (0, 8, 64, 1),
    (3, 77, 1088, 2),
    (200, 40, 192, 3),
    (5, 8, 0, 1),
    (1, 16, 96, 1),
    (17, 33, 464, 1),
]


def groups_of(backend, shapes):
    fitting = enumerate(shape for shape in shapes if backend.takes(shape[2]))
    return [
        Operands.random(m, k, batches, backend.device, n=n, seed=i)
        for i, (m, n, k, batches) in fitting
    ]


def lists(groups):
    return [list(items) for items in zip(*groups, strict=True)]


def assert_all_accurate(results, groups, alphas):
    for result, group, alpha in zip(results, groups, alphas, strict=True):
        assert result.shape == (len(group.a), len(group.b), group.a.shape[2])
        assert_accurate(result, group.expected(alpha))


def test_a_vector_beside_a_matrix(grouped_backend):
    first, second = groups_of(grouped_backend, [(40, 1, 128, 1), (200, 150, 128, 1)])
    vector = (first.a[:, :, 0], first.b[0, :, 0], first.sfa[:, :, 0], first.sfb[0, :, 0])
    results = grouped_backend(*lists([vector, second.blocked()]), alpha=1e-4)
    assert results[0].shape == (40,)
    for result, group in zip(results, (first, second), strict=True):
        assert_accurate(result, group.expected(1e-4))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("layout", ["linear", "blocked"])
def test_each_group_has_its_own_sizes(grouped_backend, layout, dtype):
    groups = groups_of(grouped_backend, MIXED)
    given = groups if layout == "linear" else [with_padding(x, NAN_SCALE) for x in groups]
    results = grouped_backend(*lists(given), alpha=1e-4, out_dtype=dtype)
    assert {result.dtype for result in results} == {dtype}
    assert_all_accurate(results, groups, [1e-4] * len(groups))


def test_each_form_of_alpha(grouped_backend):
    groups = groups_of(grouped_backend, [(9, 16, 64, 1), (0, 8, 64, 1), (20, 8, 128, 2)])
    numbers = [2.0**-14, 1.0, -(2.0**-12)]
    tensor = torch.tensor(numbers, device=grouped_backend.device)
    for alpha in (numbers, tensor, [numbers[0], *tensor[1:]]):
        assert_all_accurate(grouped_backend(*lists(groups), alpha=alpha), groups, numbers)
    assert_all_accurate(grouped_backend(*lists(groups), alpha=tensor[:1]), groups, numbers[:1] * 3)


@pytest.mark.parametrize("rows", [(0, 3, 0, 0, 1), (0, 0), tuple(range(40))])
def test_empty_and_many_groups(grouped_backend, rows):
    groups = groups_of(grouped_backend, [(m, 24, 64, 1) for m in rows])
    assert_all_accurate(grouped_backend(*lists(groups), alpha=1e-4), groups, [1e-4] * len(rows))
    assert grouped_backend([], [], [], []) == []


def test_outs_may_be_columns_of_one_matrix(grouped_backend):
    groups = groups_of(grouped_backend, [(30, 16, 128, 1), (30, 21, 64, 1)])
    matrix = torch.full((30, 40, 1), torch.nan, dtype=torch.bfloat16, device=grouped_backend.device)
    out = [matrix[:, :16], matrix[:, 16:37]]
    results = grouped_backend(*lists(groups), out, alpha=1e-4)
    assert all(result is given for result, given in zip(results, out, strict=True))
    assert_all_accurate(out, groups, [1e-4] * 2)
    assert matrix[:, 37:].isnan().all()


def test_gpumode_task(device):
    groups = [Operands.random(m, 256, 1, device, n=128) for m in (40, 170)]
    for group in groups:
        group.sfa.clamp_(max=0x38)
        group.sfb.clamp_(max=0x38)
    c = [torch.randn(len(x.a), 128, 1, device=device).half() for x in groups]
    data = (
        [(x.a, x.b, out) for x, out in zip(groups, c, strict=True)],
        [(x.sfa.cpu(), x.sfb.cpu()) for x in groups],
        [x.blocked()[2:] for x in groups],
        [(len(x.a), 128, 256, 1) for x in groups],
    )
    assert nv.gpumode.group_gemm(data)[1] is c[1]
    assert_all_accurate(c, groups, [1.0, 1.0])


def replace(name, index, make):
    return lambda given: given[name].__setitem__(index, make(given))


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda x: x["sfb"].pop(), ValueError, "sfb has 2 items; expected 3.*group 2"),
        (lambda x: x.update(a=x["a"][0]), TypeError, "a must be a list or tuple"),
        (lambda x: x.update(alpha=[1.0, 2.0]), ValueError, "alpha has 2 items"),
        (lambda x: x.update(alpha=[1.0, "2", 3.0]), TypeError, "group 1: alpha must be"),
        (lambda x: x.update(kernel="wgmma"), ValueError, "kernel is 'wgmma'"),
        (replace("b", 1, lambda x: None), TypeError, "group 1: b must be a torch.Tensor"),
        (replace("a", 2, lambda x: x["a"][2][:, :20]), ValueError, "group 2: a has K = 40"),
        (replace("sfa", 1, lambda x: x["sfa"][1][:2]), ValueError, "group 1: sfa has shape"),
        (replace("out", 2, lambda x: x["out"][2].bfloat16()), TypeError, "group 2: out must be"),
        (
            replace("out", 2, lambda x: x["out"][0]),
            ValueError,
            "group 2's out shares .* group 0's out",
        ),
        (
            replace("out", 0, lambda x: x["a"][1][:, :, 0].view(torch.half)[:, :8, None]),
            ValueError,
            "group 0's out shares memory with group 1's a",
        ),
    ],
)
def test_errors_name_the_group(spoil, error, message):
    groups = [Operands.random(4, 64, 1, "cpu", n=8) for _ in range(3)]
    out = [torch.full((4, 8, 1), 7.0).half() for _ in groups]
    given = dict(zip(Operands._fields, lists(groups), strict=True), out=list(out))
    spoil(given)
    with pytest.raises(error, match=message):
        nv.grouped_gemm(**given)
    assert all((tensor == 7).all() for tensor in out)


def test_a_refusal_names_the_group(grouped_backend):
    if grouped_backend.takes(48):
        pytest.skip("this kernel takes every K")
    groups = [Operands.random(m, k, 1, grouped_backend.device, n=8) for m, k in ((0, 48), (4, 48))]
    with pytest.raises(ValueError, match="group 1: K is 48"):
        grouped_backend(*lists(groups))


def test_a_graph_follows_its_inputs_with_the_same_bits(grouped_gpu):
    groups = groups_of(grouped_gpu, [(80, 2048, 1024, 1), (248, 3072, 2048, 1), (300, 64, 512, 2)])
    blocked = [x.blocked() for x in groups]
    graph, results = capture(lambda: grouped_gpu(*lists(blocked), alpha=1e-5))
    groups[1].a.random_(256)
    graph.replay()
    assert_all_accurate(results, groups, [1e-5] * 3)
    assert_same_bits_over_runs(
        lambda: torch.cat([x.flatten() for x in grouped_gpu(*lists(blocked), alpha=1e-5)])
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sixteen_groups_take_two_launches(grouped_gpu):
    blocked = lists([x.blocked() for x in groups_of(grouped_gpu, [(9, 64, 128, 1)] * 16)])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        grouped_gpu(*blocked)
        torch.cuda.synchronize()
    assert sum(event.device_type.name == "CUDA" for event in profile.events()) == 2
