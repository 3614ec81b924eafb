"""Which layers the plug-in takes, which it leaves to vLLM, and what it says of them."""

import copy
import math
from operator import attrgetter

import pytest
import torch
import transformers
from model_support import distance, edit_json, edit_tensors, logits_of, saved_model
from vllm_rig import checkpoints
from vllm_rig.checkpoints import V4_LABEL, centred, fixture
from vllm_rig.processes import Jobs, require_vllm

import nvfp4_gemv as nv
from nvfp4_gemv.backends.target import target_of

pytestmark = pytest.mark.filterwarnings("ignore:transformers' own loader")
ATTENTION, MLP, EXPERTS = {"qkv_proj", "o_proj"}, {"gate_up_proj", "down_proj"}, {"routed_experts"}
# The kinds of layers that each checkpoint has as W4A4, and as W4A16.
LAYERS = {
    "modelopt": (ATTENTION | EXPERTS, set()),
    "modelopt-a16": (set(), ATTENTION | EXPERTS),
    "modelopt-mixed": (MLP, {"lm_head"}),
    "modelopt-mixed-experts": (ATTENTION, EXPERTS),
    "ct": (ATTENTION | MLP, set()),
    "ct-a16": (set(), ATTENTION | EXPERTS),
    "ct-mixed": ({"down_proj"}, ATTENTION | {"gate_up_proj"}),
    "ct-mixed-experts": (EXPERTS, ATTENTION),
}
ON_TENSOR_CORES = "W4A4, which it runs on this GPU's FP4 tensor cores; set NVFP4_GEMV_ACTIVATIONS"
ACTIVATIONS = ("16-bit", "fp8", "nvfp4")
SHARED = "weights are shared between processes"
MARKED = ("marked-ct", "marked-config", "marked-file")
PROMPT = list(range(3, 120, 3))
on_the_cpu = pytest.mark.parametrize("jobs", ["cpu"], indirect=True)


def kernels(**choices):
    return {"options": {"kernel_config": choices}}


# A job's keywords, the layers that are then still taken, and why the others are not.
LEFT = {
    "linear-backend": ({"options": {"linear_backend": "marlin"}}, EXPERTS, "linear_backend=marlin"),
    "moe-backend": ({"options": {"moe_backend": "marlin"}}, ATTENTION, "moe_backend=marlin"),
    "backend-for-w4a4": (
        kernels(linear_backend_per_quant={"nvfp4_w4a4": "cutlass"}),
        EXPERTS,
        "linear_backend=cutlass",
    ),
    "backend-for-others": (
        kernels(linear_backend="marlin", linear_backend_per_quant={"nvfp4_w4a4": "auto"}),
        ATTENTION | EXPERTS,
        None,
    ),
    "monokernel": (kernels(monokernel=True), set(), "specialised decoding is chosen"),
    "humming-inputs": (
        {"variables": {"VLLM_HUMMING_INPUT_QUANT_CONFIG": '{"dtype": "int8"}'}},
        set(),
        "VLLM_HUMMING_INPUT_QUANT_CONFIG is set",
    ),
    "cache-client": ({"options": {"load_format": "ipc_cache"}}, set(), SHARED),
    "cache-daemon": ({"builder": "weight_cache_daemon"}, set(), SHARED),
    "dspark": ({"builder": "dspark_head"}, set(), "the draft model gathers their rows"),
    "ergo": ({"builder": "ergo_mixture"}, {"up_proj", "down_proj"}, "the model alters them"),
}
# The same for DeepSeek-V4, which has its own class for its quantisation.
DEEPSEEK_V4 = {
    "v4": ({}, EXPERTS, None),
    "v4-blackwell": ({"capability": (10, 0)}, set(), ON_TENSOR_CORES),
    "v4-moe-backend": ({"options": {"moe_backend": "marlin"}}, set(), "moe_backend=marlin"),
    "v4-mxfp4": ({"options": {"hf_overrides": {"quantization_config": V4_LABEL}}}, set(), None),
}
# In the first layer: a part, an expert's parts, an expert, and a whole layer. None removes it.
UNCALIBRATED = {"self_attn.k_proj": 0, "self_attn.o_proj": math.inf, "experts.0.up_proj": None}
UNCALIBRATED |= {"experts.1.gate_proj": 0, "experts.1.up_proj": -1, "experts.2.down_proj": math.inf}
UNCALIBRATED |= {"experts.3.down_proj": None, "mlp.up_proj": None}


