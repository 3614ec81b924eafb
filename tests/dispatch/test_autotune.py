"""autotune, its file, and a toy kernel that shows what adding a kernel takes."""

import contextlib
import functools
import json
from typing import NamedTuple

import pytest
import torch
from support import assert_accurate, capture, forget_plans

import nvfp4_gemv as nv
from nvfp4_gemv import backends
from nvfp4_gemv._native import INSTRUCTION_SETS
from nvfp4_gemv.backends.cpu.in_torch import CpuLinear
from nvfp4_gemv.backends.kernel import Kernel
from nvfp4_gemv.cli import main
from nvfp4_gemv.core.problems import Linear
from nvfp4_gemv.dispatch import tuning
from nvfp4_gemv.testing.reference import Operands, exact_linear, random_values, random_weight

pytestmark = pytest.mark.timed
X, WEIGHT = random_values((3, 64), torch.float16, "cpu"), random_weight((24, 64), "cpu")


class ToyConfig(NamedTuple):
    microseconds: int
    error_percent: int = 0


class Toy(Kernel):
    name = "toy"
    op = "linear"
    k_multiple = 64

    def __init__(self):
        self.offered, self.launches = [ToyConfig(20), ToyConfig(5)], []

    def runs_on(self, target):
        return not target.is_gpu

    def configs(self, problem, target):
        return self.offered

    def launch(self, operands, config):
        self.launches.append(config)
        CpuLinear().launch(operands, ())
        operands.epilogue.out.mul_(1 + config.error_percent / 100)


def restart(monkeypatch):
    """As a new process would be."""
    for name, value in (("_winners", {}), ("_files", {}), ("in_use", False)):
        monkeypatch.setattr(tuning, name, value)
    tuning.load_from_environment.cache_clear()
    forget_plans()


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    restart(monkeypatch)
    yield
    forget_plans()


@pytest.fixture
def toy(monkeypatch):
    """Registered, on a CPU that passes for a GPU on which the built-in kernel takes 10 µs."""
    kernel = Toy()
    built_in = list(backends.KERNELS)
    backends.KERNELS[:] = [*(x for x in built_in if x.name not in INSTRUCTION_SETS), kernel]

    def timer(call):
        before = len(kernel.launches)
        call()
        return kernel.launches[-1].microseconds if len(kernel.launches) > before else 10

    monkeypatch.setattr(tuning, "_device_name", lambda device: "a GPU")
    monkeypatch.setattr(tuning, "_timer_for", lambda device: contextlib.nullcontext(timer))
    yield kernel
    backends.KERNELS[:] = built_in


def served_by(toy):
    toy.launches.clear()
    assert_accurate(nv.linear(X, WEIGHT), exact_linear(X, WEIGHT))
    return toy.launches


def tune(**options):
    with nv.autotune(**options) as report:
        nv.linear(X, WEIGHT)
    return report


def test_a_new_kernel_is_reached_by_name(toy):
    assert nv.kernels("linear", "cpu") == ["auto", "cpu", "toy"]
    assert_accurate(nv.linear(X, WEIGHT, kernel="toy"), exact_linear(X, WEIGHT))
    assert toy.launches == [ToyConfig(20)]
    with pytest.raises(ValueError, match="K is 48; kernel 'toy' expects a multiple of 64"):
        nv.linear(X[:, :48], WEIGHT.columns(0, 48), kernel="toy")


def test_a_new_kernel_is_reached_by_check(toy, capsys):
    toy.offered = [ToyConfig(5, error_percent=2)]
    assert main(["check", "--device", "cpu"]) == 1
    failures = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAILED")]
    assert failures
    assert all(line.startswith("FAILED linear, toy,") for line in failures)


def test_a_new_kernels_fastest_configuration_wins(toy):
    assert served_by(toy) == []
    (tuned,) = tune()
    assert tuned[:4] == ("linear", Linear(3, 24, 64), {"cpu": 10, "toy": 5}, "toy")
    assert tuned.config == ToyConfig(5)
    assert tuned.trials["toy(microseconds=20, error_percent=0)"] == 20
    assert served_by(toy) == [ToyConfig(5)]
    assert tune() == []


def test_the_default_stays_unless_clearly_beaten(toy):
    toy.offered = [ToyConfig(9.9)]
    assert tune()[0].winner == "cpu"


