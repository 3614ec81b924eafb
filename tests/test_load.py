"""Loading sound checkpoints."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers
from model_support import (
    CHECKPOINTS,
    FIXTURES,
    TOKENS,
    copy_of,
    distance,
    distance_from_expected,
    edit_json,
    edit_tensors,
    logits_of,
    split_in_two,
    tiny_model,
    word_tokenizer,
)
from safetensors.torch import load_file

import nvfp4_gemv as nv
from nvfp4_gemv.integrations.transformers.experts import PackedExperts


@pytest.mark.parametrize("dtype", [None, torch.float16])
@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_logits_match_the_producers(checkpoint, dtype, device):
    model = nv.load_model(FIXTURES / checkpoint, device=device, dtype=dtype)
    assert (model.dtype, model.device.type) == (dtype or torch.bfloat16, device)
    assert distance_from_expected(model, checkpoint) < 0.03
    mlp = model.model.layers[1].mlp
    assert isinstance(
        mlp.experts if "moe" in checkpoint else mlp.up_proj, PackedExperts | nv.NVFP4Linear
    )


def test_both_dialects_give_the_same_magnitudes():
    ours, theirs = (nv.load_weights(FIXTURES / x) for x in ("llama-modelopt", "llama-ct-nvfp4"))
    assert ours.keys() == theirs.keys() == tiny_model().state_dict().keys()
    packed = [name for name, weight in ours.items() if isinstance(weight, nv.NVFP4Tensor)]
    assert len(packed) == 14
    for name in packed:
        assert distance(ours[name].dequantize(), theirs[name].dequantize()) < 0.15


@pytest.mark.parametrize("keep_index", [True, False])
def test_shards(tmp_path, keep_index):
    folder = copy_of("qwen3moe-modelopt", tmp_path)
    split_in_two(folder)
    if not keep_index:
        (folder / "model.safetensors.index.json").unlink()
    assert distance_from_expected(nv.load_model(folder), folder.name) < 0.03


def test_a_hub_id_fetches_only_safetensors_and_json(tmp_path, monkeypatch):
    folder, fetched = copy_of("llama-modelopt", tmp_path), []
    split_in_two(folder)

    def download(name, allow_patterns, **unused):
        fetched.extend(allow_patterns)
        return str(folder)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert distance_from_expected(nv.load_model("owner/model"), folder.name) < 0.03
    assert "model-00002-of-00002.safetensors" in fetched
    assert all(name.endswith((".json", ".safetensors")) for name in fetched)


@pytest.mark.parametrize("shape", [(), (96,), (96, 1), (2, 2)])
def test_each_form_of_fp8_scale(tmp_path, shape):
    folder, name = copy_of("llama-ct-mixed", tmp_path), "model.layers.0.self_attn.o_proj.weight"
    scale = torch.rand(shape)
    edit_tensors(folder, lambda tensors: tensors.update({f"{name}_scale": scale}))
    edit_json(
        folder / "config.json",
        lambda x: x["quantization_config"].update(weight_block_size=[64, 80]),
    )
    full = scale.reshape(-1, 1)
    if shape == (2, 2):
        full = scale.repeat_interleave(64, 0).repeat_interleave(80, 1)[:96, :96]
    expected = load_file(folder / "model.safetensors")[name].float() * full
    assert torch.equal(nv.load_weights(folder)[name], expected.bfloat16())


def test_a_layer_whose_experts_are_not_all_nvfp4_is_decoded(tmp_path):
    folder, module = copy_of("qwen3moe-modelopt", tmp_path), "model.layers.0.mlp.experts.3.up_proj"
    dense = nv.load_weights(folder)[f"{module}.weight"].dequantize(torch.bfloat16)

    def unpack(tensors):
        del tensors[f"{module}.weight_scale"], tensors[f"{module}.weight_scale_2"]
        tensors[f"{module}.weight"] = dense

    edit_tensors(folder, unpack)
    assert distance_from_expected(nv.load_model(folder), folder.name) < 0.03


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("gpt2", {}), ("gpt_neox", {}), ("mixtral", {}), ("qwen2", {"tie_word_embeddings": True})],
)
def test_an_unquantised_checkpoint(tmp_path, kind, settings):
    model = tiny_model(kind, **settings)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits_of(nv.load_model(tmp_path, device="cpu")), logits_of(model))


def test_it_is_an_ordinary_model(device):
    model = nv.load_model(FIXTURES / "qwen3moe-ct-nvfp4a16", device="cpu")
    expected = logits_of(model)
    other = nv.load_model(FIXTURES / "qwen3moe-modelopt", device="cpu")
    other.load_state_dict(copy.deepcopy(model).state_dict())
    assert torch.equal(logits_of(other), expected)
    assert distance(logits_of(model.to(device).half()), expected) < 0.03
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    assert model.generate(TOKENS.to(device), **options).shape == (2, 16)
    pipeline = transformers.pipeline(
        "text-generation", model, tokenizer=word_tokenizer(), device=device
    )
    assert pipeline("w7 w8", **options)[0]["generated_text"].count("w") == 6


_PEAK_MEMORY = """
import re, sys, torch, nvfp4_gemv as nv
def status(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
nv.load_model(sys.argv[1], device=sys.argv[3])  # so that all the code is in memory
open("/proc/self/clear_refs", "w").write("5")
before = status("VmRSS")
model = nv.load_model(sys.argv[2], device=sys.argv[3])
size = lambda module: sum(x.nbytes for x in module.state_dict().values())
print(size(model), size(model.model.layers[0]), status("VmHWM") - before)
print(torch.cuda.max_memory_allocated())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_is_the_model_and_one_layer(tmp_path, device):
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 1}
    model = nv.quantize_model(tiny_model(**sizes).to(device))
    model.model.layers.extend([model.model.layers[0]] * 7)
    model.model.layers = torch.nn.ModuleList(map(copy.deepcopy, model.model.layers))
    model.config.num_hidden_layers = 8
    nv.save_model(model, tmp_path)
    command = [sys.executable, "-c", _PEAK_MEMORY, FIXTURES / "llama-modelopt", tmp_path, device]
    size, layer, host, gpu = map(int, subprocess.check_output(command).split())
    assert size > 200e6
    assert host <= size + layer
    assert gpu <= size + layer
