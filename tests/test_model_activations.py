"""Whole models with quantised activations, and their input scales."""

import copy
import dataclasses

import pytest
import torch
import transformers
from model_support import (
    CALIBRATED,
    FIXTURES,
    TOKENS,
    command,
    copy_of,
    distance,
    edit_tensors,
    in_modelopts_form,
    label_of,
    logits_of,
    saved_and_opened,
    tiny_model,
    word_tokenizer,
)
from safetensors.torch import load_file

import nvfp4_gemv as nv
from nvfp4_gemv.backends.target import CPU
from nvfp4_gemv.integrations.transformers import experts as experts_module

DENSE, MIXTURE = "llama-ct-nvfp4", "qwen3moe-modelopt"


def load(checkpoint, activations="nvfp4", device="cpu"):
    return nv.load_model(FIXTURES / checkpoint, device=device, activations=activations)


@pytest.mark.parametrize("checkpoint", [DENSE, MIXTURE, "qwen3moe-ct-nvfp4a16"])
def test_only_calls_of_over_16_tokens_change(checkpoint):
    exact, model = load(checkpoint, None), load(checkpoint)
    assert torch.equal(logits_of(model, TOKENS[:, :8]), logits_of(exact, TOKENS[:, :8]))
    assert 0.03 < distance(logits_of(model), logits_of(exact)) < 0.4


@pytest.mark.parametrize("activations", ["nvfp4", "fp8"])
@pytest.mark.parametrize("checkpoint", [DENSE, MIXTURE])
def test_every_product_of_a_prompt_gets_them_and_no_step_does(checkpoint, activations, monkeypatch):
    model, seen = load(checkpoint, activations), []

    def watched(function):
        def call(x, weight, *arguments, **options):
            seen.append((options.get("activations"), weight.scale_layout))
            return function(x, weight, *arguments, **options)

        return call

    monkeypatch.setattr("nvfp4_gemv.nn.linear", watched(nv.linear))
    monkeypatch.setattr(experts_module, "moe", watched(nv.moe))
    model.generate(torch.arange(3, 23)[None], min_new_tokens=2, max_new_tokens=2)
    count, layout = (
        8 if checkpoint == DENSE else 6,
        "blocked" if activations == "nvfp4" else "linear",
    )
    assert seen == [(activations, layout)] * count + [(None, layout)] * count


@pytest.mark.parametrize("checkpoint", [DENSE, MIXTURE])
def test_copies_and_states_give_the_same_logits(checkpoint):
    model, exact = load(checkpoint), load(checkpoint, None)
    expected = logits_of(model)
    assert torch.equal(logits_of(saved_and_opened(model)), expected)
    torch.testing.assert_close(model.state_dict(), exact.state_dict(), rtol=0, atol=0)
    other = load("llama-ct-nvfp4a16" if checkpoint == DENSE else "qwen3moe-ct-nvfp4a16")
    other.load_state_dict(exact.state_dict())
    assert torch.equal(logits_of(other), expected)


@pytest.mark.parametrize("checkpoint", [DENSE, MIXTURE])
def test_it_compiles_whole(checkpoint):
    model = load(checkpoint)
    expected = logits_of(model)
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    assert distance(logits_of(model), expected) < 0.01


def test_the_parts_of_a_fused_layer_quantise_too():
    layer, x = load(DENSE).model.layers[0], torch.randn(20, 96).bfloat16()
    for part in (layer.self_attn.k_proj, layer.mlp.up_proj):
        expected = nv.linear(x, part.packed, activations="nvfp4", input_scale=part.input_scale)
        torch.testing.assert_close(part(x), expected)
    fused, calls = layer.mlp(x), []
    layer.mlp.up_proj.register_forward_hook(lambda module, *_: calls.append(module))
    assert distance(layer.mlp(x).float(), fused.float()) < 0.05
    assert calls == [layer.mlp.up_proj]


def test_fused_parts_take_the_largest_scale_and_experts_their_own(tmp_path):
    folder, layer = copy_of(MIXTURE, tmp_path), "model.layers.0"
    changes = {"self_attn.k_proj": 0.5, "mlp.experts.1.gate_proj": 0.25}
    changes |= {"mlp.experts.2.up_proj": 0.125, "mlp.experts.3.down_proj": 2.0}
    changes |= {"mlp.experts.4.down_proj": 0.0, "self_attn.o_proj": torch.nan}  # uncalibrated
    scales = {f"{layer}.{name}.input_scale": torch.tensor(x) for name, x in changes.items()}
    edit_tensors(folder, lambda tensors: tensors.update(scales))
    stored = load_file(folder / "model.safetensors")
    up, down = (stored[f"{layer}.mlp.experts.0.{x}_proj.input_scale"] for x in ("up", "down"))
    model = nv.load_model(folder, device="cpu", activations="nvfp4")
    attention, experts = model.model.layers[0].self_attn, model.model.layers[0].mlp.experts
    assert (attention.qkv_proj.input_scale, attention.o_proj.input_scale) == (0.5, None)
    assert experts.gate_up_proj.input_scale.tolist() == [up, 0.25, 0.125, up, up, up]
    assert experts.down_proj.input_scale.tolist() == [down, down, down, 2, 2, down]

    nv.save_model(model, tmp_path / "out")
    layers = label_of(tmp_path / "out")["quantized_layers"]
    without = {name: x["quant_algo"] for name, x in layers.items() if x["quant_algo"] != "NVFP4"}
    assert without == {f"{layer}.self_attn.o_proj": "W4A16_NVFP4"}
    again = nv.load_model(tmp_path / "out", device="cpu")
    assert again.model.layers[0].mlp.experts.down_proj.input_scale[3] == 2


