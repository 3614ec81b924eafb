"""Damaged and foreign checkpoints. Each error names the file or tensor, and the cause."""

import math

import pytest
import torch
from model_support import FIXTURES, copy_of, edit_json, edit_tensors, split_in_two

import nvfp4_gemv as nv

UP = "model.layers.1.mlp.up_proj"
FP8 = "model.layers.0.self_attn.q_proj"
MODELOPT, COMPRESSED, MIXED = "llama-modelopt", "llama-ct-nvfp4", "llama-ct-mixed"


def with_byte(byte):
    def change(scales):
        scales.view(torch.uint8)[3, 2] = byte
        return scales

    return change


def filled(value):
    return lambda tensor: torch.full_like(tensor, value)


def added(unused):
    return torch.ones(96)


@pytest.mark.parametrize("load", [nv.load_weights, nv.load_model])
@pytest.mark.parametrize(
    ("checkpoint", "name", "change", "cause"),
    [
        (MODELOPT, f"{UP}.weight_scale", with_byte(0x7F), r"NaN scale, 0x7F, at \[3, 2\]"),
        (COMPRESSED, f"{UP}.weight_scale", with_byte(0xB8), "negative scale, 0xB8"),
        (MODELOPT, f"{UP}.weight_scale", None, "is missing"),
        (MODELOPT, f"{UP}.weight_scale_2", None, "is missing"),
        (COMPRESSED, f"{UP}.weight_global_scale", None, "is missing"),
        (MIXED, f"{FP8}.weight", with_byte(0x7F), "has a NaN"),
        (MIXED, f"{FP8}.weight_scale", None, "is missing"),
        (MIXED, f"{FP8}.weight_scale", filled(math.nan), "NaN"),
        (MIXED, f"{FP8}.weight_scale", lambda x: x[:7], "does not fit"),
        (MIXED, f"{FP8}.weight_scale", lambda x: x.int(), "expected floats, or powers of two"),
        (MODELOPT, f"{UP}.weight_scale_2", filled(math.inf), "is inf"),
        (MODELOPT, f"{UP}.weight_scale_2", filled(math.nan), "is nan"),
        (MODELOPT, f"{UP}.weight_scale_2", filled(-1), "is -1.0"),
        (MODELOPT, f"{UP}.weight_scale_2", added, "expected one float"),
        (COMPRESSED, f"{UP}.weight_global_scale", filled(0), "is 0.0"),
        (COMPRESSED, f"{UP}.weight_global_scale", filled(math.inf), "is inf"),
        (COMPRESSED, f"{UP}.weight_packed", lambda x: x.view(torch.int32), "is I32"),
        (COMPRESSED, f"{UP}.weight_packed", lambda x: x[:, :44].clone(), "K = 88"),
        (COMPRESSED, f"{UP}.weight_scale", lambda x: x.view(torch.uint8)[:, :3].clone(), "MXFP4"),
        (MODELOPT, f"{UP}.weight_scale", lambda x: x.new_zeros(256, 8), "ComfyUI"),
        (MODELOPT, f"{UP}.comfy_quant", added, "ComfyUI"),
        (MODELOPT, f"{UP}.pre_quant_scale", added, "AWQ"),
        (MODELOPT, f"{UP}.svdquant_lora_a", added, "SVD"),
        (MODELOPT, "model.layers.0.mlp.experts.down_proj_blocks", added, "MXFP4"),
        (MODELOPT, "model.layers.0.mlp.experts.down_proj_weight_scale", added, "that is missing"),
        (MODELOPT, "lm_head.weight_scale", added, "packed weight that is missing"),
        (MODELOPT, "lm_head.weight", lambda x: x.to(torch.int8), "is I8"),
    ],
)
def test_a_bad_tensor(tmp_path, load, checkpoint, name, change, cause):
    folder = copy_of(checkpoint, tmp_path)
    edit_tensors(folder, lambda x: x.update({name: change(x.get(name))}) if change else x.pop(name))
    with pytest.raises(ValueError, match=f"^{name} in .*{cause}"):
        load(folder)


