"""Saving a loaded model keeps its checkpoint's tensors and labels, or is refused."""

import json
import shutil

import pytest
import torch
import transformers
from model_support import (
    FAMILIES,
    FIXTURES,
    command,
    copy_of,
    distance,
    edit_json,
    edit_tensors,
    label_of,
    logits_of,
    saved_and_opened,
    saved_model,
)
from safetensors.torch import load_file

import nvfp4_gemv as nv

FP8 = torch.float8_e4m3fn
FP8_CACHE = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
FP8_CACHE |= {"strategy": "tensor"}
from_pretrained = transformers.AutoModelForCausalLM.from_pretrained


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


def add(folder, tensors):
    edit_tensors(folder, lambda stored: stored.update(tensors), {"format": "pt"})
    return tensors


def assert_holds(folder, expected):
    saved = tensors_of(folder)
    for name, tensor in expected.items():
        assert saved[name].dtype == tensor.dtype, name
        assert torch.equal(saved[name].float().flatten(), tensor.float().flatten()), name


def with_cache(folder, scheme=FP8_CACHE, layers=(0, 1)):
    """In the producer's own form. Returns the scales."""
    is_modelopt = "modelopt" in folder.name
    if is_modelopt:
        label = {"kv_cache_quant_algo": "FP8"}
        edit_json(folder / "hf_quant_config.json", lambda x: x["quantization"].update(label))
    else:
        label = {"kv_cache_scheme": scheme}
        edit_json(folder / "config.json", lambda x: x["quantization_config"].update(label))
    endings = ("k_proj.k_scale", "v_proj.v_scale") if is_modelopt else ("k_scale", "v_scale")
    names = [f"model.layers.{layer}.self_attn.{x}" for layer in layers for x in endings]
    shape = () if is_modelopt else (1,)
    return add(folder, {x: torch.full(shape, (1 + i) / 64) for i, x in enumerate(names)})


@pytest.mark.parametrize("name", ["llama-ct-nvfp4", "qwen3moe-ct-nvfp4a16", "qwen3moe-modelopt"])
def test_the_caches_scales_need_no_source(tmp_path, name):
    folder, out = copy_of(name, tmp_path), tmp_path / "out"
    scales = with_cache(folder)
    scales |= add(folder, {"model.layers.0.self_attn.k_zero_point": torch.zeros(1)})
    model = saved_and_opened(nv.load_model(folder))
    shutil.rmtree(folder)
    nv.save_model(model, out)
    assert_holds(out, scales)
    assert label_of(out)["kv_cache_scheme"] == FP8_CACHE
    if "moe" in name:
        own_file = json.loads((out / "hf_quant_config.json").read_text())
        assert own_file["quantization"]["kv_cache_quant_algo"] == "FP8"


def test_modelopts_cache_takes_the_names_that_transformers_reads(tmp_path):
    folder, out = copy_of("llama-modelopt", tmp_path), tmp_path / "out"
    scales = with_cache(folder)
    nv.save_model(nv.load_model(folder), out)
    assert label_of(out)["kv_cache_scheme"] == FP8_CACHE
    model, report = from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    assert model.model.layers[1].self_attn.v_scale == [*scales.values()][-1]


@pytest.mark.parametrize("layers", [(), (1,)])
def test_a_cache_with_missing_scales_stays_in_modelopts_format(tmp_path, layers):
    folder, out = copy_of("llama-modelopt", tmp_path), tmp_path / "out"
    with_cache(folder, layers=layers)
    nv.save_model(nv.load_model(folder), out)
    assert_holds(out, tensors_of(folder))
    assert label_of(out)["kv_cache_quant_algo"] == "FP8"


def test_a_cache_that_cannot_be_kept_is_refused(tmp_path):
    folder, out = copy_of("qwen3moe-ct-nvfp4a16", tmp_path), tmp_path / "out"
    with_cache(folder, FP8_CACHE | {"strategy": "attn_head"})
    model = nv.load_model(folder)
    with pytest.raises(ValueError, match=r"attn_head.* ModelOpt's format cannot hold"):
        nv.save_model(model, out)
    del model.model.layers[1]
    with pytest.raises(ValueError, match=r"cannot keep model\.layers\.1\.self_attn\.k_scale"):
        nv.save_model(model, out)
    assert not out.exists()


