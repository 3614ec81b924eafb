"""Tiny checkpoints in the forms that producers publish, each with its float32 model."""

import json
import re

import torch
import transformers
from model_support import FAMILIES, GEMMA4, TINY, TOKENS, logits_of
from safetensors.torch import load_file, save_file

import nvfp4_gemv as nv

FP8 = torch.float8_e4m3fn
EXPERTS, PROJECTIONS = r"\.experts\.\d", r"_proj(_\w+)?\.weight$"
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}

# Every expert is chosen, so that no rounding can tip the router's choice.
_MOE = {"num_experts_per_tok": 4, "moe_intermediate_size": 48}
_LATENT = TINY | FAMILIES["deepseek_v3"] | _MOE
_TOWER = {"hidden_size": 32, "intermediate_size": 48, "patch_size": 4}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64}
_HYBRID = TINY | FAMILIES["qwen3_5_text"]
ARCHITECTURES = {
    "llama": TINY,
    "hrm_text": TINY | {"num_key_value_heads": 4, "head_dim": 16},
    "qwen3_moe": TINY | _MOE | {"num_experts": 4},
    "mixtral": TINY | {"num_local_experts": 2},
    "gemma4_text": TINY | GEMMA4 | {"top_k_experts": 4},
    "gpt_oss": TINY | _MOE | {"num_local_experts": 4, "head_dim": 16, "swiglu_limit": 1.0},
    "llama4_text": TINY | {"num_local_experts": 2, "num_experts_per_tok": 2, "head_dim": 16},
    "minimax_m3_vl": {
        "text_config": TINY | _MOE | {"num_local_experts": 4, "head_dim": 16, "rotary_dim": 8},
        "vision_config": _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2},
        "projector_hidden_size": 32,
    },
    "deepseek_v4": TINY
    | _MOE
    | {"n_routed_experts": 4, "num_key_value_heads": 1, "head_dim": 64, "swiglu_limit": 0.5}
    | {"q_lora_rank": 32, "o_lora_rank": 32, "o_groups": 2, "mlp_layer_types": ["moe"] * 2}
    | {"index_n_heads": 2, "index_head_dim": 32}
    | {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"]},
    "glm5_next": {
        "text_config": _LATENT
        | {"qk_rope_head_dim": 0, "index_head_dim": 16, "index_n_heads": 2}
        | {"layer_types": _HYBRID["layer_types"], "mlp_layer_types": ["dense", "sparse"]}
        | {"linear_head_dim": 16, "linear_num_heads": 4},
        "vision_config": _QWEN_TOWER | {"projection_intermediate_size": 48},
    },
    "kimi_k25": {
        "text_config": _LATENT | {"model_type": "deepseek_v3"},
        "vision_config": _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2},
        "projection_hidden_size": 32,
    },
    "qwen3_5": {"text_config": _HYBRID, "vision_config": _QWEN_TOWER},
    "gemma4_unified": {
        "text_config": TINY | {"head_dim": 16, "global_head_dim": 16, "pad_token_id": 0},
        "vision_config": {"patch_size": 4, "mm_embed_dim": 64, "output_proj_dims": 64},
    },
}


def plain_model(kind, **settings):
    """In float32, with values that bfloat16 holds, and large enough that every layer matters."""
    torch.manual_seed(0)
    own = json.loads(json.dumps({"tie_word_embeddings": False} | ARCHITECTURES[kind] | settings))
    is_text = "text_config" not in own
    auto = (
        transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText
    )
    model = auto.from_config(transformers.CONFIG_MAPPING[kind](**own), dtype=torch.float32)
    for name, parameter in model.requires_grad_(False).named_parameters():
        if parameter.dim() > 1 and not re.search("conv|A_log|patch_embed", name):
            parameter.normal_(0, parameter.shape[-1] ** -0.5)
        elif "norm" in name or name.endswith("bias"):
            parameter += 0.1 * torch.randn_like(parameter)
        parameter.copy_(parameter.bfloat16())
    return model.eval()


# Each format takes [..., N, K], and gives its tensors by their endings, and their exact values.
def modelopt(values):
    packed = nv.quantize(values)
    scales = {"weight_scale": packed.scales, "weight_scale_2": packed.global_scale}
    return {"weight": packed.data, "input_scale": torch.tensor(0.03)} | scales, packed.dequantize()


def compressed(values):
    tensors, exact = modelopt(values)
    scales = {"weight_scale": tensors["weight_scale"]}
    scales["weight_global_scale"] = 1 / tensors["weight_scale_2"].view(1)
    return {"weight_packed": tensors["weight"]} | scales, exact


def fp8(rows=None, columns=None, dtype=torch.float32, ending="weight_scale"):
    """A scale covers so many rows and columns, or all. uint8 stands for E8M0 as bytes."""

    def encode(values):
        (n, k), is_power = values.shape, dtype.itemsize == 1
        places = torch.arange(n)[:, None] // (rows or n), torch.arange(k) // (columns or k)
        scales = values.abs().max() / 400 * (2 + 4 * torch.rand([x.max() + 1 for x in places]))
        scales = scales.to(torch.float8_e8m0fnu if is_power else dtype)
        each = scales.float()[places]
        codes, scales = (values / each).to(FP8), scales if rows else scales.view(())
        return {"weight": codes, ending: scales.view(dtype)}, codes.float() * each

    return encode


def write(folder, model, tensors, label, **settings):
    model.config.save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text()) | {"dtype": "bfloat16"}
    config |= {"architectures": [type(model).__name__], "quantization_config": label} | settings
    (folder / "config.json").write_text(json.dumps(config))
    copies = {name: x.contiguous().clone() for name, x in tensors.items()}
    save_file(copies, folder / "model.safetensors", {"format": "pt"})
    return folder


def release(folder, kind, formats, **settings):
    """The model and its tensors, under the names that transformers saves.

    `formats` maps a pattern of names to a format, and the first match wins.
    """
    model = plain_model(kind, **settings)
    model.save_pretrained(folder)
    dense, tensors = load_file(folder / "model.safetensors"), {}
    for name, values in dense.items():
        encode = next((x for pattern, x in formats.items() if re.search(pattern, name)), None)
        if encode and name.endswith("weight") and values.dim() > 1:
            parts, dense[name] = encode(values)
            tensors |= {name.removesuffix("weight") + ending: x for ending, x in parts.items()}
        else:
            tensors[name] = values.bfloat16() if values.is_floating_point() else values.clone()
    options = {"config": model.config, "state_dict": {name: x.clone() for name, x in dense.items()}}
    return type(model).from_pretrained(None, dtype=torch.float32, **options), tensors


def renamed(tensors, old, new):
    return {re.sub(old, new, name): tensor for name, tensor in tensors.items()}


def assert_logits(model, reference):
    """bfloat16 is off by about 0.015, and quantising by 0.2."""
    for tokens in (TOKENS, TOKENS[:1, :1]):
        result, expected = logits_of(model, tokens), logits_of(reference, tokens)
        assert ((result - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.8) < 0.05
