"""The files of timings/: gzipped JSON, with a GPU and each problem's candidates' microseconds."""

from __future__ import annotations

import dataclasses
import gzip
import json
from pathlib import Path
from typing import Any, NamedTuple

from nvfp4_gemv.backends.target import Target
from nvfp4_gemv.core import problems
from nvfp4_gemv.core.problems import Problem

FOLDER = Path(__file__).with_name("timings")


class Timed(NamedTuple):
    problem: Problem
    sample: str  # "random", "published", or "held out" of the fit
    times: dict[str, list[float]]  # by the printed choice, for each of the problem's routings


class Timings(NamedTuple):
    gpu: str
    target: Target
    problems: list[Timed]


def _as_json(value: Any) -> dict[str, Any]:
    return {"kind": type(value).__name__, **vars(value)}


def _from_json(fields: dict[str, Any]) -> Any:
    if "kind" not in fields:
        return fields
    name = fields.pop("kind")
    kind: Any = Target if name == "Target" else getattr(problems, name)
    return kind(**{key: tuple(x) if isinstance(x, list) else x for key, x in fields.items()})


def write(timings: Timings, path: Path) -> None:
    target = dataclasses.replace(timings.target, architectures=(str(timings.target.arch),))
    text = json.dumps(timings._replace(target=target), default=_as_json, separators=(",", ":"))
    with path.open("xb") as file:
        file.write(gzip.compress(text.encode(), mtime=0))


def read(path: Path) -> Timings:
    gpu, target, rows = json.loads(gzip.decompress(path.read_bytes()), object_hook=_from_json)
    return Timings(gpu, target, [Timed(*row) for row in rows])


def kept() -> list[Timings]:
    return [read(path) for path in sorted(FOLDER.glob("*.json.gz"))]
