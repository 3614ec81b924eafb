"""Starts vLLM's processes, and collects what they leave."""

import importlib.util
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
SITE = ROOT / "build/vllm"
SECONDS = 900
ENGINE = {
    "skip_tokenizer_init": True,
    "dtype": "bfloat16",
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 128,
    "max_logprobs": 128,
    "kv_cache_memory_bytes": 16 << 20,
    "gpu_memory_utilization": 0.01,
    "enable_prefix_caching": False,
    "kernel_config": {"enable_jit_warmup": False},
}
_ENVIRONMENT = {
    "NVFP4_GEMV_VLLM": "1",
    # Nothing leaves this machine.
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # Several engines run at once.
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    # These would compile code that no test needs.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",
    "VLLM_CPU_CI_ENV": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "PYTHONDONTWRITEBYTECODE": "",
    "PYTHONUNBUFFERED": "1",
}


def require_vllm():
    if not SITE.exists() and not importlib.util.find_spec("vllm"):
        pytest.skip("no vLLM; scripts/install-vllm installs it")


def environment(folder, device):
    """Gives vLLM the rig's entry points, and the package's as pyproject.toml has them."""
    project = (ROOT / "pyproject.toml").read_text()
    ours = re.search(r'entry-points\."vllm\.general_plugins"\]\n(.*)', project)[1].replace('"', "")
    points = f"[vllm.general_plugins]\nvllm_rig = vllm_rig.adaptations:install\n{ours}\n"
    if device == "cpu":
        points += "[vllm.platform_plugins]\nvllm_rig = vllm_rig.adaptations:cpu_platform\n"
    info = folder / "plugins/vllm_rig-0.dist-info"
    info.mkdir(parents=True, exist_ok=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm_rig\nVersion: 0\n")
    (info / "entry_points.txt").write_text(points)
    paths = [info.parent, ROOT, ROOT / "tests", SITE, os.environ.get("PYTHONPATH")]
    inherited = {k: v for k, v in os.environ.items() if k != "NVFP4_GEMV_ACTIVATIONS"}
    own = {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "VLLM_CACHE_ROOT": str(folder / "cache"),
        "VLLM_CONFIG_ROOT": str(folder / "config"),
    }
    return inherited | _ENVIRONMENT | own


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Process:
    """`python -m`, with a log. Stopping it stops its children too."""

    def __init__(self, log, variables, *arguments):
        self.log = log
        with log.open("w") as file:
            self._process = subprocess.Popen(
                [sys.executable, "-m", *map(str, arguments)],
                env=variables,
                stdout=file,
                stderr=subprocess.STDOUT,
                process_group=0,
            )

    def wait_until(self, condition):
        deadline = time.monotonic() + SECONDS
        while True:
            has_ended = self._process.poll() is not None
            if condition():
                return
            if has_ended or time.monotonic() > deadline:
                pytest.fail(f"{self.log} ends:\n{self.log.read_text()[-6000:]}", pytrace=False)
            time.sleep(0.2)

    def stop(self):
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class Jobs:
    """Work for `vllm_rig.worker`. A process does several jobs, since importing vLLM is slow."""

    def __init__(self, folder, device):
        self.folder, self.device = folder, device
        self._processes = {}

    def start(self, jobs, ranks=1, **variables):
        """`jobs` are by name. Each names a function of the worker under "run", and its keywords."""
        first = next(iter(jobs))
        file = self.folder / f"{first}.json"
        if ranks > 1:  # on a port used before, a rank might find the last job's addresses
            for job in jobs.values():
                job["variables"]["MASTER_PORT"] = str(free_port())
        file.write_text(json.dumps(jobs, default=str))
        variables = environment(self.folder / first, self.device) | variables
        if ranks > 1:
            variables |= {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": str(ranks)}
        for rank in range(ranks):
            own = variables | ({"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {})
            process = Process(file.with_suffix(f".{rank}.log"), own, "vllm_rig.worker", file, rank)
            self._processes |= {(name, rank): process for name in jobs}

    def outcome(self, name, rank=0):
        """What the job returned, or its "error"; and its "log"."""
        file = self.folder / f"{name}.{rank}.pt"
        self._processes[name, rank].wait_until(file.exists)
        return torch.load(file)

    def result(self, name, rank=0):
        outcome = self.outcome(name, rank)
        if "error" in outcome:
            pytest.fail(outcome["traceback"], pytrace=False)
        return outcome

    def __enter__(self):
        return self

    def __exit__(self, *unused):
        for process in self._processes.values():
            process.stop()