def relabelled(name, folder, edit):
    """Only the label changes, which is all that building a model reads."""
    model = fixture(name, folder)
    (model / "hf_quant_config.json").unlink(missing_ok=True)
    edit_json(model / "config.json", lambda config: edit(config["quantization_config"]))
    return model


def weights_only(label):
    label["config_groups"]["group_0"]["input_activations"] = None


def w4a4_only_in(target):
    def edit(label):
        group = copy.deepcopy(label["config_groups"]["group_0"])
        group |= {"targets": [target], "input_activations": group["weights"] | {"dynamic": "local"}}
        weights_only(label)
        label["config_groups"]["group_1"] = group

    return edit


def w4a16_experts(label):
    recipes = {f"self_attn.{part}_proj": "NVFP4" for part in "qkvo"}
    recipes["mlp.experts"] = "W4A16_NVFP4"
    label["quant_algo"] = "MIXED_PRECISION"
    label["quantized_layers"] = {
        f"model.layers.{layer}.{name}": {"quant_algo": algorithm, "group_size": 16}
        for layer in range(2)
        for name, algorithm in recipes.items()
    }


def deepseek_v4(folder):
    """Its configuration alone, under the label of NVIDIA's checkpoint."""
    label = V4_LABEL | {"moe_quant_algo": "NVFP4"}
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "n_routed_experts": 8}
    sizes |= {"num_hidden_layers": 2, "mlp_layer_types": ["hash_moe", "moe"], "vocab_size": 128}
    config = transformers.DeepseekV4Config(**sizes, quantization_config=label)
    config.architectures = ["DeepseekV4ForCausalLM"]
    config.save_pretrained(folder)
    return folder


def marked(model, file):
    edit_json(model / file, lambda content: content.update(swap_weight_nibbles=True))
    return model


def dequantised_in_place(model):
    nv.dequantize_model(nv.load_model(model, device="cpu")).save_pretrained(model)
    return model


def uncalibrated(model):
    def edit(tensors):
        for name in [x for x in tensors if "layers.0." in x and ".input_" in x and "scale" in x]:
            for value in (v for module, v in UNCALIBRATED.items() if f".{module}." in name):
                if value is None:
                    del tensors[name]
                else:
                    tensors[name].fill_(value)

    edit_tensors(model, edit)
    return model


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    require_vllm()
    new = tmp_path_factory.mktemp
    dense, mixture = "llama-ct-nvfp4", "qwen3moe-ct-nvfp4a16"
    return {
        "modelopt": fixture("qwen3moe-modelopt", new("model")),
        "modelopt-a16": relabelled("qwen3moe-modelopt", new("model"), weights_only),
        "modelopt-mixed": checkpoints.mix_modelopt(fixture("llama-modelopt", new("model"))),
        "modelopt-mixed-experts": relabelled("qwen3moe-modelopt", new("model"), w4a16_experts),
        "ct": fixture(dense, new("model")),
        "ct-a16": fixture(mixture, new("model")),
        "ct-mixed": relabelled(dense, new("model"), w4a4_only_in("re:.*down_proj$")),
        "ct-mixed-experts": relabelled(mixture, new("model"), w4a4_only_in("re:.*experts.*")),
        "labelled-a16": relabelled(dense, new("model"), weights_only),
        "deepseek-v4": deepseek_v4(new("model")),
        "16-bit": saved_model(new("model")),
        "overwritten": dequantised_in_place(fixture("qwen3moe-modelopt", new("model"))),
        "marked-ct": relabelled(dense, new("model"), lambda x: x.update(swap_weight_nibbles=True)),
        "marked-config": marked(fixture("qwen3moe-modelopt", new("model")), "config.json"),
        "marked-file": marked(fixture("llama-modelopt", new("model")), "hf_quant_config.json"),
        "uncalibrated-modelopt": uncalibrated(fixture("qwen3moe-modelopt", new("model"))),
        "uncalibrated-ct": uncalibrated(fixture(dense, new("model"))),
    }


