"""Files of each format version open, and give the values that their writer recorded."""

import copy
import pickle
import pickletools

import pytest
import torch
from model_support import FIXTURES, distance, edit_json, logits_of, saved_and_opened, tiny_model
from safetensors.torch import load_file
from torch.utils import _pytree

import nvfp4_gemv as nv

FOLDER = FIXTURES / "format-1"
EXPECTED = load_file(FOLDER / "expected.safetensors")
FOLDER_2 = FIXTURES / "format-2"
EXPECTED_2 = load_file(FOLDER_2 / "expected.safetensors")


def assert_recorded_logits(model, name, expected=EXPECTED_2):
    assert distance(logits_of(model, expected["input_ids"]), expected[f"{name}.logits"]) < 0.03


@pytest.mark.parametrize("name", ["dense", "mixture"])
@pytest.mark.parametrize(("folder", "expected"), [(FOLDER, EXPECTED), (FOLDER_2, EXPECTED_2)])
def test_a_checkpoint(name, folder, expected):
    weights = nv.load_weights(folder / name)
    values = {k: v.dequantize() if isinstance(v, nv.NVFP4Tensor) else v for k, v in weights.items()}
    recorded = {k.partition("/")[2]: v for k, v in expected.items() if k.startswith(f"{name}/")}
    torch.testing.assert_close(values, recorded, rtol=0, atol=0)
    assert_recorded_logits(nv.load_model(folder / name, device="cpu"), name, expected)


def test_a_state_dict():
    layer = nv.NVFP4Linear.from_linear(torch.nn.Linear(16, 5))
    layer.load_state_dict(torch.load(FOLDER / "linear.pt", weights_only=True))
    assert torch.equal(layer.packed.dequantize(), EXPECTED["linear.weight"])
    torch.testing.assert_close(layer(EXPECTED["x"]), EXPECTED["linear.output"])


def test_a_tensor():
    saved = torch.load(FOLDER / "tensor.pt")
    pickled = pickle.loads((FOLDER / "tensor.pickle").read_bytes())
    spec = _pytree.treespec_loads((FOLDER / "tree_spec.json").read_text())
    assert spec == _pytree.tree_structure(saved)
    for tensor in (saved, pickled, _pytree.tree_unflatten(_pytree.tree_leaves(saved), spec)):
        assert tensor.scale_layout == "linear"
        assert torch.equal(tensor.dequantize(), EXPECTED["tensor"])
        assert torch.equal(tensor.to_layout("blocked").dequantize(), EXPECTED["tensor"])


def test_new_pickles_use_the_same_name():
    written = pickle.dumps(nv.quantize(torch.ones(16)), protocol=2)
    assert "nvfp4_gemv.tensor NVFP4Tensor" in [arg for _, arg, _ in pickletools.genops(written)]


def test_the_parts_of_a_pickled_model():
    parts, x = torch.load(FOLDER / "model_parts.pt", weights_only=False), EXPECTED["x"]
    for name in ("mlp", "k_proj"):
        torch.testing.assert_close(parts[name](x), EXPECTED[name])
    routing = torch.tensor([[0], [1], [0]]), torch.ones(3, 1)
    torch.testing.assert_close(parts["experts"](x, *routing), EXPECTED["experts"])
    with pytest.raises(ValueError, match=r"use nvfp4_gemv\.save_model"):
        parts["save_pretrained"]()


def test_a_state_dict_with_an_input_scale():
    layer = nv.NVFP4Linear.from_linear(torch.nn.Linear(16, 5), activations="nvfp4")
    layer.load_state_dict(torch.load(FOLDER_2 / "linear.pt", weights_only=True))
    assert torch.equal(layer.packed.dequantize(), EXPECTED_2["linear.weight"])
    assert layer.input_scale == 0.002
    torch.testing.assert_close(layer(EXPECTED_2["x"]), EXPECTED_2["linear.output"])


def test_a_whole_models_state_dict():
    model = nv.load_model(FOLDER / "mixture", device="cpu")
    model.load_state_dict(torch.load(FOLDER_2 / "mixture_state.pt", weights_only=True))
    assert_recorded_logits(model, "mixture")