@pytest.mark.parametrize(
    "prefix", ["model.norm.", "lm_head.", "model.layers.1.mlp.experts.4.down_proj."]
)
def test_nothing_is_left_at_its_initial_value(tmp_path, prefix):
    folder = copy_of("qwen3moe-modelopt", tmp_path)
    edit_tensors(folder, lambda x: [x.pop(name) for name in list(x) if name.startswith(prefix)])
    with pytest.raises(ValueError, match=f"^{prefix}weight in .* is missing"):
        nv.load_model(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"intermediate_size": 192}, r"gate_proj.weight .*\[176, 96\]; config.json implies \[192"),
        ({"num_hidden_layers": 1}, r"model\.layers\.1\..* has no place in LlamaForCausalLM"),
        ({"hidden_size": "wide"}, "config.json of .* is not valid"),
        ({"mlp_bias": True}, "gate_proj.bias .* is missing"),
        ({"quantization_config": {"quant_method": "awq"}}, "config.json has quant_method awq"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "quant_method mxfp4"),
        ({"quantization_config": {"quant_algo": "NVFP4_AWQ"}}, "quant_algo NVFP4_AWQ"),
        ({"quantization_config": 4}, "config.json has 4"),
    ],
)
def test_a_bad_configuration(tmp_path, change, message):
    folder = copy_of(MODELOPT, tmp_path)
    edit_json(folder / "config.json", lambda config: config.update(change))
    with pytest.raises(ValueError, match=message):
        nv.load_model(folder)


@pytest.mark.parametrize(
    "change", [{"format": "mxfp4-pack-quantized"}, {"transform_config": {"a": 1}}]
)
def test_a_foreign_form_of_compressed_tensors(tmp_path, change):
    folder = copy_of(COMPRESSED, tmp_path)
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(change))
    with pytest.raises(ValueError, match=f"config.json has .*{next(iter(change))}"):
        nv.load_model(folder)


def test_comfyui_with_and_without_its_metadata(tmp_path):
    folder = copy_of(MODELOPT, tmp_path)
    for name in ("config.json", "hf_quant_config.json"):
        (folder / name).unlink()
    with pytest.raises(ValueError, match="ComfyUI's dialect looks the same"):
        nv.load_weights(folder / "model.safetensors")
    edit_tensors(folder, lambda tensors: None, {"_quantization_metadata": "{}"})
    with pytest.raises(ValueError, match="is in ComfyUI's dialect"):
        nv.load_weights(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("length", [0, 100, -3])
def test_a_truncated_file(tmp_path, name, length):
    file = copy_of(MODELOPT, tmp_path) / name
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(ValueError, match=f"{name} is (truncated|not valid JSON)"):
        nv.load_model(file.parent)


def test_a_missing_shard(tmp_path):
    folder = copy_of(MODELOPT, tmp_path)
    split_in_two(folder)
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(ValueError, match=r"00002-of-00002\.safetensors, a shard .* is missing"):
        nv.load_weights(folder)
    edit_json(folder / "model.safetensors.index.json", lambda x: x["weight_map"].update(a="../b"))
    with pytest.raises(ValueError, match="expected a file in its folder"):
        nv.load_weights(folder)


def test_neither_pickles_nor_code_are_run(tmp_path):
    folder, marker = copy_of(MODELOPT, tmp_path), tmp_path / "ran"
    (folder / "own.py").write_text(f"open({str(marker)!r}, 'w')")
    own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(folder / "config.json", lambda x: x.update(auto_map=own, _attn_implementation="a/b"))
    assert nv.load_model(folder).config._attn_implementation == "sdpa"
    edit_json(folder / "config.json", lambda config: config.update(model_type="own"))
    with pytest.raises(ValueError, match="own code is never run"):
        nv.load_model(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="pickles"):
        nv.load_model(folder)
    assert not marker.exists()


def test_bad_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent does not exist"):
        nv.load_model(tmp_path / "absent")
    with pytest.raises(TypeError, match=r"dtype must be .* got torch\.float32"):
        nv.load_model(FIXTURES / MODELOPT, dtype=torch.float32)
    with pytest.raises(ValueError, match="device is 'gpu'"):
        nv.load_model(FIXTURES / MODELOPT, device="gpu")