def test_fp8_layers_are_saved_as_stored(tmp_path):
    folder, attention = FIXTURES / "llama-ct-mixed", "model.layers.0.self_attn"
    model = nv.load_model(folder, device="cpu")
    nv.save_model(model, tmp_path / "same")
    assert_holds(tmp_path / "same", {k: x for k, x in tensors_of(folder).items() if "attn" in k})
    ours, theirs = (label_of(x)["config_groups"]["group_0"] for x in (tmp_path / "same", folder))
    assert ours["input_activations"] == theirs["input_activations"]
    assert distance(*(logits_of(from_pretrained(x)) for x in (tmp_path / "same", folder))) < 0.003

    model.get_submodule(attention).k_proj.unpack()
    nv.save_model(model, tmp_path / "changed")
    saved = tensors_of(tmp_path / "changed")
    assert [saved[f"{attention}.{x}_proj.weight"].dtype == FP8 for x in "qkvo"] == [1, 0, 1, 1]
    assert torch.equal(
        logits_of(nv.load_model(tmp_path / "changed", device="cpu")), logits_of(model)
    )


@pytest.mark.parametrize(
    ("shape", "algorithm", "strategy"),
    [
        ((), "FP8", "tensor"),
        ((256,), "FP8_PER_CHANNEL_PER_TOKEN", "channel"),
        ((2, 1, 2, 1), "FP8_PB_WO", "block"),
    ],
)
@pytest.mark.parametrize("name", ["llama-modelopt", "qwen3moe-modelopt"])
def test_a_draft_layer_in_fp8(tmp_path, name, shape, algorithm, strategy):
    folder, out = copy_of(name, tmp_path), tmp_path / "out"
    layer = {"mtp.fc.weight": (64 * torch.randn(256, 256)).clamp(-448, 448).to(FP8)}
    layer["mtp.fc.weight_scale"] = 0.001 + torch.rand(shape) / 100
    add(folder, layer | ({} if shape else {"mtp.fc.input_scale": torch.tensor(0.03)}))
    expected = {k: x for k, x in tensors_of(folder).items() if k.startswith("mtp")}
    nv.save_model(nv.load_model(folder), out)
    assert_holds(out, expected)
    if "moe" in name:
        assert label_of(out)["quantized_layers"]["mtp.fc"] == {"quant_algo": algorithm}
    else:
        (group,) = (x for x in label_of(out)["config_groups"].values() if "mtp.fc" in x["targets"])
        assert group["weights"]["strategy"] == strategy


@pytest.mark.parametrize("shape", [(), (1, 1), None], ids=["static", "dynamic", "rows"])
def test_fp8_experts_are_saved_as_stored(tmp_path, shape):
    folder, out = copy_of("qwen3moe-modelopt", tmp_path), tmp_path / "out"
    weights = {k: x for k, x in nv.load_weights(folder).items() if "1.mlp.experts" in k}

    def to_fp8(tensors):
        for name, weight in weights.items():
            scales = torch.full((weight.shape[0], 1) if shape is None else shape, 0.001)
            codes = (weight.dequantize() / scales).clamp(-448, 448).to(FP8)
            tensors |= {name: codes, f"{name}_scale": scales}
            del tensors[f"{name}_scale_2"]
            if shape != ():
                del tensors[name.replace(".weight", ".input_scale")]

    edit_tensors(folder, to_fp8)
    model = nv.load_model(folder, device="cpu")
    nv.save_model(model, out)
    assert torch.equal(logits_of(nv.load_model(out, device="cpu")), logits_of(model))
    assert_holds(out, tensors_of(folder))
    algorithm = "FP8" if shape == () else "W8A16_FP8"  # which vLLM refuses, and never misreads
    assert (
        label_of(out)["quantized_layers"]["model.layers.1.mlp.experts"]["quant_algo"] == algorithm
    )


def test_a_packed_draft_layer_changes_format_in_place(tmp_path):
    folder = copy_of("llama-modelopt", tmp_path)
    layer = {k: x for k, x in tensors_of(folder).items() if "layers.0.mlp" in k}
    add(folder, {k.replace("model.", "mtp."): x for k, x in layer.items()})
    for model in (nv.load_model(folder), nv.load_model(folder)):
        nv.save_model(model, folder, force=True)
    saved = tensors_of(folder)
    drafts = {k.replace("mtp.", "model."): x for k, x in saved.items() if k.startswith("mtp")}
    assert len(drafts) == len(layer)
    assert_holds(folder, drafts)


