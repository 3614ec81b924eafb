"""Keeps the cost model's coefficients. CONTRIBUTING.md says how."""

from __future__ import annotations

import argparse
import itertools
import time
from pathlib import Path

import torch

from nvfp4_gemv.backends.target import target_of

from . import fit, measure, report, snapshot, timings


def time_this_gpu(path: Path, seconds: float) -> None:
    if path.exists() or not path.parent.is_dir():
        raise SystemExit(f"{path} exists, or its folder does not; expected a new file")
    end = time.monotonic() + seconds
    timed = list(itertools.takewhile(lambda _: time.monotonic() < end, measure.measure()))
    target = target_of(torch.device("cuda"))
    timings.write(timings.Timings(torch.cuda.get_device_name(), target, timed), path)
    print(f"Wrote {path}: {len(timed)} problems")


parser = argparse.ArgumentParser(prog="python -m costs", description=__doc__)
commands = parser.add_subparsers(dest="command", required=True)
timing = commands.add_parser("time", help="time the candidates on this GPU")
timing.add_argument(
    "file", type=Path, help=f"a new .json.gz; `fit` reads those in {timings.FOLDER}"
)
timing.add_argument("--seconds", type=float, default=150)
commands.add_parser("fit", help="fit to the kept timings, and then do the next two")
commands.add_parser("snapshot", help="write down the choices for the tests")
commands.add_parser("report", help="say how far the choices are behind the best")
arguments = parser.parse_args()
if arguments.command == "time":
    time_this_gpu(arguments.file, arguments.seconds)
if arguments.command == "fit":
    fit.write_coefficients(timings.kept())
if arguments.command in ("fit", "snapshot"):
    snapshot.FILE.write_text(snapshot.text(), encoding="utf-8")
if arguments.command in ("fit", "report"):
    report.print_report(timings.kept())
