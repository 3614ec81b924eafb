"""The MoE suites. On the CPU, a contestant's time is whatever it says."""

import pytest
import torch

import nvfp4_gemv as nv
from nvfp4_gemv.bench import moe as suites
from nvfp4_gemv.bench import moe_peers, timing
from nvfp4_gemv.testing.reference import random_values, random_weight

SMALL = suites.Mixture(16, 2, 64, 32)


@pytest.fixture
def on_cpu(monkeypatch):
    def tokens(*shape):
        return random_values(shape, torch.bfloat16, "cpu")

    def weight(shape, device, seed=0):
        return random_weight(shape, "cpu", seed)

    def graph_time(calls, *unused):
        return getattr(calls[0].func, "time", 10.0)

    monkeypatch.setattr(suites, "random_tokens", tokens)
    monkeypatch.setattr(suites, "random_weight", weight)
    monkeypatch.setattr(timing, "graph_time", graph_time)
    monkeypatch.setattr(timing, "release_memory", lambda: None)
    monkeypatch.setattr(moe_peers, "find_spec", lambda name: None)
    yield
    suites._weights.cache_clear()
    suites._peer.cache_clear()


def peer(*times, factor=1):
    def setting(weights, time):
        def layer(x, *route):
            return factor * nv.moe(x, *weights, *route)

        layer.time = time
        return layer

    return lambda *weights: [setting(weights, time) for time in times]


def test_the_speed_up_is_on_the_best_setting_of_the_better_peer(on_cpu, monkeypatch):
    monkeypatch.setattr(suites, "PEERS", {"Humming": peer(30.0, 15.0), "Marlin": peer(20.0)})
    few, many = (suites.measure(SMALL, tokens) for tokens in (8, 256))
    assert (few["Humming"], few["Marlin"], few["speed-up"]) == (15, 20, 1.5)
    assert (few["fp8 speed-up"], many["fp8 speed-up"]) == (None, 1.5)
    (summary,) = suites.SUITES["moe"].summarize([many, many | {"speed-up": 6.0}])
    assert (summary["geomean speed-up"], summary["least speed-up"]) == pytest.approx((3, 1.5))


def test_without_peers_their_columns_are_empty(on_cpu):
    row = suites.measure(SMALL, 1)
    assert (row["ours"], row["Humming"], row["Marlin"], row["speed-up"]) == (10, None, None, None)
    assert suites.SUITES["moe"].summarize([row])[0]["geomean speed-up"] is None


def test_a_wrong_peer_is_not_timed(on_cpu, monkeypatch):
    monkeypatch.setitem(suites.PEERS, "Marlin", peer(1.0, factor=1.1))
    with pytest.raises(RuntimeError, match="Marlin's result is off by"):
        suites.measure(SMALL, 8)


def test_a_rank_and_its_plain_case_have_the_same_products(on_cpu, monkeypatch):
    seen = []
    monkeypatch.setattr(timing, "graph_time", lambda calls, *unused: seen.append(calls) or 1.0)
    suites.measure_rank(SMALL, 64)
    for own, plain in zip(*seen[:2], strict=True):
        ids, plain_ids = own.args[1], plain.args[1]
        assert (ids == -1).float().mean() > 0.75
        assert torch.equal(ids[ids >= 0], plain_ids.flatten())


def test_skewed_routing_has_busy_experts(on_cpu):
    level, skewed = (suites.random_batch(SMALL, 512, x).ids.flatten().bincount() for x in (0, 1))
    assert level.max() < 2 * 64 < 4 * 64 < skewed.max()


@pytest.mark.gpu
@pytest.mark.timed
def test_each_kind_of_case_is_timed():
    plain, relu2 = suites.Mixture(16, 2, 512, 256), suites.Mixture(16, 2, 512, 384, "relu2")
    rows = (
        suites.measure(plain, 256),
        suites.measure(plain, 8, ampere=True),
        suites.measure_rank(plain, 64),
        suites.measure_cliff("relu2", relu2, plain, 8),
    )
    assert all(1 < row["ours"] < 1000 for row in rows)
