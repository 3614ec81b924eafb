"""transformers' own entry points, after `register_transformers`."""

import json
import math

import pytest
import torch
import transformers
from model_support import (
    CHECKPOINTS,
    FAMILIES,
    FIXTURES,
    TOKENS,
    copy_of,
    distance_from_expected,
    edit_json,
    edit_tensors,
    logits_of,
    saved_and_opened,
    split_in_two,
    tiny_model,
    word_tokenizer,
)
from safetensors.torch import load_file
from transformers.quantizers import AutoQuantizationConfig

import nvfp4_gemv as nv
from nvfp4_gemv.checkpoint.labels import describes_nvfp4
from nvfp4_gemv.integrations.patching import wrap

MIXTURES = ["qwen3moe-modelopt", "qwen3moe-ct-nvfp4a16"]
from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


@pytest.fixture(autouse=True)
def registered(restored_transformers):
    nv.register_transformers()


def assert_as_load_model(model, folder, **options):
    expected = nv.load_model(folder, device=model.device, **options)
    assert any(isinstance(module, nv.NVFP4Linear) for module in model.modules())
    assert str(model) == str(expected)
    assert torch.equal(logits_of(model), logits_of(expected))


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_every_dialect_stays_packed(checkpoint, device):
    if device == "cuda":
        pytest.importorskip("accelerate")
    options = {"device_map": device} if device == "cuda" else {}
    model, report = from_pretrained(FIXTURES / checkpoint, output_loading_info=True, **options)
    assert model.device.type == device
    assert not any(report.values())
    assert distance_from_expected(model, checkpoint) < 0.03
    assert_as_load_model(model, FIXTURES / checkpoint)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gemma3_text", {"head_dim": 16}),  # tied, and with buffers that no checkpoint holds
        ("gptj", {"rotary_dim": 8}),  # whose rotary table depends on torch's default dtype
        ("mixtral", {}),
        ("deepseek_v3", FAMILIES["deepseek_v3"]),
    ],
)
def test_other_architectures(tmp_path, kind, settings):
    nv.save_model(nv.quantize_model(tiny_model(kind, **settings)), tmp_path)
    model = from_pretrained(tmp_path)
    assert_as_load_model(model, tmp_path)
    is_tied = model.lm_head.weight is model.get_input_embeddings().weight
    assert is_tied == (kind == "gemma3_text")


def test_a_label_that_is_only_in_modelopts_own_file(tmp_path):
    folder = copy_of("qwen3moe-modelopt", tmp_path)
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    split_in_two(folder)
    edit_json(folder / "model.safetensors.index.json", lambda index: index.update(metadata={}))
    assert_as_load_model(from_pretrained(folder), folder)


def test_options_reach_the_model(tmp_path):
    folder = copy_of("llama-ct-nvfp4", tmp_path)
    nv.register_transformers(activations="nvfp4")
    model = from_pretrained(tmp_path, subfolder=folder.name, dtype=torch.float16)
    assert_as_load_model(model, folder, dtype=torch.float16, activations="nvfp4")
    model = from_pretrained(folder, attn_implementation="eager", rms_norm_eps=0.5)
    assert (model.config._attn_implementation, model.model.norm.variance_epsilon) == ("eager", 0.5)
    with pytest.warns(UserWarning, match="bfloat16 replaces torch.float32"):
        assert from_pretrained(folder, dtype=torch.float32).dtype == torch.bfloat16


def test_a_pipeline(tmp_path):
    folder = copy_of("qwen3moe-ct-nvfp4a16", tmp_path)
    word_tokenizer().save_pretrained(folder)
    pipeline = transformers.pipeline("text-generation", str(folder), device="cpu")
    assert_as_load_model(pipeline.model, folder)
    text = pipeline("w7 w8", max_new_tokens=4, min_new_tokens=4, do_sample=False)
    assert text[0]["generated_text"].count("w") == 6


def test_it_is_saved_and_pickled(tmp_path):
    model = from_pretrained(FIXTURES / "llama-modelopt")
    assert torch.equal(logits_of(saved_and_opened(model)), logits_of(model))
    model.save_pretrained(tmp_path)
    assert distance_from_expected(from_pretrained(tmp_path), "llama-modelopt") < 0.03


