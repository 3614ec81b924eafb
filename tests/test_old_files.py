"""Files of format version 1 open, and give the values that their writer recorded."""

import pickle
import pickletools

import pytest
import torch
from model_support import FIXTURES, distance, logits_of
from safetensors.torch import load_file
from torch.utils import _pytree

import nvfp4_gemv as nv

FOLDER = FIXTURES / "format-1"
EXPECTED = load_file(FOLDER / "expected.safetensors")


@pytest.mark.parametrize("name", ["dense", "mixture"])
def test_a_checkpoint(name):
    weights = nv.load_weights(FOLDER / name)
    values = {k: v.dequantize() if isinstance(v, nv.NVFP4Tensor) else v for k, v in weights.items()}
    recorded = {k.partition("/")[2]: v for k, v in EXPECTED.items() if k.startswith(f"{name}/")}
    torch.testing.assert_close(values, recorded, rtol=0, atol=0)
    logits = logits_of(nv.load_model(FOLDER / name, device="cpu"), EXPECTED["input_ids"])
    assert distance(logits, EXPECTED[f"{name}.logits"]) < 0.03


def test_a_state_dict():
    layer = nv.NVFP4Linear.from_linear(torch.nn.Linear(16, 5))
    layer.load_state_dict(torch.load(FOLDER / "linear.pt", weights_only=True))
    assert torch.equal(layer.packed.dequantize(), EXPECTED["linear.weight"])
    torch.testing.assert_close(layer(EXPECTED["x"]), EXPECTED["linear.output"])


def test_a_tensor():
    with torch.serialization.safe_globals([nv.NVFP4Tensor]):
        saved = torch.load(FOLDER / "tensor.pt", weights_only=True)
    pickled = pickle.loads((FOLDER / "tensor.pickle").read_bytes())
    spec = _pytree.treespec_loads((FOLDER / "tree_spec.json").read_text())
    assert spec == _pytree.tree_structure(saved)
    for tensor in (saved, pickled, _pytree.tree_unflatten(_pytree.tree_leaves(saved), spec)):
        assert tensor.scale_layout == "linear"
        assert torch.equal(tensor.dequantize(), EXPECTED["tensor"])
        assert torch.equal(tensor.to_layout("blocked").dequantize(), EXPECTED["tensor"])


def test_new_pickles_use_the_same_name():
    written = pickle.dumps(nv.quantize(torch.ones(16)), protocol=2)
    assert "nvfp4_gemv.tensor NVFP4Tensor" in [arg for _, arg, _ in pickletools.genops(written)]


def test_the_parts_of_a_pickled_model():
    parts, x = torch.load(FOLDER / "model_parts.pt", weights_only=False), EXPECTED["x"]
    for name in ("mlp", "k_proj"):
        torch.testing.assert_close(parts[name](x), EXPECTED[name])
    routing = torch.tensor([[0], [1], [0]]), torch.ones(3, 1)
    torch.testing.assert_close(parts["experts"](x, *routing), EXPECTED["experts"])
    with pytest.raises(ValueError, match=r"use nvfp4_gemv\.save_model"):
        parts["save_pretrained"]()