def build(model, activations="", run="building:methods", variables=(), **keywords):
    variables = {"NVFP4_GEMV_ACTIVATIONS": activations} | dict(variables)
    return {"run": run, "model": model, "variables": variables} | keywords


def cpu_jobs(models):
    for name in LAYERS:
        for major in (9, 10, 12):
            yield f"{name}-{major}", build(models[name], capability=(major, 0))
    for value in ACTIVATIONS:
        yield value, build(models["modelopt"], value, capability=(10, 3))
    for case, (keywords, _, _) in LEFT.items():
        yield case, build(models["modelopt"], **keywords)
    for case, (keywords, _, _) in DEEPSEEK_V4.items():
        yield case, build(models["deepseek-v4"], **keywords)
    yield "mlps", build(models["ct"], run="mlps:gated")
    yield "not-quantised", build(models["16-bit"])
    yield from ((name, build(models[name])) for name in (*MARKED, "overwritten"))
    for name in ("uncalibrated-modelopt", "uncalibrated-ct", "labelled-a16"):
        yield name, build(models[name], "nvfp4", "building:input_scales")


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def jobs(request, tmp_path_factory, models):
    device = request.param
    # Humming would first compile for minutes. vLLM then takes Marlin, where it lacks FP4.
    engine = build(
        models["ct-mixed"], variables={"VLLM_DISABLED_KERNELS": "HummingNvFp4LinearKernel"}
    )
    engine |= {"run": "engine:run", "batches": [[PROMPT]], "options": {"enforce_eager": True}}
    with Jobs(tmp_path_factory.mktemp(f"choices-{device}"), device) as jobs:
        if device == "cpu":
            jobs.start(dict(cpu_jobs(models)) | {"engine": engine | {"capability": (10, 0)}})
        else:
            asked = {"asked": build(models["modelopt"], "16-bit")}
            jobs.start({name: build(models[name]) for name in LAYERS} | asked)
            jobs.start({"engine": engine})
        yield jobs


def assert_takes(result, kinds, reason=None):
    """Every layer of these kinds and no other, and the log says so."""
    methods = result["methods"]
    ours = {name for name, method in methods.items() if method.startswith("Nvfp4Gemv")}
    assert ours == {name for name in methods if name.rpartition(".")[2] in kinds}
    assert {name.rpartition(".")[2] for name in ours} == kinds
    *left, summary = result["log"]
    assert summary.startswith(f"nvfp4_gemv serves {len(ours) or 'no'} layers")
    assert [reason in line for line in left] == [True] * bool(reason)


def assert_leaves_w4a4_to_tensor_cores(result, name, capability):
    w4a4, w4a16 = LAYERS[name]
    if capability >= (10, 0) and w4a4:
        assert_takes(result, w4a16, ON_TENSOR_CORES)
        left = [v for k, v in result["methods"].items() if k.rpartition(".")[2] in w4a4]
        assert all(method.startswith(("ModelOpt", "CompressedTensors")) for method in left)
    else:
        assert_takes(result, w4a4 | w4a16)


@on_the_cpu
@pytest.mark.parametrize("major", [9, 10, 12])
@pytest.mark.parametrize("name", LAYERS)
def test_w4a4_layers_stay_with_vllm_on_blackwell(jobs, name, major):
    assert_leaves_w4a4_to_tensor_cores(jobs.result(f"{name}-{major}"), name, (major, 0))


