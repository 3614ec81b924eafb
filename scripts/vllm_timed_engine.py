"""A vLLM engine with random weights, in a process of its own, for vllm_speed.py."""

from __future__ import annotations

import json
import os
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

BATCHES = (1, 16, 64)
PREFILL = 2048
PROMPT, FIRST_STEPS, TIMED_STEPS = 32, 4, 64
_KV_BLOCK = 64
_PROFILED_STEPS = 20


def _greedy(tokens: int, streams: bool = False) -> Any:
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    kind = RequestOutputKind.DELTA if streams else RequestOutputKind.FINAL_ONLY
    return SamplingParams(
        max_tokens=tokens, temperature=0, ignore_eos=True, detokenize=False, output_kind=kind
    )


class Engine:
    def __init__(self, folder: Path) -> None:
        from vllm import LLM

        config = json.loads((folder / "config.json").read_text())
        self.vocabulary = config["vocab_size"]
        token_bytes = 4 * config["num_hidden_layers"] * config["num_key_value_heads"]
        token_bytes *= config["head_dim"]
        # With too little, a request is preempted and finishes alone, which spoils the timing.
        cached_tokens = (max(BATCHES) + 8) * (PROMPT + FIRST_STEPS + TIMED_STEPS + _KV_BLOCK)
        checks = dict.fromkeys(("size_asserts", "alignment_asserts", "scalar_asserts"), False)
        self.llm = LLM(
            str(folder),
            load_format="random",
            worker_extension_cls="vllm_timed_worker.Probe",
            skip_tokenizer_init=True,
            max_model_len=PREFILL + 256,
            max_num_seqs=max(BATCHES),
            max_num_batched_tokens=PREFILL,
            kv_cache_memory_bytes=cached_tokens * token_bytes,
            gpu_memory_utilization=0.02,  # with the cache's size given, only what must be free
            enable_prefix_caching=False,
            kernel_config={"enable_jit_warmup": False},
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

    def kernels(self, tokens: int) -> Any:
        run = (1, PREFILL, 1) if tokens == PREFILL else (tokens, 1, _PROFILED_STEPS)
        self._step_ends(*run)
        self.in_worker("start_recording")
        self._step_ends(*run)
        return self.in_worker("recorded_kernels", run[2])

    def in_worker(self, method: str, *arguments: object) -> Any:
        return self.llm.collective_rpc(method, args=arguments)[0]


def serve(folder: Path, variables: dict[str, str], connection: Connection) -> None:
    """Starts an engine on `folder`, says so, and then calls the methods that it is asked to."""
    os.setpgrp()  # so that vLLM's own process can be stopped with this one
    os.environ.update(variables)
    with (folder / "log.txt").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    engine = Engine(folder)
    answer: Any = engine.in_worker("serving_methods")
    while True:
        connection.send(answer)
        name, *arguments = connection.recv()
        answer = getattr(engine, name)(*arguments)
