"""What a save replaces, what it refuses to, and what it leaves behind."""

import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest
from model_support import command, contents, saved_model, split_in_two, tiny_model, word_tokenizer

import nvfp4_gemv as nv
from nvfp4_gemv.checkpoint.staging import staged_checkpoint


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


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_nothing_of_the_old_model_stays(tmp_path, monkeypatch, has_tokenizer):
    old, new, out = saved_model(tmp_path / "old"), saved_model(tmp_path / "new"), tmp_path / "out"
    for file in [new / "chat_template.jinja", *([] if has_tokenizer else new.glob("tokenizer*"))]:
        file.unlink()
    with monkeypatch.context() as patch:
        patch.setattr("nvfp4_gemv.checkpoint.writing.SHARD_BYTES", 30_000)
        assert command("quantize", old, out) == 0
    (out / "additional_chat_templates").mkdir()
    for name in (
        "additional_chat_templates/tools.jinja",
        "added_tokens.json",
        "preprocessor_config.json",
        "notes.txt",
    ):
        (out / name).write_text("{}")
    assert command("quantize", new, out) == command("quantize", new, tmp_path / "fresh") == 0
    assert contents(out) == contents(tmp_path / "fresh") | {"notes.txt": b"{}"}


def test_save_model_replaces_a_tokenizer_only_with_another(tmp_path):
    model, tokenizer = nv.quantize_model(tiny_model()), word_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    nv.save_model(model, tmp_path)
    assert {"tokenizer.json", "chat_template.jinja"} <= contents(tmp_path).keys()
    tokenizer.chat_template = None
    nv.save_model(model, tmp_path, tokenizer=tokenizer)
    assert "chat_template.jinja" not in contents(tmp_path)


_STOPPED_SAVE = """
import pathlib, signal, sys
from nvfp4_gemv.checkpoint.staging import staged_checkpoint
with staged_checkpoint(pathlib.Path(sys.argv[1])) as folder:
    (folder / "model.safetensors").write_text("half")
    signal.raise_signal(int(sys.argv[2]))
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_save_is_cleaned_up(tmp_path, number):
    model = nv.quantize_model(tiny_model())
    nv.save_model(model, tmp_path)
    before = contents(tmp_path)
    stopped = subprocess.run([sys.executable, "-c", _STOPPED_SAVE, tmp_path, str(int(number))])
    assert stopped.returncode == -number
    if number == signal.SIGKILL:
        assert contents(tmp_path) != before
        nv.save_model(model, tmp_path)
    assert contents(tmp_path) == before
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_running_save_and_a_last_copy_are_not_cleaned_up(tmp_path):
    model = nv.quantize_model(tiny_model())
    last_copy = saved_model(tmp_path / ".saving-killed/old")
    nv.save_model(model, tmp_path / ".saving-superseded/old")
    before = contents(last_copy)
    with staged_checkpoint(tmp_path) as running:
        nv.save_model(model, tmp_path)
        assert running.is_dir()
    assert [path.name for path in tmp_path.glob(".saving-*")] == [".saving-killed"]
    assert contents(last_copy) == before


@pytest.mark.parametrize("limit", [100, 2500, 20_000], ids=["config", "tokenizer", "weights"])
def test_a_failed_write_is_one_line(tmp_path, capsys, limit):
    source, out = saved_model(tmp_path / "source"), tmp_path / "new/out"
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, usual[1]))
    try:
        status = command("quantize", source, out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    line = capsys.readouterr().err.splitlines()[-1]
    assert status == 2
    assert "error: " in line and str(out) in line and "File too large" in line
    assert os.listdir(tmp_path) == ["source"]
