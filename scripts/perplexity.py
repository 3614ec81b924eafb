"""Prints each model's perplexity on a text file."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import nvfp4_gemv as nv
from nvfp4_gemv.core.activations import Activations
from nvfp4_gemv.integrations.transformers import experts
from nvfp4_gemv.integrations.transformers.tokenizer import load_tokenizer
from nvfp4_gemv.testing.fp8_reference import fp8_tokens, fp8_weight

WINDOW = 1024  # tokens; windows do not overlap


def simulated_fp8_linear(
    x: torch.Tensor,
    weight: nv.NVFP4Tensor,
    bias: torch.Tensor | None = None,
    *,
    gated: bool = False,
    **options: Any,
) -> torch.Tensor:
    """Rounds both operands as the FP8 kernel does, and sums in float32."""
    if options.get("activations") != "fp8":
        return nv.linear(x, weight, bias, gated=gated, **options)
    tokens, rows = fp8_tokens(x).float(), fp8_weight(weight).float()
    y = torch.nn.functional.linear(tokens, rows, None if bias is None else bias.float())
    return (torch.nn.functional.silu(y[..., 0::2]) * y[..., 1::2] if gated else y).to(x.dtype)


@torch.no_grad()
def report(
    source: str, text: str, activations: Activations, device: str | None, simulate: bool = False
) -> str:
    if simulate and activations != "fp8":
        raise ValueError("--simulate needs --activations fp8")
    model = nv.load_model(source, device=device, activations=activations)
    if simulate and any(isinstance(x, experts.PackedExperts) for x in model.modules()):
        raise ValueError(f"{source} has experts; --simulate covers only linear layers")
    if (tokenizer := load_tokenizer(source)) is None:
        raise ValueError(f"{source} has no tokenizer files, such as tokenizer.json")
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < 2:
        raise ValueError(f"the text has {len(tokens)} tokens; expected at least 2")
    windows = [x[None].to(model.device) for x in tokens.split(WINDOW) if len(x) > 1]
    with mock.patch.object(nv.nn, "linear", simulated_fp8_linear if simulate else nv.linear):
        loss = sum(float(model(x, labels=x).loss) * (x.numel() - 1) for x in windows)
    predicted = sum(x.numel() - 1 for x in windows)
    perplexity = math.exp(loss / predicted)
    where = f"{'simulated ' if simulate else ''}on {model.device}"
    return f"{source}: {perplexity:.2f} over {predicted:,} tokens, {where}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("models", nargs="+", metavar="model", help="a folder or a hub id")
    parser.add_argument("--activations", choices=["nvfp4", "fp8"], help="(default: 16 bits)")
    parser.add_argument(
        "--simulate",
        action="store_true",
        help="round as the FP8 kernel does, in torch; without it, the CPU's fp8 is the exact path",
    )
    parser.add_argument("--device", help="(default: a GPU if there is one)")
    args = parser.parse_args()
    try:
        for name in args.models:
            print(report(name, args.text.read_text(), args.activations, args.device, args.simulate))
    except (OSError, ValueError) as error:
        parser.error(str(error))
