import json
import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch

import nvfp4_gemv as nv
from nvfp4_gemv.bench.chart import linear_chart
from nvfp4_gemv.bench.suite import format_table, geometric_means
from nvfp4_gemv.cli import main
from nvfp4_gemv.cli.bench import SUITES
from nvfp4_gemv.cli.progress import progress
from nvfp4_gemv.testing import cases


def test_info_as_a_module():
    output = subprocess.check_output([sys.executable, "-m", "nvfp4_gemv", "info"], text=True)
    assert f"torch {torch.__version__}" in output
    assert re.search(r"gemv: auto, (\w+, )*cpu\n", output)


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"nvfp4_gemv {nv.__version__}\n"


def test_help_has_a_line_for_each_suite(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["bench", "--help"])
    lines = capsys.readouterr().out.split("\nsuites:\n")[1].splitlines()
    assert [line.split(maxsplit=1) for line in lines] == [[x, y.title] for x, y in SUITES.items()]


def test_progress_leaves_nothing_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with progress("1/2"):
        assert capsys.readouterr().err == "1/2\r"
    assert capsys.readouterr().err == "   \r"


def test_a_reader_that_leaves_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "nvfp4_gemv", "info"]
    with os.fdopen(writer) as output:
        result = subprocess.run(command, stdout=output, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr) == (141, "")


def test_demo(capsys):
    assert main(["demo", "-m", "300", "-k", "512"]) == 0
    labels = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert {"device", "kernel", "error", "speed"} <= set(labels)


def test_check_passes(device, capsys):
    assert main(["check", "--quick", "--device", device]) == 0
    report, log = capsys.readouterr()
    assert "All cases match" in report
    rows = re.findall(r"^\| +(\S+) \| +(\S+) \| +\d+ \|", report, re.M)
    steps = [f"{i}/{len(rows)}: {op}, {kernel}" for i, (op, kernel) in enumerate(rows, 1)]
    assert steps and log.splitlines() == steps


def test_check_catches_a_wrong_kernel(monkeypatch, capsys):
    right = cases.gemv
    monkeypatch.setattr(cases, "gemv", lambda *a, **k: right(*a, **k) * 1.02)
    assert main(["check", "--device", "cpu"]) == 1
    assert "FAILED gemv, cpu, M=7 K=80 L=3 linear torch.float16" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo", "-k", "40"], "K = 40"),
        (["bench", "nonsense"], "the suite is 'nonsense'"),
        (["check", "--device", "cuda:99"], "cuda:99"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--json", "--chart"])
def test_bench_checks_its_files_first(tmp_path, capsys, monkeypatch, option):
    monkeypatch.setattr("nvfp4_gemv.cli.bench.require_real_timings", lambda name: sys.exit("work"))
    file = tmp_path / "results"
    file.write_text("mine")
    for arguments, message in [
        ([file], f"would destroy {file}"),
        ([tmp_path / "absent/results"], "No such file"),
        ([tmp_path, "--force"], "Is a directory"),
    ]:
        assert main(["bench", option, *map(str, arguments)]) == 2
        assert message in capsys.readouterr().err
    for arguments in ([file, "--force"], [tmp_path / "new"]):
        with pytest.raises(SystemExit, match="work"):
            main(["bench", option, *map(str, arguments)])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.gpu
@pytest.mark.timed
def test_bench_json(capsys):
    assert main(["bench", "gemv", "--json"]) == 0
    suite = json.loads(capsys.readouterr().out)["suites"]["gemv"]
    assert len(suite["rows"]) == 6
    assert [row["scales"] for row in suite["summary"]] == ["linear", "blocked"]


def test_chart_is_an_svg_of_the_speed_ups():
    summary = [
        {"tokens": 8, "geomean chained": 10.0, "geomean Humming": None, "geomean cuBLAS bf16": 25.0}
    ]
    labels = [node.text for node in ElementTree.fromstring(linear_chart(summary, "a GPU"))]
    assert "2.50" in labels
    assert "Humming" not in labels


def test_summary_table():
    rows = [{"n": 1, "t": 2.0}, {"n": 1, "t": 8.0}, {"n": 2, "t": None}]
    assert format_table(geometric_means(rows, "n", ["t"])).splitlines() == [
        "| n | geomean t |",
        "| - | --------- |",
        "| 1 |      4.00 |",
        "| 2 |         - |",
    ]
