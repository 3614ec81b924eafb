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
def report(source: str, text: str, activations: Activations, device: str | None) -> str:
    model = nv.load_model(source, device=device, activations=activations)
    if (tokenizer := load_tokenizer(source)) is None:
        raise ValueError(f"{source} has no tokenizer files, such as tokenizer.json")
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < 2:
        raise ValueError(f"the text has {len(tokens)} tokens; expected at least 2")
    windows = [x[None].to(model.device) for x in tokens.split(WINDOW) if len(x) > 1]
    loss = sum(float(model(x, labels=x).loss) * (x.numel() - 1) for x in windows)
    predicted = sum(x.numel() - 1 for x in windows)
    perplexity = math.exp(loss / predicted)
    return f"{source}: {perplexity:.2f} over {predicted:,} tokens, on {model.device}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("models", nargs="+", metavar="model", help="a folder or a hub id")
    parser.add_argument("--activations", choices=["nvfp4", "fp8"], help="(default: 16 bits)")
    parser.add_argument("--device", help="(default: a GPU if there is one)")
    args = parser.parse_args()
    try:
        for name in args.models:
            print(report(name, args.text.read_text(), args.activations, args.device))
    except (OSError, ValueError) as error:
        parser.error(str(error))
