"""Quantise a transformers model to NVFP4, one layer at a time, and save it."""

from __future__ import annotations

import argparse
from pathlib import Path

from ..integrations.transformers import require_models_extra


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a folder or a hub id")
    parser.add_argument("out", type=Path, help="the folder to write")
    parser.add_argument(
        "--skip",
        nargs="+",
        default=[],
        metavar="GLOB",
        help="modules to leave unquantised",
    )
    parser.add_argument("--head", action="store_true", help="quantise lm_head too")
    parser.add_argument(
        "--no-search",
        dest="search",
        action="store_false",
        help="give each block the nearest scale, and not the best of nine",
    )
    parser.add_argument("--force", action="store_true", help="replace the model that is in `out`")
    parser.add_argument("--device", default="cpu", help="where to hold the model (default: cpu)")


def run(args: argparse.Namespace) -> int:
    require_models_extra()
    from ..checkpoint.dialects import Checkpoint
    from ..checkpoint.files import folder_of, locate, whole_checkpoint
    from ..checkpoint.replacing import real_folder, require_other_folder, weight_files
    from ..checkpoint.staging import require_savable
    from ..integrations.transformers.quantize import load_quantized
    from ..integrations.transformers.saving import COPIED_FILES, save
    from ..integrations.transformers.tokenizer import load_tokenizer

    out = real_folder(args.out)
    if not args.force and (local := Path(args.model).expanduser()).exists():
        require_other_folder(local, out)
    require_savable(out, args.force, COPIED_FILES)
    source = locate(args.model)
    if (adapter := source / "adapter_config.json").exists():
        raise ValueError(
            f"transformers would apply the adapter of {adapter}, which the result would lack; "
            "merge it first, or name the model's safetensors file to leave it out"
        )
    with Checkpoint(whole_checkpoint(source)) as checkpoint:
        checkpoint.require_supported()  # saving needs even the tensors that loading passes over
    tokenizer = load_tokenizer(args.model)
    skip = args.skip + ([] if args.head else ["lm_head"])
    model = load_quantized(args.model, args.device, skip, args.search)
    save(model, out, tokenizer, True, args.force, folder_of(source))
    size = sum((out / name).stat().st_size for name in weight_files(out))
    missing = ", and no tokenizer, since the model has none" if tokenizer is None else ""
    print(f"Wrote {args.out}: {size / 1e6:,.1f} MB of weights{missing}")
    return 0
