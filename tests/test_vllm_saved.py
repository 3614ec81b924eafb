"""vLLM reads the rarer labels that we write."""

import pytest
import torch
from model_support import GEMMA4, copy_of, edit_tensors, tiny_model
from test_vllm import EXACT, FP8, errors, job
from vllm_rig.checkpoints import plain_model
from vllm_rig.processes import Jobs, require_vllm

import nvfp4_gemv as nv


def only_experts(folder):
    """Its label has a form of its own."""
    model = tiny_model("gemma4_text", **GEMMA4 | {"top_k_experts": 4, "initializer_range": 0.1})
    linears = [name for name, x in model.named_modules() if isinstance(x, torch.nn.Linear)]
    return nv.quantize_model(model, skip=linears)


def mixed(folder):
    """W4A4, a head in W4A16, and a layer in FP8."""
    source, module = copy_of("qwen3moe-modelopt", folder), "model.layers.0.self_attn.o_proj"
    weight, scales = nv.load_weights(source)[f"{module}.weight"], torch.full((96,), 2.0**-11)

    def to_fp8(tensors):
        del tensors[f"{module}.weight_scale_2"], tensors[f"{module}.input_scale"]
        codes = (weight.dequantize() / scales[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors |= {f"{module}.weight": codes, f"{module}.weight_scale": scales}

    edit_tensors(source, to_fp8)
    return nv.quantize_model(nv.load_model(source, device="cpu"), skip=["self_attn"])


def dense(folder):
    return nv.load_model(copy_of("llama-ct-mixed", folder), device="cpu")


MODELS = {only_experts: EXACT, mixed: FP8, dense: FP8}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    require_vllm()
    folder, work = tmp_path_factory.mktemp("saved"), {}
    for make in MODELS:
        nv.save_model(make(folder), folder / make.__name__)
        work[make.__name__] = job(folder / make.__name__, options={"enforce_eager": True})
    with Jobs(folder, "cpu") as jobs:
        jobs.start(work)
        yield jobs


@pytest.mark.parametrize("make", MODELS)
def test_a_saved_model_gives_its_log_probabilities(jobs, make):
    result = jobs.result(make.__name__)
    assert max(errors(result["sequences"], plain_model(jobs.folder / make.__name__))) < MODELS[make]
