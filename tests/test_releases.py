"""The newest models' checkpoints load whole, at their stored size, and are saved again."""

import re

import pytest
import torch
import transformers
from model_support import TOKENS, logits_of
from releases import (
    ARCHITECTURES,
    COMPRESSED,
    EXPERTS,
    FP8,
    MODELOPT,
    PROJECTIONS,
    assert_logits,
    compressed,
    fp8,
    modelopt,
    plain_model,
    release,
    renamed,
    write,
)
from safetensors.torch import load_file

import nvfp4_gemv as nv
from nvfp4_gemv.packed.weight import PackedWeight

E8M0 = torch.float8_e8m0fnu


def stored(folder):
    return load_file(folder / "model.safetensors")


def assert_loads_and_saves(folder, reference, device="cpu"):
    """Returns the tensors that were saved."""
    model, size = (
        nv.load_model(folder, device=device),
        sum(x.nbytes for x in stored(folder).values()),
    )
    assert_logits(model, reference)
    # Fused layers and experts have a scale for each row, which shows in rows as short as these.
    # What transformers widens to float32 counts as stored.
    assert sum(min(x.nbytes, 2 * x.numel()) for x in model.parameters()) < 1.15 * size
    nv.save_model(model, folder / "again")
    assert (
        sum(min(x.nbytes, 2 * x.numel()) for x in stored(folder / "again").values()) < 1.05 * size
    )
    assert torch.equal(logits_of(nv.load_model(folder / "again", device=device)), logits_of(model))
    return stored(folder / "again")


@pytest.mark.filterwarnings("ignore:vLLM fuses")
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_every_route(tmp_path, kind, device, restored_transformers):
    plain_model(kind).save_pretrained(tmp_path / "plain")
    reference, out = plain_model(kind), tmp_path / "out"
    load = type(reference).from_pretrained
    options = {"quantization_config": nv.QuantizationConfig(), "device_map": device}
    model = load(tmp_path / "plain", dtype=torch.bfloat16, **options)
    packed = {name for name, x in model.named_parameters() if isinstance(x, PackedWeight)}
    assert not [name for name in packed if re.search("vis|project(or)", name)]
    for name, parameter in reference.named_parameters():
        assert (
            name in packed
            or not re.search(r"experts\.\w+_proj$|o_proj.weight", name)
            or "vis" in name
        )
        if name in packed:
            values = model.get_parameter(name).float().cpu()
            assert (values - parameter).norm() < 0.12 * parameter.norm()
            parameter.copy_(values)
    assert_logits(model, reference)
    nv.save_model(model, out)
    nv.register_transformers()
    for other in (nv.load_model(out, device=device), load(out, device_map=device)):
        assert torch.equal(logits_of(other), logits_of(model))
    assert_logits(nv.dequantize_model(model), reference)


@pytest.mark.parametrize(
    ("kind", "formats", "name"),
    [
        ("glm5_next", {EXPERTS: modelopt}, "k_conv1d.weight"),
        ("kimi_k25", {EXPERTS: modelopt}, "wqkv.weight"),
        ("hrm_text", {PROJECTIONS: compressed}, "gqkv_proj.weight_packed"),
        ("minimax_m3_vl", {"vision": None, "shared": modelopt}, "shared_experts.up_proj.weight"),
        (
            "minimax_m3_vl",
            {EXPERTS: modelopt, "shared": fp8(32, 32)},
            "shared_experts.up_proj.weight",
        ),
    ],
)
def test_tensors_that_transformers_rearranges(tmp_path, kind, formats, name):
    reference, tensors = release(tmp_path, kind, formats)
    label = MODELOPT | {"weight_block_size": [32, 32]}
    write(tmp_path, reference, tensors, label, architectures=["TheCheckpointsOwnClass"])
    saved = assert_loads_and_saves(tmp_path, reference)
    own = next(x for x in tensors if x.endswith(name))
    assert torch.equal(saved[own].float(), tensors[own].float())


def test_a_part_that_a_rearrangement_lacks_is_named(tmp_path):
    reference, tensors = release(tmp_path, "glm5_next", {EXPERTS: modelopt})
    tensors = {name: x for name, x in tensors.items() if "k_conv1d" not in name}
    with pytest.raises(ValueError, match=r"[qv]_conv1d\.weight in .* implies"):
        nv.load_model(write(tmp_path, reference, tensors, MODELOPT))


def test_deepseek_v4_as_nvidia_publishes_it(tmp_path, device, restored_transformers):
    blocks = fp8(128, 128, E8M0, "scale")
    formats = {EXPERTS: modelopt, r"shared_experts|attn\.(wq_[ab]|wkv|wo_[ab])\.": blocks}
    reference, tensors = release(tmp_path, "deepseek_v4", formats)
    tensors = renamed(renamed(tensors, r"^model\.", ""), "^embed_tokens", "embed")
    label = {"quant_method": "fp8", "scale_fmt": "ue8m0", "moe_quant_algo": "NVFP4"}
    write(tmp_path, reference, renamed(tensors, r"^hc_head\.hc_", "hc_head_"), label)
    assert E8M0 in {x.dtype for x in assert_loads_and_saves(tmp_path, reference, device).values()}
    nv.register_transformers()
    assert_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), reference)


