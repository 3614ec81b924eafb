"""Run every kernel that the device can take against float64, and print a report."""

from __future__ import annotations

import argparse

import torch

from ..backends.target import target_of
from ..bench.suite import Row, format_table
from ..testing.cases import CASES, Case, Scope, kernels_to_check
from .info import describe_build, describe_device, parse_device
from .progress import progress


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=parse_device, help="default: the GPU, if there is one")
    parser.add_argument("--quick", action="store_true", help="small problems only")


def _judge(case: Case) -> tuple[float, str | None]:
    """The case's error as a share of the bound, and what went wrong, if anything did."""
    try:
        result = case.run()
        error = case.expected.error(result)
        if not error <= 1:
            return error, f"the error is {error:.3g} times the bound"
        return error, None if torch.equal(result, case.run()) else "two runs differ"
    except (RuntimeError, ValueError) as exception:
        return float("inf"), f"{type(exception).__name__}: {exception}"


def _check_kernel(op: str, scope: Scope) -> Row:
    errors, failed = [], 0
    for case in CASES[op](scope):
        error, failure = _judge(case)
        errors.append(error)
        if failure:
            # At once: after a fault on the device, the next case may not even start.
            print(f"FAILED {op}, {scope.kernel}, {case.label}: {failure}", flush=True)
            failed += 1
    row: Row = {"operation": op, "kernel": scope.kernel, "cases": len(errors), "failed": failed}
    return row | {"worst error / bound": max(errors)}


def run(args: argparse.Namespace) -> int:
    device = args.device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(f"{describe_build()}\n{describe_device(device)}\n", flush=True)
    quick = args.quick or device.type == "cpu"
    checks = [(op, kernel) for op in CASES for kernel in kernels_to_check(op, device)]
    rows = []
    for number, (op, kernel) in enumerate(checks, 1):
        with progress(f"{number}/{len(checks)}: {op}, {kernel}"):
            rows.append(_check_kernel(op, Scope(kernel, device, target_of(device), quick)))
    total_failed = sum(int(row["failed"] or 0) for row in rows)
    print(format_table(rows))
    print(f"\n{total_failed} cases FAILED" if total_failed else "\nAll cases match float64.")
    return 1 if total_failed else 0
