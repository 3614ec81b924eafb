"""Quantise a transformers model to NVFP4, one layer at a time, and save it."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..integrations.transformers import require_models_extra


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder or a hub id")
    parser.add_argument("out", type=Path, help="the folder to write, in compressed-tensors' format")
    parser.add_argument(
        "--skip",
        nargs="+",
        default=[],
        metavar="GLOB",
        help="modules to leave unquantised",
    )
    parser.add_argument("--head", action="store_true", help="quantise lm_head too")
    parser.add_argument("--device", default="cpu", help="where to hold the model (default: cpu)")


def run(args: argparse.Namespace) -> int:
    require_models_extra()
    from ..checkpoint.files import PROCESSOR_CONFIGS, locate
    from ..integrations.transformers.quantize import load_quantized
    from ..integrations.transformers.save import save
    from ..integrations.transformers.tokenizer import load_tokenizer

    out = args.out.expanduser()
    if out.exists() and not out.is_dir():
        raise ValueError(f"{out} is a file; expected a folder")
    if out.resolve() == Path(args.model).expanduser().resolve():
        raise ValueError(f"{out} is the model's own folder, and saving there would replace it")
    model = load_quantized(args.model, args.device, args.skip + ([] if args.head else ["lm_head"]))
    source = locate(args.model)
    extras = [source / name for name in PROCESSOR_CONFIGS if (source / name).is_file()]
    save(model, out, load_tokenizer(args.model), True, extras)
    size = sum(file.stat().st_size for file in out.glob("model*.safetensors"))
    print(f"Wrote {out}: {size / 1e6:,.1f} MB of weights")
    return 0
