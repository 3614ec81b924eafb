"""Quantising on load and `save_pretrained`, which need no `register_transformers`."""

import subprocess
import sys

import pytest
import torch
import transformers
from model_support import (
    CHECKPOINTS,
    FAMILIES,
    FIXTURES,
    contents,
    copy_of,
    distance,
    edit_tensors,
    logits_of,
    tiny_model,
)
from safetensors.torch import load_file

import nvfp4_gemv as nv
from nvfp4_gemv.integrations.transformers import on_load

from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


@pytest.mark.parametrize(
    ("kind", "settings", "options"),
    [
        ("qwen2", {"dtype": torch.float32}, {}),
        ("llama", {"tie_word_embeddings": True}, {"skip": (), "search": False}),
        ("mixtral", {}, {"skip": ["lm_head", "layers.0.self_attn"]}),
        ("deepseek_v3", FAMILIES["deepseek_v3"], {}),
        ("gpt_oss", {"num_local_experts": 4, "head_dim": 16}, {}),
    ],
)
def test_quantising_on_load_gives_what_quantize_model_does(
    tmp_path, kind, settings, options, device
):
    tiny_model(kind, **settings).save_pretrained(tmp_path)
    expected = nv.quantize_model(from_pretrained(tmp_path).to(device), **options)
    wishes = nv.QuantizationConfig(**options)
    model = from_pretrained(tmp_path, quantization_config=wishes, device_map=device)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert torch.equal(logits_of(model), logits_of(expected))
    model.save_pretrained(tmp_path / "out")
    assert torch.equal(logits_of(nv.load_model(tmp_path / "out", device=device)), logits_of(model))


def test_it_holds_less_than_a_layer_in_16_bits(tmp_path, monkeypatch):
    plain, held, quantize = tiny_model(num_hidden_layers=3), [], on_load.quantize_layers
    plain.save_pretrained(tmp_path)

    def watched(model, *others):
        weights = model.model.layers.parameters()
        held.append(
            sum(x.numel() for x in weights if type(x) is torch.nn.Parameter and not x.is_meta)
        )
        quantize(model, *others)

    monkeypatch.setattr(on_load, "quantize_layers", watched)
    from_pretrained(tmp_path, quantization_config=nv.QuantizationConfig())
    assert 0 < max(held) < sum(x.numel() for x in plain.model.layers[0].parameters())


def test_a_new_head_is_not_quantised_on_load(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model = load(tmp_path, quantization_config=nv.QuantizationConfig(), pad_token_id=0)
    assert type(model.score) is torch.nn.Linear and model.score.weight.requires_grad
    assert isinstance(model.model.layers[0].mlp.up_proj, nv.NVFP4Linear)


@pytest.mark.gpu
def test_quantising_on_load_with_a_layer_offloaded(tmp_path):
    tiny_model("mixtral", num_local_experts=2).save_pretrained(tmp_path)
    expected = logits_of(nv.quantize_model(from_pretrained(tmp_path)).cuda())
    on_gpu = (
        "lm_head",
        *(f"model.{x}" for x in ("embed_tokens", "norm", "rotary_emb", "layers.0")),
    )
    places = dict.fromkeys(on_gpu, 0) | {"model.layers.1": "cpu"}
    model = from_pretrained(
        tmp_path, quantization_config=nv.QuantizationConfig(), device_map=places
    )
    assert all(x.is_meta for x in model.model.layers[1].parameters())
    assert distance(logits_of(model), expected) < 0.02


def test_what_cannot_be_quantised_on_load(tmp_path):
    def refused(folder, message, device_map=None, **options):
        wishes = nv.QuantizationConfig(**options)
        with pytest.raises(ValueError, match=message):
            from_pretrained(folder, quantization_config=wishes, device_map=device_map)

    tiny_model().save_pretrained(tmp_path)
    refused(FIXTURES / "llama-modelopt", "in NVFP4 already")
    refused(tmp_path, "matches no module", skip="atention")
    refused(tmp_path, "no linear layer", skip="*")
    refused(tmp_path, "layers on the disk", {"": "disk"})
    name = "model.layers.1.mlp.up_proj.weight"
    edit_tensors(tmp_path, lambda tensors: tensors[name][0, :1].fill_(torch.nan))
    refused(tmp_path, "up_proj has a NaN")
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: tensors[name][1:]}))
    refused(tmp_path, r"up_proj\.weight has shape \[127, 64\]")


