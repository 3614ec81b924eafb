"""What a save replaces, what it refuses to, and what it leaves behind."""

import shutil

import pytest
from model_support import command, contents, saved_model, split_in_two, tiny_model, word_tokenizer

import nvfp4_gemv as nv


def is_packed(folder):
    return isinstance(nv.load_weights(folder)["model.layers.0.mlp.up_proj.weight"], nv.NVFP4Tensor)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("source", "out"),
    [
        ("m/model.safetensors", "m"),
        ("m", "link"),
        ("link/model.safetensors", "m"),
        ("m", "new/../m"),
        ("links", "m"),
        ("links/model.safetensors", "m"),
    ],
)
def test_the_source_is_never_replaced_unasked(tmp_path, capsys, source, out, packed):
    folder = saved_model(tmp_path / "m")
    if packed:
        model = nv.quantize_model(tiny_model(), skip=["self_attn"])
        nv.save_model(model, folder, force=True)
    (tmp_path / "link").symlink_to(folder)
    (tmp_path / "links").mkdir()
    for file in folder.iterdir():
        (tmp_path / "links" / file.name).symlink_to(file)
    before = contents(tmp_path)
    assert command("quantize", tmp_path / source, tmp_path / out) == 2
    assert "m is the model's own folder" in capsys.readouterr().err
    assert contents(tmp_path) == before


def as_pickle(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")


def beside_packed_weights(folder):
    split_in_two(folder)
    (folder / "model.safetensors.index.json").unlink()
    nv.save_model(nv.quantize_model(tiny_model()), folder / "packed")
    shutil.copytree(folder / "packed", folder, dirs_exist_ok=True)


OTHER_MODELS = {
    "one file": (lambda folder: None, "model.safetensors"),
    "shards": (split_in_two, "model-00001-of-00002.safetensors"),
    "a pickle": (as_pickle, "config.json"),
    "no config": (lambda folder: (folder / "config.json").unlink(), "model.safetensors"),
    "damaged": (lambda x: (x / "model.safetensors").write_text("half"), "model.safetensors"),
    "two models": (beside_packed_weights, "model-00001-of-00002.safetensors"),
}


@pytest.mark.parametrize(("change", "name"), OTHER_MODELS.values(), ids=OTHER_MODELS)
def test_another_model_is_replaced_only_by_force(tmp_path, capsys, change, name):
    out = saved_model(tmp_path / "parent")
    change(out)
    source = saved_model(out / "source")
    before, source_before = contents(out), contents(source)
    assert command("quantize", source, out) == 2
    assert f"would destroy {out / name}" in capsys.readouterr().err
    with pytest.raises(FileExistsError, match=f"{name}.*force=True"):
        nv.save_model(nv.quantize_model(tiny_model()), out)
    assert contents(out) == before
    assert command("quantize", source, out, "--force") == 0
    assert is_packed(out)
    assert contents(source) == source_before


def test_a_tokenizer_alone_is_not_replaced_unasked(tmp_path, capsys):
    word_tokenizer().save_pretrained(tmp_path / "out")
    assert command("quantize", saved_model(tmp_path / "source"), tmp_path / "out") == 2
    assert "tokenizer.json, which is not part of" in capsys.readouterr().err


def test_force_replaces_links_and_not_their_targets(tmp_path):
    source, out = saved_model(tmp_path / "source"), tmp_path / "out"
    out.mkdir()
    for file in source.iterdir():
        (out / file.name).symlink_to(file)
    before = contents(source)
    assert command("quantize", source, out) == 2
    assert command("quantize", source, out, "--force") == 0
    assert is_packed(out)
    assert contents(source) == before


def test_an_earlier_output_is_replaced(tmp_path):
    source, out = saved_model(tmp_path / "source"), tmp_path / "out"
    assert command("quantize", source, out) == 0
    assert command("quantize", source, out, "--head") == 0
    assert isinstance(nv.load_weights(out)["lm_head.weight"], nv.NVFP4Tensor)
