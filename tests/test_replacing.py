"""What a save replaces, what it refuses to, and what it leaves behind."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
import torch
import transformers
from model_support import (
    FIXTURES,
    command,
    contents,
    logits_of,
    saved_model,
    split_in_two,
    tiny_model,
    word_tokenizer,
)

import nvfp4_gemv as nv

TOKENIZER = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}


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


def as_packed(folder):
    shutil.copytree(FIXTURES / "llama-modelopt", folder, dirs_exist_ok=True)


OTHER_MODELS = {
    "calibrated": (as_packed, "model.safetensors"),
    "one file": (lambda folder: None, "model.safetensors"),
    "shards": (split_in_two, "model-00001-of-00002.safetensors"),
    "a pickle": (as_pickle, "pytorch_model.bin"),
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


@pytest.fixture
def no_work(monkeypatch):
    for name in ("quantize.load_quantized", "saving.gather"):
        monkeypatch.setattr(f"nvfp4_gemv.integrations.transformers.{name}", pytest.fail)


@pytest.mark.parametrize("is_link", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        *("tokenizer.json", "chat_template.jinja", "preprocessor_config.json"),
        *("generation_config.json", "adapter_config.json"),
    ],
)
def test_a_lone_file_is_not_replaced_unasked(tmp_path, capsys, no_work, name, is_link):
    file = tmp_path / name
    file.symlink_to("nowhere") if is_link else file.write_text("mine")
    assert command("quantize", FIXTURES / "llama-modelopt", tmp_path) == 2
    assert f"would destroy {file};" in capsys.readouterr().err
    assert os.listdir(tmp_path) == [name]


def test_a_file_that_only_the_tokenizer_names_is_not_replaced_unasked(tmp_path):
    class Tokenizer:
        def save_pretrained(self, folder):
            (folder / "words.txt").write_text("new")

    (tmp_path / "words.txt").write_text("mine")
    with pytest.raises(FileExistsError, match=r"words\.txt"):
        nv.save_model(nv.quantize_model(tiny_model()), tmp_path, tokenizer=Tokenizer())
    assert contents(tmp_path) == {"words.txt": b"mine"}


@pytest.mark.parametrize("out", ["", "new/out"])
def test_a_read_only_output_is_refused_before_the_work(tmp_path, monkeypatch, capsys, no_work, out):
    """Permissions do not stop root, so the file system is made to say that it is read-only."""
    model, usual = nv.quantize_model(tiny_model()), Path.open

    def read_only(path, mode="r", *arguments, **options):
        if tmp_path in path.parents and "r" not in mode:
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return usual(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", read_only)
    assert command("quantize", FIXTURES / "llama-modelopt", tmp_path / out) == 2
    assert f"Read-only file system: '{tmp_path / out}'" in capsys.readouterr().err
    with pytest.raises(OSError, match="Read-only"):
        nv.save_model(model, tmp_path / out, force=True)
    assert os.listdir(tmp_path) == []


def test_an_output_below_a_file_is_refused_before_the_work(tmp_path, capsys, no_work):
    (tmp_path / "file").touch()
    assert command("quantize", FIXTURES / "llama-modelopt", tmp_path / "file/out") == 2
    assert "Not a directory" in capsys.readouterr().err


def test_modes_are_kept_even_by_shards_of_other_names(tmp_path, monkeypatch):
    modes = {"model.safetensors": 0o600, "config.json": 0o664, "tokenizer.json": 0o640}
    saved_model(tmp_path)
    for name, mode in modes.items():
        (tmp_path / name).chmod(mode)
    monkeypatch.setattr("nvfp4_gemv.checkpoint.writing.SHARD_BYTES", 40_000)
    nv.save_model(nv.quantize_model(tiny_model()), tmp_path, tokenizer=word_tokenizer(), force=True)
    modes |= dict.fromkeys(tmp_path.glob("model-*"), modes.pop("model.safetensors"))
    assert len(modes) > 3
    assert {name: (tmp_path / name).stat().st_mode & 0o777 for name in modes} == modes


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


def test_an_earlier_output_is_replaced_only_by_force(tmp_path):
    source, out = saved_model(tmp_path / "source"), tmp_path / "out"
    assert command("quantize", source, out) == 0
    assert command("quantize", source, out, "--head") == 2
    assert command("quantize", source, out, "--head", "--force") == 0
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
        *("pytorch_model.bin", "pytorch_model.bin.index.json", "model.fp16.safetensors"),
        *("hf_quant_config.json", "recipe.yaml", "adapter_config.json", "adapter_model.bin"),
        *("model.safetensors-00001-of-00002.safetensors", "model_mtp.safetensors"),
        *("tiktoken.model", "notes.txt"),
    ):
        (out / name).write_text("{}")
    assert command("quantize", new, out, "--force") == 0
    assert command("quantize", new, tmp_path / "fresh") == 0
    assert contents(out) == contents(tmp_path / "fresh") | {"notes.txt": b"{}"}


def test_an_adapter_beside_the_source_is_not_dropped_unasked(tmp_path, capsys):
    source = saved_model(tmp_path / "source")
    (source / "adapter_config.json").write_text("{}")
    assert command("quantize", source, tmp_path / "out") == 2
    assert "adapter_config.json, which the result would lack" in capsys.readouterr().err
    assert command("quantize", source / "model.safetensors", tmp_path / "out") == 0


def test_a_tokenizer_stays_only_with_its_own_model(tmp_path):
    model, tokenizer, folder = nv.quantize_model(tiny_model()), word_tokenizer(), tmp_path / "a"
    tokenizer.save_pretrained(folder)
    with pytest.raises(FileExistsError, match=r"tokenizer\.json"):
        nv.save_model(model, folder, tokenizer=tokenizer)
    nv.save_model(model, folder)
    nv.save_model(model, folder, force=True)
    first, second = nv.load_model(folder), nv.load_model(folder)
    folder = folder.rename(tmp_path / "b")
    for own in (first, second):
        nv.save_model(own, folder, force=True)
    tokenizer.save_pretrained(folder)
    nv.save_model(second, folder, force=True)
    assert contents(folder).keys() >= TOKENIZER

    tokenizer.chat_template = None
    nv.save_model(nv.quantize_model(tiny_model("phi3")), folder, tokenizer=tokenizer, force=True)
    assert TOKENIZER - contents(folder).keys() == {"chat_template.jinja"}
    nv.save_model(second, folder, force=True)
    assert not TOKENIZER & contents(folder).keys()


def test_a_model_from_pickled_weights_keeps_its_tokenizer(tmp_path):
    saved_model(tmp_path).joinpath("model.safetensors").unlink()
    torch.save(tiny_model().state_dict(), tmp_path / "pytorch_model.bin")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    nv.save_model(nv.quantize_model(model), tmp_path, force=True)
    assert (TOKENIZER | {"pytorch_model.bin"}) & contents(tmp_path).keys() == TOKENIZER


_STOPPED_SAVE = """
import pathlib, signal, sys
from nvfp4_gemv.checkpoint.staging import staged_checkpoint
with staged_checkpoint(pathlib.Path(sys.argv[1]), force=True) as folder:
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
        nv.save_model(model, tmp_path, force=True)
    assert contents(tmp_path) == before
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_last_copy_goes_only_by_force(tmp_path):
    model, last_copy = nv.quantize_model(tiny_model()), tmp_path / ".saving-killed/old"
    nv.save_model(model, last_copy)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=f"would destroy {last_copy}, where a killed save"):
        nv.save_model(model, tmp_path)
    assert contents(tmp_path) == before
    nv.save_model(model, tmp_path, force=True)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("force", [False, True])
