import copy

import pytest
import torch
from safetensors.torch import load, save
from support import assert_accurate

import nvfp4_gemv as nv
from nvfp4_gemv.testing.reference import exact_linear, random_values, random_weight


def layer(seed=0, per_row=False):
    weight = random_weight((24, 64), "cpu", seed, per_row=per_row)
    return nv.NVFP4Linear(weight, random_values((24,), torch.float32, "cpu", seed))


def packed_state(module):
    state = module.state_dict()
    state.pop("bias")
    return {
        k: (t.dtype, t.shape, t.cpu().flatten().view(torch.uint8).tolist())
        for k, t in state.items()
    }


def test_stands_in_for_nn_linear(device):
    dense = torch.nn.Linear(64, 24, device=device, dtype=torch.bfloat16)
    module = nv.NVFP4Linear.from_linear(dense)
    x = random_values((2, 5, 64), torch.bfloat16, device)
    assert (module.in_features, module.out_features, module.static_weight) == (64, 24, False)
    assert_accurate(module(x), exact_linear(x, nv.quantize(dense.weight), dense.bias))
    assert (module(x) - dense(x)).norm() < 0.15 * dense(x).norm()
    assert not module(x).requires_grad


def test_state_dict_has_modelopts_keys_and_dtypes():
    assert {name: tensor.dtype for name, tensor in layer().state_dict().items()} == {
        "weight": torch.uint8,
        "weight_scale": torch.float8_e4m3fn,
        "weight_scale_2": torch.float32,
        "bias": torch.float32,
    }


@pytest.mark.parametrize(
    ("convert", "bias_dtype"),
    [
        (lambda m: m.half(), torch.float16),
        (lambda m: m.bfloat16(), torch.bfloat16),
        (lambda m: m.to(torch.float16).float(), torch.float32),
        (lambda m: m.type(torch.float16), torch.float16),
        (copy.deepcopy, torch.float32),
    ],
)
def test_casts_and_moves_leave_the_weight_intact(device, convert, bias_dtype):
    module = convert(torch.nn.Sequential(layer()).to(device))[0]
    assert packed_state(module) == packed_state(layer())
    assert module.bias.dtype == bias_dtype
    assert {tensor.device.type for tensor in module.state_dict().values()} == {device}


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("per_row", [False, True])
def test_state_survives_a_file(per_row, assign):
    source, target = layer(1, per_row), layer(2, not per_row)
    target.load_state_dict(load(save(source.state_dict())), assign=assign)
    assert packed_state(target) == packed_state(source)


def test_loading_takes_bits_and_refuses_values():
    source, target = layer(1), layer(2)
    state = source.state_dict()
    target.load_state_dict(state | {"weight_scale": state["weight_scale"].view(torch.uint8)})
    assert packed_state(target) == packed_state(source)
    for name, bad, message in [
        ("weight", torch.zeros(24, 32), "weight is torch.float32"),
        ("weight_scale", state["weight_scale"].half(), "weight_scale is torch.float16"),
        ("weight_scale_2", torch.ones(24), r"weight_scale_2: .*\[24, 1\]"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            target.load_state_dict(layer(3).state_dict() | {name: bad})
        assert packed_state(target) == packed_state(source)


def options_of_calls(monkeypatch):
    seen = []
    monkeypatch.setattr("nvfp4_gemv.nn.linear", lambda x, *_, **options: seen.append(options) or x)
    return seen


def test_passes_on_static_weight(monkeypatch):
    module, seen = layer(), options_of_calls(monkeypatch)
    module(torch.zeros(64))
    module.static_weight = True
    module(torch.zeros(64))
    assert [options["static_weight"] for options in seen] == [False, True]


def quantizing(activations="nvfp4", input_scale=0.002, seed=0):
    plain = layer(seed)
    return nv.NVFP4Linear(
        plain.packed, plain.bias, activations=activations, input_scale=input_scale
    )


@pytest.mark.parametrize("input_scale", [None, 0.002])
def test_activations_are_quantised_above_16_tokens(device, input_scale):
    module, weight = quantizing(input_scale=input_scale).to(device), layer().packed.to(device)
    x = random_values((17, 1, 64), torch.bfloat16, device)
    rounded = torch.stack([nv.quantize(row, input_scale).dequantize(torch.float64) for row in x])
    assert_accurate(module(x), exact_linear(rounded, weight, module.bias))
    assert_accurate(module(x[:16]), exact_linear(x[:16], weight, module.bias))


def test_fp8_is_passed_on_without_the_input_scale(monkeypatch):
    module, seen = quantizing("fp8"), options_of_calls(monkeypatch)
    module(torch.zeros(17, 64))
    module(torch.zeros(16, 64))
    assert (seen[0]["activations"], seen[0]["input_scale"]) == ("fp8", None)
    assert "activations" not in seen[1]


def test_the_gradient_passes_straight_through_the_rounding():
    x = random_values((40, 64), torch.bfloat16, "cpu").requires_grad_()
    results = [module(x) for module in (quantizing(), layer())]
    assert torch.equal(results[0], quantizing()(x.detach()))
    assert not torch.equal(*results)
    assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in results))


