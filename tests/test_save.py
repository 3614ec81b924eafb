"""quantize_model and save_model."""

import itertools
import json
import os

import pytest
import torch
import transformers
from model_support import (
    CHECKPOINTS,
    FIXTURES,
    command,
    contents,
    copy_of,
    distance,
    in_modelopts_form,
    logits_of,
    saved_and_opened,
    saved_model,
    tiny_model,
)
from safetensors.torch import load_file

import nvfp4_gemv as nv
from nvfp4_gemv.checkpoint import writing

pytestmark = pytest.mark.filterwarnings("ignore:vLLM fuses.*only v_proj")
FEW_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
DENSE = [
    ("llama", {"attention_bias": True, "mlp_bias": True}, ("lm_head",)),
    ("llama", {}, ()),
    ("llama", {"tie_word_embeddings": True}, ()),
    ("qwen2", {"tie_word_embeddings": True}, ("lm_head", "layers.0", "v_proj")),
    ("gemma3_text", {"head_dim": 16}, ("lm_head",)),
    ("phi3", {}, ("lm_head",)),
]
MIXTURES = [
    ("mixtral", {}, ("lm_head",)),
    ("mixtral", {"hidden_act": "gelu"}, ("layers.1.block_sparse_moe",)),
    ("qwen2_moe", {"num_experts": 4, "shared_expert_intermediate_size": 32} | FEW_EXPERTS, ()),
]


def with_decoded_weights(folder, kind, settings):
    """transformers' own model and loader, on the checkpoint's values."""
    weights = nv.load_weights(folder)
    plain = {k: v.dequantize() if isinstance(v, nv.NVFP4Tensor) else v for k, v in weights.items()}
    empty = tiny_model(kind, **settings)
    empty.config.tie_word_embeddings = "lm_head.weight" not in plain
    options = {"config": empty.config, "state_dict": plain, "dtype": torch.float32}
    return type(empty).from_pretrained(None, **options)


@pytest.mark.parametrize(("kind", "settings", "skip"), DENSE + MIXTURES)
def test_quantize_save_and_load(tmp_path, device, kind, settings, skip):
    model = tiny_model(kind, **settings).to(device)
    before = {name: x.float().cpu() for name, x in model.state_dict().items()}
    assert nv.quantize_model(model, skip=skip) is model
    after = logits_of(model)
    nv.save_model(model, tmp_path)
    loaded = nv.load_model(tmp_path, device=device)
    assert torch.equal(logits_of(loaded), after)
    decoded = with_decoded_weights(tmp_path, kind, settings)
    assert distance(after, logits_of(decoded)) < 0.03
    # Rounding normal weights to NVFP4 moves them by a tenth.
    assert 0.08 < max(distance(x, before[name]) for name, x in decoded.state_dict().items()) < 0.12
    tied = loaded.lm_head.weight is loaded.model.embed_tokens.weight
    assert tied == loaded.config.tie_word_embeddings == model.config.tie_word_embeddings


