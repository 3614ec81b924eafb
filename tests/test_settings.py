"""Wrong or missing settings and tokenizer files. Each error names the file, and the value."""

import json
import re

import pytest
from model_support import command, edit_json, saved_model

import nvfp4_gemv as nv


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("config.json", "hidden_act", "SILU"),
        ("config.json", "hidden_size", "64"),
        ("config.json", "num_attention_heads", 0),
        ("config.json", "num_key_value_heads", 0),
        ("config.json", "vocab_size", -1),
        ("config.json", "pad_token_id", 500),
        ("config.json", "dtype", "bf16"),
        ("config.json", "rms_norm_eps", -1.0),
        ("config.json", "num_experts_per_tok", 9),
        ("config.json", "architectures", ["BertModel"]),
        ("config.json", "rope_parameters.rope_type", "Yarn"),
        ("config.json", "rope_parameters.rope_theta", "1e4"),
        ("config.json", "rope_parameters.rope_theta", 0),
        ("generation_config.json", "temperature", "0.7"),
        ("generation_config.json", "eos_token_id", "2"),
        ("generation_config.json", "max_new_tokens", -1),
    ],
)
def test_a_wrong_value_is_named(tmp_path, file, key, value):
    outer, _, last = key.rpartition(".")
    edit_json(
        saved_model(tmp_path, "mixtral") / file, lambda x: x.get(outer, x).update({last: value})
    )
    shown = re.escape(f'"{key}": {json.dumps(value)}')
    with pytest.raises(ValueError, match=f"{file}.* is not valid: check .*{shown}"):
        nv.load_model(tmp_path)


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"model_type": ["llama"]}, r"\['llama'\]"),
        ({"text_config": "llama"}, "'llama' for text_config"),
        ({"quantization_config": {"quant_method": "fp8", "config_groups": [1]}}, r"\[1\] for"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": 128}}, "128 for"),
    ],
)
def test_a_value_of_the_wrong_kind_is_named(tmp_path, change, shown):
    edit_json(saved_model(tmp_path) / "config.json", lambda config: config.update(change))
    with pytest.raises(ValueError, match=f"config.json .*{shown}"):
        nv.load_model(tmp_path)


@pytest.mark.parametrize("kind", [None, "LlamaTokenizer", "Qwen2Tokenizer", "T5Tokenizer"])
@pytest.mark.parametrize("content", [None, "", "{}", "version https://git-lfs.github.com/spec/v1"])
def test_a_tokenizer_without_a_vocabulary(tmp_path, capsys, kind, content):
    source = saved_model(tmp_path / "source")
    if kind:
        (source / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))
    (source / "tokenizer.json").unlink()
    if content is not None:
        (source / "tokenizer.json").write_text(content)
    for arguments in (
        ("quantize", source, tmp_path / "out"),
        ("generate", source, "--prompt", "a"),
    ):
        assert command(*arguments) == 2
        assert re.search(r"error: .*tokenizer\.json", capsys.readouterr().err.splitlines()[-1])
    assert not (tmp_path / "out").exists()


def test_a_tokenizer_that_needs_no_vocabulary_file(tmp_path):
    source = saved_model(tmp_path / "source")
    (source / "tokenizer.json").unlink()
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "ByT5Tokenizer"}')
    assert command("quantize", source, tmp_path / "out") == 0


def test_a_broken_chat_template(tmp_path, capsys):
    (saved_model(tmp_path) / "chat_template.jinja").write_text("{% for")
    assert command("generate", tmp_path, "--prompt", "w1") == 2
    assert "the chat template of" in capsys.readouterr().err


def test_numbers_that_are_all_written_as_text(tmp_path, capsys):
    file = saved_model(tmp_path) / "tokenizer_config.json"
    edit_json(file, lambda settings: settings.update(model_max_length="128"))
    assert command("generate", tmp_path, "--prompt", "w1") == 2
    assert "has '128' for model_max_length" in capsys.readouterr().err
    (tmp_path / "generation_config.json").write_text('{"top_k": "5", "top_p": "0.9"}')
    with pytest.raises(ValueError, match=r"generation_config\.json .* top_k is '5'"):
        nv.load_model(tmp_path)
