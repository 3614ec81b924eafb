"""The decoding loop, and the quantize and generate commands."""

import re
import types

import pytest
import torch
import transformers
from model_support import FIXTURES, logits_of, tiny_model, word_tokenizer

import nvfp4_gemv as nv
from nvfp4_gemv.bench import decode as decode_suite
from nvfp4_gemv.checkpoint.files import locate
from nvfp4_gemv.cli import main
from nvfp4_gemv.integrations.transformers.decode import Decoder, generate, has_static_step
from nvfp4_gemv.integrations.transformers.lean_step import lean_step
from nvfp4_gemv.integrations.transformers.skeleton import build

PROMPT = [5, 9, 77, 3, 14]
MODELS = {
    "llama": lambda: nv.load_model(FIXTURES / "llama-modelopt"),
    # Every expert is chosen, so that no rounding can tip a router's choice.
    "experts": lambda: nv.quantize_model(
        tiny_model("mixtral", num_local_experts=3, num_experts_per_tok=3, initializer_range=0.1)
    ),
    "sliding": lambda: nv.quantize_model(
        tiny_model("mistral", sliding_window=4, initializer_range=0.1)
    ),
    "gemma": lambda: nv.quantize_model(tiny_model("gemma3_text", head_dim=16, sliding_window=4)),
}


def shortfalls(model, tokens, penalty=1.0):
    """How far each token's logit is below the best, in a plain pass over the whole text."""
    text = torch.tensor([PROMPT + tokens])
    process = transformers.RepetitionPenaltyLogitsProcessor(penalty)
    logits = logits_of(model, text)
    scores = [process(text[:, :i], logits[:, i - 1]) for i in range(len(PROMPT), text.shape[1])]
    return torch.stack([(x.max() - x[0, t]) / x.std() for x, t in zip(scores, tokens, strict=True)])


@pytest.mark.parametrize("penalty", [1.0, 3.0])
@pytest.mark.parametrize("name", MODELS)
def test_greedy_tokens_are_the_models_best(name, device, penalty):
    model = MODELS[name]().to(device)
    assert has_static_step(model)
    settings = transformers.GenerationConfig(repetition_penalty=penalty)
    with lean_step(model):  # which only a GPU would use by itself
        decoder = Decoder(model, PROMPT, 24, settings)
        tokens = list(decoder)
    assert len(tokens) == 24
    assert (decoder.step != decoder._step) == (device == "cuda")
    assert shortfalls(model, tokens, penalty).max() < 0.1
    assert model.config._attn_implementation == "sdpa"
    assert not any("forward" in vars(x) or vars(x).get("static_weight") for x in model.modules())


def operators_of_a_step(model, lean):
    """`lean` is the model that is inside `lean_step` meanwhile."""
    decoder = Decoder(model, PROMPT, 4, transformers.GenerationConfig())
    with (
        lean_step(lean),
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as seen,
    ):
        decoder.step()
    return [event.name for event in seen.events()]


def test_a_lean_step_leaves_other_models_alone():
    model, other = (nv.quantize_model(tiny_model(num_hidden_layers=3)) for _ in range(2))
    assert operators_of_a_step(other, lean=model).count("aten::neg") == 6  # each layer's q and k


def test_a_lean_step_has_few_operators():
    model = MODELS["llama"]().cpu()
    names = operators_of_a_step(model, lean=model)
    assert names.count("aten::rms_norm") == 5
    assert names.count("aten::neg") == 2  # the rotation of the identity, not each layer's


def test_sampling_varies_within_its_limits(device):
    model = MODELS["llama"]().to(device)
    settings = transformers.GenerationConfig(do_sample=True, top_k=3, top_p=0.99, temperature=2.0)
    torch.manual_seed(0)
    gaps = shortfalls(model, list(Decoder(model, PROMPT, 40, settings)))
    assert 10 < (gaps > 0).sum() < 38
    assert gaps.mean() < 0.6  # any token at all would be about 2.5 below


def test_settings_that_the_loop_lacks_are_left_to_transformers():
    settings, tokens = transformers.GenerationConfig(suppress_tokens=list(range(120))), []
    streamer = types.SimpleNamespace(put=tokens.append, end=lambda: None)
    generate(MODELS["llama"](), PROMPT, 5, settings, streamer)
    assert [int(token) >= 120 for token in tokens[1:]] == [True] * 5


@pytest.mark.gpu
def test_a_model_that_syncs_decodes_without_a_graph():
    model = MODELS["llama"]()
    model.model.norm.register_forward_hook(lambda module, x, y: y + 0 * y.max().item())
    with pytest.warns(UserWarning, match="without a CUDA graph"):
        tokens = list(Decoder(model, PROMPT, 8, transformers.GenerationConfig()))
    assert shortfalls(model, tokens).max() < 0.1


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
    assert ("NVFP4Experts" in str(model)) == quantized
    tokens = list(Decoder(model, PROMPT, 4, model.generation_config))
    assert shortfalls(model, tokens).max() < 0.1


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
