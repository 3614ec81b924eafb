"""Two gloo ranks on the CPU, under torchrun."""

import json
import os
import subprocess
import sys
from pathlib import Path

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
            assert all(rank["nvfp4 distance"] < rank["nvfp4 change"] / 2 for rank in ranks), ranks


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
            exact = logits_of(whole)
            part, whole = (
                logits_of(nv.load_model(folder, tensor_parallel=x, activations="nvfp4"))
                for x in (True, False)
            )
            report |= {
                "nvfp4 distance": distance(part, whole),
                "nvfp4 change": distance(whole, exact),
            }
        Path(sys.argv[1], f"{folder.name}.{os.environ['RANK']}").write_text(json.dumps(report))
