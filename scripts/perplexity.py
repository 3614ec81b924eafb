"""Prints each model's perplexity on a text file."""

from __future__ import annotations

import argparse
import math
from pathlib import Path

import torch

import nvfp4_gemv as nv
from nvfp4_gemv.core.activations import Activations
from nvfp4_gemv.integrations.transformers.tokenizer import load_tokenizer

WINDOW = 1024  # tokens; windows do not overlap


@torch.no_grad()
def report(source: str, text: str, activations: Activations) -> str:
    model = nv.load_model(source, activations=activations)
    tokens = torch.tensor(load_tokenizer(source)(text, verbose=False)["input_ids"])
    windows = [x[None].to(model.device) for x in tokens.split(WINDOW) if len(x) > 1]
    loss = sum(float(model(x, labels=x).loss) * (x.numel() - 1) for x in windows)
    predicted = sum(x.numel() - 1 for x in windows)
    return f"{source}: {math.exp(loss / predicted):.2f} over {predicted:,} tokens"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("models", nargs="+", metavar="model", help="a folder or a hub id")
    parser.add_argument("--activations", choices=["nvfp4", "fp8"], help="(default: 16 bits)")
    args = parser.parse_args()
    for name in args.models:
        print(report(name, args.text.read_text(), args.activations))
