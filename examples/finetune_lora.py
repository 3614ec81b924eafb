"""Fine-tunes a LoRA adapter on a text file, with the model's weights in NVFP4. It needs peft."""

from __future__ import annotations

import argparse
from pathlib import Path

import peft
import torch
import transformers

import nvfp4_gemv as nv


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an NVFP4 checkpoint")
    parser.add_argument("text", type=Path)
    parser.add_argument("adapter", help="the folder to write")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--window", type=int, default=256, help="tokens a step")
    args = parser.parse_args()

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
    model.save_pretrained(args.adapter)


if __name__ == "__main__":
    main()
