"""Checkpoints whose label or metadata says that codes or scales are in another order."""

import json

import pytest
import torch
import transformers
from model_support import copy_of, distance_from_expected, edit_json, edit_tensors, tiny_model
from safetensors.torch import save_file

import nvfp4_gemv as nv

SWAP, LAYOUT = "swap_weight_nibbles", "checkpoint_weight_scale_layout"
LABEL = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
EXPORTED = {"quantization_config": json.dumps(LABEL)}


def swizzled(scales):
    return nv.to_blocked(scales).view(-(-len(scales) // 128) * 128, -1)


def write(folder, weight, marks=None, metadata=None, swap=False, swizzle=False):
    tensors = {
        "a.weight": weight.data << 4 | weight.data >> 4 if swap else weight.data,
        "a.weight_scale": swizzled(weight.scales) if swizzle else weight.scales,
        "a.weight_scale_2": weight.global_scale,
    }
    (folder / "config.json").write_text(json.dumps({"quantization_config": LABEL | (marks or {})}))
    save_file(tensors, folder / "diffusion_pytorch_model.safetensors", metadata)
    return folder / "diffusion_pytorch_model.safetensors"


def assert_read_as(file, weight):
    assert torch.equal(nv.load_weights(file)["a.weight"].dequantize(), weight.dequantize())


@pytest.mark.parametrize("shape", [(128, 64), (40, 96)])
@pytest.mark.parametrize("swizzle", [False, True])
@pytest.mark.parametrize("swap", [False, True])
def test_a_stated_layout_is_decoded(tmp_path, swap, swizzle, shape):
    weight = nv.quantize(torch.randn(shape))
    marks = {SWAP: swap, LAYOUT: "swizzled" if swizzle else "linear"}
    assert_read_as(write(tmp_path, weight, marks, EXPORTED, swap, swizzle), weight)
    metadata = {"quantization_config": json.dumps(LABEL | marks)}
    assert_read_as(write(tmp_path, weight, None, metadata, swap, swizzle), weight)


@pytest.mark.parametrize(
    ("file", "key"),
    [
        ("config.json", None),
        ("config.json", "quantization_config"),
        ("hf_quant_config.json", None),
        ("hf_quant_config.json", "quantization"),
        ("metadata", None),
    ],
)
def test_each_place_for_a_mark(tmp_path, file, key):
    folder = copy_of("qwen3moe-modelopt", tmp_path)

    def swap(tensors):
        tensors |= {name: x << 4 | x >> 4 for name, x in tensors.items() if x.dtype == torch.uint8}

    edit_tensors(folder, swap, {SWAP: "true"} if file == "metadata" else None)
    if file != "metadata":
        edit_json(folder / file, lambda content: content.get(key, content).update({SWAP: True}))
    model = nv.load_model(folder)
    assert distance_from_expected(model, folder.name) < 0.03
    nv.save_model(model, folder, force=True)
    assert distance_from_expected(nv.load_model(folder), folder.name) < 0.03


def test_a_sources_marks_are_not_saved(tmp_path):
    classes = {"id2label": {0: "byte", 1: "nibble"}, "label2id": {"byte": 0, "nibble": 1}}
    model = tiny_model(**{LAYOUT: "swizzled", "quantization": {SWAP: True, "by": "me"}} | classes)
    nv.save_model(nv.quantize_model(model), tmp_path)
    loaded = nv.load_model(tmp_path, device="cpu")
    assert not hasattr(loaded.config, LAYOUT)
    assert loaded.config.quantization == {"by": "me"}
    assert loaded.config.label2id == classes["label2id"]
    assert model.config.quantization[SWAP]


@pytest.mark.parametrize("option", ["quantization_config", "config"])
def test_a_mark_that_is_only_passed_is_refused(tmp_path, restored_transformers, option):
    folder = copy_of("llama-modelopt", tmp_path)
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config[SWAP] = True
    options = {option: config if option == "config" else config.quantization_config}
    nv.register_transformers()
    with pytest.raises(ValueError, match=rf"{SWAP}=True was passed.*config\.json"):
        transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.mark.parametrize(
    ("marks", "metadata"),
    [
        ({SWAP: "yes"}, None),
        ({SWAP: True}, {SWAP: "false"}),
        ({LAYOUT: "tiled"}, None),
        ({"quantized_layers": {"a": {SWAP: True}}}, None),
        ({"config_groups": {"group_0": {"weights": {"layout": "swizzled"}}}}, None),
        ({"checkpoint_uses_packed_qkv": True}, None),
        ({"padding_strategy": "row"}, None),
        (None, {"enable_swizzle_layout": "True"}),
    ],
)
def test_marks_that_leave_doubt(tmp_path, marks, metadata):
    with pytest.raises(ValueError, match=r'(json|safetensors) has "\w+": .* leaves doubt'):
        nv.load_weights(write(tmp_path, nv.quantize(torch.randn(128, 64)), marks, metadata))


def test_modelopts_export_for_diffusion_models(tmp_path):
    for shape in ((128, 64), (40, 96)):
        weight = nv.quantize(torch.randn(shape))
        with pytest.raises(ValueError, match=rf"^a\.weight_scale .* may be swizzled.*{LAYOUT}"):
            nv.load_weights(write(tmp_path, weight, None, EXPORTED, swizzle=True))
    assert_read_as(write(tmp_path, weight, None, EXPORTED), weight)  # no swizzled shape is 40 x 6
    weight.data[35:] = weight.scales.view(torch.uint8)[35:] = 0
    with pytest.raises(ValueError, match=r"^a\.weight_scale .* ModelOpt's padded"):
        nv.load_weights(write(tmp_path, weight, None, EXPORTED))
