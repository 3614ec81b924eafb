"""Models whose own code reads a layer's `weight`."""

import copy

import pytest
import torch
from model_support import distance, logits_of, tiny_model

import nvfp4_gemv as nv


def with_decoded_weights(dense, packed):
    for name, layer in packed.named_modules():
        if isinstance(layer, nv.NVFP4Linear) and not name.endswith(("qkv_proj", "gate_up_proj")):
            weight = dense.get_submodule(name).weight
            weight.data = layer.packed.dequantize(weight.dtype)
    return dense


@pytest.mark.parametrize(
    ("kind", "settings", "layer"),
    [
        (
            "jamba",
            {
                "mamba_dt_rank": 16,
                "num_experts": 1,
                "attn_layer_offset": 1,
                "attn_layer_period": 2,
                "use_mamba_kernels": False,
            },
            "model.layers.0.mamba.dt_proj",
        ),
        ("mamba", {"time_step_rank": 16, "tie_word_embeddings": False}, "lm_head"),
    ],
)
def test_a_transformers_model(tmp_path, device, kind, settings, layer):
    dense = tiny_model(kind, **settings).to(device)
    model = nv.quantize_model(copy.deepcopy(dense), skip=())
    assert isinstance(model.get_submodule(layer), nv.NVFP4Linear)
    assert distance(logits_of(model), logits_of(with_decoded_weights(dense, model))) < 0.03
    nv.save_model(model, tmp_path)
    assert torch.equal(logits_of(nv.load_model(tmp_path, device=device)), logits_of(model))


def by_hand(layer):
    for name in ("linear1", "linear2", "self_attn.out_proj"):
        layer.set_submodule(name, nv.NVFP4Linear.from_linear(layer.get_submodule(name)))
    return layer


@pytest.mark.parametrize("convert", [nv.quantize_model, by_hand])
@pytest.mark.parametrize("grad", [False, True])
def test_torchs_encoder_layer(device, convert, grad):
    dense = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True, device=device).eval()
    layer = convert(copy.deepcopy(dense)).half()
    x = torch.randn(2, 5, 64, device=device)
    with torch.set_grad_enabled(grad):
        result = layer(x.half()).detach().float()
    assert distance(result, with_decoded_weights(dense, layer)(x).detach()) < 0.01


def project(layer, x):
    return x @ layer.weight.T


class Direct(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = torch.nn.ModuleDict({"first": torch.nn.Linear(32, 32, bias=False)})

    def forward(self, x):
        return torch.nn.functional.linear(x, self.inner.first.weight)


class ByHelper(Direct):
    @torch.no_grad()
    def forward(self, x):
        return self.step(x)

    def step(self, x):
        return sum(project(layer, x) for layer in self.inner.values())


class ByDtype(Direct):
    def forward(self, x):
        return self.inner.first(x.to(self.inner["first"].weight.dtype))


@pytest.mark.parametrize("kind", [Direct, ByHelper, ByDtype])
def test_each_way_to_read_it(kind):
    dense, x = kind().bfloat16(), torch.randn(3, 32).bfloat16()
    model = nv.quantize_model(copy.deepcopy(dense))
    expected = with_decoded_weights(dense, model)(x).detach().float()
    other = nv.quantize_model(kind().bfloat16())
    other.load_state_dict(model.state_dict())
    for run in (model, other, torch.compile(model, fullgraph=True, backend="aot_eager")):
        assert distance(run(x).float(), expected) < 0.01
    assert model.state_dict()["inner.first.weight"].dtype == torch.uint8


def test_other_layers_still_show_their_bytes():
    layers = [x for x in nv.quantize_model(tiny_model()).modules() if isinstance(x, nv.NVFP4Linear)]
    own = Direct()
    own.first = nv.NVFP4Linear.from_linear(own.inner.first)
    assert {layer.weight.dtype for layer in (*layers, own.first)} == {torch.uint8}


@pytest.mark.filterwarnings("ignore:vLLM fuses")
def test_a_weight_that_the_model_changes_is_not_packed(tmp_path):
    dense = tiny_model("rwkv", num_hidden_layers=3, rescale_every=1, attention_hidden_size=64)
    model, name = nv.quantize_model(copy.deepcopy(dense)), "rwkv.blocks.2.attention.output"
    assert type(model.get_submodule(name)) is torch.nn.Linear
    stored = copy.deepcopy(model)
    stored.set_submodule(name, nv.NVFP4Linear.from_linear(model.get_submodule(name)))
    nv.save_model(stored, tmp_path)
    assert distance(logits_of(model), logits_of(with_decoded_weights(dense, model))) < 0.03
    assert type(nv.load_model(tmp_path).get_submodule(name)) is torch.nn.Linear