def test_saves_at_once_leave_one_whole_model(tmp_path, monkeypatch, force):
    monkeypatch.setattr("nvfp4_gemv.checkpoint.writing.SHARD_BYTES", 10_000)
    models = [nv.quantize_model(tiny_model(initializer_range=x / 50)) for x in range(1, 5)]
    wholes = []
    for index, model in enumerate(models):
        nv.save_model(model, tmp_path / f"alone-{index}")
        wholes.append(contents(tmp_path / f"alone-{index}"))
    for out in (tmp_path / f"{attempt}/out" for attempt in range(3)):
        with ThreadPoolExecutor(len(models)) as pool:
            saves = [pool.submit(nv.save_model, model, out, force=force) for model in models]
        errors = [type(save.exception()) for save in saves]
        assert errors.count(FileExistsError) == (0 if force else len(models) - 1)
        assert saves[wholes.index(contents(out))].exception() is None


_PAUSED_SAVE = """
import pathlib, sys
from nvfp4_gemv.checkpoint.staging import staged_checkpoint
with staged_checkpoint(pathlib.Path(sys.argv[1])) as folder:
    (folder / "model.safetensors").write_text(input("writing\\n"))
"""


def test_a_save_waits_for_another_process_and_checks_again(tmp_path):
    model, pipe = nv.quantize_model(tiny_model()), subprocess.PIPE
    arguments = [sys.executable, "-c", _PAUSED_SAVE, tmp_path]
    with (
        ThreadPoolExecutor() as pool,
        subprocess.Popen(arguments, stdin=pipe, stdout=pipe) as other,
    ):
        assert other.stdout.readline() == b"writing\n"
        save = pool.submit(nv.save_model, model, tmp_path)
        assert not wait([save], timeout=0.5).done
        other.communicate(b"theirs\n")
    assert isinstance(save.exception(), FileExistsError)
    assert contents(tmp_path) == {"model.safetensors": b"theirs"}


def test_every_rank_may_save_the_same_model(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for _ in range(2):
        model = nv.quantize_model(tiny_model())
        nv.save_model(model, tmp_path, tokenizer=word_tokenizer())
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="force=True"):
        nv.save_model(nv.quantize_model(tiny_model(), search=False), tmp_path)
    assert contents(tmp_path) == before
    assert torch.equal(logits_of(nv.load_model(tmp_path, device="cpu")), logits_of(model))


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
