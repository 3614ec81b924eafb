"""Tiny models and checkpoints that several test files share."""

import io
import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from nvfp4_gemv.cli import main

FIXTURES = Path(__file__).parent / "fixtures"
CHECKPOINTS = sorted(path.parent.name for path in FIXTURES.glob("*/config.json"))
CALIBRATED = [name for name in CHECKPOINTS if "a16" not in name]  # they have input scales
TOKENS = torch.arange(3, 27).view(2, 12)
TINY = {
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def tiny_model(kind="llama", dtype=torch.bfloat16, **settings):
    torch.manual_seed(0)
    config = transformers.CONFIG_MAPPING[kind](**TINY | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, parameter in model.named_parameters():
        # As initialised, biases are zero and norms one, so losing them would go unseen.
        if name.endswith("bias") or "norm" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def logits_of(model, tokens=TOKENS):
    with torch.no_grad():
        return model(tokens.to(model.device)).logits.float().cpu()


def saved_and_opened(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def distance(result, expected):
    return float((result - expected).norm() / expected.norm())


def distance_from_expected(model, checkpoint):
    expected = load_file(FIXTURES / checkpoint / "expected.safetensors")
    return distance(logits_of(model, expected["input_ids"]), expected["logits"])


def copy_of(checkpoint, folder):
    return Path(shutil.copytree(FIXTURES / checkpoint, folder / checkpoint))


def edit_tensors(folder, edit, metadata=None):
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    edit(tensors)
    save_file(tensors, file, metadata)


def edit_json(file, edit):
    content = json.loads(file.read_text())
    edit(content)
    file.write_text(json.dumps(content))


def label_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def in_modelopts_form(tensors):
    """Those of NVFP4 layers in compressed-tensors' form are converted."""
    converted = {}
    for name, tensor in tensors.items():
        own = name.replace("weight_global_scale", "weight_scale_2").replace("_global_", "_")
        converted[own.removesuffix("_packed")] = tensor if own == name else 1 / tensor[0]
    return converted


def split_in_two(folder):
    """Alternate tensors, so that every layer straddles the shards."""
    tensors = load_file(folder / "model.safetensors")
    files = {x: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, x in enumerate(tensors)}
    for file in set(files.values()):
        save_file({x: tensors[x] for x in tensors if files[x] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()


def word_tokenizer():
    import tokenizers

    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(128)}, unk_token="w0")
    core = tokenizers.Tokenizer(words)
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{% for message in messages %}w5 {{ message.content }} {% endfor %}w6"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)


def saved_model(folder, kind="llama", **settings):
    """In 16 bits, with a tokenizer."""
    tiny_model(kind, **settings).save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return folder


def contents(folder):
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*")}
    return {name: path.is_file() and path.read_bytes() for name, path in files.items()}


def command(*arguments):
    return main(list(map(str, arguments)))


FAMILIES = {
    "llama": {},
    "deepseek_v3": {
        **{"q_lora_rank": 32, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8},
        **{"v_head_dim": 16, "num_key_value_heads": 4, "first_k_dense_replace": 1},
        **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
        **{"n_group": 1, "topk_group": 1},
    },
    "qwen3_5_text": {
        **{"layer_types": ["linear_attention", "full_attention"], "head_dim": 16},
        **{"linear_key_head_dim": 16, "linear_value_head_dim": 16},
        **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
    },
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
GEMMA4 = {
    **{"head_dim": 16, "global_head_dim": 16, "hidden_size_per_layer_input": 0},
    **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
}
