"""Checkpoints as they are published and downloaded: odd indexes, labels and names."""

import json

import pytest
import torch
from model_support import (
    GEMMA4,
    copy_of,
    distance_from_expected,
    edit_json,
    edit_tensors,
    logits_of,
    saved_model,
    split_in_two,
    tiny_model,
)
from safetensors.torch import load_file, save_file

import nvfp4_gemv as nv

INDEX, NORM = "model.safetensors.index.json", "model.norm.weight"


@pytest.mark.parametrize("stale_copy", [False, True])
def test_the_index_decides_beside_a_single_file(tmp_path, monkeypatch, stale_copy):
    folder = copy_of("llama-modelopt", tmp_path)
    tensors = load_file(folder / "model.safetensors")
    norm = tensors[NORM].clone()
    save_file({NORM: norm}, folder / "model_visual.safetensors")
    files = dict.fromkeys(tensors, "model.safetensors") | {NORM: "model_visual.safetensors"}
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    edit_tensors(folder, lambda x: x[NORM].neg_() if stale_copy else x.pop(NORM))
    assert torch.equal(nv.load_weights(folder)[NORM], norm)

    fetched = []

    def download(name, allow_patterns, **unused):
        fetched.extend(allow_patterns)
        return str(folder)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert distance_from_expected(nv.load_model("owner/model"), folder.name) < 0.03
    assert {"model.safetensors", "model_visual.safetensors"} <= set(fetched)
    (folder / "model_visual.safetensors").unlink()
    with pytest.raises(ValueError, match=r"model_visual\.safetensors, a shard .* is missing"):
        nv.load_weights(folder)


def test_a_stale_single_file_and_a_stale_index(tmp_path):
    folder = copy_of("llama-modelopt", tmp_path)
    whole = (folder / "model.safetensors").read_bytes()
    split_in_two(folder)
    save_file({NORM: torch.zeros(96)}, folder / "model.safetensors")
    assert distance_from_expected(nv.load_model(folder), folder.name) < 0.03
    (folder / "model.safetensors").write_bytes(whole)
    for shard in folder.glob("model-*"):
        shard.unlink()
    with pytest.warns(UserWarning, match="index.json names only missing files"):
        assert distance_from_expected(nv.load_model(folder), folder.name) < 0.03


def label(folder, **changes):
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(changes))


@pytest.mark.parametrize("blocks", [1, 3])
@pytest.mark.parametrize("algorithm", ["FP8_PB", "FP8_PB_WO", "FP8_BLOCK_SCALES"])
def test_modelopts_fp8_blocks_beside_nvfp4(tmp_path, algorithm, blocks):
    folder, module = copy_of("llama-modelopt", tmp_path), "model.layers.0.self_attn.o_proj"
    values, scales = torch.randn(96, 96).to(torch.float8_e4m3fn), torch.rand(blocks, 1, blocks, 1)

    def to_fp8(tensors):
        del tensors[f"{module}.weight_scale_2"]
        tensors |= {f"{module}.weight": values, f"{module}.weight_scale": scales}

    edit_tensors(folder, to_fp8)
    layers = {module: {"quant_algo": algorithm}}
    label(folder, quant_algo="MIXED_PRECISION", quantized_layers=layers)
    expected = values.float().view(blocks, 96 // blocks, blocks, -1) * scales
    loaded = nv.load_model(folder, device="cpu").get_submodule(module).weight
    assert torch.equal(loaded, expected.view(96, 96).bfloat16())


@pytest.mark.parametrize(
    "tensors",
    [
        {
            "weight": torch.ones(4, 32).to(torch.float8_e4m3fn),
            "weight_scale": torch.ones(4, 1).int(),
        },
        {"qweight": torch.ones(4, 4).int(), "scales": torch.ones(4)},
        {"weight": torch.ones(4, 16).byte(), "pre_quant_scale": torch.ones(32)},
    ],
)
def test_an_unknown_format_on_a_layer_that_is_never_loaded(tmp_path, tensors):
    folder = copy_of("llama-modelopt", tmp_path)
    edit_tensors(folder, lambda x: x.update({f"mtp.fc.{k}": v for k, v in tensors.items()}))
    label(folder, quant_algo="MIXED_PRECISION", quantized_layers={"mtp.fc": {"quant_algo": "NEW"}})
    model = nv.load_model(folder)
    assert distance_from_expected(model, folder.name) < 0.03
    with pytest.raises(ValueError, match=r"cannot copy mtp\.fc\..* (not supported|expected)"):
        nv.save_model(model, tmp_path / "out")
    with pytest.raises(ValueError, match=r"^mtp\.fc\..* (not supported|expected)"):
        nv.load_weights(folder)


def test_naive_quantized_and_the_caches_parameters(tmp_path):
    folder, attention = copy_of("llama-ct-mixed", tmp_path), "model.layers.0.self_attn"

    def relabel(config):
        for group in config["quantization_config"]["config_groups"].values():
            group["format"] = group["format"].replace("float-quantized", "naive-quantized")

    edit_json(folder / "config.json", relabel)
    label(folder, format="naive-quantized")
    unused = ("k_proj.k_bias", "v_proj.v_bias", "k_zero_point", "k_bmm_quantizer._amax")
    edit_tensors(folder, lambda x: x.update({f"{attention}.{k}": torch.ones(1) for k in unused}))
    assert distance_from_expected(nv.load_model(folder), folder.name) < 0.03


def rename(folder, old, new):
    def edit(tensors):
        names = [name for name in tensors if old in name]
        assert names
        tensors |= {name.replace(old, new): tensors.pop(name) for name in names}

    edit_tensors(folder, edit)


@pytest.mark.parametrize(
    ("kind", "settings", "old", "new"),
    [
        ("gemma4_text", GEMMA4, ".experts.", ".moe.experts."),
        ("mixtral", {}, ".block_sparse_moe.", ".feed_forward."),
        ("llama", {}, ".self_attn.", ".attn."),
        ("llama", {}, "model.", "language_model.model."),
    ],
)
def test_modules_under_other_names(tmp_path, kind, settings, old, new):
    model = nv.quantize_model(tiny_model(kind, **settings))
    nv.save_model(model, tmp_path)
    rename(tmp_path, old, new)
    assert torch.equal(logits_of(nv.load_model(tmp_path, device="cpu")), logits_of(model))


def test_an_unclear_name_is_shown_beside_the_models(tmp_path):
    folder = saved_model(tmp_path / "rivals")
    up = "model.layers.1.{}.up_proj.weight".format
    edit_tensors(folder, lambda x: x.update({up("a"): x[up("mlp")] + 1, up("b"): x.pop(up("mlp"))}))
    with pytest.raises(ValueError, match=f"^{up('mlp')} .* has {up('a')} and {up('b')}"):
        nv.load_model(folder)
    rename(saved_model(tmp_path / "other"), ".up_proj.", ".fc_up.")
    with pytest.raises(ValueError, match=r"0\.mlp\.up_proj\.weight .* has .*0\.mlp\.fc_up\.weight"):
        nv.load_model(tmp_path / "other")
    rename(saved_model(tmp_path / "draft"), "model.layers.1.mlp", "mtp.layers.1.mlp")
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.gate_proj\.weight .* is missing"):
        nv.load_model(tmp_path / "draft")
