"""What vLLM and transformers need of a checkpoint that we write."""

import json
import re

import pytest
import torch
import transformers
from model_support import (
    FAMILIES,
    GEMMA4,
    command,
    copy_of,
    edit_tensors,
    in_modelopts_form,
    label_of,
    logits_of,
    saved_model,
    tiny_model,
)
from safetensors.torch import load_file, save_file

import nvfp4_gemv as nv
from nvfp4_gemv.checkpoint import modelopt, writing

QKV, GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
# The `packed_modules_mapping` of each family in vLLM.
FUSED = {
    "llama": [QKV, GATE_UP],
    "deepseek_v3": [("q_a_proj", "kv_a_proj_with_mqa"), GATE_UP],
    "qwen3_5_text": [QKV, GATE_UP, ("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a")],
    "lfm2": [QKV, ("w1", "w3")],
}


def is_among(name, patterns):
    return any(re.match(x[3:], name) if x.startswith("re:") else x == name for x in patterns)


@pytest.mark.parametrize("options", [[], ["--no-search"]])
@pytest.mark.parametrize("kind", FUSED)
def test_each_fused_layer_has_one_global_scale(tmp_path, kind, options):
    source = saved_model(tmp_path / "source", kind, **FAMILIES[kind])

    def add_outliers(tensors):
        for index, tensor in enumerate(tensors.values()):
            tensor.view(-1)[0] = 1 + index / 8

    edit_tensors(source, add_outliers, {"format": "pt"})
    assert command("quantize", source, tmp_path / "out", *options) == 0
    tensors = in_modelopts_form(load_file(tmp_path / "out/model.safetensors"))
    for group in FUSED[kind]:
        names = [x for x in tensors if x.endswith(f".{group[0]}.weight_scale_2")]
        assert names
        for name in names:
            assert len({float(tensors[name.replace(group[0], part)]) for part in group}) == 1


def test_siblings_share_a_scale_whatever_their_names():
    names = ("left", "right", "out_proj")
    block = torch.nn.ModuleDict({name: torch.nn.Linear(32, 32) for name in names})
    block["wide"] = torch.nn.Linear(64, 32)
    block["chain"] = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 32))
    for index, parameter in enumerate(block.parameters()):
        parameter.data.view(-1)[0] = 1 + index
    layers = [x for x in nv.quantize_model(block).modules() if isinstance(x, nv.NVFP4Linear)]
    assert [round(float(x.packed.global_scale) * 1536) for x in layers] == [3, 3, 5, 7, 9, 11]


@pytest.mark.parametrize("tied", [False, True])
def test_a_packed_head_is_a_target(tmp_path, tied):
    source, out = saved_model(tmp_path / "source", tie_word_embeddings=tied), tmp_path / "out"
    assert command("quantize", source, out, "--head") == 0
    targets = label_of(out)["config_groups"]["group_0"]["targets"]
    assert "lm_head" in targets and is_among("language_model.lm_head", targets)
    assert "lm_head" not in label_of(out)["ignore"]
    assert command("quantize", source, out, "--force") == 0
    assert label_of(out)["config_groups"]["group_0"]["targets"] == ["Linear"]
    assert "lm_head" in label_of(out)["ignore"]


@pytest.mark.parametrize(("kind", "group"), [(kind, x) for kind in FUSED for x in FUSED[kind]])
def test_half_of_a_fused_layer_gets_a_warning(tmp_path, kind, group):
    source = saved_model(tmp_path / "source", kind, **FAMILIES[kind])
    message = f"vLLM fuses {', '.join(group)}, .* only {group[-1]} unquantised"
    with pytest.warns(UserWarning, match=message) as caught:
        assert command("quantize", source, tmp_path / "out", "--skip", group[-1]) == 0
    assert sum("vLLM" in str(x.message) for x in caught) == 1
    assert command("quantize", source, tmp_path / "whole", "--skip", *group) == 0


