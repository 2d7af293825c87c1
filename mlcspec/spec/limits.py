"""The largest sizes that a config may state, by its keys."""

# Well above any published model, and checked before anything of that size is allocated.
LIMITS = {
    "hidden_size": 65_536,
    "intermediate_size": 262_144,
    "num_hidden_layers": 512,
    "num_attention_heads": 1024,
    "num_key_value_heads": 1024,
    "head_dim": 512,
    "vocab_size": 2**21,
    "global_head_dim": 512,
    "num_experts": 1024,
    "num_local_experts": 1024,
    "num_experts_per_tok": 32,
    "top_k_experts": 32,
    "moe_intermediate_size": 262_144,
    "shared_expert_intermediate_size": 262_144,
    "linear_num_key_heads": 1024,
    "linear_num_value_heads": 1024,
    "linear_key_head_dim": 256,
    "linear_value_head_dim": 256,
    "linear_conv_kernel_dim": 8,
    "hidden_size_per_layer_input": 65_536,
    "block_size": 64,
    "conv_kernel_size": 8,
    "selector_top_k": 32,
}
LARGEST_SIZE = 2**24