def test_a_class_with_another_head():
    folder = FIXTURES / "qwen3moe-modelopt"
    expected = nv.load_model(folder, device="cpu").model(TOKENS).last_hidden_state
    assert torch.equal(transformers.AutoModel.from_pretrained(folder)(TOKENS)[0], expected)
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, num_labels=3, pad_token_id=0, output_loading_info=True
    )
    assert set(report["missing_keys"]) == {"score.weight"}
    assert [name for name, x in model.named_parameters() if x.requires_grad] == ["score.weight"]
    assert 0.5 < model.score.weight.std() / model.config.initializer_range < 1.5
    assert torch.equal(model.model(TOKENS)[0], expected)


def test_a_classifier_is_saved_and_resized(tmp_path):
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    model = load(FIXTURES / "llama-modelopt", num_labels=3, pad_token_id=0)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits_of(load(tmp_path)), logits_of(model))
    with pytest.raises(ValueError, match=r"score\.weight .* has shape \[3, "):
        load(tmp_path, num_labels=5)
    assert logits_of(load(tmp_path, num_labels=5, ignore_mismatched_sizes=True)).shape == (2, 5)
    with pytest.raises(ValueError, match=r"lm_head\.weight .* is missing"):
        from_pretrained(tmp_path)
    edit_tensors(tmp_path, lambda tensors: tensors.pop("score.weight"))
    with pytest.raises(ValueError, match=r"score\.weight .* is missing"):
        load(tmp_path)


def test_a_damaged_checkpoint_gets_the_loaders_error(tmp_path):
    folder, name = copy_of("llama-ct-nvfp4", tmp_path), "model.layers.1.mlp.up_proj.weight_scale"
    edit_tensors(folder, lambda tensors: tensors.pop(name))
    with pytest.raises(ValueError, match=f"{name} in .* is missing"):
        from_pretrained(folder)


def test_damaged_values_get_the_loaders_error(tmp_path):
    folder = copy_of("llama-modelopt", tmp_path)
    edit_tensors(folder, lambda tensors: tensors["model.norm.weight"][3:4].fill_(math.nan))
    with pytest.raises(ValueError, match=r"^model\.norm\.weight in .* has a NaN"):
        from_pretrained(folder)


def label_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize("form", [dict, AutoQuantizationConfig], ids=["dict", "as lm-eval"])
@pytest.mark.parametrize("checkpoint", MIXTURES)
def test_a_label_that_is_passed_back(checkpoint, form):
    folder = FIXTURES / checkpoint
    label = label_of(folder) if form is dict else form.from_dict(label_of(folder))
    assert_as_load_model(from_pretrained(folder, quantization_config=label), folder)


@pytest.mark.parametrize("checkpoint", MIXTURES)
def test_tensors_with_no_label(tmp_path, checkpoint):
    folder = copy_of(checkpoint, tmp_path)
    config, label = transformers.AutoConfig.from_pretrained(folder), label_of(folder)
    del config.quantization_config
    assert_as_load_model(from_pretrained(tmp_path, subfolder=checkpoint, config=config), folder)
    edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    assert_as_load_model(from_pretrained(folder), folder)
    assert_as_load_model(from_pretrained(folder, quantization_config=label), folder)

    tensors = load_file(folder / "model.safetensors")
    torch.save(tensors, folder / "pytorch_model.bin")
    for path, options in ((None, {"state_dict": tensors}), (folder, {"use_safetensors": False})):
        with pytest.raises(ValueError, match="NVFP4 model is read from safetensors files"):
            transformers.Qwen3MoeForCausalLM.from_pretrained(path, config=config, **options)


@pytest.mark.parametrize("option", [{"dequantize": True}, {"run_compressed": False}], ids=str)
@pytest.mark.parametrize("checkpoint", MIXTURES)
def test_asking_for_unpacked_weights(tmp_path, checkpoint, option):
    pytest.importorskip("compressed_tensors")
    wishes = transformers.CompressedTensorsConfig(**option)
    model = from_pretrained(FIXTURES / checkpoint, quantization_config=wishes, dtype=torch.float32)
    assert distance_from_expected(model, checkpoint) < 0.03
    assert all(x.dtype == torch.float32 and x.requires_grad for x in model.parameters())
    model.save_pretrained(tmp_path)
    assert torch.equal(logits_of(from_pretrained(tmp_path)), logits_of(model))


