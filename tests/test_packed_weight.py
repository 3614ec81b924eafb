"""A packed weight is an ordinary frozen parameter to whatever reads it."""

import copy
import io
import operator
import pickle

import pytest
import torch
import torch.nn.functional as F
from model_support import FIXTURES, distance, logits_of, tiny_model

import nvfp4_gemv as nv


def with_decoded_weights(dense, packed):
    for name, layer in packed.named_modules():
        if isinstance(layer, nv.NVFP4Linear):
            weight = dense.get_submodule(name).weight
            weight.data = layer.packed.dequantize(weight.dtype)
    return dense


def weights(device="cpu"):
    """Of each kind: plain, part of a fused layer, blocked, in FP8, and stacks of experts."""
    dense, mixed, mixture = (
        nv.load_model(FIXTURES / name, device=device, activations=activations).model.layers[0]
        for name, activations in [
            ("llama-modelopt", "nvfp4"),
            ("llama-ct-mixed", None),
            ("qwen3moe-modelopt", None),
        ]
    )
    layers = (
        mixed.mlp.down_proj,
        mixed.mlp.up_proj,
        dense.self_attn.k_proj,
        mixed.self_attn.k_proj,
    )
    return [*(layer.weight for layer in layers), *mixture.mlp.experts.parameters()]


def test_its_values_are_the_checkpoints():
    stored = nv.load_weights(FIXTURES / "qwen3moe-modelopt")
    for name, weight in nv.load_model(
        FIXTURES / "qwen3moe-modelopt", device="cpu"
    ).named_parameters():
        assert isinstance(weight, torch.nn.Parameter) and not weight.requires_grad
        if name.endswith("gate_up_proj"):
            parts = (name.replace("gate_up_proj", f"2.{x}_proj.weight") for x in ("gate", "up"))
            values = torch.cat([stored[x].dequantize(weight.dtype) for x in parts])
            assert torch.equal(weight[2], values)
        elif name.endswith("_proj.weight"):
            assert torch.equal(weight.float(), stored[name].dequantize())


READS = [
    lambda w: w + 1,
    lambda w: w.mT.contiguous() * 2,
    lambda w: w[1],
    lambda w: w[-1],
    lambda w: w[1:5:2],
    lambda w: w[..., 3:9][2],
    lambda w: w[torch.tensor([2, 0])],
    lambda w: w.flatten()[7:20].sum(),
    lambda w: torch.cat([w, w.data]),
    lambda w: w.chunk(2, -1)[1],
    lambda w: w.clone().mul_(2),
    lambda w: w.to(torch.int32),
    lambda w: torch.zeros_like(w).copy_(w),
    lambda w: torch.tensor(w[0].tolist()),
    lambda w: torch.ones(3, w.shape[-2], dtype=w.dtype, device=w.device) @ w,
]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_whatever_computes_with_it_gets_its_values(device, mode):
    for weight in weights(device):
        for index, read in enumerate(READS):
            with mode():
                assert torch.equal(read(weight), read(weight.dequantize())), index


WRITES = [
    lambda w: w.mul_(2),
    lambda w: operator.iadd(w.data, 1),
    lambda w: w.copy_(torch.zeros(w.shape)),
    lambda w: operator.setitem(w.data, 0, 0),
    lambda w: w[0].zero_(),
    lambda w: w.view(-1)[:5].fill_(1),
    lambda w: setattr(w, "data", torch.zeros(w.shape)),
    lambda w: torch.add(w, 1, out=w),
    lambda w: torch._foreach_mul_([w], 2),
    torch.nn.init.normal_,
]


def test_changing_it_is_an_error():
    for weight in weights():
        before = weight.clone()
        for write in WRITES:
            with pytest.raises(ValueError, match=r"cannot be changed in place.*dequantize_model"):
                write(weight)
        for unfreeze in (weight.requires_grad_, lambda w=weight: setattr(w, "requires_grad", True)):
            with pytest.raises(ValueError, match="cannot be trained"):
                unfreeze()
        assert torch.equal(weight, before) and not weight.requires_grad


def test_casts_moves_and_copies_stay_packed(device):
    for weight in weights():
        torch.save(weight, file := io.BytesIO())
        cast = copy.deepcopy(weight)
        cast.data = cast.data.to(device, torch.float32)
        for other in (cast, weight.to(device), torch.load(io.BytesIO(file.getvalue()))):
            assert other.nbytes == weight.nbytes < 1.2 * weight.numel()
            assert torch.equal(other.float().cpu(), weight.dequantize(torch.float32))
        assert (cast.dtype, cast.codes.device.type) == (torch.float32, device)


def test_f_linear_takes_the_kernels(device, monkeypatch):
    for weight in weights(device)[:4]:
        x = torch.randn(3, weight.shape[1], device=device).bfloat16().requires_grad_()
        bias, values = torch.randn(len(weight), device=device).bfloat16(), weight.float().clone()
        assert torch.equal(F.linear(x.float(), weight.float()), F.linear(x.float(), values))
        with monkeypatch.context() as patch:
            patch.setattr(type(weight), "dequantize", pytest.fail)
            y = F.linear(x, weight=weight, bias=bias)
        assert distance(y.detach().float(), x.detach().float() @ values.T + bias) < 0.01
        assert (
            distance(torch.autograd.grad(y.sum(), x)[0].float(), values.sum(0).expand(3, -1)) < 0.01
        )


def test_a_layer_takes_float32(device):
    layer = nv.NVFP4Linear.from_linear(torch.nn.Linear(32, 8, device=device))
    x = torch.randn(3, 32, device=device)
    assert isinstance(layer, torch.nn.Linear) and layer.weight.dtype == layer(x).dtype == x.dtype
    assert torch.equal(layer(x), layer(x.bfloat16()).float())


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_a_model_counts_its_parameters_and_turns_plain_again(kind, tmp_path):
    plain, model = tiny_model(kind), nv.quantize_model(tiny_model(kind), skip=())
    assert model.num_parameters() == plain.num_parameters()
    expected, values = logits_of(model), {name: x.clone() for name, x in model.named_parameters()}
    assert nv.dequantize_model(model) is model
    assert list(map(type, model.modules())) == list(map(type, plain.modules()))
    torch.testing.assert_close(model.state_dict(), values, rtol=0, atol=0)
    assert distance(logits_of(model), expected) < 0.03
    assert b"nvfp4_gemv" not in pickle.dumps(model)
    model.requires_grad_().save_pretrained(tmp_path)
    assert torch.equal(logits_of(type(model).from_pretrained(tmp_path)), logits_of(model))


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
