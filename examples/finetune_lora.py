"""Fine-tunes a LoRA adapter on a text file, with the model's weights in NVFP4. It needs peft."""

from __future__ import annotations

import argparse
import os
import shutil
import tempfile
from pathlib import Path

import peft
import torch
import transformers

import nvfp4_gemv as nv

ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")


def check_folder(folder: Path, force: bool) -> None:
    for name in (*ADAPTER_FILES, "README.md"):  # peft writes a model card too
        if os.path.lexists(folder / name) and not force:
            raise FileExistsError(f"saving would destroy {folder / name}; pass --force to allow it")
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    tempfile.TemporaryFile(dir=nearest).close()  # fails where nothing can be written


def save_adapter(model: peft.PeftModel, folder: Path) -> None:
    """An old adapter stays whole until the new one is written, and passes its modes on."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as draft:
        model.save_pretrained(draft)
        for file in list(Path(draft).iterdir()):
            if (folder / file.name).exists():
                shutil.copymode(folder / file.name, file)
            file.replace(folder / file.name)
    (folder / "adapter_model.bin").unlink(missing_ok=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an NVFP4 checkpoint")
    parser.add_argument("text", type=Path)
    parser.add_argument("adapter", type=Path, help="the folder to write")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--window", type=int, default=256, help="tokens a step")
    parser.add_argument("--force", action="store_true", help="replace an adapter in that folder")
    args = parser.parse_args()
    try:
        check_folder(args.adapter, args.force)
    except OSError as error:
        parser.error(str(error))

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text(), verbose=False)["input_ids"])
    if len(tokens) < 2 or args.window < 2:
        parser.error("the text and --window must each have at least two tokens")
    windows = [window for window in tokens.split(args.window) if len(window) > 1]

    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(nv.load_model(args.model), config).train()
    optimizer = torch.optim.AdamW([x for x in model.parameters() if x.requires_grad], lr=5e-4)
    for step in range(args.steps):
        window = windows[step % len(windows)][None].to(model.device)
        loss = model(window, labels=window).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss.item():.3f}")
    check_folder(args.adapter, args.force)  # another run may have saved there since
    save_adapter(model, args.adapter)


if __name__ == "__main__":
    main()
