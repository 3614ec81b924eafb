import functools

import pytest
import torch
from support import assert_accurate, capture

import nvfp4_gemv as nv
from nvfp4_gemv import tuning
from nvfp4_gemv.testing.reference import Operands, random_values, random_weight

pytestmark = pytest.mark.timed
CASE = tuning.Case("gemv", torch.device("cpu"), "a problem")


@pytest.fixture(autouse=True)
def no_winners(monkeypatch):
    monkeypatch.setattr(tuning, "_winners", {})
    monkeypatch.setattr(tuning, "in_use", False)


def race(times, default, wrong=()):
    right, last = torch.tensor([1000, -3, 0, torch.inf, torch.nan]).half(), []

    def trial(name):
        if name == "unfit":
            raise ValueError("K is 48")
        last.append(name)
        return [right, right + torch.tensor([0, 0.5 * (name in wrong), 0, 0, 0]).half()]

    def timer(call):
        call()
        return times[last[-1]]

    return tuning.race(CASE, ["unfit", *times], default, trial, timer)


def test_the_fastest_wins_if_it_is_clearly_faster():
    times = {"ring": 10.0, "portable": 9.9, "wgmma": 12.0}
    assert race(times, "wgmma") == ("gemv", "a problem", times, "portable")
    assert race(times, "ring").winner == "ring"


def test_a_wrong_kernel_is_dropped_even_if_it_is_the_default():
    with pytest.warns(UserWarning, match="'ring' disagrees"):
        tuned = race({"ring": 1.0, "portable": 9.0}, "ring", wrong=["ring"])
    assert (tuned.microseconds, tuned.winner) == ({"portable": 9.0}, "portable")


def calls(device):
    """Each has more than one kernel on every GPU from Hopper on."""
    matrices, vector = (Operands.random(300, 1024, 2, device, n=n) for n in (40, 1))
    x, weight = random_values((3, 1024), torch.bfloat16, device), random_weight((64, 1024), device)
    offsets = torch.tensor([1, 3], dtype=torch.int32, device=device)
    return [
        functools.partial(nv.gemv, *vector, alpha=1e-5),
        functools.partial(nv.gemm, *matrices, alpha=1e-5),
        lambda **options: nv.grouped_gemm(*zip(matrices), alpha=1e-5, **options)[0],
        functools.partial(nv.linear, x, weight),
        functools.partial(nv.linear, nv.quantize(x), weight),
        functools.partial(nv.grouped_linear, x, random_weight((2, 64, 1024), device), offsets),
    ]


def test_cpu_calls_are_left_alone():
    with nv.autotune() as report:
        for call in calls("cpu"):
            assert torch.equal(call(), call(kernel="cpu"))
    assert report == []


@pytest.mark.gpu
def test_each_problem_is_timed_once_and_its_winner_stays(monkeypatch):
    monkeypatch.setattr(tuning, "MARGIN", 100)  # so that the default loses
    for call in calls("cuda"):
        with nv.autotune() as report:
            call(), call()
        (tuned,) = report
        assert tuned.microseconds["portable"] > 1
        runs = []
        for run in (call, functools.partial(call, kernel=tuned.winner)):
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as seen:
                result = run()
            runs.append(([x.name for x in seen.events() if "nvfp4" in x.name], result.tolist()))
        assert runs[0] == runs[1]


@pytest.mark.gpu
def test_out_is_scaled_once_and_inputs_stay():
    operands = Operands.random(70, 256, 1, "cuda", n=40)
    before, out = [x.clone() for x in operands], torch.ones(70, 40, 1, device="cuda").half()
    with nv.autotune() as report:
        nv.gemm(*operands, out, alpha=1e-5, beta=2.0)
    product = operands.expected(1e-5)
    assert_accurate(out, type(product)(product.values + 2, product.magnitudes + 2))
    assert len(report) == 1
    assert all(map(torch.equal, operands, before))


@pytest.mark.gpu
def test_nothing_is_timed_during_capture():
    operands = Operands.random(70, 256, 1, "cuda")
    with nv.autotune() as report:
        graph, result = capture(lambda: nv.gemv(*operands, alpha=1e-5))
    graph.replay()
    assert_accurate(result, operands.expected(1e-5))
    assert report == []