@pytest.mark.parametrize("activations", [None, "nvfp4"])
@pytest.mark.parametrize("checkpoint", CALIBRATED)
def test_input_scales_are_saved_again(tmp_path, checkpoint, activations):
    nv.save_model(load(checkpoint, activations), tmp_path)
    files = (load_file(x / "model.safetensors") for x in (tmp_path, FIXTURES / checkpoint))
    ours, theirs = ({k: x.float() for k, x in in_modelopts_form(own).items()} for own in files)
    assert any(name.endswith(".input_scale") for name in theirs)
    torch.testing.assert_close(ours, theirs, rtol=2e-7, atol=0)
    label = label_of(tmp_path)
    if checkpoint == MIXTURE:
        assert label["quant_algo"] == "NVFP4"
        return
    (group,) = (x for x in label["config_groups"].values() if x["weights"]["num_bits"] == 4)
    inputs = label_of(FIXTURES / DENSE)["config_groups"]["group_0"]["input_activations"]
    assert group["input_activations"] | {"observer": "static_minmax"} == inputs


def test_transformers_reads_the_input_scales_back(tmp_path):
    nv.save_model(load(DENSE), tmp_path)
    ours, theirs = map(
        transformers.AutoModelForCausalLM.from_pretrained, (tmp_path, FIXTURES / DENSE)
    )
    assert distance(logits_of(ours), logits_of(theirs)) < 0.003


@pytest.mark.parametrize(
    ("function", "activation"),
    [
        ("silu", "silu"),
        ("gelu_pytorch_tanh", "gelu_tanh"),
        ("gelu_new", "gelu_tanh"),
        ("relu2", "relu2"),
        ("gelu", None),
    ],
)
def test_experts_use_moe_where_it_has_their_activation(function, activation, device, monkeypatch):
    original = tiny_model("mixtral", hidden_act=function).model.layers[0].mlp.experts
    if function == "relu2":
        original.has_gate = False
        original.up_proj = torch.nn.Parameter(original.gate_up_proj[:, :128].clone())
        del original.gate_up_proj
    for stack in original.parameters():
        stack.data.mul_(8)
    experts = nv.quantize_model(torch.nn.Sequential(copy.deepcopy(original)))[0]
    for name, stack in original.named_parameters():
        stack.data.copy_(getattr(experts, name).dequantize())
    torch.manual_seed(0)
    arguments = torch.randn(20, 64).bfloat16(), torch.randint(8, (20, 2)), torch.rand(20, 2)
    expected = original(*arguments).detach().float()
    experts.to(device)
    arguments, seen = [x.to(device) for x in arguments], []
    monkeypatch.setattr(
        experts_module, "moe", lambda *x, **y: seen.append(y["activation"]) or nv.moe(*x, **y)
    )
    assert distance(experts(*arguments).float().cpu(), expected) < 0.015
    assert seen == ([activation] if activation else [])
    experts.activations = "nvfp4"
    assert 0.05 < distance(experts(*arguments).float().cpu(), expected) < 0.3


@pytest.mark.parametrize(
    ("has_fp4", "activations"), [(True, None), (False, None), (True, "nvfp4"), (True, "fp8")]
)
def test_generate_takes_the_option_or_mentions_it(
    tmp_path, capsys, monkeypatch, has_fp4, activations
):
    folder, models = copy_of(DENSE, tmp_path), []
    word_tokenizer().save_pretrained(folder)
    target = dataclasses.replace(CPU, fp4_tensor_cores=has_fp4)
    monkeypatch.setattr("nvfp4_gemv.cli.generate.target_of", lambda device: target)
    monkeypatch.setattr("nvfp4_gemv.cli.generate._seed", lambda model, seed: models.append(model))
    options = ["--prompt", "w9 " * 20, "--max-new-tokens", 2, "--device", "cpu"]
    options += ["--activations", activations] if activations else []
    assert command("generate", folder, *options) == 0
    assert models[0].model.layers[1].mlp.down_proj.activations == activations
    assert ("--activations nvfp4" in capsys.readouterr().err) == (has_fp4 and not activations)


def test_a_wrong_name_is_refused_before_anything_is_read():
    with pytest.raises(ValueError, match="activations is 'int4'"):
        nv.load_model(FIXTURES / "absent", activations="int4")
