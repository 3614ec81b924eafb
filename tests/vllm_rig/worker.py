"""Does a file of jobs in turn, and saves each outcome beside it: worker JOBS.json RANK."""

import gc
import json
import logging
import os
import pkgutil
import sys
import time
import traceback
from pathlib import Path
from unittest import mock

import torch
from vllm import distributed
from vllm.plugins import load_general_plugins


def main(file, rank):
    gc.disable()
    gc.collect = lambda *unused: 0  # vLLM's calls would take most of a small engine's time
    records = []
    # A filter, since vLLM removes handlers when it sets logging up.
    logging.getLogger("vllm.nvfp4_gemv").addFilter(lambda record: records.append(record) or True)
    load_general_plugins()  # before a job's variables, whose end would undo what these set
    for name, job in json.loads(file.read_text()).items():
        started = time.monotonic()
        records.clear()
        try:
            with mock.patch.dict(os.environ, job.pop("variables", {})):
                outcome = pkgutil.resolve_name(f"vllm_rig.{job.pop('run')}")(**job)
        except Exception as error:
            outcome = {"error": str(error), "traceback": traceback.format_exc()}
            print(outcome["traceback"])
        distributed.destroy_model_parallel()  # the next model may need other groups
        outcome["log"] = [record.getMessage() for record in records]
        unfinished = file.with_name(f"{name}.{rank}.part")
        torch.save(outcome, unfinished)
        unfinished.rename(unfinished.with_suffix(".pt"))
        print(f"Job {name} took {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
