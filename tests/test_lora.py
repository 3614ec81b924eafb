"""peft's LoRA on packed models."""

import copy
import re
import runpy
import sys
from pathlib import Path

import pytest
import releases
import torch
import transformers
from model_support import (
    FAMILIES,
    FIXTURES,
    TOKENS,
    distance,
    edit_json,
    logits_of,
    tiny_model,
    word_tokenizer,
)
from safetensors.torch import load_file, save_file

import nvfp4_gemv as nv
from nvfp4_gemv.checkpoint.files import locate

peft = pytest.importorskip("peft")
DENSE, MIXED, MIXTURE = (
    FIXTURES / name for name in ("llama-modelopt", "llama-ct-mixed", "qwen3moe-modelopt")
)

MOE = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
SEVEN_NAMES = [f"{x}_proj" for x in ("q", "k", "v", "o", "gate", "up", "down")]


def adapted(model, targets="all-linear", **settings):
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, **settings))


def train(model, tokens=TOKENS, steps=8, rate=0.01):
    """The loss before each step."""
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], lr=rate)
    losses, tokens = [], tokens.to(model.device)
    for _ in range(steps):
        losses.append(model.train()(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()
    return [loss.item() for loss in losses]


def gradients_of(model):
    model(TOKENS, labels=TOKENS).loss.backward()
    return {name: x.grad.float() for name, x in model.named_parameters() if x.requires_grad}


@pytest.mark.parametrize("folder", [DENSE, MIXED, MIXTURE], ids=lambda folder: folder.name)
def test_it_trains_and_every_way_loads_it_again(tmp_path, folder, device, restored_transformers):
    base = nv.load_model(folder, device=device)
    before, model = logits_of(base), adapted(base)
    losses = train(model)
    assert losses[-1] < 0.8 * losses[0]
    model.save_pretrained(tmp_path)
    expected = logits_of(model)
    with model.disable_adapter():
        assert distance(logits_of(model), before) < 0.01  # an adapter's layers undo some fusion

    nv.register_transformers()
    from_pretrained = transformers.AutoModelForCausalLM.from_pretrained
    for base in (nv.load_model(folder, device=device), from_pretrained(folder).to(device)):
        other = copy.deepcopy(base)
        other.load_adapter(str(tmp_path))  # which rounds the adapter to the model's dtype
        assert distance(logits_of(other), expected) < 0.03
        assert torch.equal(logits_of(peft.PeftModel.from_pretrained(base, tmp_path)), expected)
    # From the adapter's folder alone, transformers rounds its weights to the model's dtype.
    assert distance(logits_of(from_pretrained(tmp_path).to(device)), expected) < 0.03


@pytest.mark.parametrize(
    ("kind", "settings", "targets"),
    [
        ("llama", {"attention_bias": True}, r".*_proj"),  # which the fused layers' names match too
        ("llama", {}, ["k_proj", "up_proj"]),
        ("qwen2", {}, None),  # peft's default
        ("phi3", {}, "all-linear"),
        ("mixtral", {"num_local_experts": 2}, "all-linear"),
        ("qwen3_moe", MOE, SEVEN_NAMES),
        ("mixtral", {"num_local_experts": 3, "num_experts_per_tok": 3}, ["q_proj", "v_proj"]),
        ("mixtral", {"num_local_experts": 2, "hidden_act": "gelu_new"}, ["o_proj"]),
        ("mixtral", {"num_local_experts": 2, "hidden_act": "gelu"}, ["o_proj"]),
    ],
)
def test_names_and_gradients_are_those_of_the_16_bit_model(kind, settings, targets):
    settings = settings | {"initializer_range": 0.1}
    packed, plain = nv.quantize_model(tiny_model(kind, **settings)), tiny_model(kind, **settings)
    for name, parameter in plain.named_parameters():
        parameter.data.copy_(packed.get_parameter(name))
    packed, plain = (adapted(x, targets, init_lora_weights=False) for x in (packed, plain.float()))
    peft.set_peft_model_state_dict(packed, peft.get_peft_model_state_dict(plain))
    ours, theirs = gradients_of(packed), gradients_of(plain)
    assert ours.keys() == theirs.keys()
    assert max(distance(ours[name], theirs[name]) for name in theirs) < 0.08


def test_shared_experts_take_an_adapter(tmp_path):
    base = nv.quantize_model(
        tiny_model("deepseek_v3", **FAMILIES["deepseek_v3"] | {"num_hidden_layers": 3})
    )
    model = adapted(copy.deepcopy(base), init_lora_weights=False)
    assert any("shared_experts.gate_proj.lora_B" in name for name in gradients_of(model))
    model.save_pretrained(tmp_path)
    assert torch.equal(logits_of(peft.PeftModel.from_pretrained(base, tmp_path)), logits_of(model))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")  # in 5.27
def test_transformers_own_adapter_methods_and_trainer(tmp_path, restored_transformers):
    pytest.importorskip("accelerate")
    nv.register_transformers(activations="nvfp4")
    model, other = (transformers.AutoModelForCausalLM.from_pretrained(DENSE) for _ in range(2))
    model.add_adapter(peft.LoraConfig(target_modules=["v_proj", "gate_proj"]))
    model.gradient_checkpointing_enable()
    before, rows = logits_of(model), [{"input_ids": x, "labels": x} for x in TOKENS]
    options = {"max_steps": 2, "learning_rate": 0.01}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], **options)
    transformers.Trainer(model, arguments, train_dataset=rows).train()
    assert distance(logits_of(model.eval()), before) > 0.1
    assert not (tmp_path / "checkpoint-2" / "model.safetensors").exists()
    other.load_adapter(str(tmp_path / "checkpoint-2"))
    assert torch.equal(logits_of(other), logits_of(model))
    with pytest.raises(ValueError, match="model has an adapter"):
        nv.save_model(model, tmp_path / "out")