def test_a_label_with_a_group_in_another_format(tmp_path):
    folder, name = copy_of(MIXTURES[1], tmp_path), "model.layers.0.self_attn.q_proj.weight"

    def relabel(config):
        mxfp8 = {"type": "float", "num_bits": 8, "strategy": "group", "group_size": 32}
        config["quantization_config"]["format"] = "mixed-precision"
        config["quantization_config"]["config_groups"]["mx"] = {"targets": [], "weights": mxfp8}

    def to_mxfp8(tensors):
        rows, half = tensors.pop(f"{name}_packed").shape
        del tensors[f"{name}_global_scale"]
        tensors[name] = torch.ones(rows, 2 * half).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale"] = torch.full((rows, half // 16), 127, dtype=torch.uint8)

    edit_json(folder / "config.json", relabel)
    assert_as_load_model(from_pretrained(folder), folder)
    edit_tensors(folder, to_mxfp8)
    assert (from_pretrained(folder).get_parameter(name) == 1).all()


@pytest.mark.parametrize("checkpoint", MIXTURES)
def test_another_quantiser_is_refused(tmp_path, checkpoint):
    pytest.importorskip("accelerate")
    folder, fp8 = copy_of(checkpoint, tmp_path), transformers.FineGrainedFP8Config()
    with pytest.raises(ValueError, match=r"holds NVFP4 tensors.* quant_method fp8"):
        from_pretrained(folder, quantization_config=fp8)
    edit_json(folder / "config.json", lambda x: x.update(quantization_config=fp8.to_dict()))
    with pytest.raises(ValueError, match=r"holds NVFP4 tensors.* quant_method fp8"):
        from_pretrained(folder)


def test_an_absurd_count_is_refused(tmp_path):
    folder = copy_of("llama-modelopt", tmp_path)
    edit_json(folder / "config.json", lambda config: config.update(num_hidden_layers=10**6))
    with pytest.raises(ValueError, match='"num_hidden_layers": 1000000; expected at most 1,024'):
        from_pretrained(folder)


def test_other_checkpoints_are_left_to_transformers(tmp_path):
    pytest.importorskip("compressed_tensors")
    plain, folder = tiny_model(), copy_of("llama-ct-mixed", tmp_path)
    plain.save_pretrained(tmp_path / "plain")
    loaded = from_pretrained(tmp_path / "plain")
    assert torch.equal(logits_of(loaded), logits_of(plain))
    assert loaded.lm_head.weight.requires_grad

    weights = nv.load_weights(folder)
    tensors = load_file(folder / "model.safetensors")
    only_fp8 = {name: x for name, x in tensors.items() if ".mlp." not in name}
    only_fp8 |= {
        name: x.dequantize(torch.bfloat16) for name, x in weights.items() if ".mlp." in name
    }
    edit_tensors(folder, lambda tensors: (tensors.clear(), tensors.update(only_fp8)))

    def relabel(config):
        del config["quantization_config"]["config_groups"]["group_1"]
        config["quantization_config"]["format"] = "float-quantized"

    edit_json(folder / "config.json", relabel)
    model = from_pretrained(folder)
    assert type(model.hf_quantizer).__name__ == "CompressedTensorsHfQuantizer"
    assert distance_from_expected(model, folder.name) < 0.1


def test_which_labels_are_ours():
    def mixed(**weights):
        nvfp4 = {"type": "float", "num_bits": 4, "group_size": 16}
        groups = {"a": {"weights": nvfp4 | weights}, "b": {"weights": nvfp4 | {"type": "int"}}}
        return {"quant_method": "compressed-tensors", "format": "mixed-precision"} | {
            "config_groups": groups
        }

    assert describes_nvfp4(mixed())
    assert not describes_nvfp4(mixed(group_size=32))
    assert not describes_nvfp4(mixed() | {"format": "dense"})
    assert describes_nvfp4({"quant_algo": "NVFP4"})
    assert not describes_nvfp4({"quant_method": "modelopt", "quant_algo": "FP8"})
    assert not describes_nvfp4({"quant_method": "nvfp4"})  # transformers' own


def test_a_framework_that_lacks_a_function_is_left_whole():
    class Framework:
        present = staticmethod(abs)

    with pytest.raises(ImportError, match=r"needs Framework\.absent, which it 1\.0 lacks"):
        wrap("it 1.0", (Framework, "present", max), (Framework, "absent", max))
    assert Framework.present is abs