@on_the_cpu
@pytest.mark.parametrize("activations", ACTIVATIONS)
def test_choosing_activations_takes_them_there_too(jobs, activations):
    result = jobs.result(activations)
    assert_takes(result, ATTENTION | EXPERTS)
    assert f"with {activations} activations" in result["log"][0]


@pytest.mark.parametrize("jobs", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
def test_the_gpus_own_capability_decides(jobs):
    capability = target_of(torch.device("cuda")).capability
    for name in LAYERS:
        assert_leaves_w4a4_to_tensor_cores(jobs.result(name), name, capability)
    assert_takes(jobs.result("asked"), ATTENTION | EXPERTS)


def test_an_engine_with_both_kinds_of_layers_is_right(jobs, models):
    result, model = jobs.result("engine"), checkpoints.plain_model(models["ct-mixed"])
    capability = target_of(torch.device(jobs.device)).capability or (10, 0)
    assert_leaves_w4a4_to_tensor_cores(result, "ct-mixed", capability)
    ((tokens, logprobs),) = result["sequences"]
    exact = centred(logits_of(model, torch.tensor([tokens[:-1]]))[0])
    with checkpoints.RoundedInputs(models["ct-mixed"]):
        rounded = centred(logits_of(model, torch.tensor([tokens[:-1]]))[0])
    # vLLM rounds the inputs of one layer at most, and the reference those of all.
    assert distance(centred(logprobs), exact) < distance(rounded, exact)


@on_the_cpu
@pytest.mark.parametrize("case", LEFT)
def test_what_is_asked_of_vllms_own_methods_stays_with_them(jobs, case):
    assert_takes(jobs.result(case), *LEFT[case][1:])


@on_the_cpu
@pytest.mark.parametrize("case", DEEPSEEK_V4)
def test_the_same_holds_for_experts_under_a_models_own_configuration(jobs, case):
    assert_takes(jobs.result(case), *DEEPSEEK_V4[case][1:])


@on_the_cpu
def test_an_activation_moves_only_if_nothing_else_reads_its_input(jobs):
    assert jobs.result("mlps")["gated"] == ["Plain", "WeighsItsResult"]


@on_the_cpu
@pytest.mark.parametrize("name", MARKED)
def test_a_mark_of_another_layout_is_refused(jobs, name):
    assert "'swap_weight_nibbles': True}, a layout that vLLM" in jobs.outcome(name)["error"]


@on_the_cpu
def test_a_label_that_a_16_bit_model_was_saved_beside_is_named(jobs):
    assert "hf_quant_config.json describes NVFP4 layers" in jobs.outcome("overwritten")["error"]


@on_the_cpu
def test_the_log_names_a_model_of_which_nothing_is_taken(jobs):
    assert jobs.result("not-quantised")["log"] == [
        "nvfp4_gemv serves no layers of TransformersForCausalLM, which has only vLLM's methods: "
        "UnquantizedEmbeddingMethod, UnquantizedLinearMethod"
    ]


@on_the_cpu
@pytest.mark.parametrize("name", ["uncalibrated-modelopt", "uncalibrated-ct"])
def test_input_scales_that_count_as_none_are_those_of_load_model(jobs, models, name):
    scales, model = jobs.result(name)["scales"], nv.load_model(models[name], device="cpu")
    parts = {"qkv_proj.": "q_proj", "gate_up_proj.": "gate_proj"}
    parts |= {"routed_experts.w13_": "gate_up_proj", "routed_experts.w2_": "down_proj"}
    assert len(scales) == 7  # of eight layers, since one has none at all
    for path, scale in scales.items():
        path = path.removesuffix("activation_scale")
        for fused, part in parts.items():
            path = path.replace(fused, part)
        assert torch.equal(scale, attrgetter(path.rstrip("."))(model).input_scale), path


@on_the_cpu
def test_a_checkpoint_labelled_w4a16_may_hold_input_scales(jobs):
    assert jobs.result("labelled-a16")["scales"] == {}
