"""A vLLM engine with random weights, in a process of its own, for vllm_speed.py."""

from __future__ import annotations

import collections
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


def _fill(model: torch.nn.Module) -> None:
    """With weights of a usual size, so that activations stay finite and routing is spread."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        values = parameter.data
        if values.dtype == torch.uint8:
            values.random_(0, 256)
        elif values.dtype == torch.float8_e4m3fn:
            values.view(torch.uint8).random_(0x30, 0x40)
        elif "global_scale" in name:
            values.fill_(200.0)
        elif "norm" in name:
            values.fill_(1.0)
        else:
            values.normal_(0, 1.0 if "embed" in name else 0.015)


class Engine:
    def __init__(self, folder: Path) -> None:
        from vllm import LLM
        from vllm.model_executor.model_loader import register_model_loader
        from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

        members = {"load_weights": lambda loader, model, model_config: _fill(model)}
        register_model_loader("random")(type("RandomLoader", (DummyModelLoader,), members))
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
            self._seconds(batch, PROMPT, FIRST_STEPS)
        self._seconds(1, PREFILL, 1)

    def _seconds(self, batch: int, prompt: int, new: int) -> float:
        from vllm import SamplingParams

        generator = torch.Generator().manual_seed(0)
        tokens = torch.randint(3, self.vocabulary, (batch, prompt), generator=generator)
        prompts = [{"prompt_token_ids": row} for row in tokens.tolist()]
        greedy = SamplingParams(max_tokens=new, temperature=0, ignore_eos=True, detokenize=False)
        start = time.perf_counter()
        self.llm.generate(prompts, greedy, use_tqdm=False)
        return time.perf_counter() - start

    def step_seconds(self, tokens: int) -> float:
        """Of a prefill, or of decoding a batch: the difference of a long run and a short one."""
        if tokens == PREFILL:
            return sorted(self._seconds(1, PREFILL, 1) for _ in range(3))[1]
        long = self._seconds(tokens, PROMPT, FIRST_STEPS + TIMED_STEPS)
        return (long - self._seconds(tokens, PROMPT, FIRST_STEPS)) / TIMED_STEPS

    def kernels(self, tokens: int) -> dict[str, list[float]]:
        """Each one's launches and microseconds in a run. An overlap counts for the earlier one."""
        run = (1, PREFILL, 1) if tokens == PREFILL else (tokens, 1, _PROFILED_STEPS)
        self._seconds(*run)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self._seconds(*run)
        launches = [x for x in profile.events() if x.device_type.name == "CUDA"]
        totals: dict[str, list[float]] = collections.defaultdict(lambda: [0, 0])
        last_end = 0
        for launch in sorted(launches, key=lambda x: x.time_range.end):
            start, end = launch.time_range.start, launch.time_range.end
            total = totals[launch.name]
            total[0] += 1 / run[2]
            total[1] += (end - max(start, last_end)) / run[2]
            last_end = end
        return dict(sorted(totals.items(), key=lambda item: -item[1][1]))

    def methods(self) -> list[str]:
        """What serves the layers, by its class's name."""
        model = self.llm.apply_model(lambda model: model)[0]
        names = set()
        for layer in model.modules():
            if method := getattr(layer, "quant_method", None):
                kernel = getattr(getattr(layer, "scheme", None), "kernel", None)
                names.add((getattr(method, "experts_cls", None) or type(kernel or method)).__name__)
        return sorted(names)


def serve(folder: Path, variables: dict[str, str], connection: Connection) -> None:
    """Starts an engine on `folder`, says so, and then calls the methods that it is asked to."""
    os.environ.update(variables, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    with (folder / "log.txt").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    engine = Engine(folder)
    answer: Any = engine.methods()
    while True:
        connection.send(answer)
        name, *arguments = connection.recv()
        answer = getattr(engine, name)(*arguments)
