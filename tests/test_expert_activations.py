"""transformers' experts run on `moe` exactly where it has their activation."""

import importlib
from types import SimpleNamespace

import pytest
import torch
from model_support import distance, logits_of, saved_and_opened, tiny_model

import nvfp4_gemv as nv
from nvfp4_gemv.integrations.transformers.expert_activation import moe_activation
from nvfp4_gemv.integrations.transformers.experts import PackedExperts
from nvfp4_gemv.testing.reference import random_values

F = torch.nn.functional
SIZES = {"hidden_size": 64, "intermediate_size": 32, "moe_intermediate_size": 32}
# The module, the classes of the experts and their configuration, its settings, and the activation.
ARCHITECTURES = {
    "deepseek_v4": ("DeepseekV4Experts", "DeepseekV4Config", {}, nv.SwiGLU(10, 10)),
    "glm5_next": ("Glm5NextTextExperts", "Glm5NextTextConfig", {}, nv.SwiGLU(10, 10)),
    "minimax_m3_vl": (
        *("MiniMaxM3VLExperts", "MiniMaxM3VLTextConfig", {}),
        nv.SwiGLU(7, 7, alpha=1.702, offset=1),
    ),
    "step3p7": (
        *("Step3p7Experts", "Step3p7TextConfig", {"swiglu_limits": [1.5]}),
        nv.SwiGLU(1.5, 1.5, mode="after"),
    ),
    "inkling2": ("Inkling2Experts", "Inkling2TextConfig", {}, nv.SwiGLU(4, 25, mode="tanh")),
    "gpt_oss": ("GptOssExperts", "GptOssConfig", {}, nv.SwiGLU(7, 7, alpha=1.702, offset=1)),
}


def experts_of(kind):
    """Four, in float32, with sums of about 8, so that every limit bites."""
    name, config_name, settings, _ = ARCHITECTURES[kind]
    module = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
    config = getattr(module, config_name)()
    config.update(SIZES | settings | {"num_local_experts": 4, "n_routed_experts": 4})
    config._experts_implementation = "eager"
    experts = getattr(module, name)(config, *[0] * (kind == "step3p7")).requires_grad_(False)
    for seed, parameter in enumerate(experts.parameters()):
        parameter.copy_(random_values(parameter.shape, torch.float32, "cpu", seed))
    return experts


def assert_alike(ours, theirs, device):
    x = random_values((20, 64), torch.bfloat16, "cpu", 9)
    weights, ids = random_values((20, 4), torch.float32, "cpu").softmax(-1).topk(2)
    result = ours(*(tensor.to(device) for tensor in (x, ids, weights))).float().cpu()
    assert distance(result, theirs(x.float(), ids, weights)) < 0.005


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_packed_experts_match_transformers(kind, device):
    theirs, ours = experts_of(kind), experts_of(kind)
    nv.quantize_model(torch.nn.Sequential(ours.to(device)))
    for name, parameter in theirs.named_parameters():
        parameter.copy_(ours.get_parameter(name).float())
    assert ours.moe_activation == ARCHITECTURES[kind][-1]
    assert_alike(ours, theirs, device)


def found(function):
    def apply_gate(rows):
        return function(*rows.chunk(2, -1))

    experts = SimpleNamespace(buffers=list, is_concatenated=True, _apply_gate=apply_gate)
    return moe_activation(experts, True, 48)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda g, v: F.silu(g.float()) * v.float(), "silu"),
        (lambda g, v: F.silu(g.clamp(max=0.0312345)) * v, nv.SwiGLU(0.0312345)),
        (lambda g, v: F.silu(g) * (v.clamp(-3e4, 3e4) - 0.5), nv.SwiGLU(None, 3e4, offset=-0.5)),
        (lambda g, v: g * (1.702 * g).sigmoid() * v, nv.SwiGLU(alpha=1.702)),
        (lambda g, v: g.tanh() * g.sigmoid() * v, nv.SwiGLU(1, mode="tanh")),
    ],
)
def test_any_swiglu_is_found(function, expected):
    assert found(function) == expected


@pytest.mark.parametrize(
    "function",
    [
        lambda g, v: F.gelu(g) * v,
        lambda g, v: F.silu(v) * g,
        lambda g, v: F.silu(g.clamp(-7, 7)) * v,
        lambda g, v: F.silu(g) * v.clamp(max=7),
        lambda g, v: F.silu(g) * (v + 1).clamp(-7, 7),
        lambda g, v: F.silu(4 * (g / 4).tanh()) * v,
        lambda g, v: (F.silu(g) * v).clamp(-6e4, 6e4),
        lambda g, v: 1.001 * F.silu(g) * v,
        lambda g, v: F.silu(g) * v.flip(-1),
        lambda g, v: F.silu(g) * v @ torch.eye(48, dtype=torch.bfloat16),
    ],
)
def test_a_near_miss_is_not_taken_for_one(function):
    assert found(function) is None


MIXTURE = {"moe_intermediate_size": 32, "num_experts_per_tok": 4, "swiglu_limit": 0.05}
MODELS = {
    "minimax_m3_vl_text": MIXTURE | {"num_local_experts": 4, "head_dim": 16},
    "deepseek_v4": MIXTURE | {"n_routed_experts": 4},
}


def activations_in(model):
    return {x.moe_activation for x in model.modules() if isinstance(x, PackedExperts)}


@pytest.mark.parametrize("kind", MODELS)
def test_a_model_matches_one_whose_experts_run_their_own_activation(kind, monkeypatch):
    """Older pickles are of that kind."""
    model = saved_and_opened(nv.quantize_model(tiny_model(kind, **MODELS[kind])))
    monkeypatch.setattr(f"{PackedExperts.__module__}.moe_activation", lambda *unused: None)
    own = saved_and_opened(nv.quantize_model(tiny_model(kind, **MODELS[kind])))
    assert [x.value_limit for x in activations_in(model)] == [0.05]
    assert activations_in(own) == {None}
    assert distance(logits_of(model), logits_of(own)) < 0.01


def test_a_loaded_model_has_its_activation(tmp_path):
    kind = "minimax_m3_vl_text"
    model = nv.quantize_model(tiny_model(kind, **MODELS[kind]))
    nv.save_model(model, tmp_path)
    loaded = nv.load_model(tmp_path, device="cpu")
    assert activations_in(loaded) == {nv.SwiGLU(0.05, 0.05, alpha=1.702, offset=1)}
    assert torch.equal(logits_of(loaded), logits_of(model))
