"""Packed weights that accelerate keeps on the CPU or a disk."""

import pytest
import torch
import transformers
from model_support import FIXTURES, distance, logits_of, tiny_model

import nvfp4_gemv as nv

accelerate = pytest.importorskip("accelerate")
from_pretrained = transformers.AutoModelForCausalLM.from_pretrained
CHECKPOINTS = ["llama-ct-mixed", "qwen3moe-modelopt"]


@pytest.fixture(autouse=True)
def registered(restored_transformers):
    nv.register_transformers()


def logits_on(device, model):
    """An offloaded model may say that it is on the meta device."""
    with torch.inference_mode():
        return model(torch.arange(3, 27, device=device).view(2, 12)).logits.float().cpu()


def models():
    yield from (nv.load_model(FIXTURES / name, device="cpu") for name in CHECKPOINTS)
    if not torch.cuda.is_available():  # where the last bits of a sum can tip a code
        yield nv.load_model(FIXTURES / "llama-modelopt", device="cpu", activations="nvfp4")
    yield nv.quantize_model(tiny_model(attention_bias=True, mlp_bias=True), skip=())


@pytest.mark.parametrize("to_disk", [False, True])
def test_accelerates_own_calls(tmp_path, device, to_disk):
    for index, model in enumerate(models()):
        for name, module in model.named_modules():
            if name.endswith("up_proj"):  # so that SiLU is apart, as it is when offloaded
                module.register_forward_hook(lambda *unused: None)
        expected, size = logits_of(model.to(device)), sum(x.nbytes for x in model.parameters())
        if to_disk:
            accelerate.disk_offload(model.cpu(), tmp_path / str(index), torch.device(device))
            assert sum(x.stat().st_size for x in (tmp_path / str(index)).glob("*.dat")) < 1.1 * size
        else:
            accelerate.cpu_offload(model.cpu(), torch.device(device))
        assert distance(logits_on(device, model), expected) < 0.02
        assert all(x.is_meta for x in model.parameters())
        with pytest.raises(ValueError, match="has offloaded layers"):
            nv.dequantize_model(model)
        accelerate.hooks.remove_hook_from_submodules(model)
        assert torch.equal(logits_of(model.to(device)), expected)


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
@pytest.mark.parametrize("place", ["cpu", "disk"])
@pytest.mark.parametrize("part", ["", ".self_attn.k_proj"])
def test_a_device_map(tmp_path, device, checkpoint, place, part):
    folder, name = FIXTURES / checkpoint, f"model.layers.1{part}"
    whole = nv.load_model(folder, device=device)
    leaves = [x for x, module in whole.named_modules() if module._parameters or module._buffers]
    places = {x: 0 if device == "cuda" else "cpu" for x in leaves if not x.startswith(name)}
    model = from_pretrained(
        folder, device_map=places | {name: place}, offload_folder=tmp_path / "o"
    )
    assert distance(logits_of(model), logits_of(whole)) < 0.02
    assert all(x.is_meta == (place != device) for x in model.get_submodule(name).parameters())
    nv.save_model(model, tmp_path / "saved")
    assert torch.equal(
        logits_of(nv.load_model(tmp_path / "saved", device=device)), logits_of(whole)
    )


@pytest.mark.parametrize("checkpoint", ["llama-modelopt", "qwen3moe-ct-nvfp4a16"])
def test_auto_plans_with_the_packed_size(tmp_path, checkpoint):
    folder = FIXTURES / checkpoint
    size = (folder / "model.safetensors").stat().st_size  # under half of that in 16 bits
    expected = logits_of(nv.load_model(folder, device="cpu"))
    for share, is_offloaded in ((1.5, False), (0.7, True)):
        options = {"max_memory": {"cpu": int(share * size)}, "offload_folder": tmp_path}
        model = from_pretrained(folder, device_map="auto", **options)
        assert any(x.is_meta for x in model.parameters()) == is_offloaded
        assert distance(logits_on("cpu", model), expected) < 0.02


def test_a_tied_model_wholly_on_the_disk(tmp_path):
    model = nv.quantize_model(tiny_model(tie_word_embeddings=True))
    model.save_pretrained(tmp_path)
    loaded = from_pretrained(tmp_path, device_map={"": "disk"}, offload_folder=tmp_path / "o")
    assert distance(logits_on("cpu", loaded), logits_of(model)) < 0.02


def test_bad_device_maps():
    for device_map, message in [
        ({"model": "cpu", "lm_head": "disk"}, "pass an offload_folder"),
        ({"model": "cpu"}, r"no device for lm_head\.weight"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_pretrained(FIXTURES / "llama-modelopt", device_map=device_map)
