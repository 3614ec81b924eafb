"""The example and the scripts replace no file unasked."""

import runpy
import sys
from pathlib import Path

import pytest
from model_support import contents, saved_model

ROOT = Path(__file__).parent.parent


@pytest.fixture
def run(monkeypatch):
    def run_script(script, *arguments):
        monkeypatch.setattr(sys, "argv", ["", *map(str, arguments)])
        runpy.run_path(ROOT / script, run_name="__main__")

    return run_script


def test_the_example_replaces_an_adapter_only_by_force(tmp_path, capsys, run):
    pytest.importorskip("peft", "0.22")
    text, adapter = tmp_path / "text", tmp_path / "adapter"
    text.write_text("w3 w9 w4")
    adapter.mkdir()
    for name in ("adapter_config.json", "adapter_model.bin", "notes.txt"):
        (adapter / name).touch(0o600)
    before, model = contents(adapter), saved_model(tmp_path / "model")
    example = ("examples/finetune_lora.py", "--steps", 1, model, text)
    for folder, message in ((adapter, "would destroy"), (text / "adapter", "Not a directory")):
        with pytest.raises(SystemExit):
            run(*example, folder)
        steps, errors = capsys.readouterr()
        assert message in errors and not steps
    assert contents(adapter) == before
    run(*example, adapter, "--force")
    assert before.keys() - contents(adapter).keys() == {"adapter_model.bin"}
    assert b"LORA" in contents(adapter)["adapter_config.json"]
    assert (adapter / "adapter_config.json").stat().st_mode & 0o777 == 0o600


def test_vllm_speed_keeps_earlier_results(tmp_path, capsys, run):
    (tmp_path / "table.md").write_text("mine")
    with pytest.raises(SystemExit):
        run("scripts/vllm_speed.py", "--out", tmp_path)
    assert "table.md; choose another name, or pass --force" in capsys.readouterr().err
    assert contents(tmp_path) == {"table.md": b"mine"}