def test_a_wrong_configuration_is_dropped(toy):
    toy.offered = [ToyConfig(1, error_percent=1), ToyConfig(5)]
    with pytest.warns(UserWarning, match=r"toy\(microseconds=1, error_percent=1\) disagrees"):
        assert tune()[0].config == ToyConfig(5)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_cache_serves_the_next_process(toy, monkeypatch, tmp_path, encoding):
    path = tmp_path / "tuning.json"
    tune(cache=path)
    path.write_text(path.read_text(), encoding, newline="\r\n")
    restart(monkeypatch)
    monkeypatch.setenv("NVFP4_GEMV_TUNING", str(path))
    assert served_by(toy) == [ToyConfig(5)]
    monkeypatch.delenv("NVFP4_GEMV_TUNING")
    restart(monkeypatch)
    assert tune(cache=str(path)) == []
    assert served_by(toy) == [ToyConfig(5)]


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda text: text[:-20], "line"),
        (lambda text: "", "line 1"),
        (lambda text: "[1, 2]", "not one that autotune wrote"),
        (lambda text: '{"hidden_size": 4096}', "not one that autotune wrote"),
        (lambda text: text.replace(nv.__version__, "0.0.1"), "it is from nvfp4_gemv 0.0.1"),
        (lambda text: text.replace("a GPU", "a B200"), "tuned on a B200, and this is a GPU"),
        (lambda text: text.replace("microseconds=5", "microseconds=6"), "is no candidate"),
    ],
)
def test_a_stale_or_damaged_file_is_ignored(toy, monkeypatch, tmp_path, spoil, reason):
    path = tmp_path / "tuning.json"
    tune(cache=path)
    path.write_text(spoil(path.read_text()))
    restart(monkeypatch)
    monkeypatch.setenv("NVFP4_GEMV_TUNING", str(path))
    with pytest.warns(UserWarning, match=f"Ignoring the tuning file {path}: .*{reason}") as caught:
        assert served_by(toy) == served_by(toy) == []
    assert len(caught) == 1


def test_saving_loses_nothing(toy, tmp_path):
    others, mistaken = tmp_path / "others.json", tmp_path / "config.json"
    others.write_text('{"nvfp4_gemv 0.0.1": {"a B200": {"a problem": "a winner"}}}')
    mistaken.write_text('{"hidden_size": 4096}')
    for path in (others, mistaken):
        with pytest.warns(UserWarning, match="Ignoring"):
            tune(cache=path)
        assert "toy(microseconds=5" in path.read_text()
    assert "nvfp4_gemv 0.0.1" in json.loads(others.read_text())
    assert (tmp_path / "config.json.bak").read_text() == '{"hidden_size": 4096}'
    assert len(list(tmp_path.iterdir())) == 3


def test_saving_keeps_an_older_backup_and_the_mode(toy, tmp_path):
    path, backup = tmp_path / "tuning.json", tmp_path / "tuning.json.bak"
    backup.write_text("first")
    path.write_text("second")
    path.chmod(0o640)
    with pytest.warns(UserWarning, match="Ignoring"):
        tune(cache=path)
    tune(cache=path)
    assert [x.read_text() for x in sorted(tmp_path.glob("*.json.*"))] == ["first", "second"]
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_path_that_cannot_work_is_named(toy, monkeypatch, tmp_path):
    for path in (tmp_path, tmp_path / "no folder" / "tuning.json"):
        with pytest.raises(ValueError, match=f"cache is {path}; expected a file"):
            tune(cache=path)
    monkeypatch.setenv("NVFP4_GEMV_TUNING", str(tmp_path / "missing.json"))
    with pytest.warns(UserWarning, match="No such file"):
        assert served_by(toy) == []


def calls(device):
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


def test_each_instruction_set_of_the_cpu_is_timed(tmp_path):
    for call in calls("cpu"):
        with nv.autotune(tmp_path / "tuning.json") as report:
            result = call()
        (tuned,) = report
        assert tuned.microseconds.keys() == {*INSTRUCTION_SETS, "cpu"}
        assert torch.equal(result, call(kernel=tuned.winner))


@pytest.mark.gpu
def test_each_problem_is_timed_once_and_its_winner_stays(monkeypatch, tmp_path):
    monkeypatch.setattr(tuning, "MARGIN", 100)  # so that the default loses
    path, reports = tmp_path / "tuning.json", []
    for call in calls("cuda"):
        with nv.autotune(path) as report:
            call(), call()
        (tuned,) = report
        assert tuned.microseconds["portable"] > 1
        assert len(tuned.trials) > len(tuned.microseconds)
        reports.append(tuned)

    restart(monkeypatch)
    monkeypatch.setenv("NVFP4_GEMV_TUNING", str(path))
    launches = []
    for kernel in backends.KERNELS:
        monkeypatch.setattr(
            kernel, "launch", lambda _, config, name=kernel.name: launches.append((name, config))
        )
    for call in calls("cuda"):
        call()
    assert launches == [(tuned.winner, tuned.config) for tuned in reports]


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
