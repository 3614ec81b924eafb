"""Times vLLM with and without the plug-in, on random weights. docs/vllm.md has the method."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import json
import math
import multiprocessing
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from vllm_timed_engine import BATCHES, CONTEXT, PREFILL, serve

from nvfp4_gemv.bench.decode import LLAMA_8B
from nvfp4_gemv.checkpoint.writing import quantization_config
from nvfp4_gemv.cli.outputs import require_writable

_QWEN3_30B: dict[str, Any] = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
SHAPES: dict[str, dict[str, Any]] = {
    "llama": {"architectures": ["LlamaForCausalLM"], "model_type": "llama", **LLAMA_8B},
    "qwen3moe": _QWEN3_30B | {"num_hidden_layers": 12},
    "qwen3moe-whole": _QWEN3_30B | {"num_hidden_layers": 48},
}
DEFAULT_SHAPES = ["llama", "qwen3moe"]  # an H100 holds only three engines of the third
_EVERY_SHAPE = {
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
    "quantization_config": quantization_config(["lm_head", "re:.*mlp.gate$"]),
}
# NVFP4_GEMV_VLLM, NVFP4_GEMV_ACTIVATIONS, and vLLM's back end. On Hopper its own choice is Humming.
MODES = {
    "stock": ("0", "", "auto"),
    "marlin": ("0", "", "marlin"),
    "plug-in": ("1", "", "auto"),
    "fp8": ("1", "fp8", "auto"),
}
STOCK = ("stock", "marlin")
SIZES = (*BATCHES, PREFILL)

Record = dict[str, Any]


class Contender:
    """An engine's process, and its timings. If it fails, the others go on."""

    def __init__(self, shape: str, mode: str, root: Path) -> None:
        self.shape, self.mode, self.folder = shape, mode, root / f"{shape}-{mode}"
        (self.folder / "config.json").write_text(json.dumps(_EVERY_SHAPE | SHAPES[shape]))
        names = ("NVFP4_GEMV_VLLM", "NVFP4_GEMV_ACTIVATIONS")
        *values, backend = MODES[mode]
        variables = dict(zip(names, values, strict=True))
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(self.folder, variables, backend, theirs))
        self.process.start()
        theirs.close()
        self.has_failed = False
        self.record: Record = {"seconds": {size: [] for size in SIZES}, "kernels": {}}

    def stop(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(cast(int, self.process.pid), signal.SIGKILL)
        self.process.kill()  # it may have no group yet

    def answer(self, seconds: float) -> Any:
        try:
            if self.connection.poll(max(0, seconds)):
                return self.connection.recv()
        except EOFError:
            pass
        self.has_failed = True
        self.stop()
        ending = (self.folder / "log.txt").read_text()[-1500:]
        print(f"{self.shape}, {self.mode}, failed or was late:\n{ending}", file=sys.stderr)
        return None

    def ask(self, *request: object) -> Any:
        if self.has_failed:
            return None
        self.connection.send(request)
        return self.answer(120)


def _clock(record: Record, size: int) -> float:
    return float(statistics.median(record["seconds"][size] or [math.nan]))


def _busy(record: Record, size: int) -> float:
    return sum(seconds for _, seconds in record["kernels"].get(size, {}).values()) or math.nan


def table(records: dict[str, dict[str, Record]]) -> str:
    """`records` are by shape, and then by mode."""
    batches = " | ".join(f"Batch {batch}" for batch in BATCHES)
    lines = [
        f"Milliseconds a step, with contexts of {CONTEXT[0]} to {CONTEXT[1]} tokens when decoding.",
        "In brackets is the speed-up on the faster of stock vLLM's back ends.",
        "",
        f"| Shape | Engine | Time | {batches} | Prefill of {PREFILL:,} |",
        "|---" * (3 + len(SIZES)) + "|",
    ]
    for shape, modes in records.items():
        for (kind, seconds), mode in itertools.product(
            (("Clock", _clock), ("GPU busy", _busy)), modes
        ):
            cells = []
            for size in SIZES:
                own, stock = seconds(modes[mode], size), [seconds(modes[x], size) for x in STOCK]
                best = math.nan if any(map(math.isnan, stock)) else min(stock)
                cells.append(f"{own * 1e3:.2f}" + ("" if mode in STOCK else f" ({best / own:.3f})"))
            lines.append(f"| {shape} | {mode} | {kind} | {' | '.join(cells)} |")
    return "\n".join(lines)


def measure(
    contenders: list[Contender], options: argparse.Namespace, save: Callable[[], None]
) -> None:
    started = time.monotonic()
    for each in contenders:  # nothing is timed until every engine has started
        each.record["methods"] = each.answer(started + options.start_seconds - time.monotonic())
        waited = time.monotonic() - started
        print(f"{each.shape}, {each.mode}, by {waited:.0f} s: {each.record['methods']}", flush=True)
    for _ in range(options.rounds):  # in turns, so that a drift in the clock meets all alike
        for size, each in itertools.product(SIZES, contenders):
            if (seconds := each.ask("step_seconds", size)) is not None:
                each.record["seconds"][size].append(seconds)
        save()
    for size, each in itertools.product(SIZES, contenders):  # last, as the profiler slows the host
        each.record["kernels"][size] = each.ask("kernels", size) or {}
        save()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=DEFAULT_SHAPES)
    parser.add_argument("--no-fp8", action="store_true", help="start three engines for each shape")
    parser.add_argument("--rounds", type=int, default=5, help="timings of each size")
    parser.add_argument("--start-seconds", type=float, default=1800, help="for engines to start")
    parser.add_argument("--out", type=Path, help="the folder for logs and results")
    parser.add_argument("--force", action="store_true", help="replace those of an earlier run")
    options = parser.parse_args()
    options.out = options.out or Path(tempfile.mkdtemp(prefix="vllm-speed-"))
    print(f"Logs and results are in {options.out}", flush=True)
    modes = [mode for mode in MODES if mode != "fp8" or not options.no_fp8]
    runs = [options.out / f"{shape}-{mode}" for shape in options.shapes for mode in modes]
    outputs = [options.out / name for name in ("results.json", "table.md")]
    try:
        for file in (*outputs, *(run / x for run in runs for x in ("config.json", "log.txt"))):
            file.parent.mkdir(parents=True, exist_ok=True)
            require_writable(file, options.force)
    except OSError as error:
        parser.error(str(error))
    records: dict[str, dict[str, Record]] = {}

    def save() -> None:
        (options.out / "results.json").write_text(json.dumps(records, indent=1))
        (options.out / "table.md").write_text(table(records) + "\n")

    has_failed = False
    for shape in options.shapes:  # one at a time, since a shape's engines can fill the GPU
        contenders = [Contender(shape, mode, options.out) for mode in modes]
        records[shape] = {each.mode: each.record for each in contenders}
        try:
            measure(contenders, options, save)
        finally:
            for each in contenders:
                each.stop()
        has_failed |= any(each.has_failed for each in contenders)
    print(table(records))
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
