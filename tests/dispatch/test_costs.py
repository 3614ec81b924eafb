"""The coefficients, the timings that they are fitted to, and the choices that they make."""

import itertools
import math
from statistics import mean

import pytest
import torch
from costs import fit, report, sampling, snapshot, timings

from nvfp4_gemv.backends import cost, expert_load
from nvfp4_gemv.core.problems import Experts, Gemv
from nvfp4_gemv.dispatch.choice import candidates, estimates


def test_the_choices_are_those_of_the_snapshot():
    """After a change that is meant, run `PYTHONPATH=scripts python -m costs snapshot`."""
    assert snapshot.text().splitlines() == snapshot.FILE.read_text(encoding="utf-8").splitlines()


@pytest.mark.parametrize("gpu", snapshot.GPUS)
def test_every_candidate_has_an_estimate(gpu):
    target = snapshot.GPUS[gpu]
    drawn = itertools.islice(sampling.random_problems(7), 500)
    for problem in (*snapshot.problems_for(target), *drawn):
        for choice, time in estimates(problem, target).items():
            assert 1 < time < math.inf, (problem, choice)


@pytest.mark.parametrize("path", sorted(timings.FOLDER.glob("*.json.gz")), ids=lambda x: x.name)
def test_the_choices_are_near_the_best_of_the_kept_timings(path):
    """Nothing is timed here. It fails if the terms change and the fit is not run again."""
    _, target, problems = timings.read(path)
    held_out = [x for x in problems if x.sample == "held out"]
    assert len(held_out) == 300
    assert not {x.problem for x in held_out} & {x.problem for x in problems if x not in held_out}
    assert mean(report.slowdown(x, target) for x in held_out) < 1.03


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "row_tiles"),
    [(1, 128, 8, 12), (9, 128, 8, 3), (44, 8, 2, 16), (64, 64, 6, 4), (512, 32, 4, 56)],
)
def test_the_rounds_of_tiles_are_those_of_random_routing(tokens, experts, top_k, row_tiles):
    logits = torch.rand(400, tokens, experts, generator=torch.Generator().manual_seed(0))
    counts = torch.zeros_like(logits).scatter_(2, logits.topk(top_k).indices, 1).sum(1)
    drawn = (counts / 16).ceil().sum(1)
    pieces = expert_load.pieces(Experts(tokens * top_k, 128, 256, experts, top_k=top_k), 16)
    assert pieces.mean == pytest.approx(drawn.mean().item(), rel=0.03)
    rounds = (drawn * row_tiles / 132).ceil().mean().item()
    assert pieces.rounds(row_tiles, 132) == pytest.approx(rounds, rel=0.1)


def test_the_fit_finds_the_coefficients_that_made_some_timings(tmp_path, monkeypatch):
    target, problems = snapshot.GPUS["A100"], sampling.random_problems(3)
    timed = [
        timings.Timed(x, "random", {str(k): [2 * v] for k, v in estimates(x, target).items()})
        for x in itertools.islice((x for x in problems if isinstance(x, Gemv)), 60)
    ]
    timings.write(timings.Timings("half as fast", target, timed), tmp_path / "slow.json.gz")
    copy = tmp_path / "coefficients.json"
    copy.write_bytes(cost.COEFFICIENTS.read_bytes())
    with monkeypatch.context() as patch:
        patch.setattr(cost, "COEFFICIENTS", copy)
        try:
            fit.write_coefficients([timings.read(tmp_path / "slow.json.gz")])
            errors = [
                abs(math.log(estimates(x.problem, target)[choice] / x.times[str(choice)][0]))
                for x in timed
                for choice in candidates(x.problem, target)
            ]
        finally:
            cost.coefficients.cache_clear()
    assert mean(errors) < 0.1
