import copy
import gc
import weakref

import pytest
import torch
from model_support import FIXTURES, TOKENS, distance, logits_of, saved_and_opened, tiny_model

import nvfp4_gemv as nv
from nvfp4_gemv.integrations.transformers.fusion import FusedMLP, fuse
from nvfp4_gemv.ops import linear as linear_module


def unfused(device="cpu", **settings):
    """Each layer has a global scale of its own."""
    model = tiny_model(attention_bias=True, mlp_bias=True, **settings).to(device)
    for index, (name, module) in enumerate(list(model.named_modules())):
        if name.endswith("_proj"):
            module.weight.data *= 1 + index % 3
            model.set_submodule(name, nv.NVFP4Linear.from_linear(module))
    return model


def test_four_launches_a_layer_give_the_separate_calls_results(device, monkeypatch):
    model = unfused(device)
    expected, calls, run = logits_of(model), [], linear_module._run
    fuse(model)
    monkeypatch.setattr(linear_module, "_run", lambda *x: calls.append(x) or run(*x))
    assert distance(logits_of(model), expected) < 0.015
    assert len(calls) == 2 * 4


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        saved_and_opened,
        lambda model: model.half().bfloat16(),
        lambda model: copy.deepcopy(model).to("meta").to_empty(device="cpu"),
    ],
)
@pytest.mark.parametrize("assign", [False, True])
def test_layers_stay_fused_through_copies_moves_and_loads(change, assign, device, monkeypatch):
    model, calls, run = unfused(), [], linear_module._run
    fuse(model)
    expected, state = logits_of(model), copy.deepcopy(model.state_dict())
    other = change(model)
    other.model.rotary_emb = tiny_model().model.rotary_emb
    other.load_state_dict(state, assign=assign)
    monkeypatch.setattr(linear_module, "_run", lambda *x: calls.append(x) or run(*x))
    assert distance(logits_of(other.to(device)), expected) < 0.015
    assert len(calls) == 2 * 4


def test_the_model_has_its_parameters_and_the_state_dict_the_joined_names():
    model, plain = unfused(), tiny_model(attention_bias=True, mlp_bias=True)
    separate, expected = copy.deepcopy(model.state_dict()), logits_of(model)
    fuse(model)
    assert [(name, x.shape, x.dtype) for name, x in model.named_parameters()] == [
        (name, x.shape, x.dtype) for name, x in plain.named_parameters()
    ]
    state = model.state_dict()
    own = {name.split(".", 3)[-1] for name in state if "layers.0.self_attn" in name}
    keys = ("weight", "weight_scale", "weight_scale_2", "bias")
    assert own == {f"self_attn.{name}.{key}" for name in ("qkv_proj", "o_proj") for key in keys}
    whole = model.get_submodule("model.layers.0.mlp.gate_up_proj")
    assert torch.equal(whole.packed.data, state["model.layers.0.mlp.gate_up_proj.weight"])
    model.load_state_dict(separate)
    assert distance(logits_of(model), expected) < 0.015


@pytest.mark.parametrize("part", ["self_attn.k_proj", "mlp.gate_proj"])
def test_a_part_that_is_replaced_or_changed_acts(part):
    models = [unfused(), unfused()]
    fuse(models[0])
    other = tiny_model().model.layers[1].get_submodule(part)
    for change in (
        lambda layer: layer.get_submodule(part).bias.data.add_(1),
        lambda layer: setattr(layer.get_submodule(part), "weight", other.weight),
        lambda layer: layer.set_submodule(part, copy.deepcopy(other)),
    ):
        before = logits_of(models[0])
        for model in models:
            change(model.model.layers[0])
        assert (
            distance(*map(logits_of, models)) < 0.015 < distance(logits_of(models[0]), before) * 9
        )


def test_a_part_on_its_own_sees_a_changed_input():
    model = unfused()
    x, attention = torch.randn(3, 64).bfloat16(), model.model.layers[0].self_attn
    expected = attention.k_proj(2 * x)
    fuse(model)
    logits_of(model)
    attention.q_proj(x)
    assert torch.equal(attention.k_proj(x.mul_(2)), expected)


@pytest.mark.parametrize("part", ["mlp.gate_proj", "mlp.up_proj", "self_attn.v_proj"])
def test_hooks_and_gradients_reach_the_parts(part):
    gradients = []
    for model, change in ((unfused(), None), (unfused(), fuse)):
        if change:
            change(model)
        factor = torch.full((), 2.0, requires_grad=True)
        layer = model.model.layers[0].get_submodule(part)
        layer.register_forward_hook(lambda module, x, y, factor=factor: y * factor)
        gradients += torch.autograd.grad(model(TOKENS, labels=TOKENS).loss, factor)
    assert gradients[0] != 0
    assert distance(*gradients) < 0.05


def test_only_the_plain_formula_is_fused():
    class Clamped(type(tiny_model().model.layers[0].mlp)):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(max=7))

    silu, gelu = unfused(), unfused(hidden_act="gelu")
    silu.model.layers[0].mlp.__class__ = Clamped
    fuse(torch.nn.ModuleList([silu, gelu]))
    fused = [isinstance(x.mlp, FusedMLP) for x in (*silu.model.layers, *gelu.model.layers)]
    assert fused == [False, True, False, False]


def test_weights_are_freed_without_the_garbage_collector():
    model = nv.load_model(FIXTURES / "llama-modelopt")
    gc.collect()
    logits_of(model)
    weight = weakref.ref(model.model.layers[0].self_attn.k_proj.weight.codes)
    del model
    assert weight() is None


WHOLE = ["llama-modelopt", "qwen3moe-modelopt", "llama-ct-mixed"]


@pytest.mark.parametrize("checkpoint", WHOLE)
def test_a_model_compiles_whole(checkpoint, device):
    model = nv.load_model(FIXTURES / checkpoint, device=device)
    expected = logits_of(model)
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    assert distance(logits_of(model), expected) < 0.01


@pytest.mark.parametrize("checkpoint", WHOLE)
def test_a_model_exports(checkpoint, device):
    model, tokens = nv.load_model(FIXTURES / checkpoint, device=device), TOKENS.to(device)
    options = {"use_cache": False, "return_dict": False}
    program = torch.export.export(model, (tokens,), options)
    assert "dequantize" not in str(program.graph)
    result = program.module()(tokens, **options)[0]
    assert distance(result.float().cpu(), logits_of(model)) < 0.01
