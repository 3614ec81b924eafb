"""`generate` replays a graph for each token, and gives what it would without one."""

import copy
import gc
import logging
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from model_support import FAMILIES, FIXTURES, distance, saved_and_opened, tiny_model, word_tokenizer
from recorded_graph import replay_on_the_cpu

import nvfp4_gemv as nv
from nvfp4_gemv.integrations.transformers import capturing, fixed_cache, replay

PROMPT = torch.tensor([[5, 9, 77, 3, 14, 8], [0, 0, 0, 31, 4, 60]])
COUNT = 20
REPLAYED = COUNT - 2 - replay.EAGER_STEPS  # the prompt gives one token, and the rehearsal another
KINDS = {
    "dense": ("llama", {}),
    "biases": ("qwen2", {}),
    # Every expert is chosen, so that no rounding can tip a router's choice.
    "mixture": ("mixtral", {"num_local_experts": 3, "num_experts_per_tok": 3}),
    "sliding": ("mistral", {"sliding_window": 4}),
    "both windows": (
        "gemma3_text",
        {
            "head_dim": 16,
            "sliding_window": 9,
            "layer_types": ["sliding_attention", "full_attention"],
        },
    ),
    "hybrid": ("qwen3_5_text", FAMILIES["qwen3_5_text"]),
    "latent": ("deepseek_v3", FAMILIES["deepseek_v3"] | {"num_experts_per_tok": 4}),
    "sinks": ("gpt_oss", {"num_local_experts": 4, "head_dim": 16, "sliding_window": 4}),
}


@pytest.fixture
def replays(device, monkeypatch, caplog):
    """Has an item for each replay."""
    if device == "cpu":
        replay_on_the_cpu(monkeypatch)
    caplog.set_level(logging.INFO, replay.__name__)
    seen, graph_class = [], capturing.Graph

    def counted(*arguments):
        graph = graph_class(*arguments)
        run = graph.replay
        graph.replay = lambda: seen.append(threading.get_ident()) or run()
        return graph

    monkeypatch.setattr(capturing, "Graph", counted)
    return seen


def packed(device, name="dense", **settings):
    kind, own = KINDS[name]
    model = tiny_model(
        kind, eos_token_id=None, pad_token_id=0, initializer_range=0.06, **own | settings
    )
    return nv.quantize_model(model.to(device))


def generated(model, prompt=PROMPT[:1], **options):
    prompt, usual = prompt.to(model.device), {"max_new_tokens": COUNT, "output_logits": True}
    inputs = {"input_ids": prompt, "attention_mask": (prompt != 0).long()}
    return model.generate(**inputs, **usual | {"return_dict_in_generate": True} | options)


def assert_as_eager(model, output, prompt=PROMPT[:1]):
    """Eager steps are made to follow the same text, so that a near tie cannot part the two."""
    text = output.sequences.tolist()
    options = {"prefix_allowed_tokens_fn": lambda row, tokens: [text[row][len(tokens)]]}
    eager = generated(
        model, prompt, disable_compile=True, max_new_tokens=len(output.logits), **options
    )
    assert max(map(distance, output.logits, eager.logits)) < 0.04
    return eager


def cache_of(output):
    return output.get("cache") or output.get("past_key_values")


@pytest.mark.parametrize("rows", [1, 2], ids=["alone", "left padding"])
@pytest.mark.parametrize("name", KINDS)
def test_each_steps_logits_and_the_cache_are_the_eager_ones(device, replays, name, rows):
    model = packed(device, name)
    output = generated(model, PROMPT[:rows])
    assert len(replays) == REPLAYED
    eager = assert_as_eager(model, output, PROMPT[:rows])
    assert len(replays) == REPLAYED
    for ours, theirs in zip(cache_of(output).layers, cache_of(eager).layers, strict=True):
        assert type(ours) is type(theirs)
        if hasattr(ours, "keys"):
            assert ours.get_seq_length() == theirs.get_seq_length()
            assert distance(ours.values[:1].float(), theirs.values[:1].float()) < 0.04
    assert not any("forward" in vars(x) or vars(x).get("static_weight") for x in model.modules())


@pytest.mark.parametrize("padding", [(0, 300), (200, 500)], ids=["on the left", "inside"])
@pytest.mark.parametrize("settings", [{}, {"sliding_window": 333}], ids=["whole", "window"])
def test_long_texts_with_padding(device, replays, settings, padding):
    model = packed(device, "sliding", **{"sliding_window": None, "head_dim": 64} | settings)
    prompt = torch.randint(1, 99, (3, 700))
    prompt[1, slice(*padding)] = 0
    assert_as_eager(model, generated(model, prompt), prompt)
    assert len(replays) == REPLAYED


