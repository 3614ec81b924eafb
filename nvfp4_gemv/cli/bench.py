"""Time the kernels on this machine, beside the floor and the peers."""

from __future__ import annotations

import argparse
import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import torch

from .._native import require_real_timings
from ..bench import (
    activations,
    ampere,
    backward,
    chart,
    cpu,
    decode,
    fp8_weights,
    gemm,
    gemv,
    host,
    linear,
    lora,
    moe,
    odd_shapes,
    routing,
)
from ..bench.suite import Row, Suite, format_table
from ..dispatch import kernels
from .info import describe_build, describe_device
from .outputs import require_writable
from .progress import progress

SUITES = {
    name: suite
    for module in (gemv, linear, gemm, moe, activations, ampere, odd_shapes, routing, decode, lora)
    for name, suite in module.SUITES.items()
}
SUITES |= backward.SUITES | host.SUITES | fp8_weights.SUITES | cpu.SUITES


def configure(parser: argparse.ArgumentParser) -> None:
    width = max(map(len, SUITES))
    lines = [f"  {name:{width}}  {suite.title}" for name, suite in SUITES.items()]
    parser.epilog = "\n".join(["suites:", *lines])
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.add_argument(
        "suites", nargs="*", help="any of the suites below (default: all that need a GPU)"
    )
    parser.add_argument(
        "--json",
        nargs="?",
        const="-",
        metavar="FILE",
        help="also write the results to FILE; with none, print them in place of the tables",
    )
    parser.add_argument("--chart", metavar="FILE", help="draw the linear suite as an SVG")
    parser.add_argument("--force", action="store_true", help="replace those files if they exist")


def _run_suite(name: str, suite: Suite) -> list[Row]:
    rows = []
    for number, case in enumerate(suite.cases, 1):
        with (
            progress(f"{name}: {number}/{len(suite.cases)}"),
            contextlib.redirect_stdout(sys.stderr),  # vLLM's log would spoil the JSON
        ):
            result = case()
        rows += result if isinstance(result, list) else [result]
    return rows


def _write(name: str, text: str, force: bool) -> None:
    require_writable(Path(name), force)  # another run may have made it since
    Path(name).write_text(text)


def run(args: argparse.Namespace) -> int:
    for name in args.suites:
        if name not in SUITES:
            raise ValueError(f"the suite is {name!r}; expected one of {', '.join(SUITES)}")
    if args.chart and args.suites and "linear" not in args.suites:
        raise ValueError("--chart draws the linear suite; add it to the suites")
    outputs = [Path(x) for x in (args.chart, None if args.json == "-" else args.json) if x]
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise ValueError(f"--json and --chart both name {args.chart}")
    for path in outputs:
        require_writable(path, args.force)
    require_real_timings("bench")
    names = args.suites or [name for name in SUITES if name not in cpu.SUITES]
    device = torch.device("cpu" if set(names) <= cpu.SUITES.keys() else "cuda")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("bench needs a GPU, and torch sees none; `bench cpu` times the CPU")
    kernels("gemv", device)  # says so if this build cannot run here

    tables = args.json != "-"
    report: dict[str, Any] = {
        "build": describe_build(),
        "device": describe_device(device),
        "suites": {},
    }
    if tables:
        print(f"{report['build']}\n{report['device']}")
    for name in names:
        rows = _run_suite(name, SUITES[name])
        summary = SUITES[name].summarize(rows)
        report["suites"][name] = {"title": SUITES[name].title, "rows": rows, "summary": summary}
        if tables:
            parts = [format_table(part) for part in (rows, summary) if part]
            print("", SUITES[name].title, *parts, sep="\n\n", flush=True)
    if args.chart:
        summary = report["suites"]["linear"]["summary"]
        _write(args.chart, chart.linear_chart(summary, torch.cuda.get_device_name()), args.force)
    if args.json == "-":
        print(json.dumps(report, indent=1))
    elif args.json:
        _write(args.json, json.dumps(report, indent=1) + "\n", args.force)
    return 0