def test_parameters_may_be_swapped_in():
    module, other = quantizing(), quantizing(seed=1)
    x, parameters = random_values((40, 64), torch.bfloat16, "cpu"), dict(other.named_parameters())
    assert torch.equal(torch.func.functional_call(module, parameters, (x,)), other(x))
    module.load_state_dict(parameters)
    assert packed_state(module) == packed_state(other)


def test_scales_are_held_once_and_stored_linear(device):
    module = quantizing().to(device).half()
    assert module.packed.scale_layout == "blocked"
    assert module.weight.nbytes == 24 * 32 + 128 * 4 + 4 + 4
    assert module.input_scale == torch.tensor(0.002)
    assert packed_state(module) == packed_state(quantizing(None))
    module.activations = None
    assert torch.equal(module.packed.dequantize().cpu(), layer().packed.dequantize())
    assert module.packed.scales.shape == (24, 4)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(("old", "new"), [(None, 0.5), (0.25, 0.5), (0.25, None)])
def test_the_state_decides_the_input_scale(assign, old, new):
    source, target = quantizing(None, new, seed=1), quantizing("nvfp4", old, seed=2)
    target.load_state_dict(load(save(source.state_dict())), assign=assign)
    assert packed_state(target) == packed_state(source)
    assert target.packed.scale_layout == "blocked"


def test_a_wrong_state_leaves_a_quantising_layer_alone():
    module = quantizing()
    for name, bad, message in [
        ("weight_scale", quantizing(seed=1).packed.scales, r"weight_scale has shape \[512\]"),
        ("input_scale", torch.ones(2), r"input_scale has shape \[2\]"),
        ("input_scale", torch.ones(()).half(), "input_scale is torch.float16"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            module.load_state_dict(layer(3, per_row=True).state_dict() | {name: bad})
        assert packed_state(module) == packed_state(quantizing())


def test_an_adapter_trains_through_it(device):
    torch.manual_seed(0)
    module = layer().to(device)
    adapter = torch.zeros(64, 64, device=device, requires_grad=True)
    x = torch.randn(32, 64, device=device)
    goal = module((x + x @ torch.randn_like(adapter) / 8).bfloat16())
    optimizer = torch.optim.Adam([adapter], lr=0.01)
    losses = []
    for _ in range(40):
        optimizer.zero_grad()
        loss = (module((x + x @ adapter).bfloat16()) - goal).float().square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 10


def test_bad_arguments():
    with pytest.raises(TypeError, match="weight must be an NVFP4Tensor"):
        nv.NVFP4Linear(torch.zeros(4, 16))
    with pytest.raises(ValueError, match=r"bias has shape \[3\]"):
        nv.NVFP4Linear(random_weight((4, 16), "cpu"), torch.zeros(3))
    with pytest.raises(TypeError, match="module must be"):
        nv.NVFP4Linear.from_linear(torch.nn.ReLU())
    with pytest.raises(ValueError, match="activations is 'int8'"):
        nv.NVFP4Linear.from_linear(torch.nn.Linear(16, 4), activations="int8")
    with pytest.raises(ValueError, match="input_scale is 0"):
        nv.NVFP4Linear.from_linear(torch.nn.Linear(16, 4), input_scale=0)
    with pytest.raises(ValueError, match="K = 232"):
        nv.NVFP4Linear.from_linear(torch.nn.Linear(232, 4))


def test_another_librarys_tensor_is_named_with_its_module():
    foreign = type("NVFP4Tensor", (), {"__module__": "torchao.formats"})()
    for call in (nv.NVFP4Linear, lambda weight: nv.linear(torch.zeros(1, 16).half(), weight)):
        with pytest.raises(TypeError, match=r"got torchao\.formats\.NVFP4Tensor, .*from_torchao"):
            call(foreign)
