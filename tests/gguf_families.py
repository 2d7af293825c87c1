"""The families' tiny checkpoints, each with what its GGUF file holds."""

import numpy as np

from checkpoints import FAMILIES, load, noise, save, without
from gguf_files import converted
from mlcspec.loaders.files.source import Source
from mlcspec.loaders.files.weight_files import WeightFiles
from mlcspec.loaders.quantized.methods import read_scheme

YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
EXPERTS = {"expert_count": 6, "expert_used_count": 2, "expert_feed_forward_length": 24}
QWEN35 = {"rope.dimension_count": 8}
GEMMA4 = {"attention.key_length_swa": 16, "attention.sliding_window": 12}
GEMMA4 |= {"final_logit_softcapping": 3.0}
GEMMA3 = {"attention.sliding_window": 12, "attention.sliding_window_pattern": [True, False, True]}
GEMMA3 |= {"rope.freq_base": 1e6, "rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
MINISTRAL = YARN | {"rope.scaling.factor": 16.0, "rope.scaling.original_context_length": 16}
# fixture: (architecture, its own keys, the config's changes to what a file can hold)
CASES = {
    "odd_llama": ("llama", {"rope.scaling.type": "linear", "rope.scaling.factor": 4.0}, {}),
    "ministral3": (
        "mistral3",
        MINISTRAL | {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.3},
        {},
    ),
    "smollm3": ("smollm3", {"rope.freq_base": 2e6}, {}),
    "granite": (
        "granite",
        {"attention.scale": 0.125, "embedding_scale": 3.0, "residual_scale": 0.6}
        | {"logit_scale": 2.0},
        {},
    ),
    "phi3": (
        "phi3",
        {"attention.sliding_window": 20, "rope.dimension_count": 12}
        | {"rope.scaling.original_context_length": 32, "rope.scaling.attn_factor": 1.25},
        {"rope_scaling": {"attention_factor": 1.25}},
    ),
    "qwen2": ("qwen2", {}, {"use_sliding_window": False}),
    "yarn": ("qwen3", YARN | {"rope.scaling.original_context_length": 32}, {}),
    "qwen3_moe": ("qwen3moe", EXPERTS, {"norm_topk_prob": True}),
    "qwen3_5": ("qwen35", QWEN35, {}),
    "qwen3_5_moe": (
        "qwen35moe",
        QWEN35
        | {"expert_count": 5, "expert_used_count": 2, "expert_feed_forward_length": 32}
        | {"expert_shared_feed_forward_length": 40},
        {"linear_num_value_heads": 4, "linear_value_head_dim": 16},
    ),
    "gemma2": (
        "gemma2",
        {"attention.sliding_window": 12, "attn_logit_softcapping": 2.0}
        | {"final_logit_softcapping": 3.0},
        {"query_pre_attn_scalar": 16},
    ),
    "gemma3": ("gemma3", GEMMA3, {"query_pre_attn_scalar": 8}),
    "gemma4": (
        "gemma4",
        GEMMA4
        | {"attention.sliding_window_pattern": [True, False, True, True, False]}
        | {"attention.shared_kv_layers": 2, "embedding_length_per_layer_input": 32},
        {},
    ),
    "gemma4_moe": (
        "gemma4",
        GEMMA4
        | EXPERTS
        | {"attention.sliding_window_pattern": [True, False], "attention.head_count_kv": [2, 1]}
        | {"embedding_length_per_layer_input": 8},
        {"rope_parameters": None},
    ),
    "qwen2_5_vl": ("qwen2vl", {}, {}),
    "qwen3_vl": ("qwen3vl", {}, {}),
    "qwen3_next": (
        "qwen3next",
        {"rope.dimension_count": 4, "expert_count": 5, "expert_used_count": 2}
        | {"expert_feed_forward_length": 32, "expert_shared_feed_forward_length": 32},
        {},
    ),
    "gpt_oss": (
        "gpt-oss",
        YARN
        | {"rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 32}
        | {"expert_count": 5, "expert_used_count": 2, "expert_feed_forward_length": 64}
        | {"attention.sliding_window": 12},
        {},
    ),
}


def original(folder, name):
    """The checkpoint, and the metadata and tensors of its file."""
    architecture, keys, changes = CASES[name]
    source = Source.find(FAMILIES / name)
    config, tensors = source.json("config.json"), WeightFiles(source).arrays
    tensors = without(read_scheme(source).joined(tensors, name), "activation_scale")
    text = config.get("text_config", config)
    for key, value in changes.items():
        text[key] = text[key] | value if isinstance(value, dict) else value
    tensors = {key: tensor.astype(np.float32) for key, tensor in tensors.items()}
    config.pop("quantization_config", None)
    if name == "gpt_oss":  # in floats, it has its experts' inputs first
        stacks = {key: tensor for key, tensor in tensors.items() if key.endswith("_proj")}
        tensors |= {key: t.reshape(5, -1, t.shape[1]).mT.copy() for key, t in stacks.items()}
    if name == "qwen3_5_moe":  # with two value heads to each of two key heads
        shapes = {"in_proj_a.weight": (4, 32), "in_proj_b.weight": (4, 32), "norm.weight": (16,)}
        for seed, (key, shape) in enumerate((shapes | {"A_log": (4,), "dt_bias": (4,)}).items()):
            tensors[f"model.language_model.layers.0.linear_attn.{key}"] = noise(*shape, seed=seed)
    metadata, stored = converted(save(folder, config, tensors), architecture, keys)
    if name == "phi3":
        for kind in ("long", "short"):
            stored[f"rope_factors_{kind}.weight"] = np.float32(
                text["rope_scaling"][f"{kind}_factor"]
            )
    if architecture == "gemma4":
        stored["rope_freqs.weight"] = np.float32([1] * 4 + [1e30] * 12)
    return load(folder), metadata, stored
