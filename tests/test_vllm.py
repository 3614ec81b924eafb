"""A real vLLM engine, through the plug-in. On a GPU it has torch.compile and CUDA graphs."""

import os
import re
from collections import Counter

import pytest
import torch
from model_support import (
    CHECKPOINTS,
    FIXTURES,
    GEMMA4,
    TOKENS,
    command,
    distance,
    edit_tensors,
    logits_of,
    saved_model,
)
from safetensors.torch import load_file
from vllm_rig import architectures, checkpoints
from vllm_rig.checkpoints import centred, fixture
from vllm_rig.processes import Jobs, require_vllm

import nvfp4_gemv as nv

# Relative L2 errors of the logits. The first is the fixtures' own, for a model in bfloat16.
EXACT = 0.03
# Rounding an input to e4m3 adds about 0.03 to a product.
FP8 = 0.06
FP8_ATTENTION = ("llama-ct-mixed", "modelopt-mixed")
OUR_OWN = {
    "head": ("llama", {"attention_bias": True, "mlp_bias": True, "vocab_size": 120}),
    "qwen3": ("qwen3", {"head_dim": 16, "tie_word_embeddings": True}),
    "shared-expert": (
        "qwen2_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
        | {"shared_expert_intermediate_size": 64},
    ),
}
# The CPU has no linear attention.
QWEN3_5 = {"layer_types": ["full_attention"] * 2, "head_dim": 16}
# Every expert is chosen, so that no tie matters. Then come how many MLPs are gated in the epilogue.
OTHER_KINDS = {
    "gelu": ("gemma4_text", GEMMA4 | {"top_k_experts": 4, "dtype": torch.float16}, 0),
    "relu2": (
        "nemotron_h",
        {"layers_block_type": ["full_attention", "moe"], "head_dim": 16, "n_routed_experts": 2}
        | {"moe_intermediate_size": 48, "moe_shared_expert_intermediate_size": 32},
        0,
    ),
    "mixtral": ("mixtral", {"num_local_experts": 2}, 0),
    "qwen3_5": ("qwen3_5_text", QWEN3_5, 2),
    "qwen3_5-shared-expert": (
        "qwen3_5_moe_text",
        QWEN3_5 | OUR_OWN["shared-expert"][1] | {"num_experts_per_tok": 4},
        2,
    ),
    "float16": ("llama", {"dtype": torch.float16}, 2),
}
MODELS = [*CHECKPOINTS, "modelopt-mixed", *OUR_OWN]
MERGED = {"llama-ct-nvfp4": ["qkv_proj", "gate_up_proj"], "qwen3moe-modelopt": ["w13"]}
MERGED["llama-ct-nvfp4a16"] = ["qkv_proj"]
QUANTISING = [("llama-ct-nvfp4", "nvfp4"), ("qwen3moe-modelopt", "nvfp4")]
QUANTISING += [("llama-ct-nvfp4a16", "nvfp4"), ("qwen3moe-ct-nvfp4a16", "fp8")]
TENSOR, EXPERT = {"tensor_parallel_size": 2}, {"enable_expert_parallel": True}
TWO_RANKS = {
    "dense": ("llama-modelopt", TENSOR),
    "mixed": ("llama-ct-mixed", TENSOR),
    "head": ("head", TENSOR),
    "cut-experts-ct": ("qwen3moe-ct-nvfp4a16", TENSOR),
    "cut-experts-modelopt": ("qwen3moe-modelopt", TENSOR),
    "whole-experts-ct": ("qwen3moe-ct-nvfp4a16", TENSOR | EXPERT),
    "whole-experts-modelopt": ("qwen3moe-modelopt", TENSOR | EXPERT),
}
# No router of these models comes near a tie on them, where rounding would choose the expert.
LONG = [109, 26, 80, 68, 86, 52, 82, 65, 41, 27, 51, 58, 73, 116, 59, 93, 60, 118, 90, 96]
LONG += [70, 115, 32, 9, 50, 112, 31, 108, 20, 105, 8, 5, 15, 25, 97, 99, 103, 84, 14]
OTHER = [116, 39, 10, 3, 43]
DAMAGE = {"weight_global_scale": "is missing for a part", "weight_scale": "is missing, or"}
on_the_cpu = pytest.mark.parametrize("jobs", ["cpu"], indirect=True)
on_a_gpu = pytest.mark.parametrize(
    "jobs", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def recorded(name):
    return load_file(FIXTURES / name / "expected.safetensors")


def job(model, activations="16-bit", **keywords):
    """A short prompt alone, which is a fixture's own if it has one, and then a longer batch.

    Activations are always chosen, or else on Blackwell the W4A4 layers would stay with vLLM.
    """
    short = recorded(model.name)["input_ids"][0] if model.name in CHECKPOINTS else TOKENS[0]
    batches = [[short.tolist()], [LONG, OTHER]]
    keywords["variables"] = {"NVFP4_GEMV_ACTIVATIONS": activations}
    return {"run": "engine:run", "model": model, "batches": batches} | keywords


def quantised(folder, kind, settings, *flags):
    source = saved_model(folder.with_suffix(".source"), kind, **settings)
    assert command("quantize", source, folder, *flags) == 0
    return folder


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    require_vllm()
    folder = tmp_path_factory.mktemp("models")
    made = {name: fixture(name, folder) for name in CHECKPOINTS}
    made["modelopt-mixed"] = checkpoints.mix_modelopt(fixture("llama-modelopt", folder / "mixed"))
    made["modelopt-mixed"] = made["modelopt-mixed"].rename(folder / "modelopt-mixed")
    for name, (kind, settings) in OUR_OWN.items():
        made[name] = quantised(folder / name, kind, settings, "--head")
    made = {name: checkpoints.spread_global_scales(path) for name, path in made.items()}
    return made | {"adapter": checkpoints.write_adapter(folder / "lora", made["llama-modelopt"])}


def two_rank_jobs(folder, models):
    for case, (name, options) in TWO_RANKS.items():
        model = models[name]
        if name in CHECKPOINTS:
            model = checkpoints.spread_global_scales(fixture(name, folder / case))
            checkpoints.fit_two_ranks(model)
        options = options | {"distributed_executor_backend": "external_launcher", "seed": 0}
        yield f"two-{case}", job(model, options=options | {"enforce_eager": True})
    model = checkpoints.fit_two_ranks(fixture("llama-ct-nvfp4a16", folder / "odd"), inner_size=176)
    yield "split-block", job(model, options=options | {"enable_expert_parallel": False})


def other_kinds_jobs(folder):
    for name, (kind, settings, _) in OTHER_KINDS.items():
        # With smaller weights, SiLU and GELU would give much the same.
        model = quantised(folder / name, kind, settings | {"initializer_range": 0.1})
        yield name, job(model, options={"dtype": "auto", "enforce_eager": True})


def architecture_jobs(folder, device):
    relabelled = checkpoints.under_deepseek_v4s_label(fixture("qwen3moe-modelopt", folder))
    eager, capability = {"enforce_eager": True}, (9, 0) if device == "cpu" else None
    yield "own-configuration", job(relabelled, options=eager, capability=capability)
    latent = quantised(folder / "latent", "deepseek_v3", architectures.DEEPSEEK_V3)
    yield "latent", job(checkpoints.settle_routers(latent))
    if device == "cuda":
        hybrid = quantised(folder / "hybrid", "qwen3_5_text", architectures.QWEN3_5)
        without_flashinfer = {"gdn_prefill_backend": "triton"}
        yield "hybrid", job(hybrid, options={"additional_config": without_flashinfer})
        llama = quantised(folder / "drafts", "llama", architectures.LLAMA)
        drafts = {"method": "draft_model", "model": llama, "num_speculative_tokens": 3}
        options = eager | {"speculative_config": drafts, "disable_log_stats": False}
        yield "drafts", job(llama, options=options)


def failing_jobs(folder, models):
    for tensor in DAMAGE:
        model, name = fixture("llama-ct-nvfp4a16", folder / tensor), f"self_attn.k_proj.{tensor}"
        edit_tensors(model, lambda tensors, name=name: tensors.pop(f"model.layers.1.{name}"))
        yield f"no-{tensor}", job(model)
    yield "experts-lora", job(models["qwen3moe-modelopt"], options={"enable_lora": True})
    yield "float32", job(models["llama-ct-nvfp4a16"], options={"dtype": "float32"})


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def jobs(request, tmp_path_factory, models):
    device = request.param
    folder = tmp_path_factory.mktemp(f"engines-{device}")
    single = {name: job(models[name], merged=MERGED.get(name, ())) for name in MODELS}
    single |= {f"{name}-{x}": job(models[name], x) for name, x in QUANTISING}
    lora = {"enable_lora": True, "max_lora_rank": 8}
    single["lora"] = job(models["llama-modelopt"], options=lora, adapter=models["adapter"])
    others = dict(architecture_jobs(folder, device))
    with Jobs(folder, device) as jobs:
        if device == "cpu":
            single |= others
            for name, one in single.items():  # tracing is slow, so only these are compiled
                one.setdefault("options", {})["enforce_eager"] = not name.endswith("-nvfp4")
            jobs.start(single | dict([*other_kinds_jobs(folder), *failing_jobs(folder, models)]))
            jobs.start(dict(two_rank_jobs(folder, models)), ranks=2)
        else:
            for name, one in others.items():  # none should wait, since these take the longest
                jobs.start({name: one})
            processes = min(len(single), os.cpu_count())
            for first in range(processes):
                jobs.start(dict(list(single.items())[first::processes]))
        yield jobs


def errors(sequences, model):
    """For each sequence, the larger of its prompt's error and its decoding steps'."""
    for tokens, logprobs in sequences:
        expected = centred(logits_of(model, torch.tensor([tokens[:-1]]))[0])
        parts = (slice(None, -3), slice(-3, None))
        yield max(distance(centred(logprobs)[part], expected[part]) for part in parts)


def assert_right(result, name, models):
    bound = FP8 if name in FP8_ATTENTION else EXACT
    assert max(errors(result["sequences"], checkpoints.plain_model(models[name]))) < bound
    if name in CHECKPOINTS:
        expected = centred(recorded(name)["logits"][0])
        assert distance(centred(result["sequences"][0][1][: len(expected)]), expected) < bound


def logged_kinds(result):
    """For each model that was loaded, how many layers of each kind the log says were taken."""
    models = []
    for line in result["log"]:
        models.append(Counter({kind: int(n) for n, kind in re.findall(r"[:,] (\d+) (\w+)", line)}))
        assert line.startswith(f"nvfp4_gemv serves {models[-1].total()} layers, with ")
    return models


def assert_served_by_us(result, checkpoint):
    """Just the packed layers, and the log says so."""
    packed = [k for k, v in nv.load_weights(checkpoint).items() if isinstance(v, nv.NVFP4Tensor)]
    fused = {r"[qkv]_proj": "qkv_proj", r"(gate|up)_proj": "gate_up_proj"}
    for pattern, layer in (fused | {r"experts\.\d.*": "experts", r"\.weight$": ""}).items():
        packed = {re.sub(pattern, layer, name) for name in packed}
    ours = {name for name, method in result["methods"].items() if method.startswith("Nvfp4Gemv")}
    assert {name.removesuffix(".routed_experts") for name in ours} == packed
    kinds = Counter(name.rpartition(".")[2] for name in packed)
    assert logged_kinds(result) == [kinds]
    has_experts = "experts" in kinds
    assert {call[0] for call in result["calls"]} == (
        {"linear", "moe"} if has_experts else {"linear"}
    )


@pytest.mark.parametrize("name", MODELS)
def test_a_checkpoint_gives_its_log_probabilities(jobs, models, name):
    result = jobs.result(name)
    assert_right(result, name, models)
    assert_served_by_us(result, models[name])
    assert {call[2] for call in result["calls"]} == {None}
    assert len(result["gated"]) == (0 if name.startswith("qwen3moe") else 2)
    if jobs.device == "cuda":
        assert result["num_graphs_seen"] and result["num_cudagraph_captured"]


@pytest.mark.parametrize(("name", "kind"), [(name, x) for name in MERGED for x in MERGED[name]])
def test_merged_scales_would_be_noticed_and_reloading_mends_them(jobs, models, name, kind):
    result, model = jobs.result(name), checkpoints.plain_model(models[name])
    assert min(errors(result[f"merged {kind}"], model)) > 2 * EXACT
    assert max(errors(result[f"reloaded {kind}"], model)) < EXACT


@pytest.mark.parametrize(("name", "activations"), QUANTISING)
def test_activations_are_quantised_on_request(jobs, models, name, activations):
    result, model = jobs.result(f"{name}-{activations}"), checkpoints.plain_model(models[name])
    assert f"with {activations} activations" in result["log"][0]
    short, long, other = errors(result["sequences"], model)
    many = {(op, used) for op, tokens, used, _ in result["calls"] if tokens > 16}
    assert many == {(call[0], activations) for call in result["calls"]}
    if activations == "nvfp4":
        assert result["num_models_seen"]  # by torch.compile
        assert short < EXACT
        # Roundings differ after the least change, so the size of the error is what must agree.
        exact = centred(logits_of(model, torch.tensor([LONG]))[0])
        with checkpoints.RoundedInputs(models[name]):
            due = distance(centred(logits_of(model, torch.tensor([LONG]))[0]), exact)
        error = distance(centred(result["sequences"][1][1][: len(LONG)]), exact)
        assert error == pytest.approx(due, rel=0.2)
        assert {used for _, tokens, used, _ in result["calls"] if tokens <= 16} == {None}
    else:
        assert max(short, long, other) < FP8
    weight = nv.load_weights(models[name])["model.layers.0.self_attn.o_proj.weight"]
    torch.testing.assert_close(result["read back"], weight.dequantize(torch.bfloat16))


@pytest.mark.parametrize("name", [name for name, x in QUANTISING if x == "nvfp4"])
def test_nvfp4_activations_take_the_checkpoints_scales(jobs, name):
    tensors = load_file(FIXTURES / name / "model.safetensors")
    stored = {float(x) for key, x in tensors.items() if key.endswith(".input_scale")}
    stored |= {float(1 / x) for key, x in tensors.items() if key.endswith(".input_global_scale")}
    calls = [call for call in jobs.result(f"{name}-nvfp4")["calls"] if call[2]]
    used = {value for call in calls for scales in call[3] for value in scales or [None]}
    assert used == (stored or {None})


def test_lora_adds_to_every_linear_layer(jobs, models):
    result, base = jobs.result("lora"), models["llama-modelopt"]
    assert_right(result, "llama-modelopt", models)
    assert_served_by_us(result, base)
    adapted = checkpoints.plain_model(base, models["adapter"])
    assert max(errors(result["adapted"], adapted)) < EXACT
    assert min(errors(result["sequences"], adapted)) > 10 * EXACT


def test_experts_under_a_models_own_configuration(jobs, models):
    result = jobs.result("own-configuration")
    assert_right(result, "qwen3moe-modelopt", models)
    assert logged_kinds(result) == [{"experts": 2}]
    assert {call[0] for call in result["calls"]} == {"moe"}


def test_latent_attention(jobs):
    result = jobs.result("latent")
    assert_right(result, "latent", {"latent": jobs.folder / "latent"})
    kinds = ("fused_qkv_a_proj", "q_b_proj", "kv_b_proj", "o_proj", "gate_up_proj", "down_proj")
    assert logged_kinds(result) == [dict.fromkeys(kinds, 2) | {"experts": 1}]
    assert len(result["gated"]) == 2
    assert jobs.device == "cpu" or result["num_cudagraph_captured"]


@on_a_gpu
def test_a_hybrid_with_linear_attention(jobs):
    result = jobs.result("hybrid")
    assert_right(result, "hybrid", {"hybrid": jobs.folder / "hybrid"})
    mixers = dict.fromkeys(("in_proj_qkvz", "in_proj_ba", "out_proj", "qkv_proj", "o_proj"), 1)
    assert logged_kinds(result) == [mixers | {"gate_up_proj": 2, "down_proj": 2}]
    assert len(result["gated"]) == 2
    assert result["num_cudagraph_captured"]


@on_a_gpu
def test_a_model_accepts_its_own_drafts(jobs):
    result = jobs.result("drafts")
    assert_right(result, "drafts", {"drafts": jobs.folder / "drafts"})
    kinds = dict.fromkeys(("qkv_proj", "o_proj", "gate_up_proj", "down_proj"), 2)
    assert logged_kinds(result) == [kinds, kinds]
    assert result["accepted drafts"] >= len(result["sequences"])


@on_the_cpu
@pytest.mark.parametrize("name", OTHER_KINDS)
def test_other_activations_names_and_dtypes(jobs, name):
    result = jobs.result(name)
    assert_right(result, name, {name: jobs.folder / name})
    assert len(result["gated"]) == OTHER_KINDS[name][2]
    ops = {call[0] for call in result["calls"]}
    assert ops == ({"linear"} if name in ("qwen3_5", "float16") else {"linear", "moe"})


@on_the_cpu
@pytest.mark.parametrize("case", TWO_RANKS)
def test_two_ranks(jobs, models, case):
    name, options = TWO_RANKS[case]
    for rank in range(2):
        result = jobs.result(f"two-{case}", rank)
        assert_right(result, name, models)
        assert_served_by_us(result, models[name])
        if "experts" in case:
            assert result["experts"] == [3 if "enable_expert_parallel" in options else 6] * 2


@on_the_cpu
def test_ranks_may_not_split_a_block(jobs):
    error = jobs.outcome("split-block")["error"]
    assert "mlp.down_proj has K = 88 on each rank; expected a multiple of 16" in error


@on_the_cpu
@pytest.mark.parametrize("tensor", DAMAGE)
def test_a_missing_scale_is_named(jobs, tensor):
    message = f"model.layers.1.self_attn.qkv_proj: the checkpoint's {tensor} {DAMAGE[tensor]}"
    assert message in jobs.outcome(f"no-{tensor}")["error"]


@on_the_cpu
@pytest.mark.parametrize(
    ("name", "layer", "reason"),
    [
        ("experts-lora", "mlp.experts", "they have is_lora_enabled=True"),
        ("float32", "self_attn.qkv_proj", "the model's dtype is torch.float32"),
    ],
)
def test_what_we_cannot_serve_goes_to_vllm(jobs, name, layer, reason):
    """Which has no NVFP4 kernels for a CPU, and says so."""
    outcome = jobs.outcome(name)
    line = f"nvfp4_gemv leaves model.layers.0.{layer} and layers like it to vLLM: {reason}"
    assert outcome["log"] == [line]
    assert "/vllm/model_executor/" in outcome["traceback"].rpartition('File "')[2]
