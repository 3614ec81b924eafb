"""Two gloo ranks on the CPU, under torchrun."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from model_support import (
    CALIBRATED,
    CHECKPOINTS,
    FIXTURES,
    distance,
    logits_of,
    tiny_model,
    word_tokenizer,
)

import nvfp4_gemv as nv


def torchrun(*arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    root = str(Path(__file__).parent.parent)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    environment["PYTHONPATH"] = os.pathsep.join([root, os.environ.get("PYTHONPATH", "")])
    return subprocess.check_output([*command, *arguments], text=True, timeout=600, env=environment)


def size(model):
    return sum(tensor.nbytes for tensor in model.model.layers.state_dict().values())


def test_two_ranks_give_the_logits_of_one(tmp_path):
    models = {
        "biases": tiny_model(attention_bias=True, mlp_bias=True, tie_word_embeddings=True),
        "one-kv-head": tiny_model(num_key_value_heads=1),
        "joined-in-the-checkpoint": tiny_model("phi3"),
    }
    for name, model in models.items():
        nv.save_model(nv.quantize_model(model, skip=("lm_head", "layers.1")), tmp_path / name)
    folders = [*(FIXTURES / x for x in CHECKPOINTS), *(tmp_path / x for x in models)]
    torchrun(__file__, tmp_path, *folders)
    for folder in folders:
        ranks = [json.loads((tmp_path / f"{folder.name}.{rank}").read_text()) for rank in (0, 1)]
        assert all(rank["distance"] < 0.02 and rank["share"] < 0.7 for rank in ranks), ranks
        assert sum(rank["share"] for rank in ranks) < 1.15
        if folder.name in CALIBRATED:  # without them a rank fits scales to its own columns
            assert all(rank["nvfp4"][0] < 0.01 < 0.05 < rank["nvfp4"][1] for rank in ranks), ranks


def test_the_ranks_sample_one_text(tmp_path):
    model = nv.quantize_model(tiny_model(eos_token_id=None))
    nv.save_model(model, tmp_path, tokenizer=word_tokenizer())
    options = ["--prompt", "w9", "--max-new-tokens", "7", "--temperature", "1"]
    assert len(torchrun("-m", "nvfp4_gemv", "generate", tmp_path, *options).split()) == 7


if __name__ == "__main__":
    for folder in map(Path, sys.argv[2:]):
        part, whole = nv.load_model(folder), nv.load_model(folder, tensor_parallel=False)
        report = {
            "distance": distance(logits_of(part), logits_of(whole)),
            "share": size(part) / size(whole),
        }
        if folder.name in CALIBRATED:
            # One layer, since a rounding that differs changes the next layer's codes.
            x, exact = torch.linspace(-2, 2, 20 * 96).sin().view(1, 20, 96).bfloat16(), whole
            part, whole = (
                nv.load_model(folder, tensor_parallel=sharded, activations="nvfp4")
                for sharded in (True, False)
            )
            results = [model.model.layers[0].mlp(x).float() for model in (part, whole, exact)]
            report["nvfp4"] = [distance(results[0], other) for other in results[1:]]
        Path(sys.argv[1], f"{folder.name}.{os.environ['RANK']}").write_text(json.dumps(report))