LOADERS = {
    "from_pretrained": peft.PeftModel.from_pretrained,
    "peft, beside another": lambda x, path: adapted(x, ["o_proj"]).load_adapter(path, "new"),
    "transformers, beside another": lambda x, path: (
        x.add_adapter(peft.LoraConfig(target_modules=["o_proj"])),
        x.load_adapter(str(path), "new"),
    ),
    "transformers' load_adapter": lambda model, path: model.load_adapter(str(path)),
}


def saved_adapter(folder, model, targets=("q_proj", "up_proj"), **settings):
    """Its layers begin as random, so any that a refusal leaves behind changes the logits."""
    model = adapted(model, targets, init_lora_weights=False, **settings)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


def packed_llama(layers):
    return nv.quantize_model(tiny_model(num_hidden_layers=layers), search=False)


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(
    ("layers", "cause"),
    [(3, r"no layer for 4 of the adapter's .*layers\.2"), (1, r"adapter lacks 4 .*layers\.1")],
)
def test_an_adapter_that_fits_in_part_is_refused(tmp_path, loader, layers, cause):
    saved_adapter(tmp_path, packed_llama(layers))
    model = packed_llama(2)
    before = logits_of(model)
    with pytest.raises(ValueError, match=cause):
        LOADERS[loader](model, tmp_path)
    assert distance(logits_of(model), before) < 0.01  # an adapter's layers undo some fusion
    if "beside" not in loader:
        assert str(model) == str(packed_llama(2))
        nv.save_model(model, tmp_path / "model")


def test_other_ways_to_load_an_adapter_that_does_not_fit(tmp_path, restored_transformers):
    nv.register_transformers()
    saved_adapter(tmp_path, nv.load_model(DENSE), modules_to_save=["norm"])
    file = tmp_path / "adapter_model.safetensors"
    tensors = load_file(file)
    save_file({name.replace(".layers.", ".other."): x.clone() for name, x in tensors.items()}, file)
    with pytest.raises(ValueError, match=r"no layer for .* of the adapter's tensors"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"no layer for .* of the adapter's tensors"):
        peft.PeftModel.from_pretrained(nv.load_model(DENSE), tmp_path)
    with pytest.raises(ValueError, match=r"no layer for .* of the adapter's tensors"):
        peft.set_peft_model_state_dict(adapted(nv.load_model(DENSE)), load_file(file))
    edit_json(tmp_path / "adapter_config.json", lambda x: x.update(target_modules=["c_attn"]))
    with pytest.raises(ValueError, match="No modules were targeted"):
        peft.PeftModel.from_pretrained(nv.load_model(DENSE), tmp_path)


def test_a_16_bit_model_keeps_pefts_own_ways(tmp_path):
    saved_adapter(tmp_path, packed_llama(3))
    with pytest.warns(UserWarning, match="unexpected adapter keys"):
        peft.PeftModel.from_pretrained(tiny_model(), tmp_path)
    assert len(tiny_model().load_adapter(str(tmp_path)).unexpected_keys) == 4


@pytest.mark.parametrize("targets", [["q_proj", "down_proj"], "all-linear"], ids=str)
def test_an_adapter_between_the_text_and_the_multimodal_class(
    tmp_path, targets, restored_transformers
):
    text = tiny_model("qwen3_5_text", **FAMILIES["qwen3_5_text"]).config.to_dict()
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    config = transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    whole = transformers.Qwen3_5ForConditionalGeneration(config)
    nv.save_model(nv.quantize_model(whole, search=False), tmp_path / "base")
    nv.register_transformers()
    classes = (transformers.AutoModelForCausalLM.from_pretrained, nv.load_model)
    for trained_on, put_on in (classes, classes[::-1]):
        expected = logits_of(saved_adapter(tmp_path, trained_on(tmp_path / "base"), targets))
        for loader in ("from_pretrained", "transformers' load_adapter"):
            model = put_on(tmp_path / "base")
            try:
                LOADERS[loader](model, tmp_path)
            except ValueError as error:
                assert re.search("adapter was trained on|not found in the base model", str(error))
            else:
                assert distance(logits_of(model), expected) < 0.03


