"""Zeros from an unfinished download, and values that are not finite. Those by design still load."""

import math
import random

import pytest
import torch
import transformers
from model_support import (
    command,
    contents,
    copy_of,
    edit_tensors,
    logits_of,
    saved_model,
    split_in_two,
    tiny_model,
)
from safetensors.torch import load_file, save_file

import nvfp4_gemv as nv

GAP = r"^\S+ in .*safetensors (has zeros where values belong|is 0\.0)"
NORM, HEAD = "model.norm.weight", "lm_head.weight"
UP, FP8 = "model.layers.1.mlp.up_proj.weight", "model.layers.0.self_attn.q_proj.weight"
KINDS = ["llama-modelopt", "llama-ct-mixed", "qwen3moe-ct-nvfp4a16", "16 bits"]


def checkpoint_of(kind, folder):
    return saved_model(folder / "source") if kind == "16 bits" else copy_of(kind, folder)


def blank(file, start, stop=None):
    content = bytearray(file.read_bytes())
    content[start:stop] = bytes(len(content[start:stop]))
    file.write_bytes(content)


def header_size(file):
    return 8 + int.from_bytes(file.read_bytes()[:8], "little")


def loaded_again(folder, **tensors):
    save_file({x: t.contiguous() for x, t in tensors.items()}, folder / "model.safetensors")
    return nv.load_weights(folder)


@pytest.mark.parametrize("span", [(0.8, 1), (0.99, 1), (0.5, 1), (0.3, 0.35), (0.6, 0.65)])
@pytest.mark.parametrize("kind", KINDS)
def test_an_unfinished_download(tmp_path, kind, span):
    file = checkpoint_of(kind, tmp_path) / "model.safetensors"
    blank(file, *(int(x * file.stat().st_size) for x in span))
    for load in (nv.load_weights, nv.load_model):
        with pytest.raises(ValueError, match=GAP):
            load(file.parent)


@pytest.mark.parametrize("kind", KINDS)
def test_a_download_that_stopped_anywhere(tmp_path, kind):
    file = checkpoint_of(kind, tmp_path) / "model.safetensors"
    whole, first = file.read_bytes(), header_size(file)
    for cut in [first, -50, -128, *random.Random(0).sample(range(first, len(whole)), 30)]:
        blank(file, cut)
        with pytest.raises(ValueError, match=GAP):
            nv.load_weights(file)
        file.write_bytes(whole)


@pytest.mark.parametrize("kind", KINDS)
def test_one_shard_of_several(tmp_path, kind):
    split_in_two(folder := checkpoint_of(kind, tmp_path))
    blank(shard := folder / "model-00001-of-00002.safetensors", header_size(shard))
    with pytest.raises(ValueError, match=GAP):
        nv.load_model(folder)


def test_quantize_writes_nothing(tmp_path, capsys):
    file = saved_model(tmp_path / "source") / "model.safetensors"
    blank(file, 2 * file.stat().st_size // 3)
    assert command("quantize", file.parent, tmp_path / "out") == 2
    assert "safetensors has zeros where values belong" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("span", [(0.67, 1), (0.95, 1), (0.4, 0.6), (0.2, 0.22)])
def test_quantize_model_refuses_a_download_that_transformers_took(tmp_path, span):
    file = saved_model(tmp_path) / "model.safetensors"
    blank(file, *(int(x * file.stat().st_size) for x in span))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match=GAP):
        nv.quantize_model(model)
    assert not any(isinstance(module, nv.NVFP4Linear) for module in model.modules())


