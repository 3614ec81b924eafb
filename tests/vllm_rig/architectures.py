"""Tiny models whose heads have the published sizes, since vLLM's kernels take few others."""

_COMMON = {"hidden_size": 128, "num_attention_heads": 2, "initializer_range": 0.035}

QWEN3_5 = _COMMON | {
    **{"layer_types": ["linear_attention", "full_attention"]},
    **{"head_dim": 256, "num_key_value_heads": 1},
    **{"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
DEEPSEEK_V3 = _COMMON | {
    **{"q_lora_rank": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128},
    **{"v_head_dim": 128, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
    **{"n_routed_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 64},
    **{"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1},
}
LLAMA = _COMMON | {"head_dim": 128, "num_key_value_heads": 1}