@pytest.mark.parametrize(("kind", "settings", "skip"), DENSE)
def test_transformers_reads_it_back(tmp_path, kind, settings, skip):
    model = nv.quantize_model(tiny_model(kind, **settings), skip=skip)
    nv.save_model(model, tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert distance(logits_of(theirs), logits_of(model)) < 0.03


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
def test_a_loaded_checkpoint_is_saved_whole(tmp_path, checkpoint, monkeypatch):
    monkeypatch.setattr("nvfp4_gemv.checkpoint.writing.SHARD_BYTES", 50_000)
    model = nv.load_model(FIXTURES / checkpoint, device="cpu")
    nv.save_model(model, tmp_path)
    shards = list(tmp_path.glob("model-*.safetensors"))
    assert len(shards) > 2
    assert distance(logits_of(nv.load_model(tmp_path, device="cpu")), logits_of(model)) < 0.003
    if "a16" in checkpoint:
        ours = {name: x for shard in shards for name, x in load_file(shard).items()}
        theirs = load_file(FIXTURES / checkpoint / "model.safetensors")
        theirs = in_modelopts_form(theirs) if "moe" in checkpoint else theirs
        assert ours.keys() == theirs.keys()
        for name, tensor in theirs.items():
            torch.testing.assert_close(ours[name].float(), tensor.float(), rtol=2e-7, atol=0)


def test_shards_split_one_storage_and_hold_linear_scales(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 10_000)
    stack = nv.quantize(torch.randn(4, 128, 128), 0.25)
    tensors = {}
    for index, parts in enumerate(zip(stack.data, stack.scales, strict=True)):
        weight = nv.NVFP4Tensor(*parts, stack.global_scale, scale_layout="linear").to_layout(
            "blocked"
        )
        tensors |= writing.stored_tensors(f"{index}.weight", nv.NVFP4Linear(weight).weight)
    config = {"quantization_config": writing.quantization_config([])}
    (tmp_path / "config.json").write_text(json.dumps(config))
    writing.write_shards(tensors, tmp_path)

    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["metadata"] == {"total_size": 4 * (128 * 64 + 128 * 8 + 4)}
    assert index["weight_map"]["3.weight_packed"] == "model-00004-of-00004.safetensors"
    loaded = nv.load_weights(tmp_path)
    values = torch.stack([loaded[f"{i}.weight"].dequantize() for i in range(4)])
    assert torch.equal(values, stack.dequantize())


def test_names_and_scales_are_what_other_runtimes_expect(tmp_path):
    nv.save_model(nv.quantize_model(tiny_model("mixtral")), tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    assert tensors["model.layers.0.block_sparse_moe.gate.weight"].dtype == torch.bfloat16
    for module, parts in (
        ("self_attn", ("q_proj", "v_proj")),
        ("block_sparse_moe.experts.7", ("w1", "w3")),
    ):
        assert torch.equal(*(tensors[f"model.layers.0.{module}.{x}.weight_scale_2"] for x in parts))


def test_a_failure_at_any_step_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    folder, model = copy_of("llama-modelopt", tmp_path), nv.quantize_model(tiny_model())
    before = contents(folder)
    monkeypatch.setattr("nvfp4_gemv.checkpoint.writing.SHARD_BYTES", 40_000)
    calls = []

    def failing(function):
        def call(*arguments):
            calls.append(function)
            if len(calls) == step:
                raise OSError("No space left on device")
            return function(*arguments)

        return call

    for name in ("fsync", "replace"):
        monkeypatch.setattr(os, name, failing(getattr(os, name)))
    for step in itertools.count(1):  # noqa: B007
        calls.clear()
        try:
            nv.save_model(model, folder, force=True)
            break
        except OSError as error:
            assert "No space left" in str(error)
            assert contents(folder) == before
    assert step > 10
    assert torch.equal(logits_of(nv.load_model(folder, device="cpu")), logits_of(model))
    assert contents(folder)["expected.safetensors"] == before["expected.safetensors"]
    assert not {"model.safetensors", "hf_quant_config.json"} & contents(folder).keys()


@pytest.mark.parametrize("search", [True, False])
def test_models_are_searched_unless_told_not_to(tmp_path, search):
    source, weights = (
        saved_model(tmp_path / "source", "mixtral"),
        tiny_model("mixtral").state_dict(),
    )
    assert command("quantize", source, tmp_path / "a", *([] if search else ["--no-search"])) == 0
    options = {} if search else {"search": False}
    nv.save_model(nv.quantize_model(tiny_model("mixtral"), **options), tmp_path / "b")
    layer = "model.layers.0"
    for name, dense in (
        ("self_attn.o_proj", weights[f"{layer}.self_attn.o_proj.weight"]),
        ("block_sparse_moe.experts.3.w2", weights[f"{layer}.mlp.experts.down_proj"][3]),
    ):
        for folder in "ab":
            saved = nv.load_weights(tmp_path / folder)[f"{layer}.{name}.weight"]
            assert saved.global_scale.item() == pytest.approx(
                nv.quantize(dense, search=search).global_scale.item()
            )
            expected = nv.quantize(dense, saved.global_scale, search=search)
            assert torch.equal(saved.dequantize(), expected.dequantize())


def test_a_float32_model_becomes_bfloat16():
    model = nv.quantize_model(tiny_model(dtype=torch.float32))
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    # Cast, since in torch 2.11 one seed draws other weights in bfloat16.
    narrow = nv.quantize_model(tiny_model(dtype=torch.float32).bfloat16())
    assert distance(logits_of(model), logits_of(narrow)) < 0.3
    assert model.dtype == torch.bfloat16


def test_a_ragged_layer_is_left_with_a_warning():
    with pytest.warns(UserWarning, match="down_proj stays unquantised: K = 40"):
        model = nv.quantize_model(tiny_model(intermediate_size=40))
    assert type(model.model.layers[0].mlp.down_proj) is torch.nn.Linear
    assert logits_of(model).isfinite().all()


def test_experts_of_another_layout_are_left_with_a_warning():
    model = tiny_model()
    model.model.experts = torch.nn.ParameterDict({"w": torch.ones(2, 16, 16)})
    with pytest.warns(UserWarning, match="ParameterDict stays unquantised"):
        nv.quantize_model(model)


def test_a_configuration_with_an_infinity_survives(tmp_path):
    model = nv.quantize_model(tiny_model(limit=[0.0, float("inf")]))
    nv.save_model(model, tmp_path)
    assert nv.load_model(tmp_path).config.limit == [0.0, float("inf")]


class Diffuser(torch.nn.Sequential):
    """Another library's model."""

    def save_pretrained(self, folder):
        torch.save(self.state_dict(), folder / "weights.bin")


def test_save_pretrained_of_another_librarys_model_refuses(tmp_path):
    outer = Diffuser(*(Diffuser(torch.nn.Linear(16, 16)) for _ in range(3)))
    nv.quantize_model(outer[0])
    nv.quantize_model(torch.nn.Sequential(outer[1]))
    for model in (outer, outer[0], saved_and_opened(outer[1])):
        with pytest.raises(ValueError, match="save_pretrained cannot write this model's NVFP4"):
            model.save_pretrained(tmp_path)
    assert not contents(tmp_path)
    outer[2].save_pretrained(tmp_path)
    assert contents(tmp_path).keys() == {"weights.bin"}


def test_bad_models(tmp_path):
    model = tiny_model()
    with pytest.raises(ValueError, match="call quantize_model first"):
        nv.save_model(model, tmp_path / "out")
    with pytest.raises(ValueError, match="no linear layer"):
        nv.quantize_model(model, skip="*")
    with pytest.raises(ValueError, match="'atention', which matches no module"):
        nv.quantize_model(model, skip=["atention"])
    weight = model.model.layers[1].mlp.down_proj.weight.data
    weight[0, 0] = torch.nan
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.down_proj has a NaN"):
        nv.quantize_model(model)
    assert not any(isinstance(module, nv.NVFP4Linear) for module in model.modules())
    weight[0, 0] = 0
    nv.quantize_model(model).model.layers[0].mlp.up_proj.packed.global_scale[0] *= 2
    with pytest.raises(ValueError, match=r"up_proj\.weight has the global scales"):
        nv.save_model(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()