@pytest.mark.parametrize("name", ["dense", "both windows", "hybrid"])
def test_the_cache_grows_with_the_text(device, replays, name, monkeypatch):
    monkeypatch.setattr(fixed_cache, "_LENGTH_STEP", 8)
    monkeypatch.setattr(replay, "_MOST_ROOM", 8)
    model = packed(device, name)
    stop = transformers.MaxLengthCriteria(46)
    output = generated(model, PROMPT, max_new_tokens=10**6, stopping_criteria=[stop])
    assert 25 < len(replays) < 35  # each further capture has a rehearsal
    keys = cache_of(output).layers[-1].keys
    assert keys.untyped_storage().nbytes() < 1.5 * keys.nbytes
    assert_as_eager(model, output, PROMPT)


def test_a_returned_cache_serves_the_next_call(device, replays):
    model = packed(device, "hybrid")
    first = generated(model, bad_words_ids=[[0]])
    name = "cache" if "cache" in first else "past_key_values"
    second = generated(model, first.sequences, **{name: copy.deepcopy(first[name])})
    assert len(replays) == 2 * REPLAYED
    assert_as_eager(model, second, first.sequences)


def test_adapters_that_change_between_calls(device, replays):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules="all-linear", lora_alpha=2, init_lora_weights=False)
    model, outputs = peft.get_peft_model(packed(device), config), []
    model.add_adapter("other", copy.deepcopy(config))
    for change in (
        lambda: None,
        lambda: model.set_adapter("other"),
        lambda: [x.data.mul_(2) for x in model.parameters() if x.requires_grad],
    ):
        change()
        outputs.append(generated(model))
        assert_as_eager(model, outputs[-1])
    assert len(replays) == 3 * REPLAYED
    assert distance(outputs[1].logits[0], outputs[2].logits[0]) > 0.1


def test_a_graph_casts_an_adapters_weights_itself(device, replays, monkeypatch):
    """The copies that autocast keeps are freed when any thread leaves its own autocast."""
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(packed(device), peft.LoraConfig(target_modules=["o_proj"]))
    run, caches = replay._FixedStep.run, []

    def noting(step):
        caches.append(torch.is_autocast_cache_enabled())
        return run(step)

    monkeypatch.setattr(replay._FixedStep, "run", noting)
    with torch.autocast(device, torch.bfloat16):
        assert_as_eager(model, generated(model))
        assert torch.is_autocast_cache_enabled()
    assert caches == [False, False] and len(replays) == REPLAYED


class Streamer(list):
    put = list.append

    def end(self):
        self.append(torch.tensor(-1))


@pytest.mark.parametrize("has_own_criterion", [False, True])
def test_streamers_criteria_and_sampling(device, replays, has_own_criterion):
    model, streamer, lengths = packed(device), Streamer(), []

    def criterion(tokens, scores):
        lengths.append(tokens.shape[1])
        return torch.tensor([False], device=device)

    options = {
        "do_sample": True,
        "top_k": 0,
        "return_dict_in_generate": False,
        "output_logits": False,
    }
    torch.manual_seed(0)
    stop = {"eos_token_id": list(range(64)), "min_new_tokens": 12, "max_new_tokens": 99}
    stop["stopping_criteria"] = [criterion] if has_own_criterion else []
    text = generated(model, streamer=streamer, **options, **stop)[0].tolist()
    assert text[-1] < 64 <= min(text[6:-1]) and len(replays) >= 8
    assert torch.cat([x.flatten() for x in streamer]).tolist() == [*text, -1]
    assert lengths == list(range(7, len(text) + 1)) * has_own_criterion
    assert len(set(text[6:])) > 8


def test_allowed_tokens_are_not_asked_for_after_the_end(device, replays, monkeypatch):
    if deferred := getattr(transformers.generation.utils, "DeferredStopCheck", None):
        supports, gpu = deferred.is_supported, torch.device("cuda")
        monkeypatch.setattr(deferred, "is_supported", lambda _, *x, **y: supports(gpu, *x, **y))
    text = [*PROMPT[0].tolist(), *range(20, 30), 2]
    options = {"return_dict_in_generate": False, "output_logits": False, "eos_token_id": 2}
    options["prefix_allowed_tokens_fn"] = lambda row, tokens: [text[len(tokens)]]
    assert generated(packed(device), **options).tolist() == [text]
    assert replays


class Counting(torch.nn.Identity):
    """A user's own module."""


EAGER_CASES = {
    "a short call": ({"max_new_tokens": 8}, None),
    "the switch": ({"disable_compile": True}, None),
    "hidden states": ({"output_hidden_states": True}, None),
    "beams": ({"num_beams": 2}, None),
    "no cache": ({"use_cache": False}, None),
    "a hook": ({}, lambda model: model.model.norm.register_forward_hook(lambda *unused: None)),
    "a module of the user's": ({}, lambda model: model.add_module("counting", Counting())),
    "offloading": ({}, lambda x: pytest.importorskip("accelerate").cpu_offload(x.model.layers[1])),
}


