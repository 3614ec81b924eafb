"""A vLLM engine with random weights, in a process of its own, for vllm_speed.py."""

from __future__ import annotations

import json
import math
import os
import signal
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

BATCHES = (1, 16, 64, 256)
PREFILL = 2048
PROMPT, FIRST_STEPS, TIMED_STEPS = 32, 4, 64
CONTEXT = (PROMPT + FIRST_STEPS, PROMPT + FIRST_STEPS + TIMED_STEPS)  # over the timed steps
_KV_BLOCK = 64

Kernels = dict[str, tuple[float, float]]  # by name: launches, and seconds


def _greedy(tokens: int, streams: bool = False) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    kind = RequestOutputKind.DELTA if streams else RequestOutputKind.FINAL_ONLY
    return SamplingParams(
        max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False, output_kind=kind
    )


def kernel_times(launches: list[tuple[int, int, str]]) -> Kernels:
    """From starts and ends in nanoseconds. An overlap counts once, for the earlier launch."""
    totals: Kernels = {}
    busy_until = 0
    for start, end, name in sorted(launches):
        count, seconds = totals.get(name, (0, 0))
        totals[name] = count + 1, seconds + max(0, end - max(start, busy_until)) / 1e9
        busy_until = max(busy_until, end)
    return totals


def per_timed_step(whole: Kernels, start: Kernels) -> Kernels:
    """What a run adds to its own start, which holds the prompts."""
    added = {}
    for name, (count, seconds) in whole.items():
        first_count, first_seconds = start.get(name, (0, 0))
        if count > first_count:
            added[name] = (
                (count - first_count) / TIMED_STEPS,
                (seconds - first_seconds) / TIMED_STEPS,
            )
    return added


class Engine:
    def __init__(self, folder: Path, backend: str) -> None:
        from vllm import LLM

        config = json.loads((folder / "config.json").read_text())
        self.vocabulary = config["vocab_size"]
        token_bytes = 4 * config["num_hidden_layers"] * config["num_key_value_heads"]
        token_bytes *= config["head_dim"]
        # With too little, a request is preempted and finishes alone, which spoils the timing.
        cached_tokens = (max(BATCHES) + 8) * math.ceil((CONTEXT[1] + 2) / _KV_BLOCK) * _KV_BLOCK
        checks = dict.fromkeys(("size_asserts", "alignment_asserts", "scalar_asserts"), False)
        backends = dict.fromkeys(("linear_backend", "moe_backend"), backend)
        self.llm = LLM(
            str(folder),
            load_format="random",
            worker_extension_cls="vllm_timed_worker.Probe",
            skip_tokenizer_init=True,
            max_model_len=PREFILL + 256,
            max_num_seqs=max(BATCHES),
            max_num_batched_tokens=max(BATCHES) * PROMPT,  # all prompts in one step
            kv_cache_memory_bytes=cached_tokens * token_bytes,
            gpu_memory_utilization=0.02,  # with the cache's size given, only what must be free
            enable_prefix_caching=False,
            kernel_config={"enable_jit_warmup": False, **backends},
            compilation_config={
                "cudagraph_capture_sizes": list(BATCHES),
                "inductor_compile_config": checks,
            },
        )
        for batch in BATCHES:
            self._step_ends(batch, PROMPT, FIRST_STEPS)
        self._prefill_seconds()

    def _prompts(self, batch: int, length: int) -> list[Any]:
        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(3, self.vocabulary, (batch, length), generator=generator)
        return [{"prompt_token_ids": row} for row in tokens.tolist()]

    def _prefill_seconds(self) -> float:
        prompts = self._prompts(1, PREFILL)
        start = time.perf_counter()
        self.llm.generate(prompts, _greedy(1), use_tqdm=False)
        return time.perf_counter() - start

    def _step_ends(self, batch: int, prompt: int, steps: int) -> list[float]:
        """When each step ends. Only one request streams, so that this process keeps up."""
        engine, ends = self.llm.llm_engine, []
        # A running scheduler would start on the first requests while the others are on their way.
        self.llm.sleep(level=0)
        for index, request in enumerate(self._prompts(batch, prompt)):
            engine.add_request(str(index), request, _greedy(steps, streams=index == 0))
        self.llm.wake_up(["scheduling"])
        while engine.has_unfinished_requests():
            if answers := engine.step():
                ends.append(time.perf_counter())
        if (len(ends), len(answers)) != (steps, batch):
            raise RuntimeError(f"the {batch} requests did not take their {steps} steps together")
        return ends

    def step_seconds(self, tokens: int) -> float:
        """Of a prefill, or of decoding a batch."""
        if tokens == PREFILL:
            return sorted(self._prefill_seconds() for _ in range(3))[1]
        # The last step is left out too: with no next one to prepare, it is answered sooner.
        ends = self._step_ends(tokens, PROMPT, FIRST_STEPS + TIMED_STEPS + 1)
        return (ends[-2] - ends[-2 - TIMED_STEPS]) / TIMED_STEPS

    def _recorded(self, batch: int, prompt: int, steps: int) -> Kernels:
        self.in_worker("start_recording")
        self._step_ends(batch, prompt, steps)
        kernels: Kernels = self.in_worker("recorded_kernels")
        return kernels

    def kernels(self, tokens: int) -> Kernels:
        """In one step of those that `step_seconds` times."""
        if tokens == PREFILL:
            return self._recorded(1, PREFILL, 1)
        start = self._recorded(tokens, PROMPT, FIRST_STEPS)
        whole = self._recorded(tokens, PROMPT, FIRST_STEPS + TIMED_STEPS)
        return per_timed_step(whole, start)

    def in_worker(self, method: str) -> Any:
        return self.llm.collective_rpc(method)[0]


def serve(folder: Path, variables: dict[str, str], backend: str, connection: Connection) -> None:
    """Starts an engine on `folder`, says so, and then calls the methods that it is asked to."""
    os.setpgrp()  # so that vLLM's own process can be stopped with this one
    os.environ.update(variables)
    with (folder / "log.txt").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    try:
        engine = Engine(folder, backend)
        answer: Any = engine.in_worker("serving_methods")
        while True:
            connection.send(answer)
            name, *arguments = connection.recv()
            answer = getattr(engine, name)(*arguments)
    finally:  # an ordinary exit would wait for vLLM's process, and so hide the failure
        traceback.print_exc()
        os.killpg(0, signal.SIGKILL)