@pytest.mark.parametrize("folder", [DENSE, MIXED, MIXTURE], ids=lambda folder: folder.name)
def test_merging_is_refused_until_the_model_is_dequantised(tmp_path, folder, device):
    model = adapted(nv.load_model(folder, device=device), init_lora_weights=False)
    expected = logits_of(model)
    for merge in (
        model.merge_and_unload,
        model.merge_adapter,
        lambda: model.merge_adapter(None, True),
    ):
        with pytest.raises(ValueError, match=r"rounding to 4 bits would lose.*dequantize_model"):
            merge()
    with pytest.raises(ValueError, match="model has an adapter"):
        model.get_base_model().save_pretrained(tmp_path)
    assert distance(logits_of(model), expected) < 0.03
    nv.dequantize_model(model).merge_and_unload().save_pretrained(tmp_path)
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert distance(logits_of(merged), expected) < 0.05


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_quantising_leaves_an_adapters_own_layers(tmp_path, dtype):
    model = adapted(tiny_model(dtype=dtype), ["q_proj", "down_proj"], init_lora_weights=False)
    before, state = logits_of(model), copy.deepcopy(peft.get_peft_model_state_dict(model))
    nv.quantize_model(model)
    torch.testing.assert_close(peft.get_peft_model_state_dict(model), state, rtol=0, atol=0)
    assert isinstance(model.model.model.layers[0].self_attn.q_proj.base_layer, nv.NVFP4Linear)
    assert distance(logits_of(model), before) < 0.3
    losses = train(model, steps=3)
    assert losses[-1] < losses[0]
    with pytest.raises(ValueError, match="cannot be merged"):
        model.merge_and_unload()


def test_quantising_refuses_a_merged_adapter():
    model = adapted(tiny_model())
    model.merge_adapter()
    with pytest.raises(ValueError, match="has a merged adapter"):
        nv.quantize_model(model)


def test_what_would_change_a_packed_weight_is_refused():
    with pytest.raises(ValueError, match="cannot be changed in place"):
        adapted(packed_llama(1), ["q_proj"], init_lora_weights="pissa")


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules="all-linear", use_dora=True),
        peft.LoraConfig(target_modules=["o_proj"], bias="all"),
        peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head", "k_proj", "mlp"]),
        peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    ],
    ids=["DoRA", "biases", "a packed head", "IA3"],
)
def test_other_adapters_train_and_move_to_the_16_bit_model(tmp_path, config, device):
    base = nv.quantize_model(tiny_model("qwen2").to(device), skip=())
    model = peft.get_peft_model(copy.deepcopy(base), copy.deepcopy(config))
    before, losses = (
        logits_of(model),
        train(model, steps=4, rate=0.1 if config.peft_type == "IA3" else 0.01),
    )
    assert losses[-1] < losses[0]
    model.save_pretrained(tmp_path)
    for other in (copy.deepcopy(base), nv.dequantize_model(base)):
        loaded = logits_of(peft.PeftModel.from_pretrained(other, tmp_path))
        assert distance(loaded, logits_of(model)) < min(0.02, distance(loaded, before) / 3)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("form", [releases.modelopt, releases.fp8()], ids=["NVFP4", "FP8"])
