"""The quantize and generate commands, and the models of the benchmark."""

import re

import pytest
import torch
from model_support import FIXTURES, logits_of, tiny_model, word_tokenizer

import nvfp4_gemv as nv
from nvfp4_gemv.bench import decode as decode_suite
from nvfp4_gemv.checkpoint.files import locate
from nvfp4_gemv.cli import main
from nvfp4_gemv.integrations.transformers.skeleton import build


@pytest.mark.gpu
def test_experts_never_sync():
    experts = nv.load_model(FIXTURES / "qwen3moe-modelopt").model.layers[0].mlp
    x = torch.randn(2, 3, 96, device="cuda", dtype=torch.bfloat16)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = experts(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result.isfinite().all()


def test_the_benchmarks_mixture_has_the_published_size():
    model = build(decode_suite.QWEN3_30B_A3B, torch.bfloat16)
    assert round(sum(x.numel() for x in model.parameters()) / 1e9, 1) == 30.5


@pytest.mark.parametrize("quantized", [False, True])
def test_the_benchmarks_mixture_decodes(quantized):
    small = {"vocab_size": 128, "hidden_size": 64, "moe_intermediate_size": 32, "head_dim": 16}
    shape = decode_suite.QWEN3_30B_A3B | small | {"num_hidden_layers": 2, "num_experts": 8}
    model = decode_suite.random_model(shape, "cpu", quantized)
    assert (model.model.layers[0].mlp.experts.down_proj.nbytes < 8 * 64 * 32) == quantized
    assert decode_suite.tokens_a_second(model, 2, 3) > 0


DYNAMIC_ROPE = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.mark.parametrize("settings", [{"tie_word_embeddings": True}, DYNAMIC_ROPE])
def test_quantize_then_generate(tmp_path, capsys, device, settings):
    source, out = tmp_path / "source", tmp_path / "out"
    model = tiny_model(eos_token_id=None, **settings)
    model.save_pretrained(source)
    word_tokenizer().save_pretrained(source)
    assert main(["quantize", str(source), str(out), "--device", device, "--head"]) == 0
    loaded = nv.load_model(out, device="cpu")
    assert torch.equal(logits_of(loaded), logits_of(nv.quantize_model(model, skip=())))
    assert "Loading: 100%" in capsys.readouterr().err

    options = ["--prompt", "w9", "--max-new-tokens", "6", "--device", device]
    assert main(["generate", str(out), *options]) == 0
    text, log = capsys.readouterr()
    tokens = torch.tensor([5, 9, 6, *(int(word[1:]) for word in text.split())])
    logits = logits_of(loaded, tokens[None])[0, 2:-1]
    assert (logits.amax(-1) - logits[range(6), tokens[3:]]).max() < 0.1 * logits.std()
    assert re.search(r"6 tokens: .* [\d.]+ tokens/s", log)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["quantize", FIXTURES / "llama-modelopt", FIXTURES / "llama-modelopt"], "own folder"),
        (["quantize", FIXTURES / "llama-modelopt", FIXTURES / "README.md"], "is a file"),
        (["generate", FIXTURES / "llama-modelopt", "--prompt", "a"], "no tokenizer"),
        (["generate", FIXTURES / "absent", "--prompt", "a"], "does not exist"),
        (["generate", "a", "--prompt", "a", "--max-new-tokens", "0"], "at least 1"),
        (["generate", "a", "--prompt", "a", "--top-p", "2"], "at most 1"),
    ],
)
def test_bad_commands(capsys, arguments, message):
    assert main(list(map(str, arguments))) == 2
    assert message in capsys.readouterr().err


def test_a_real_model_still_answers(tmp_path, capsys):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        locate(name)
    except FileNotFoundError:
        pytest.skip(f"{name} cannot be downloaded")
    assert main(["quantize", name, str(tmp_path)]) == 0
    options = ["--prompt", "What is the capital of France?", "--max-new-tokens", "10"]
    assert main(["generate", str(tmp_path), *options]) == 0
    assert "Paris" in capsys.readouterr().out
