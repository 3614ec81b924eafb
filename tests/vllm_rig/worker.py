"""Does a file of jobs in turn, and saves each outcome beside it: worker JOBS.json RANK."""

import json
import logging
import os
import pkgutil
import sys
import time
import traceback
from logging.handlers import BufferingHandler
from pathlib import Path
from unittest import mock

import torch


def main(file, rank):
    from vllm import distributed

    for name, job in json.loads(file.read_text()).items():
        started, records = time.monotonic(), BufferingHandler(capacity=1000)
        logging.getLogger("vllm.nvfp4_gemv").handlers = [records]
        try:
            with mock.patch.dict(os.environ, job.pop("variables", {})):
                outcome = pkgutil.resolve_name(f"vllm_rig.{job.pop('run')}")(**job)
        except Exception as error:
            outcome = {"error": str(error), "traceback": traceback.format_exc()}
        distributed.destroy_model_parallel()  # the next model may need other groups
        outcome["log"] = [record.getMessage() for record in records.buffer]
        unfinished = file.with_name(f"{name}.{rank}.part")
        torch.save(outcome, unfinished)
        unfinished.rename(unfinished.with_suffix(".pt"))
        print(f"Job {name} took {time.monotonic() - started:.0f} s")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