FP8_FORMS = {
    "tensor": fp8(),
    "rows": fp8(1, dtype=torch.bfloat16),
    "blocks": fp8(32, 32, ending="weight_scale_inv"),
    "powers of two": fp8(32, 32, E8M0),
    "MXFP8": fp8(1, 32, torch.uint8),
}


@pytest.mark.parametrize("form", FP8_FORMS)
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_fp8_layers_stay_as_stored(tmp_path, kind, form, device):
    formats = {r"attn.*proj|lm_head|layers\.1\..*_proj": FP8_FORMS[form], PROJECTIONS: compressed}
    reference, tensors = release(tmp_path, kind, formats)
    write(tmp_path, reference, tensors, COMPRESSED | {"weight_block_size": [32, 32]})
    saved = assert_loads_and_saves(tmp_path, reference, device)
    for name in (name for name, x in tensors.items() if x.dtype == FP8 and name.endswith("weight")):
        (scale,), (again,) = (
            [x[key] for key in x if key.startswith(f"{name}_scale")] for x in (tensors, saved)
        )
        assert torch.equal(saved[name].view(torch.uint8), tensors[name].view(torch.uint8))
        assert (again.dtype, again.flatten().tolist()) == (scale.dtype, scale.flatten().tolist())

    model, x = nv.load_model(tmp_path, device=device), torch.randn(1, 5, 64, requires_grad=True)
    losses = (
        own(inputs_embeds=x.to(own.device, own.dtype)).logits[..., 0].sum()
        for own in (model, reference)
    )
    ours, theirs = (torch.autograd.grad(loss, x)[0] for loss in losses)
    assert (ours - theirs).norm() < 0.1 * theirs.norm()


def test_fp8_layers_load_from_their_file_as_trainer_resumes(tmp_path):
    reference, tensors = release(tmp_path, "llama", {"attn.*proj": fp8(), PROJECTIONS: compressed})
    model = nv.load_model(write(tmp_path, reference, tensors, COMPRESSED), device="cpu")
    model.save_pretrained(tmp_path / "saved")
    model.model.layers[0].self_attn.o_proj.weight.scales.zero_()
    model.load_state_dict(load_file(tmp_path / "saved/model.safetensors"), strict=False)
    assert_logits(model, reference)


def test_a_state_dict_from_when_fp8_layers_were_dequantised(tmp_path):
    reference, tensors = release(tmp_path, "llama", {"attn.*proj": fp8(), PROJECTIONS: compressed})
    model, other = (
        nv.load_model(write(tmp_path, reference, tensors, COMPRESSED)) for _ in range(2)
    )
    other.load_state_dict(model.state_dict())
    for name, module in other.named_modules():
        if re.search("attn.*proj", name):
            module.unpack()
    model.load_state_dict(other.state_dict())
    assert torch.equal(logits_of(model), logits_of(other))


