"""vLLM without the plug-in's methods: what it makes of our checkpoints, and turning them on."""

import subprocess
import sys

import pytest
from model_support import FAMILIES, command, edit_tensors, saved_model
from vllm_rig.processes import Jobs, require_vllm

from nvfp4_gemv.integrations.vllm import register

FUSED = {
    "llama": {"qkv_proj": 3, "gate_up_proj": 2},
    "deepseek_v3": {"fused_qkv_a_proj": 2, "gate_up_proj": 2, "routed_experts.w13": 2},
    "qwen3_5_text": {"qkv_proj": 3, "gate_up_proj": 2, "in_proj_qkvz": 4, "in_proj_ba": 2},
}
# vLLM reads these from the published configuration, and transformers does not write them.
PUBLISHED = {"deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}}


def give_each_an_outlier(tensors):
    for tensor, size in zip(tensors.values(), range(8, 1000), strict=False):
        tensor.view(-1)[-1] = size / 8


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    require_vllm()
    folder, work = tmp_path_factory.mktemp("stock"), {}
    for kind in FUSED:
        settings = FAMILIES[kind] | PUBLISHED.get(kind, {})
        source = saved_model(folder / f"{kind}-source", kind, **settings)
        edit_tensors(source, give_each_an_outlier, {"format": "pt"})
        assert command("quantize", source, folder / f"{kind}-packed", "--head") == 0
        work[kind] = {"run": "stock:global_scales", "model": folder / f"{kind}-packed"}
    work["off"] = {"run": "stock:traces_of_the_plugin"}
    work["lacking"] = {"run": "stock:enable", "without": "maybe_roundup_sizes"}
    work["still-off"] = {"run": "stock:traces_of_the_plugin"}
    work["on"] = {"run": "stock:enable"}
    with Jobs(folder, "cpu") as jobs:
        jobs.start(work, NVFP4_GEMV_VLLM="")
        yield jobs


@pytest.mark.parametrize("kind", FUSED)
def test_vllm_finds_one_global_scale_in_each_fused_layer_and_a_packed_head(jobs, kind):
    scales = jobs.result(kind)["scales"]
    for layer, parts in FUSED[kind].items():
        assert {x.shape[-1] for name, x in scales.items() if layer in name} == {parts}
    assert sum("lm_head." in name for name in scales) == 1
    for name, loaded in scales.items():
        assert (loaded > 0).all(), name
        assert "w2_" in name or (loaded == loaded[..., :1]).all(), name


def test_without_the_variable_nothing_changes(jobs):
    traces = jobs.result("off")
    assert traces["modules"] == {"vllm", "environment"}
    assert (traces["configs"], traces["factors"], traces["log"]) == ({"vllm"}, {}, [])


def test_with_it_compiled_graphs_are_cached_apart(jobs):
    traces = jobs.result("on")
    assert traces["configs"] == {"nvfp4_gemv"}
    assert traces["factors"] == {"NVFP4_GEMV_VLLM": "1", "NVFP4_GEMV_ACTIVATIONS": "fp8"}


def test_a_vllm_that_lacks_a_member_is_refused(jobs):
    error = jobs.outcome("lacking")["error"]
    assert "FusedMoEMethodBase.maybe_roundup_sizes, which vLLM 0.36.0 lacks" in error
    assert jobs.result("still-off")["configs"] == {"vllm"}


def test_a_vllm_that_lacks_a_module_is_refused(tmp_path):
    (tmp_path / "vllm.py").write_text("__version__ = '0.1'")
    code = (
        "import os, sys, nvfp4_gemv.integrations.vllm as plugin\n"
        "assert 'vllm' not in sys.modules\n"
        "sys.path.insert(0, sys.argv[1]); os.environ['NVFP4_GEMV_VLLM'] = '1'; plugin.register()"
    )
    errors = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True).stderr
    assert errors.endswith(b"vLLM 0.1 lacks. Install vLLM 0.36.0, or unset NVFP4_GEMV_VLLM\n")


@pytest.mark.parametrize(
    ("name", "value"), [("NVFP4_GEMV_VLLM", "yes"), ("NVFP4_GEMV_ACTIVATIONS", "int8")]
)
def test_a_wrong_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv("NVFP4_GEMV_VLLM", "1")
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name} is '{value}'; expected "):
        register()
