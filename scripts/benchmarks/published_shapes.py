"""The configs of some published models, but for what their families have by default."""

BASELINE = "SmolLM2-1.7B"
CONFIGS = {
    BASELINE: {
        "model_type": "llama",
        "num_hidden_layers": 24,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "vocab_size": 49152,
        "tie_word_embeddings": True,
    },
    "Qwen3.5-2B": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 24,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
        "mtp_num_hidden_layers": 0,
    },
    "Gemma-4-E2B": {
        "model_type": "gemma4_text",
        "num_hidden_layers": 35,
        "hidden_size": 1536,
        "intermediate_size": 6144,
        "num_key_value_heads": 1,
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
        "final_logit_softcapping": 30,
    },
    "Qwen3-30B-A3B/12-layers": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 12,
        "head_dim": 128,
        "norm_topk_prob": True,
    },
}
