"""What vLLM needs of a checkpoint that we write."""

import json
import re
import shutil

import pytest
import torch
import transformers
from model_support import (
    FAMILIES,
    GEMMA4,
    command,
    edit_json,
    edit_tensors,
    saved_model,
    tiny_model,
)
from safetensors.torch import load_file, save_file

import nvfp4_gemv as nv

pytestmark = pytest.mark.filterwarnings("ignore:transformers' own loader")
QKV, GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
# The `packed_modules_mapping` of each family in vLLM.
FUSED = {
    "llama": [QKV, GATE_UP],
    "deepseek_v3": [("q_a_proj", "kv_a_proj_with_mqa"), GATE_UP],
    "qwen3_5_text": [QKV, GATE_UP, ("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a")],
    "lfm2": [QKV, ("w1", "w3")],
}


def label_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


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
    tensors = load_file(tmp_path / "out/model.safetensors")
    for group in FUSED[kind]:
        names = [x for x in tensors if x.endswith(f".{group[0]}.weight_global_scale")]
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
    assert [round(float(x.weight_scale_2) * 1536) for x in layers] == [3, 3, 5, 7, 9, 11]


@pytest.mark.parametrize("tied", [False, True])
def test_a_packed_head_is_a_target(tmp_path, tied):
    source, out = saved_model(tmp_path / "source", tie_word_embeddings=tied), tmp_path / "out"
    assert command("quantize", source, out, "--head") == 0
    targets = label_of(out)["config_groups"]["group_0"]["targets"]
    assert "lm_head" in targets and is_among("language_model.lm_head", targets)
    assert "lm_head" not in label_of(out)["ignore"]
    assert command("quantize", source, out) == 0
    assert label_of(out)["config_groups"]["group_0"]["targets"] == ["Linear"]
    assert "lm_head" in label_of(out)["ignore"]


@pytest.mark.parametrize(("kind", "group"), [(kind, x) for kind in FUSED for x in FUSED[kind]])
def test_half_of_a_fused_layer_gets_a_warning(tmp_path, kind, group):
    source = saved_model(tmp_path / "source", kind, **FAMILIES[kind])
    message = f"vLLM fuses {', '.join(group)}, .* only {group[-1]} unquantised"
    with pytest.warns(UserWarning, match=message) as caught:
        assert command("quantize", source, tmp_path / "out", "--skip", group[-1]) == 0
    assert sum("vLLM" in str(x.message) for x in caught) == 1
    assert command("quantize", source, tmp_path / "out", "--skip", *group) == 0


def test_parts_that_were_quantised_apart_get_a_warning(tmp_path):
    model = tiny_model()
    model.model.layers[1].mlp.up_proj.weight.data *= 3
    nv.quantize_model(nv.quantize_model(model, skip=["lm_head", "layers.1.mlp.up_proj"]))
    with pytest.warns(UserWarning, match=r"up_proj, as in model\.layers\.1\.mlp, .* which differ"):
        nv.save_model(model, tmp_path)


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


def with_draft_layer(folder, kind, prefix):
    saved_model(folder, kind, **FAMILIES[kind])
    extra = {
        f"{prefix}.fc.weight": torch.randn(64, 128).bfloat16(),
        f"{prefix}.norm.weight": torch.randn(64),
        f"{prefix}.mlp.experts.down_proj": torch.randn(2, 64, 32).bfloat16(),
    }
    edit_tensors(folder, lambda tensors: tensors.update(extra), {"format": "pt"})
    edit_json(folder / "config.json", lambda config: config.update(num_nextn_predict_layers=1))
    return extra


def by_command(source, out):
    assert command("quantize", source, out) == 0


def by_load_model(source, out):
    nv.save_model(nv.quantize_model(nv.load_model(source)), out)


def by_from_pretrained(source, out):
    nv.save_model(nv.quantize_model(transformers.AutoModelForCausalLM.from_pretrained(source)), out)


@pytest.mark.parametrize("convert", [by_command, by_load_model, by_from_pretrained])
@pytest.mark.parametrize(
    ("kind", "prefix"), [("qwen3_5_text", "mtp"), ("deepseek_v3", "model.layers.2")]
)
def test_a_draft_layer_is_copied_through(tmp_path, convert, kind, prefix):
    extra, out = with_draft_layer(tmp_path / "source", kind, prefix), tmp_path / "out"
    convert(tmp_path / "source", out)
    nv.save_model(nv.load_model(out), out)
    saved = nv.load_weights(out)
    torch.testing.assert_close({name: saved[name] for name in extra}, extra, rtol=0, atol=0)
    for module in ("fc", "mlp.experts.0.down_proj"):
        assert is_among(f"{prefix}.{module}", label_of(out)["ignore"])


def test_a_draft_layer_that_is_gone_gets_a_warning(tmp_path):
    with_draft_layer(tmp_path / "source", "qwen3_5_text", "mtp")
    model = nv.quantize_model(nv.load_model(tmp_path / "source"))
    shutil.rmtree(tmp_path / "source")
    with pytest.warns(UserWarning, match=r"cannot copy mtp\..* and 2 more from .*source"):
        nv.save_model(model, tmp_path / "out")


def test_one_file_of_an_index_stands_for_them_all(tmp_path):
    source = saved_model(tmp_path / "source")
    save_file({"mtp.fc.weight": torch.ones(4, 16)}, source / "mtp.safetensors")
    files = {x: file.name for file in source.glob("*.safetensors") for x in load_file(file)}
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    by_command(source / "model.safetensors", tmp_path / "out")
    assert "mtp.fc.weight" in nv.load_weights(tmp_path / "out")
    assert (tmp_path / "out/tokenizer.json").exists()


def test_unused_keys_are_packed_like_their_queries(tmp_path):
    layers = {"layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 1}
    source = saved_model(tmp_path / "source", "gemma4_text", **GEMMA4 | layers)
    query, key = (f"model.layers.1.self_attn.{part}.weight" for part in QKV[:2])
    assert key not in nv.load_weights(source)
    edit_tensors(source, lambda tensors: tensors.update({key: tensors[query][:32].clone()}))
    by_command(source, tmp_path / "out")
    saved = nv.load_weights(tmp_path / "out")
    assert saved[key].global_scale == saved[query].global_scale