@pytest.mark.parametrize("form", [compressed, fp8(1)], ids=["NVFP4", "FP8"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_packed_embeddings_decode_only_their_rows(tmp_path, form, is_tied, device, monkeypatch):
    formats = {"embed_tokens": form, PROJECTIONS: compressed}
    reference, tensors = release(tmp_path, "llama", formats, tie_word_embeddings=is_tied)
    assert_loads_and_saves(write(tmp_path, reference, tensors, COMPRESSED), reference, device)
    model, rows = nv.load_model(tmp_path, device=device).half(), []
    weight = model.get_input_embeddings().weight
    assert (weight is model.lm_head.weight) == is_tied
    dequantize = type(weight).dequantize

    def watched(*arguments, **options):
        rows.append(len(values := dequantize(*arguments, **options)))
        return values

    monkeypatch.setattr(type(weight), "dequantize", watched)
    assert_logits(model, reference)
    assert rows == [TOKENS.numel(), 1]
    plain = nv.dequantize_model(model)
    assert (plain.lm_head.weight is plain.get_input_embeddings().weight) == is_tied
    # Embeddings used to be dequantised, and older state dicts hold their values.
    model, state = nv.load_model(tmp_path, device=device), plain.state_dict()
    model.load_state_dict({x: state[x] for x in state if "layers" not in x}, strict=False)
    assert_logits(model, reference)


@pytest.mark.parametrize("is_tied", [False, True])
def test_tokens_are_added_to_packed_embeddings(tmp_path, is_tied, device):
    formats = {f"embed_tokens|lm_head|{PROJECTIONS}": compressed}
    reference, tensors = release(tmp_path, "llama", formats, tie_word_embeddings=is_tied)
    model = nv.load_model(write(tmp_path, reference, tensors, COMPRESSED), device=device)
    for own in (model, reference):
        own.resize_token_embeddings(136)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == is_tied
    nv.save_model(model, tmp_path / "saved")
    for own in (model, nv.load_model(tmp_path / "saved", device=device)):
        assert_logits(own, reference)


def stacked(model, form, name_of, arrange):
    """The model's tensors, with each stack of experts quantised as one."""
    tensors = {name: x.bfloat16() for name, x in model.state_dict().items()}
    for name, stack in model.named_parameters():
        if re.search(r"experts\.\w+_proj$", name):
            module = model.get_submodule(name.rpartition(".")[0])
            rows = stack.mT if getattr(module, "is_transposed", True) else stack
            parts, exact = form(rows)
            rows.copy_(exact)
            del tensors[name]
            tensors |= {
                name_of(name, key): arrange(x) if x.dim() == 3 else x for key, x in parts.items()
            }
    return tensors


def as_modelopt(name, key):
    return name if key == "weight" else f"{name}_{key}"


STACKS = {
    "gpt-oss": ("gpt_oss", modelopt, as_modelopt, lambda x: x.mT),
    "Llama 4": ("llama4_text", modelopt, as_modelopt, lambda x: x.mT),
    "not transposed": ("gemma4_text", modelopt, as_modelopt, lambda x: x),
    "as a module": ("qwen3_moe", compressed, lambda name, key: f"{name}.{key}", lambda x: x),
    "by endings": ("qwen3_moe", compressed, lambda name, key: name + key[6:], lambda x: x),
    "flat": ("qwen3_moe", compressed, lambda name, key: f"{name}.{key}", lambda x: x.flatten(0, 1)),
}


@pytest.mark.parametrize("case", STACKS)
def test_experts_in_one_tensor(tmp_path, case, device):
    kind, *form = STACKS[case]
    reference = plain_model(kind)
    tensors = stacked(reference, *form)
    saved = assert_loads_and_saves(write(tmp_path, reference, tensors, MODELOPT), reference, device)
    if kind in ("gpt_oss", "llama4_text"):
        torch.testing.assert_close(saved, tensors, rtol=0, atol=0)


def test_transposed_experts_with_a_module_each(tmp_path):
    """As llm-compressor writes gpt-oss."""
    reference = plain_model("gpt_oss")
    tensors = {
        name: x.bfloat16() for name, x in reference.state_dict().items() if "experts" not in name
    }
    places = {"gate": ("gate_up", 0, 2), "up": ("gate_up", 1, 2), "down": ("down", 0, 1)}
    for index, layer in enumerate(reference.model.layers):
        for expert, (part, (stack, first, step)) in (
            (i, x) for i in range(4) for x in places.items()
        ):
            own = f"model.layers.{index}.mlp.experts.{expert}.{part}_proj"
            rows = getattr(layer.mlp.experts, f"{stack}_proj")[expert].T[first::step]
            parts, exact = compressed(rows)
            rows.copy_(exact)
            parts["bias"] = getattr(layer.mlp.experts, f"{stack}_proj_bias")[
                expert, first::step
            ].bfloat16()
            tensors |= {f"{own}.{key}": x for key, x in parts.items()}
    assert_loads_and_saves(write(tmp_path, reference, tensors, COMPRESSED), reference)


@pytest.mark.parametrize(("method", "form"), [("auto-round", compressed), ("quark", modelopt)])
def test_the_same_tensors_under_another_label(tmp_path, method, form, restored_transformers):
    reference, tensors = release(tmp_path, "llama", {PROJECTIONS: form})
    tensors = renamed(tensors, r"\.input_scale$", ".input_scale_2")
    label = {"quant_method": method, "weight": {"dtype": "fp4", "group_size": 16}}
    assert_loads_and_saves(write(tmp_path, reference, tensors, label), reference)
    nv.register_transformers()
    assert_logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), reference)
    write(tmp_path, reference, tensors, label | {"rotation_config": {"size": 32}})
    with pytest.raises(ValueError, match="rotated weights"):
        nv.load_model(tmp_path)


def test_a_checkpoint_whose_tower_was_removed(tmp_path):
    reference, tensors = release(tmp_path, "qwen3_5", {"visual": None, PROJECTIONS: compressed})
    text = {name: x for name, x in tensors.items() if "visual" not in name}
    assert_loads_and_saves(write(tmp_path, reference, text, COMPRESSED), reference)
    image = {"pixel_values": torch.ones(4, 96), "image_grid_thw": torch.tensor([[1, 2, 2]])}
    with pytest.raises(ValueError, match="give it only text"):
        nv.load_model(tmp_path, device="cpu")(TOKENS, **image)
    del tensors[min(tensors.keys() - text.keys())]
    with pytest.raises(ValueError, match=r"visual.* is missing"):
        nv.load_model(write(tmp_path, reference, tensors, COMPRESSED))


def test_mistrals_own_format_is_named(tmp_path):
    (tmp_path / "params.json").write_text("{}")
    (tmp_path / "consolidated.safetensors").touch()
    with pytest.raises(ValueError, match="Mistral's own format"):
        nv.load_model(tmp_path)