@pytest.mark.parametrize("case", EAGER_CASES)
def test_what_a_replay_cannot_honour_is_eager(device, replays, case):
    model, (options, change) = packed(device), EAGER_CASES[case]
    if change:
        change(model)
    output = generated(model, **options)
    assert not replays
    eager = generated(model, **options | {"disable_compile": True})
    assert torch.equal(output.sequences, eager.sequences)


def test_attentions_dropout_is_eager(device, replays):
    model = packed(device, attention_dropout=0.5)
    generated(model.train())
    assert not replays
    generated(model.eval())
    assert replays


def test_a_window_that_only_the_cache_applies_is_eager(device, replays):
    model = packed(device, sliding_window=4)
    assert_as_eager(model, generated(model))
    assert not replays


def test_a_model_that_declares_no_fixed_cache_is_eager(device, replays):
    """GPT-Neo counts its window back from the cache's end, which a fixed one has moved."""
    settings = {"attention_types": [[["global", "local"], 1]], "num_layers": 2, "window_size": 4}
    model = tiny_model("gpt_neo", eos_token_id=None, initializer_range=0.06, **settings)
    model = nv.quantize_model(model.to(device))
    assert_as_eager(model, generated(model))
    assert not replays


def test_text_in_a_model_that_also_sees(device, replays):
    text = tiny_model("gemma3_text", **KINDS["both windows"][1]).config
    vision = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, image_token_index=2)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model = nv.quantize_model(model.eval().to(device))
    model.generation_config.eos_token_id = None
    assert_as_eager(model, generated(model, PROMPT), PROMPT)
    assert len(replays) == REPLAYED


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_model_that_syncs_is_eager(device, replays, caplog, mode):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = packed(device, rope_parameters=rope, max_position_embeddings=16)
    with mode():
        assert_as_eager(model, generated(model))
    assert not replays and "without a graph" not in caplog.text  # as after a failed capture


@pytest.mark.parametrize("name", ["dense", "mixture", "hybrid"])
def test_inference_mode(device, replays, name):
    model = packed(device, name)
    with torch.inference_mode():
        assert_as_eager(model, generated(model, PROMPT), PROMPT)
    assert len(replays) == REPLAYED


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("at", [0, 1], ids=["rehearsal", "capture"])
def test_an_error_inside_a_step(device, replays, monkeypatch, error, at):
    model, run, calls = packed(device, "hybrid"), replay._FixedStep.run, []

    def failing(step):
        calls.append(1)
        output = run(step)
        if len(calls) == at + 1:
            raise error
        return output

    monkeypatch.setattr(replay._FixedStep, "run", failing)
    if error is KeyboardInterrupt:
        with pytest.raises(KeyboardInterrupt):
            generated(model)
    else:
        assert_as_eager(model, generated(model))
    assert not replays
    assert_as_eager(model, generated(model, do_sample=True))
    assert replays


def test_a_kept_traceback_does_not_stop_later_replays(device, replays):
    def interrupt(tokens, scores):
        raise KeyboardInterrupt

    model = packed(device)
    with pytest.raises(KeyboardInterrupt) as kept:
        generated(model, do_sample=True, stopping_criteria=[interrupt])
    generated(model)
    assert len(replays) == REPLAYED
    del kept


@pytest.mark.parametrize("samples", [False, True])
def test_two_threads(device, replays, samples):
    model, prompts = packed(device), [PROMPT[:1], PROMPT, PROMPT[1:], PROMPT.flip(0)]
    with ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda x: generated(model, x, do_sample=samples), prompts))
    assert samples or len(set(replays)) == 2
    for output, prompt in zip(outputs, prompts, strict=True):
        assert_as_eager(model, output, prompt)


def test_a_pipeline_and_copies_replay_and_the_model_is_freed(device, replays):
    model, plain = (
        nv.load_model(FIXTURES / "llama-ct-mixed", device=device),
        tiny_model().to(device),
    )
    pipeline = transformers.pipeline(
        "text-generation", model, tokenizer=word_tokenizer(), device=device
    )
    pipeline("w7 w8", min_new_tokens=COUNT, max_new_tokens=COUNT)
    del pipeline
    for other in (copy.deepcopy(model), saved_and_opened(model), plain):
        generated(other, min_new_tokens=COUNT)
    assert 3 * REPLAYED <= len(replays) <= 3 * REPLAYED + 1
    gc.collect()
    generated(model, min_new_tokens=COUNT)
    weight = weakref.ref(model.model.layers[0].self_attn.o_proj.weight.codes)
    del model
    assert weight() is None or device == "cpu"  # the stand-in for a graph holds its operands


@pytest.mark.gpu
def test_calls_leave_no_memory_behind():
    model = packed("cuda")

    def after_some_calls():
        for _ in range(4):
            generated(model)
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    assert after_some_calls() == after_some_calls()
