"""Checkpoints that are too large to be true, or that a save left incomplete, fail at once."""

import re
import subprocess
import sys

import pytest
from model_support import command, copy_of, edit_json, saved_model

import nvfp4_gemv as nv

DENSE, MIXTURE = "llama-modelopt", "qwen3moe-modelopt"


@pytest.mark.parametrize(
    ("checkpoint", "change", "cause"),
    [
        (DENSE, {"num_hidden_layers": 10**6}, "1000000; expected at most 1,024"),
        (DENSE, {"num_nextn_predict_layers": 10**9}, "predict_layers.* at most 1,024"),
        (DENSE, {"vision_config": {"depths": [2, 10**6]}}, r"vision_config\.depths.* at most"),
        (DENSE, {"num_labels": 10**9}, "num_labels.* at most"),
        (DENSE, {"head_dim": 10**10}, '"head_dim": .* at most 268,435,456 values'),
        (DENSE, {"vocab_size": 10**12}, r"config\.json implies \[1000000000000, 96\]"),
        (MIXTURE, {"num_local_experts": 10**9}, "experts.* at most 16,384"),
        (MIXTURE, {"num_local_experts": 1280}, r"0\.mlp\.experts has 1,280 .* at most 1,024"),
    ],
)
def test_an_absurd_count_or_size(tmp_path, checkpoint, change, cause):
    folder = copy_of(checkpoint, tmp_path)
    edit_json(folder / "config.json", lambda x: (x.pop("num_experts", None), x.update(change)))
    with pytest.raises(ValueError, match=cause):
        nv.load_model(folder)


def test_an_absurd_count_of_shards(tmp_path):
    (tmp_path / "model-00001-of-999999999.safetensors").touch()
    with pytest.raises(ValueError, match=r"00002-of-999999999\.safetensors, a shard .* missing"):
        nv.load_weights(tmp_path)


_SKELETON = """
import re, resource, torch, transformers
from nvfp4_gemv.integrations.transformers.settings import empty_model
settings = {"model_type": "deepseek_v3", "n_routed_experts": 384, "num_hidden_layers": 5}
transformers.DeepseekV3ForCausalLM  # so that its code is in memory
used = 1024 * int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_AS, (used + 2**31, used + 2**31))
print(sum(x.nbytes for x in empty_model(settings, "kimi", torch.bfloat16).parameters()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_skeleton_takes_no_address_space():
    assert int(subprocess.check_output([sys.executable, "-c", _SKELETON])) > 60e9


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("can't allocate memory: you tried")])
def test_a_lack_of_memory_is_not_blamed_on_the_configuration(tmp_path, monkeypatch, error):
    def build(*unused):
        raise error

    monkeypatch.setattr("nvfp4_gemv.integrations.transformers.settings.build", build)
    with pytest.raises(MemoryError, match="no memory left"):
        nv.load_model(copy_of(DENSE, tmp_path))


@pytest.mark.parametrize("moved", ["config.json", "model.safetensors", "*.*"])
def test_a_folder_that_a_killed_save_left(tmp_path, capsys, moved):
    folder = saved_model(tmp_path / "model")
    files, old = list(folder.glob(moved)), folder / ".saving-abc" / "old"
    old.mkdir(parents=True)
    for file in files:
        file.rename(old / file.name)
    for load in (nv.load_model, nv.load_weights):
        with pytest.raises(ValueError, match=f"save was killed.*{re.escape(str(old))}"):
            load(folder)
    assert command("quantize", folder, tmp_path / "out") == 2
    assert str(old) in capsys.readouterr().err
