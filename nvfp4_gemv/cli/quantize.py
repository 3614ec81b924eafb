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
    parser.add_argument("--force", action="store_true", help="replace any model that is in `out`")
    parser.add_argument("--device", default="cpu", help="where to hold the model (default: cpu)")


def run(args: argparse.Namespace) -> int:
    require_models_extra()
    from ..checkpoint.files import PROCESSOR_CONFIGS, VOCABULARIES, locate
    from ..checkpoint.replacing import real_folder, require_other_folder, require_replaceable
    from ..integrations.transformers.quantize import load_quantized
    from ..integrations.transformers.save import save
    from ..integrations.transformers.tokenizer import load_tokenizer

    out = real_folder(args.out)
    source = locate(args.model)
    if not args.force:
        require_other_folder(source, out)
    require_replaceable(out, args.force, VOCABULARIES)
    model = load_quantized(args.model, args.device, args.skip + ([] if args.head else ["lm_head"]))
    extras = [source / name for name in PROCESSOR_CONFIGS if (source / name).is_file()]
    save(model, out, load_tokenizer(args.model), True, args.force, extras)
    size = sum(file.stat().st_size for file in out.glob("model*.safetensors"))
    print(f"Wrote {args.out}: {size / 1e6:,.1f} MB of weights")
    return 0
