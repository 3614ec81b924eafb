"""Quantise a transformers model to NVFP4, one layer at a time, and save it."""

from __future__ import annotations

import argparse
import functools
from pathlib import Path

from ..checkpoints import require_models_extra, save_model


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder or a hub id")
    parser.add_argument("out", type=Path, help="the folder to write, in compressed-tensors' format")
    parser.add_argument(
        "--skip",
        nargs="*",
        default=["lm_head"],
        metavar="GLOB",
        help="modules to leave unquantised (default: lm_head)",
    )
    parser.add_argument("--device", default="cpu", help="where to hold the model (default: cpu)")


def run(args: argparse.Namespace) -> int:
    require_models_extra()
    from ..models.load import load
    from ..models.quantize import quantize_layers
    from ..models.tokenizer import load_tokenizer

    out = args.out.expanduser()
    if out.exists() and not out.is_dir():
        raise ValueError(f"{out} is a file; expected a folder")
    if out.resolve() == Path(args.model).expanduser().resolve():
        raise ValueError(f"{out} is the model's own folder, and saving there would replace it")
    convert = functools.partial(quantize_layers, skip=args.skip)
    model = load(args.model, args.device, None, False, True, convert)
    save_model(model, out, tokenizer=load_tokenizer(args.model), progress=True)
    size = sum(file.stat().st_size for file in out.glob("model*.safetensors"))
    print(f"Wrote {out}: {size / 1e6:,.1f} MB of weights")
    return 0