def with_draft_layer(folder, kind="deepseek_v3", prefix="model.layers.2"):
    saved_model(folder, kind, **FAMILIES[kind])
    edit_json(folder / "config.json", lambda config: config.update(num_nextn_predict_layers=1))
    extra = {
        f"{prefix}.fc.weight": torch.randn(64, 128).bfloat16(),
        f"{prefix}.norm.weight": torch.randn(64),
        f"{prefix}.mlp.experts.down_proj": torch.randn(2, 64, 32).bfloat16(),
    }
    add(folder, extra | {"model.layers.1.self_attn.k_scale": torch.tensor(0.02)})
    return extra


@pytest.mark.parametrize("load", [None, nv.load_model, from_pretrained])
@pytest.mark.parametrize(
    ("kind", "prefix", "experts"),
    [
        ("qwen3_5_text", "mtp", r"re:mtp\.mlp\.experts\..*"),
        ("deepseek_v3", "model.layers.2", "model.layers.2.mlp.experts"),
    ],
)
def test_a_draft_layer_is_copied_through(tmp_path, load, kind, prefix, experts):
    source, out = tmp_path / "source", tmp_path / "out"
    extra = with_draft_layer(source, kind, prefix)
    if load:
        model = nv.quantize_model(load(source))
        for folder in (source, source, out):
            nv.save_model(model, folder, force=True)
    else:
        assert command("quantize", source, out) == 0
    nv.save_model(nv.load_model(out), out, force=True)
    output = next(name for name in tensors_of(out) if ".1.self_attn.o_proj." in name)
    assert_holds(out, extra | {output.partition("o_proj")[0] + "k_scale": torch.tensor(0.02)})
    assert {f"{prefix}.fc", experts} <= {*label_of(out)["ignore"]}


def change_the_draft(folder):
    edit_tensors(folder, lambda tensors: tensors["model.layers.2.fc.weight"][5, 7].add_(1))


def change_the_model(folder):
    edit_tensors(folder, lambda tensors: [x.neg_() for x in tensors.values()])


@pytest.mark.parametrize("spoil", [shutil.rmtree, change_the_draft])
@pytest.mark.parametrize("load", [nv.load_model, from_pretrained])
def test_a_draft_layer_that_is_gone_stops_the_save(tmp_path, load, spoil):
    source, out = tmp_path / "source", tmp_path / "out"
    with_draft_layer(source)
    model = nv.quantize_model(load(source))
    spoil(source)
    with pytest.raises(ValueError, match=rf"cannot copy model\.layers\.2\..* from {source}"):
        nv.save_model(model, out, force=True)
    assert not out.exists()
    model.nvfp4_source = {}
    nv.save_model(model, out)
    assert not any("layers.2" in name for name in tensors_of(out))


@pytest.mark.parametrize("spoil", [shutil.rmtree, change_the_model])
@pytest.mark.parametrize("is_old_pickle", [False, True])
def test_a_source_with_no_digests_must_still_hold_the_model(tmp_path, is_old_pickle, spoil):
    source, out = tmp_path / "source", tmp_path / "out"
    extra = with_draft_layer(source)
    model = saved_and_opened((nv.load_model if is_old_pickle else from_pretrained)(source))
    if is_old_pickle:
        model.nvfp4_spare = (str(source), [*vars(model).pop("nvfp4_source")["spare"]])
    shutil.copytree(source, tmp_path / "copy")
    spoil(source)
    with pytest.raises(ValueError, match=f"cannot copy .* from {source}"):
        nv.save_model(nv.quantize_model(model), out)
    shutil.copytree(tmp_path / "copy", source, dirs_exist_ok=True)
    nv.save_model(model, out)
    assert_holds(out, extra)


def test_the_command_refuses_a_draft_layer_of_unknown_format_at_once(tmp_path, capsys):
    source = saved_model(tmp_path / "source")
    add(source, {"mtp.fc.qweight": torch.ones(4, 4).int()})
    assert command("quantize", source, tmp_path / "out") == 2
    errors = capsys.readouterr().err
    assert "mtp.fc.qweight" in errors and "Loading" not in errors


def test_an_old_pickle_is_saved(tmp_path):
    model = torch.load(FIXTURES / "format-2/load_model.pt", weights_only=False)
    nv.save_model(model, tmp_path)
    tokens, loaded = torch.arange(8)[None], nv.load_model(tmp_path, device="cpu")
    assert torch.equal(logits_of(loaded, tokens), logits_of(model, tokens))