@pytest.mark.parametrize("reloaded", [False, True])
def test_parts_that_were_quantised_apart_are_refused(tmp_path, reloaded):
    model = tiny_model()
    model.model.layers[1].mlp.up_proj.weight.data *= 3
    nv.quantize_model(model, skip=["lm_head", "layers.1.mlp.up_proj"])
    if reloaded:
        with pytest.warns(UserWarning, match="only up_proj unquantised"):
            nv.save_model(model, tmp_path / "half")
        model = nv.load_model(tmp_path / "half")
    with pytest.raises(ValueError, match=r"up_proj, as in model\.layers\.1\.mlp, .* which differ"):
        nv.save_model(nv.quantize_model(model), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_parts_that_came_with_scales_of_their_own_keep_them(tmp_path):
    folder, name = copy_of("llama-modelopt", tmp_path), "model.layers.1.mlp.up_proj.weight"
    edit_tensors(folder, lambda tensors: tensors[f"{name}_scale_2"].mul_(2))
    nv.save_model(nv.load_model(folder), tmp_path / "out")
    before, after = (nv.load_weights(x)[name].dequantize() for x in (folder, tmp_path / "out"))
    torch.testing.assert_close(after, before, rtol=3e-7, atol=0)


@pytest.mark.parametrize("only_experts", [False, True])
@pytest.mark.parametrize(("kind", "settings"), [("mixtral", {}), ("gemma4_text", GEMMA4)])
def test_transformers_refuses_a_mixture(tmp_path, kind, settings, only_experts):
    model = tiny_model(kind, **settings)
    linears = [name for name, x in model.named_modules() if isinstance(x, torch.nn.Linear)]
    nv.save_model(nv.quantize_model(model, skip=linears if only_experts else ()), tmp_path)
    with pytest.raises((RuntimeError, ValueError), match=r"mismatched_sizes|no `quant_method`"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(logits_of(nv.load_model(tmp_path, device="cpu")), logits_of(model))


def test_transformers_refuses_a_mixture_whose_experts_stay_in_16_bits(tmp_path):
    model = tiny_model("llama4_text", num_local_experts=2, intermediate_size_mlp=64, head_dim=16)
    nv.save_model(nv.quantize_model(model, skip=("lm_head", "experts")), tmp_path)
    assert "model.layers.0.feed_forward.experts" in label_of(tmp_path)["ignore"]
    with pytest.raises(RuntimeError, match="mismatched_sizes"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


def test_a_part_of_the_configuration_has_the_new_dtype_and_no_old_label(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision = transformers.CLIPVisionConfig(**sizes, num_attention_heads=2)
    text = tiny_model(dtype=torch.float32, quantization_config={"quant_method": "fp8"}).config
    model = transformers.LlavaForConditionalGeneration(
        transformers.LlavaConfig(vision_config=vision, text_config=text)
    )
    nv.save_model(nv.quantize_model(model), tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())["text_config"]
    assert (saved["dtype"], saved.get("quantization_config")) == ("bfloat16", None)


def test_no_excluded_name_is_part_of_a_packed_one():
    """vLLM would take the packed layer for one in 16 bits."""
    layers = {writing.Scheme(): ["mlp.gate_proj", "mlp.experts.0.up_proj"]}
    label, _ = modelopt.labels(["mlp.gate", "lm_head"], layers, {}, must_refuse=False)
    assert (label["quant_algo"], label["ignore"]) == ("MIXED_PRECISION", ["lm_head"])
    assert label["quantized_layers"].keys() == {"mlp.gate_proj", "mlp.experts"}


def test_an_indexer_stays_in_16_bits(tmp_path):
    settings = FAMILIES["deepseek_v3"] | {"index_head_dim": 16, "index_n_heads": 2}
    source = saved_model(tmp_path / "source", "deepseek_v32", **settings)
    assert command("quantize", source, tmp_path / "out") == 0
    before, after = nv.load_weights(source), nv.load_weights(tmp_path / "out")
    layers = [name for name, x in before.items() if ".indexer." in name and x.dim() == 2]
    assert len(layers) == 6
    for name in layers:
        assert torch.equal(after[name].float(), before[name].float())
        assert name.removesuffix(".weight") in label_of(tmp_path / "out")["ignore"]


def test_one_file_of_an_index_stands_for_them_all(tmp_path):
    source = saved_model(tmp_path / "source")
    save_file({"mtp.fc.weight": torch.ones(4, 16)}, source / "mtp.safetensors")
    files = {x: file.name for file in source.glob("*.safetensors") for x in load_file(file)}
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert command("quantize", source / "model.safetensors", tmp_path / "out") == 0
    assert "mtp.fc.weight" in nv.load_weights(tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").exists()


def test_unused_keys_are_packed_like_their_queries(tmp_path):
    layers = {"layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}
    source = saved_model(tmp_path / "source", "gemma4_text", **GEMMA4 | layers)
    query, key = (f"model.layers.1.self_attn.{part}.weight" for part in QKV[:2])
    assert key not in nv.load_weights(source)
    edit_tensors(source, lambda tensors: tensors.update({key: tensors[query][:32].clone()}))
    model = nv.quantize_model(nv.load_model(source))
    for _ in range(2):
        nv.save_model(model, source, force=True)
    saved = nv.load_weights(source)
    assert saved[key].global_scale == saved[query].global_scale
