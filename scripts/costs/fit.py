"""Fits each architecture's coefficients, first to the times and then also to the choices."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence

import torch

from nvfp4_gemv.backends import cost
from nvfp4_gemv.backends.expert_load import routings
from nvfp4_gemv.backends.target import Target
from nvfp4_gemv.dispatch.choice import Choice, candidates

from .timings import Timed, Timings

# Being the layers that most people run, these count as so many random ones.
PUBLISHED_WEIGHT = 128
OUTLIER = 0.03  # an error in a log time, past which it counts only linearly
# Estimates this close are a toss-up, which makes the cost of a wrong choice smooth.
TOSS_UP = 0.01
REGRET_WEIGHT = 1.0
# A choice this far behind, in log time, costs twice its regret, so that few are far off.
BAD_REGRET = 0.07
# Draws a term's coefficients in one family together, for the sake of tiles that seldom have it.
KINSHIP_WEIGHT = 2e-5
# More so for the memory term of `portable`. It hardly shows in a tile that the SMs limit, but it
# decides on the GPUs with slower memory that borrow it.
MEMORY_KINSHIP_WEIGHT = 2e-3
ITERATIONS = 600


def _contests(files: Iterable[Timings]) -> Iterator[tuple[Timed, Target, list[Choice]]]:
    """Each problem's candidates. `portable`'s also compete alone, as they do on Ampere."""
    for _, target, problems in files:
        for timed in (x for x in problems if x.sample != "held out"):
            choices = [x for x in candidates(timed.problem, target) if str(x) in timed.times]
            portable = [x for x in choices if x.kernel.is_reference]
            yield timed, target, choices
            if 1 < len(portable) < len(choices):
                yield timed, target, portable


class Table:
    """Every timed candidate's terms, as matrices that turn coefficients into estimates."""

    def __init__(self, files: Iterable[Timings]) -> None:
        self.names: dict[tuple[str, str], int] = {}
        entries: list[tuple[int, int, float]] = []  # part of a step, coefficient, count
        step_cases, case_choices, choice_problems = list[int](), list[int](), list[int]()
        times, weights, shares = list[float](), list[float](), list[float]()
        for (problem, sample, timed), target, choices in _contests(files):
            for choice in choices:
                for case, time in zip(routings(problem), timed[str(choice)], strict=True):
                    for step in choice.kernel.steps(case, choice.config, target):
                        memory = {"memory": step.memory_bytes / target.memory_rate}
                        for part, terms in enumerate((memory, step.streaming, step.serial)):
                            entries += self._entries(3 * len(step_cases) + part, step.model, terms)
                        step_cases.append(len(times))
                    case_choices.append(len(choice_problems))
                    times.append(time)
                shares += routings(problem).values()
                choice_problems.append(len(weights))
            weights.append(PUBLISHED_WEIGHT if sample == "published" else 1.0)
        rows, columns, counts = map(torch.tensor, zip(*entries, strict=True))
        self.rows, self.columns, self.counts = rows, columns, counts.float()
        self.step_cases, self.case_choices, self.choice_problems = map(
            torch.tensor, (step_cases, case_choices, choice_problems)
        )
        self.log_times, self.weights = torch.tensor(times).log(), torch.tensor(weights)
        self.case_weights = torch.tensor(shares)
        kinds: dict[tuple[str, str], int] = {}
        self.kin = torch.tensor(
            [kinds.setdefault((re.sub(r"\.\d.*", "", x), y), len(kinds)) for x, y in self.names]
        )
        is_borrowed = [x.startswith("portable") and y == "memory" for x, y in self.names]
        self.kinship = torch.where(torch.tensor(is_borrowed), MEMORY_KINSHIP_WEIGHT, KINSHIP_WEIGHT)
        own = self._of_choices(self.log_times)
        self.regrets = own - self._least(own)

    def _entries(self, row: int, model: str, terms: cost.Terms) -> list[tuple[int, int, float]]:
        columns = [self.names.setdefault((model, name), len(self.names)) for name in terms]
        return [(row, *pair) for pair in zip(columns, terms.values(), strict=True) if pair[1]]

    def _of_choices(self, logs: torch.Tensor) -> torch.Tensor:
        """The weighted mean over a choice's routings."""
        return _sums(logs * self.case_weights, self.case_choices)

    def _least(self, of_choices: torch.Tensor) -> torch.Tensor:
        """For each choice, the least of its problem's."""
        start = torch.full_like(self.weights, torch.inf)
        least = start.scatter_reduce(0, self.choice_problems, of_choices, "amin")
        return least[self.choice_problems]

    def start(self) -> torch.Tensor:
        """Logs of coefficients with which each term takes about a twentieth of its usual launch."""
        times = self.log_times[self.step_cases[self.rows // 3]]
        logs = torch.zeros(len(self.names)).scatter_reduce(
            0, self.columns, times - self.counts.log(), "mean", include_self=False
        )
        is_memory = torch.tensor([name == "memory" for _, name in self.names])
        return torch.where(is_memory, 0.1, logs - 3)

    def log_estimates(self, logs: torch.Tensor) -> torch.Tensor:
        """As `cost.microseconds`."""
        terms = self.counts * logs.exp().index_select(0, self.columns)
        parts = terms.new_zeros(3 * len(self.step_cases)).index_add(0, self.rows, terms).view(-1, 3)
        steps = torch.linalg.vector_norm(parts[:, :2], cost.OVERLAP, 1) + parts[:, 2]
        return _sums(steps, self.step_cases).log()

    def loss(self, logs: torch.Tensor, regret_weight: float) -> torch.Tensor:
        estimated = self.log_estimates(logs)
        errors = torch.nn.functional.smooth_l1_loss(
            estimated, self.log_times, reduction="none", beta=OUTLIER
        )
        weights = self.weights[self.choice_problems]
        # A candidate that is far behind only has to stay there.
        matters = weights * (0.02 + (-4 * self.regrets).exp())
        error = (matters * self._of_choices(errors)).sum() / matters.sum()
        family_means = _sums(logs, self.kin) / self.kin.bincount()
        error += (self.kinship * (logs - family_means[self.kin]).square()).sum()
        own = self._of_choices(estimated)
        odds = ((self._least(own.detach()) - own) / TOSS_UP).exp()
        odds = odds / _sums(odds, self.choice_problems)[self.choice_problems]
        costs = self.regrets * (1 + self.regrets.clamp(max=0.5) / BAD_REGRET)
        return error + regret_weight * (weights * odds * costs).sum() / self.weights.sum()


def _sums(values: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
    return values.new_zeros(int(owners.max()) + 1).index_add(0, owners, values)


def fit(files: Sequence[Timings]) -> dict[str, cost.Terms]:
    table = Table(files)
    logs = table.start().requires_grad_()
    for regret_weight, rate in ((0.0, 0.1), (REGRET_WEIGHT, 0.02)):
        optimizer = torch.optim.Adam([logs], rate, betas=(0.9, 0.95))
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, ITERATIONS)
        for _ in range(ITERATIONS):
            optimizer.zero_grad()
            table.loss(logs, regret_weight).backward()
            optimizer.step()
            schedule.step()
    # A term that no timing of its family has, or that the fit has let fade away, costs nothing.
    is_timed = _sums(table.columns.bincount(minlength=len(logs)), table.kin)[table.kin] > 0
    matters = (logs - table.start() > -8) & is_timed
    models: dict[str, cost.Terms] = {}
    for (model, name), value in zip(table.names, (logs.exp() * matters).tolist(), strict=True):
        models.setdefault(model, {})[name] = float(f"{value:.3g}")
    return dict(sorted(models.items()))


def write_coefficients(files: Sequence[Timings]) -> None:
    """What is marked as reasoned stays, though a fitted value overrules it."""
    stored = json.loads(cost.COEFFICIENTS.read_bytes())
    for arch in sorted({str(file.target.arch) for file in files}):
        own = [file for file in files if file.target.arch == arch]
        fitted = {"timed on": [file.gpu for file in own], "fitted": fit(own)}
        stored[arch] = stored.get(arch, {}) | fitted
    cost.COEFFICIENTS.write_text(json.dumps(stored, indent=1) + "\n")
    cost.coefficients.cache_clear()
