import gc
import weakref

import pytest
import torch
from model_support import FIXTURES, TOKENS, distance, logits_of, tiny_model

import nvfp4_gemv as nv
from nvfp4_gemv.integrations.transformers.fusion import GatedMLP, fuse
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
    fused = [isinstance(x.mlp, GatedMLP) for x in (*silu.model.layers, *gelu.model.layers)]
    assert fused == [False, True, False, False]


def test_weights_are_freed_without_the_garbage_collector():
    model = nv.load_model(FIXTURES / "llama-modelopt")
    gc.collect()
    logits_of(model)
    weight = weakref.ref(model.model.layers[0].self_attn.qkv_proj.weight)
    del model
    assert weight() is None


@pytest.mark.parametrize("checkpoint", ["llama-modelopt", "qwen3moe-modelopt"])
def test_a_model_compiles_whole(checkpoint):
    model = nv.load_model(FIXTURES / checkpoint, device="cpu")
    expected = logits_of(model)
    torch.compiler.reset()
    model.compile(fullgraph=True, backend="aot_eager")
    assert distance(logits_of(model), expected) < 0.01
