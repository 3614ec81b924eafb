"""The plug-in's experts have vLLM's activations and biases, or stay with vLLM."""

import pytest
from model_support import FIXTURES, distance
from vllm_rig.processes import Jobs, require_vllm

MODELOPT, COMPRESSED = FIXTURES / "qwen3moe-modelopt", FIXTURES / "qwen3moe-ct-nvfp4a16"
MINIMAX = {"activation": "swigluoai_uninterleave", "swiglu_limit": 2.0}
MINIMAX |= {"swiglu_alpha": 1.702, "swiglu_beta": 1.0}
GPT_OSS = {"activation": "swigluoai", "has_bias": True}
SITU = {"activation": "situ", "activation_situ_beta": 4.0}
BIASED = {"options": {"has_bias": True}, "reference": ["SiluAndMul"]}


def served(options, *reference, **others):
    return {"options": options, "reference": reference} | others


# Sums are about 8, so every limit bites.
SERVED = {
    "clamp": served({"swiglu_limit": 10.0}, "SiluAndMulWithClamp", 10),
    "gpt-oss": served(GPT_OSS, "SwigluOAIAndMul"),
    "minimax": served(MINIMAX, "SiluAndMulWithClamp", 2, 1.702, 1),
    "step": served({"activation": "swiglustep"}, "SwigluStepAndMul"),
    "step-limit": served(
        {"activation": "swiglustep", "swiglu_limit": 1.5}, "SwigluStepAndMul", 1.5
    ),
    "situ": served(SITU, "SituAndMul", 4),
    "situ-both": served(SITU | {"activation_situ_linear_beta": 25.0}, "SituAndMul", 4, 25),
    "biases": BIASED,
    "biases-ct": BIASED | {"model": COMPRESSED},
    "biases-two-ranks": BIASED | {"ranks": 2},
}
LEFT = {
    "gelu": ({"options": {"activation": "gelu"}}, "their activation is gelu"),
    "unused-option": (
        {"options": {"swiglu_alpha": 1.702}},
        "their activation is silu, swiglu_alpha=1.702",
    ),
    "other-limit": (
        {"options": {"activation": "swigluoai", "swiglu_limit": 3.0}},
        "their activation is swigluoai, swiglu_limit=3.0",
    ),
    "zero-limit": ({"options": {"swiglu_limit": 0.0}}, "is silu, swiglu_limit=0.0"),
    "other-training": ({"options": {}, "trained_for": "kMxfp8Dynamic"}, "they were trained for"),
}
ERRORS = {
    "no-bias": (BIASED | {"omit": "1.up_proj.bias"}, "w13_bias is missing for a part"),
    "uneven-biases": (BIASED | {"ranks": 2, "inner": 48}, "at the wrong places"),
    "cut-interleaved": (SERVED["gpt-oss"] | {"ranks": 2}, "at the wrong places"),
}
ROUNDING = SERVED["minimax"] | {"variables": {"NVFP4_GEMV_ACTIVATIONS": "nvfp4"}}
on_the_cpu = pytest.mark.parametrize("jobs", ["cpu"], indirect=True)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def jobs(request, tmp_path_factory):
    require_vllm()
    cases = dict(SERVED)
    if request.param == "cpu":
        cases |= {name: case for name, (case, _) in (LEFT | ERRORS).items()}
        cases |= {"calibrated": ROUNDING}
        cases |= {"each-token": ROUNDING | {"trained_for": "kNvfp4DynamicToken"}}
    usual = {"run": "experts:run", "model": MODELOPT}
    usual["variables"] = {"NVFP4_GEMV_ACTIVATIONS": "16-bit"}
    with Jobs(tmp_path_factory.mktemp(f"experts-{request.param}"), request.param) as jobs:
        jobs.start({name: usual | case for name, case in cases.items()})
        yield jobs


@pytest.mark.parametrize("case", SERVED)
def test_experts_match_vllms_activation(jobs, case):
    outcome = jobs.result(case)
    assert distance(outcome["result"], outcome["expected"]) < 0.005


@on_the_cpu
@pytest.mark.parametrize("case", LEFT)
def test_other_activations_stay_with_vllm(jobs, case):
    outcome = jobs.result(case)
    assert outcome["method"].startswith("ModelOpt")
    assert [LEFT[case][1] in line for line in outcome["log"]] == [True]


@on_the_cpu
@pytest.mark.parametrize("case", ERRORS)
def test_what_would_load_wrongly_is_an_error(jobs, case):
    assert ERRORS[case][1] in jobs.outcome(case)["error"]


@on_the_cpu
def test_experts_trained_with_a_scale_for_each_token_ignore_their_placeholder(jobs):
    assert jobs.result("calibrated")["scaled"] == ["w13_activation_scale", "w2_activation_scale"]
    assert jobs.result("each-token")["scaled"] == ["w2_activation_scale"]
