"""TRL, lm-eval and diffusers on packed models, from the real packages."""

import copy

import pytest
import torch
import transformers
from model_support import distance, logits_of, tiny_model, word_tokenizer

import nvfp4_gemv as nv

# They warn of much that is not ours.
pytestmark = pytest.mark.filterwarnings("ignore")
MOE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def saved(folder, kind, **settings):
    """With a packed head."""
    tokenizer = word_tokenizer()
    tokenizer.pad_token, tokenizer.eos_token = "w0", "w2"
    model = nv.quantize_model(tiny_model(kind, **settings), skip=())
    nv.save_model(model, folder, tokenizer=tokenizer)
    return str(folder), tokenizer


ROWS = {
    "SFT": {"text": "w3 w9 w4 w70 w12 w8"},
    "DPO": {"prompt": "w3 w9", "chosen": " w4 w70 w12", "rejected": " w50 w51"},
}


@pytest.mark.parametrize("method", ROWS)
@pytest.mark.parametrize("by_path", [False, True])
def test_trls_trainers(tmp_path, method, by_path, restored_transformers):
    trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
    path, tokenizer = saved(tmp_path / "model", "llama")
    nv.register_transformers()
    options = {"max_steps": 6, "learning_rate": 0.01, "logging_steps": 1, "use_cpu": True}
    trainer = getattr(trl, f"{method}Trainer")(
        path if by_path else nv.load_model(path, device="cpu"),
        args=getattr(trl, f"{method}Config")(str(tmp_path / "run"), report_to=[], **options),
        train_dataset=datasets.Dataset.from_list([ROWS[method]] * 2),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert losses[-1] < 0.9 * losses[0]
    assert isinstance(trainer.model.get_output_embeddings(), nv.NVFP4Linear)
    base = nv.load_model(path, device="cpu")
    loaded = peft.PeftModel.from_pretrained(base, tmp_path / "run/checkpoint-6")
    assert distance(logits_of(loaded), logits_of(trainer.model.eval())) < 0.03


def test_lm_eval_opens_a_mixture_by_its_path(tmp_path, restored_transformers):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    path, _ = saved(tmp_path, "qwen3_moe", **MOE)
    nv.register_transformers()
    harness = HFLM(pretrained=path, device="cpu")
    ((score, _),) = harness.loglikelihood([Instance("loglikelihood", {}, ("w3 w9", " w4"), 0)])
    logits = logits_of(nv.load_model(path, device="cpu"), torch.tensor([[3, 9]]))
    assert score == pytest.approx(float(logits[0, -1].log_softmax(0)[4]), rel=0.01)
    assert isinstance(harness.model, transformers.Qwen3MoeForCausalLM)
    assert isinstance(harness.model.lm_head, nv.NVFP4Linear)


def test_a_diffusers_transformer_runs_and_refuses_to_save(tmp_path):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1, "sample_size": 8}
    plain = diffusers.DiTTransformer2DModel(**sizes, num_embeds_ada_norm=4).bfloat16().eval()
    model = nv.quantize_model(copy.deepcopy(plain))
    inputs = torch.randn(1, 4, 8, 8).bfloat16(), torch.tensor([5]), torch.tensor([1])
    with pytest.raises(ValueError, match="save_pretrained cannot write"):
        model.save_pretrained(tmp_path)
    with torch.no_grad():
        result = model(*inputs).sample.float()
        assert 0.01 < distance(result, plain(*inputs).sample.float()) < 0.3
        assert distance(result, nv.dequantize_model(model)(*inputs).sample.float()) < 0.02
    model.save_pretrained(tmp_path)
    assert (tmp_path / "config.json").exists()