def assert_same_files(ours, theirs):
    assert contents(ours).keys() == contents(theirs).keys()
    for name in ("config.json", "hf_quant_config.json"):
        assert contents(ours).get(name) == contents(theirs).get(name)
    tensors = (load_file(folder / "model.safetensors") for folder in (ours, theirs))
    torch.testing.assert_close(*tensors, rtol=0, atol=0)


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_save_pretrained_writes_what_save_model_does(tmp_path, checkpoint, device):
    model = nv.load_model(FIXTURES / checkpoint, device=device)
    expected = logits_of(model)
    nv.save_model(model, tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    assert_same_files(tmp_path / "ours", tmp_path / "theirs")
    assert "save_pretrained" not in vars(model)
    model.save_pretrained(tmp_path / "shards", max_shard_size="30KB")
    assert torch.equal(logits_of(nv.load_model(tmp_path / "shards", device=device)), expected)


def test_save_pretrained_over_another_format(tmp_path):
    folder = copy_of("llama-modelopt", tmp_path)
    model = nv.load_model(folder, device="cpu")
    model.save_pretrained(folder)
    assert not (folder / "hf_quant_config.json").exists()
    assert torch.equal(logits_of(nv.load_model(folder, device="cpu")), logits_of(model))


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_dequantised_model_over_its_packed_checkpoint(
    tmp_path, is_sharded, restored_transformers
):
    folder = copy_of("qwen3moe-modelopt", tmp_path)
    model = nv.dequantize_model(nv.load_model(folder, device="cpu"))
    model.save_pretrained(folder, max_shard_size="200KB" if is_sharded else "1GB")
    assert torch.equal(logits_of(nv.load_model(folder, device="cpu")), logits_of(model))
    nv.register_transformers()
    if is_sharded:
        with pytest.raises(ValueError, match=r"remove model\.safetensors"):
            type(model).from_pretrained(folder)
        (folder / "model.safetensors").unlink()
    assert torch.equal(logits_of(type(model).from_pretrained(folder)), logits_of(model))


def test_save_pretrained_does_not_pass_over_another_state_dict(tmp_path):
    model = nv.load_model(FIXTURES / "llama-ct-mixed", device="cpu")
    state = model.state_dict()
    model.save_pretrained(tmp_path, state_dict=state)
    state["model.norm.weight"] = 2 * state["model.norm.weight"]
    with pytest.raises(ValueError, match="only its own state_dict"):
        model.save_pretrained(tmp_path, state_dict=state)


def test_save_pretrained_of_a_part_and_of_its_owner(tmp_path):
    model = tiny_model()
    nv.quantize_model(model.model.layers[0])
    model.model.save_pretrained(tmp_path / "base")
    model.save_pretrained(tmp_path / "whole")
    assert torch.equal(logits_of(nv.load_model(tmp_path / "whole", device="cpu")), logits_of(model))
    base = nv.load_model(tmp_path / "base", device="cpu")
    assert isinstance(base.layers[0].mlp.up_proj, nv.NVFP4Linear)


SNAPSHOT = """
import sys, torch, peft, transformers.modeling_utils
def state():
    modules = [x for name, x in sys.modules.items() if name.startswith(("peft", "torch.nn"))]
    owners = [*modules, *(x for m in modules for x in vars(m).values() if isinstance(x, type))]
    owners += [transformers.integrations.PeftAdapterMixin, transformers.PreTrainedModel]
    hooks = vars(torch.nn.modules.module).items()
    calls = {(id(x), k): id(v) for x in owners for k, v in vars(x).items() if callable(v)}
    return calls | {k: len(v) for k, v in hooks if k.startswith("_global") and isinstance(v, dict)}
before = state()
import nvfp4_gemv as nv
nv.load_model(sys.argv[1], device="cpu"), nv.QuantizationConfig()
after = state()
print([key for key in before if before[key] != after[key]])
"""


def test_importing_and_loading_patch_nothing():
    pytest.importorskip("peft")
    command = [sys.executable, "-c", SNAPSHOT, FIXTURES / "qwen3moe-modelopt"]
    assert subprocess.check_output(command, text=True) == "[]\n"