def test_tensors_whose_scales_fit_both_layouts():
    saved = torch.load(FOLDER_2 / "tensors.pt")
    pickled = pickle.loads((FOLDER_2 / "tensor.pickle").read_bytes())
    spec = _pytree.treespec_loads((FOLDER_2 / "tree_spec.json").read_text())
    rebuilt = _pytree.tree_unflatten(_pytree.tree_leaves(saved["blocked"]), spec)
    for layout, tensor in (*saved.items(), ("blocked", pickled), ("blocked", rebuilt)):
        assert tensor.scale_layout == layout
        assert torch.equal(tensor.to("cpu").dequantize(), EXPECTED_2["tensor"])


@pytest.mark.parametrize("name", ["load_model", "from_pretrained", "quantize_model"])
def test_a_whole_pickled_model(name):
    if name != "load_model":
        pytest.importorskip("peft", "0.22")
    model = torch.load(FOLDER_2 / f"{name}.pt", weights_only=False)
    assert_recorded_logits(saved_and_opened(model), name)
    assert_recorded_logits(model, name)
    assert any("qkv_proj.weight" in key for key in model.state_dict())
    plain = nv.dequantize_model(saved_and_opened(model))
    assert {type(x) for x in plain.parameters()} == {torch.nn.Parameter}
    assert_recorded_logits(plain, name)


def test_a_pickled_model_is_saved(tmp_path):
    pytest.importorskip("peft", "0.22")
    nv.save_model(torch.load(FOLDER_2 / "load_model.pt", weights_only=False), tmp_path / "model")
    assert_recorded_logits(nv.load_model(tmp_path / "model", device="cpu"), "mixture")
    torch.load(FOLDER_2 / "quantize_model.pt", weights_only=False).save_pretrained(tmp_path)
    assert (tmp_path / "adapter_model.safetensors").exists()


def test_an_adapter_whose_short_name_meant_only_shared_experts(tmp_path):
    peft = pytest.importorskip("peft", "0.22")
    sizes = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    base = nv.quantize_model(tiny_model("glm4_moe", first_k_dense_replace=0, **sizes))
    shared = [f"shared_experts.{part}_proj" for part in ("gate", "up", "down")]
    config = peft.LoraConfig(target_modules=shared, init_lora_weights=False)
    (model := peft.get_peft_model(copy.deepcopy(base), config)).save_pretrained(tmp_path)
    as_saved = {"target_modules": ["gate_proj", *shared[1:]]}
    edit_json(tmp_path / "adapter_config.json", lambda settings: settings.update(as_saved))
    with pytest.raises(ValueError, match="Cannot convert PEFT target"):
        peft.PeftModel.from_pretrained(base, tmp_path)
    nv.upgrade_adapter(tmp_path)
    assert torch.equal(logits_of(peft.PeftModel.from_pretrained(base, tmp_path)), logits_of(model))


@pytest.mark.filterwarnings("ignore:The following (rank|alpha)_pattern keys")
def test_an_adapter_that_names_experts_and_has_only_routers(tmp_path):
    peft = pytest.importorskip("peft", "0.22")
    base = nv.quantize_model(tiny_model("qwen3_moe", num_experts=8, moe_intermediate_size=32))
    routers = {"target_modules": [], "target_parameters": ["gate.weight"]}
    config = peft.LoraConfig(**routers, init_lora_weights=False)
    (model := peft.get_peft_model(copy.deepcopy(base), config)).save_pretrained(tmp_path)
    as_saved = {"target_parameters": ["gate_up_proj", "down_proj", "gate.weight"]}
    edit_json(tmp_path / "adapter_config.json", lambda settings: settings.update(as_saved))
    with pytest.raises(ValueError, match="upgrade_adapter"):
        peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path)
    nv.upgrade_adapter(tmp_path)
    assert torch.equal(logits_of(peft.PeftModel.from_pretrained(base, tmp_path)), logits_of(model))


def test_an_adapter():
    peft = pytest.importorskip("peft", "0.22")
    base = nv.load_model(FOLDER_2 / "dense", device="cpu")
    adapted = peft.PeftModel.from_pretrained(base, FOLDER_2 / "adapter")
    assert_recorded_logits(adapted, "from_pretrained")
