"""A call that comes again is repeated by C++, and gives what Python would."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils._pytree import tree_leaves

import nvfp4_gemv as nv
from nvfp4_gemv.core import repeat
from nvfp4_gemv.ops.fp8_linear import fp8_linear

N, K = 128, 256


@pytest.fixture
def repeats(monkeypatch):
    """Has an item for each call that C++ has served."""
    served, run = [], repeat._repeat

    def counted(*arguments):
        results = run(*arguments)
        served.extend(results[:1])
        return results

    monkeypatch.setattr(repeat, "_repeat", counted)
    return served


def values(device, *shape):
    return torch.randn(shape, device=device).bfloat16()


def packed(device, *shape):
    with repeat.paused("a test"):
        return nv.quantize(values(device, *shape))


def raw(device, *shapes):
    a, b = (packed(device, *shape) for shape in shapes)
    return a.data, b.data, a.scales, b.scales


def mixture(device, tokens):
    shares, ids = values(device, tokens, 8).topk(2)
    experts = packed(device, 8, 2 * N, K), packed(device, 8, K, N)
    return values(device, tokens, K), *experts, ids, shares


def ends(device):
    return torch.randint(10, (4,), device=device, dtype=torch.int32).sort().values


def fp8_operands(device):
    codes = values(device, N, K).to(torch.float8_e4m3fn)
    return values(device, 3, K), codes, values(device, 1, 2).float(), (128, 128)


CALLS = {
    "linear": (nv.linear, lambda on: (values(on, 2, 3, K), packed(on, N, K), values(on, N))),
    "linear of many": (nv.linear, lambda on: (values(on, 200, K), packed(on, N, K))),
    "gated": (
        lambda *given: nv.linear(*given, gated=True),
        lambda on: (values(on, K), packed(on, N, K).to_layout("blocked")),
    ),
    "with a gradient": (nv.linear, lambda on: (values(on, K).requires_grad_(), packed(on, N, K))),
    "experts": (
        nv.grouped_linear,
        lambda on: (values(on, 9, K), packed(on, 4, N, K), ends(on), values(on, 4, N)),
    ),
    "gemv": (lambda *given: nv.gemv(*given, alpha=-0.3), lambda on: raw(on, (96, K), (1, K))),
    "gemm": (
        lambda *given: nv.gemm(*given[:4], alpha=given[4], out_dtype=torch.bfloat16),
        lambda on: (*raw(on, (96, K), (40, K)), values(on).float()),
    ),
    "gemm of tensors": (nv.gemm, lambda on: (packed(on, 3, 24, K), packed(on, 3, N, K))),
    "dequantize": (nv.NVFP4Tensor.dequantize, lambda on: (packed(on, N, K),)),
    "quantize": (nv.quantize, lambda on: (values(on, 5, K), values(on, 5, 1).float().exp())),
}
ON_A_GPU = {
    "fitted": (nv.quantize, lambda on: (values(on, N, K).requires_grad_(),)),
    "moe": (nv.moe, lambda on: mixture(on, 1)),
    "moe of many": (nv.moe, lambda on: mixture(on, 300)),
    "fp8": (fp8_linear, fp8_operands),
}


def bits(result):
    return [x.detach().flatten().view(torch.uint8).tolist() for x in tree_leaves(result)]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CALLS | ON_A_GPU)
def test_other_tensors_give_pythons_bits(device, repeats, name, mode):
    call, operands = (CALLS | ON_A_GPU)[name]
    sets = [operands(device) for _ in range(5)]
    with mode():
        with repeat.paused("a test"):
            expected = [call(*given) for given in sets]
        results = [call(*given) for given in sets]
    assert len(repeats) == 3 or (device == "cpu" and name in ON_A_GPU)
    assert bits(results) == bits(expected)
    for ours, theirs in zip(tree_leaves(results), tree_leaves(expected), strict=True):
        for fact in ("shape", "dtype", "requires_grad"):
            assert getattr(ours, fact) == getattr(theirs, fact)


def test_tensors_that_differ_in_one_fact_are_not_taken_for_each_other(device, repeats):
    weight, memory = packed(device, N, K), values(device, 8 * K)
    kinds = [
        memory[: 2 * K].view(2, K),
        memory[1 : 2 * K + 1].view(2, K),
        memory.view(2, -1)[:, :K],
        memory[: 2 * K].view(K, 2).T,
        memory[: 2 * K].view(1, 2, K),
        memory[: 2 * K].view(2, K).half(),
    ]
    with repeat.paused("a test"):
        expected = [nv.linear(x, weight) for x in kinds]
    for _ in range(3):
        assert all(map(torch.equal, (nv.linear(x, weight) for x in kinds), expected))
    assert len(repeats) == 4  # two need a copy
    with pytest.raises(ValueError, match="bias"):
        nv.linear(kinds[0], weight, memory[:3])


def test_a_tensor_that_was_passed_twice_is_two_inputs(device, repeats):
    a, b = packed(device, 24, K), packed(device, 24, K)
    expected = nv.gemm(a, b)
    nv.gemm(a, a), nv.gemm(a, a)
    assert torch.equal(nv.gemm(a, b), expected) and len(repeats) == 2


def test_tensors_whose_memory_does_not_hold_their_values(device, repeats):
    x, weight = values(device, 2, K), packed(device, N, K)
    for _ in range(3):
        expected = nv.linear(-x, weight)
    assert len(repeats) == 1
    assert torch.equal(nv.linear(torch._neg_view(x), weight), expected)
    without_memory = torch._efficientzerotensor(2, K, dtype=x.dtype, device=device)
    with pytest.raises((ValueError, RuntimeError), match="K contiguous"):
        nv.linear(without_memory, weight)


OUTSIDER = torch.ones(())


def unseen_work(x):
    repeat.do_not_repeat()
    return x * x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 1,
        lambda x: x * 2,
        lambda x: x * OUTSIDER,
        lambda x: (x * x).view(torch.int32),
        lambda x: x * x if x[0] > 0 else x,
        lambda x: x * x * x * x * x * x * x * x * x * x,
        unseen_work,
        lambda x: torch.ops.nvfp4_gemv.quantize(x[None], x[0])[0],  # an operator in Python
    ],
)
def test_what_cannot_be_recorded_stays_in_python(repeats, function):
    for x in torch.rand(4, 16):
        assert torch.equal(repeat.repeated(function, [x]), function(x))
    assert not repeats


def test_torch_func_sees_whole_operators(device):
    x, weight = values(device, N, K), packed(device, N, K)

    def factors(x):
        return weight.dequantize(x.dtype) + nv.quantize(x, 1.0).dequantize(x.dtype)

    assert torch.equal(torch.func.grad(lambda x: (x * factors(x)).sum())(x), factors(x))
    functional = torch.func.functionalize(lambda x: nv.linear(x, weight))
    assert torch.equal(functional(x), nv.linear(x, weight))


def test_autotune_races_a_call_that_was_recorded(repeats):
    x, weight = values("cpu", 7, 48), packed("cpu", 11, 48)
    for _ in range(3):
        nv.linear(x, weight)
    assert len(repeats) == 1
    with nv.autotune() as report:
        nv.linear(x, weight)
    assert len(report) == 1


def test_threads_record_and_repeat_at_once(device, repeats):
    weight, tokens = packed(device, N, K), [values(device, 1 + i % 5, K) for i in range(60)]
    with repeat.paused("a test"):
        expected = [nv.linear(x, weight) for x in tokens]
    barrier = threading.Barrier(4, timeout=60)

    def work(_):
        barrier.wait()
        return [nv.linear(x, weight) for x in tokens]

    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(work, range(4)):
            assert all(map(torch.equal, results, expected))
    assert len(repeats) > 150