@pytest.mark.parametrize("from_packed", [False, True])
def test_an_adapter_on_a_packed_head_and_embeddings_fits_both(tmp_path, form, from_packed):
    """peft saves those two layers along with the adapter."""
    formats = {"lm_head|embed": form, releases.PROJECTIONS: releases.modelopt}
    plain, tensors = releases.release(tmp_path, "llama", formats)
    folder = releases.write(tmp_path, plain, tensors, releases.MODELOPT)
    bases = [plain, nv.load_model(folder, device="cpu")]
    model = adapted(copy.deepcopy(bases[from_packed]), ["lm_head", "embed_tokens"])
    train(model, steps=2, rate=0.05)
    model.save_pretrained(tmp_path / "adapter")
    for base in bases:
        loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "adapter")
        releases.assert_logits(loaded, model)
        base.load_adapter(tmp_path / "adapter")
        releases.assert_logits(base, model)


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize("trained", ["lm_head", "embed_tokens"])
def test_dequantising_leaves_an_adapters_copy_of_a_tied_weight(trained):
    base = nv.quantize_model(tiny_model(tie_word_embeddings=True))
    model = adapted(base, ["q_proj"], modules_to_save=[trained])
    train(model, steps=2)
    expected = logits_of(model)
    assert distance(logits_of(nv.dequantize_model(model)), expected) < 0.02


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_usual_qlora_recipe(tmp_path, dtype, device):
    def base():
        model = nv.quantize_model(tiny_model("qwen3_moe", **MOE).to(device), skip=()).to(dtype)
        model.resize_token_embeddings(130, mean_resizing=False)
        return model

    model = peft.prepare_model_for_kbit_training(base())
    model = adapted(model, SEVEN_NAMES, modules_to_save=["embed_tokens", "lm_head"])
    calls, layer = [], model.get_base_model().model.layers[0]
    layer.self_attn.register_forward_pre_hook(lambda *unused: calls.append(1))
    losses = train(model, TOKENS + 103, steps=4)
    assert losses[-1] < losses[0]
    assert len(calls) == 2 * 4  # checkpointing repeats the forward pass
    assert all(x.nbytes < x.numel() for x in layer.mlp.experts.get_base_layer().parameters())
    model.save_pretrained(tmp_path)
    options = {"input_ids": TOKENS.to(device), "max_new_tokens": 4, "do_sample": False}
    loaded = peft.PeftModel.from_pretrained(base(), tmp_path)
    assert torch.equal(loaded.generate(**options), model.generate(**options))


def test_an_adapted_model_compiles_whole():
    model = adapted(packed_llama(2), init_lora_weights=False)
    expected = gradients_of(copy.deepcopy(model))
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    result = gradients_of(model)
    assert all(distance(result[name], x) < 0.05 for name, x in expected.items())


@pytest.mark.parametrize("folder", [MIXED, MIXTURE], ids=["FP8", "mixture"])
def test_distributed_data_parallel(folder):
    model = adapted(nv.load_model(folder, device="cpu"), ["q_proj"])
    expected = gradients_of(copy.deepcopy(model))
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        result = gradients_of(torch.nn.parallel.DistributedDataParallel(model))
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close([*result.values()], [*expected.values()])


def test_an_adapter_on_experts_keeps_no_16_bit_copy_for_the_backward_pass():
    model, kept = adapted(nv.quantize_model(tiny_model("qwen3_moe", **MOE)), SEVEN_NAMES), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: kept.append(x.numel()) or x, lambda x: x
    ):
        model.get_base_model().model(TOKENS[:1, :3])
    assert 0 < max(kept) < 3 * 64 * 32


def test_training_rounds_the_experts_activations_as_inference_does(device):
    model = nv.load_model(MIXTURE, device=device, activations="nvfp4")
    exact, model = logits_of(nv.load_model(MIXTURE, device=device)), adapted(model)
    logits = model(TOKENS.to(device)).logits
    assert logits.requires_grad
    assert torch.equal(logits.float().cpu(), logits_of(model))
    assert not torch.equal(logits_of(model), exact)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["silu", "gelu"])  # `moe` lacks the second
def test_the_experts_gradients_never_sync(activation):
    model = tiny_model("mixtral", num_local_experts=4, hidden_act=activation)
    block = nv.quantize_model(model.cuda(), search=False).model.layers[0].mlp
    shape = (1, 40, model.config.hidden_size)
    x = torch.randn(shape, dtype=model.dtype, device="cuda", requires_grad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        block(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad.any() and block.gate.weight.grad.any()


def test_the_example(tmp_path, monkeypatch, capsys):
    folder, text, adapter = (tmp_path / name for name in ("model", "text", "adapter"))
    nv.save_model(nv.load_model(DENSE), folder, tokenizer=word_tokenizer())
    text.write_text("w3 w9 w4 w70 w12")
    monkeypatch.setattr(sys, "argv", ["", *map(str, (folder, text, adapter)), "--steps", "5"])
    runpy.run_path(Path(__file__).parent.parent / "examples/finetune_lora.py", run_name="__main__")
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    model = peft.PeftModel.from_pretrained(nv.load_model(folder), adapter)
    tokens = torch.tensor([[3, 9, 4, 70, 12]], device=model.device)
    assert model(tokens, labels=tokens).loss < losses[-1] < losses[0]


def test_a_real_model_learns_a_sentence(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        locate(name)
    except FileNotFoundError:
        pytest.skip(f"{name} cannot be downloaded")
    base = nv.quantize_model(nv.load_model(name), search=False)
    text = "The harbour of Quillmere exports violet turnips."
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    model = adapted(copy.deepcopy(base))
    losses = train(model, tokens, steps=3, rate=0.002)
    assert losses[-1] < 0.8 * losses[0]
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    assert torch.equal(logits_of(loaded, tokens), logits_of(model, tokens))