def test_quantize_model_takes_zeros_that_its_source_lacks(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(saved_model(tmp_path))
    model.model.layers[1].mlp.up_proj.weight.data.view(-1)[100:3000] = 0
    assert logits_of(nv.quantize_model(model)).isfinite().all()


def test_gaps_that_no_row_shows(tmp_path):
    ones, zeros = torch.ones(8, 32), torch.zeros(8, 32)
    with pytest.raises(ValueError, match=r"^c\.weight in .* unfinished download"):
        loaded_again(tmp_path, **{"a.weight": ones, "b.weight": zeros, "c.weight": zeros + 0})
    norms = {f"layers.{i}.norm.weight": torch.ones(64) for i in range(5)}
    norms["layers.1.norm.weight"][40:] = norms["layers.2.norm.weight"][:] = 0
    with pytest.raises(ValueError, match=r"^layers\.2\.norm\.weight in .* unfinished download"):
        loaded_again(tmp_path, **norms)


def test_a_page_inside_one_row(tmp_path):
    weight = torch.randn(4, 8192).bfloat16()
    weight[2, 1000:3048] = 0
    with pytest.raises(ValueError, match=GAP):
        loaded_again(tmp_path, weight=weight)


def test_fp8_scales_that_are_lost(tmp_path):
    folder = copy_of("llama-ct-mixed", tmp_path)
    edit_tensors(folder, lambda x: x[f"{FP8}_scale"].view(-1)[-1:].zero_())
    with pytest.raises(ValueError, match=f"^{FP8}_scale in .* has zeros"):
        nv.load_model(folder)


@pytest.mark.filterwarnings("ignore:transformers' own loader")
@pytest.mark.parametrize(
    ("kind", "blanks"),
    [
        ("llama", ["o_proj", "down_proj", "lm_head"]),
        ("llama", ["layers.1."]),
        ("llama", ["layers.1.self_attn"]),
        ("qwen2", ["bias", "layers.1.self_attn.v_proj"]),
        ("gemma2", ["norm", "layers.1.self_attn.v_proj"]),
        ("gemma2", ["model.norm"]),
        ("mixtral", ["experts.6.", "experts.7."]),
    ],
)
def test_layers_that_are_zero_by_design(tmp_path, kind, blanks):
    source = saved_model(tmp_path / "source", kind, head_dim=16)
    edit_tensors(source, lambda x: [x[n].zero_() for n in x if any(part in n for part in blanks)])
    expected = logits_of(nv.quantize_model(nv.load_model(source, device="cpu"), search=False))
    assert command("quantize", source, tmp_path / "out", "--no-search") == 0
    assert torch.equal(logits_of(nv.load_model(tmp_path / "out", device="cpu")), expected)


@pytest.mark.parametrize("shard_bytes", [9000, 10**9])
def test_zeros_that_we_saved_load_even_where_they_look_like_a_gap(
    tmp_path, monkeypatch, shard_bytes
):
    monkeypatch.setattr("nvfp4_gemv.checkpoint.writing.SHARD_BYTES", shard_bytes)
    model = tiny_model("mixtral", num_local_experts=2)
    for parameter in (model.lm_head.weight, *model.model.layers[1].parameters()):
        parameter.data.zero_()
    nv.save_model(nv.quantize_model(model), tmp_path)
    assert not nv.load_model(tmp_path).lm_head.weight.any()
    for file in tmp_path.glob("*.safetensors"):
        if "model.embed_tokens.weight" in load_file(file):
            blank(file, header_size(file))
    with pytest.raises(ValueError, match=GAP):
        nv.load_model(tmp_path)


@pytest.mark.parametrize(("value", "cause"), [(math.nan, "a NaN"), (math.inf, "an infinity")])
def test_a_save_that_would_not_load_replaces_nothing(tmp_path, value, cause):
    folder = copy_of("llama-modelopt", tmp_path)
    model, before = nv.load_model(folder), contents(folder)
    model.model.norm.weight[3] = value
    with pytest.raises(ValueError, match=f"^{NORM} has {cause}"):
        nv.save_model(model, folder, force=True)
    assert contents(folder) == before


def test_rows_and_columns_that_are_zero_by_design(tmp_path):
    model = tiny_model(pad_token_id=0)
    layer = model.model.layers[1]
    for weight in (model.lm_head.weight, layer.mlp.up_proj.weight):
        weight.data[100:] = 0
    layer.self_attn.v_proj.weight.data.zero_()
    layer.mlp.down_proj.weight.data[:, 96:] = layer.mlp.down_proj.weight.data[9:12] = 0
    layer.mlp.gate_proj.weight.data *= torch.logspace(0, -12, 128).view(-1, 1)
    model.save_pretrained(tmp_path / "source")
    assert command("quantize", tmp_path / "source", tmp_path / "out") == 0
    loaded = nv.load_model(tmp_path / "out", device="cpu")
    assert torch.equal(logits_of(loaded), logits_of(nv.quantize_model(model)))


def patterns():
    torch.manual_seed(0)
    dense = torch.randn(256, 1024)
    angles = torch.arange(256).view(-1, 1) * torch.logspace(0, -4, 512)
    yield "sines", torch.cat([angles.sin(), angles.cos()], 1).roll(1, 0)
    yield "triangle", dense.tril()
    yield "identity", torch.eye(256, 1024)
    yield "fading", dense * torch.logspace(-5, -10, 256).view(-1, 1)
    yield "two of four", dense * (torch.arange(1024) % 4 < 2)
    for share in (0.05, 0.5, 0.99):
        yield f"sparse {share}", dense * (torch.rand(256, 1024) > share)
        kept = torch.rand(16, 1, 8, 1) > share
        yield f"blocks {share}", (dense.view(16, 16, 8, 128) * kept).view(256, 1024)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_patterns_of_zeros_beside_padding_rows(tmp_path, dtype):
    for name, pattern in patterns():
        weight = (pattern + 0.0).to(dtype)  # with no negative zero
        weight[::23] = weight[250:] = 0
        assert torch.equal(loaded_again(tmp_path, **{name: weight})[name], weight)


def test_columns_that_gptq_cleared_after_it_chose_their_scales(tmp_path):
    weight = nv.quantize(torch.randn(8, 512))
    weight.data[:, 128:] = 0
    tensors = {"a.weight_packed": weight.data, "a.weight_scale": weight.scales}
    loaded = loaded_again(tmp_path, **tensors, **{"a.weight_global_scale": torch.ones(1)})
    assert torch.equal(loaded["a.weight"].data, weight.data)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", [NORM, HEAD, UP, "model.layers.0.self_attn.q_proj.bias"])
def test_a_value_that_is_not_finite(tmp_path, name, value):
    source = saved_model(tmp_path, "qwen2")
    edit_tensors(source, lambda x: x[name].zero_().view(-1)[5:6].fill_(value))
    cause = "a NaN" if math.isnan(value) else "an infinity"
    for load in (nv.load_weights, nv.load_model):
        with pytest.raises(ValueError, match=f"^{name} in .* has {cause}"):
            load(source)


def test_infinities_by_design(tmp_path):
    causal = torch.full((8, 8), -math.inf).triu(1)
    tensors = {"a.bias": causal, "a.mask": causal[0] + 1, "a.input_max": torch.tensor(math.inf)}
    torch.testing.assert_close(loaded_again(tmp_path, **tensors), tensors)


@pytest.mark.parametrize(
    ("checkpoint", "changed", "factor", "named"),
    [
        ("llama-modelopt", NORM, 1e5, NORM),
        ("llama-modelopt", f"{UP}_scale_2", 1e8, UP),
        ("llama-ct-mixed", f"{FP8}_scale", 1e8, FP8),
    ],
)
def test_a_value_that_overflows_the_dtype(tmp_path, checkpoint, changed, factor, named):
    folder = copy_of(checkpoint, tmp_path)
    edit_tensors(folder, lambda tensors: tensors[changed].mul_(factor))
    with pytest.raises(ValueError, match=f"^{named} in .* overflows torch.float16; .* bfloat16"):
        nv.load_model(folder, dtype=torch.float16)
    assert nv.load_model(folder, dtype=torch.bfloat16).dtype == torch.bfloat16


def test_large_scales_of_small_codes_do_not_overflow(tmp_path):
    folder = copy_of("llama-modelopt", tmp_path)
    largest = load_file(folder / "model.safetensors")[f"{UP}_scale"].float().max()

    def to_ones(tensors):
        tensors[UP].fill_(0x22)
        tensors[f"{UP}_scale_2"].fill_(60000 / largest)

    edit_tensors(folder, to_ones)
    layer = nv.load_model(folder, dtype=torch.float16).model.layers[1].mlp.up_proj
    assert layer.packed.dequantize(torch.float16).max() == 60000
