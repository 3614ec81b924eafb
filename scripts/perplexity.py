"""Prints each model's perplexity on a text file: perplexity.py TEXT MODEL..."""

from __future__ import annotations

import math
import sys
from pathlib import Path

import torch

import nvfp4_gemv as nv
from nvfp4_gemv.integrations.transformers.tokenizer import load_tokenizer

WINDOW = 1024  # tokens; windows do not overlap


@torch.no_grad()
def report(source: str, text: str) -> str:
    model = nv.load_model(source)
    tokens = torch.tensor(load_tokenizer(source)(text, verbose=False)["input_ids"])
    windows = [x[None].to(model.device) for x in tokens.split(WINDOW) if len(x) > 1]
    loss = sum(float(model(x, labels=x).loss) * (x.numel() - 1) for x in windows)
    predicted = sum(x.numel() - 1 for x in windows)
    return f"{source}: {math.exp(loss / predicted):.2f} over {predicted:,} tokens"


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    for name in sys.argv[2:]:
        print(report(name, Path(sys.argv[1]).read_text()))
