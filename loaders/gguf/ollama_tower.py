"""A tower that Ollama keeps inside a model's own file, presented as an mmproj file."""

import re

from mlcspec.loaders.gguf.model import GgufModel

_PROJECTORS = {
    "gemma3": "gemma3",
    "gemma4": "gemma4v",
    "qwen35": "qwen3vl_merger",
    "qwen35moe": "qwen3vl_merger",
}
# Ollama's names for Gemma 3's modules, and then for Qwen's. Gemma 4's are llama.cpp's.
_NAMES = {
    "patch_embedding": "patch_embd",
    "position_embedding": "position_embd",
    "post_layernorm": "post_ln",
    "layer_norm1": "ln1",
    "layer_norm2": "ln2",
    "attn_output": "attn_out",
    "mlp.fc1": "ffn_up",
    "mlp.fc2": "ffn_down",
    "mm_input_projection": "input_projection",
    "mm_soft_emb_norm": "soft_emb_norm",
    "patch_embed": "patch_embd",
    "pos_embed": "position_embd",
    "merger.norm": "post_ln",
    "norm1": "ln1",
    "norm2": "ln2",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
    "v.merger.linear_fc1": "mm.0",
    "v.merger.linear_fc2": "mm.2",
}
_WHOLE_PARTS = re.compile(rf"\b({'|'.join(map(re.escape, _NAMES))})\b")
_COPY_OF_LIMITS = "v.clamp_data"


def tower_inside(model: GgufModel) -> GgufModel | None:
    """None if it has none of a family that we load."""
    tensors = {
        _WHOLE_PARTS.sub(lambda part: _NAMES[part[0]], name): stored
        for name, stored in model.tensors.items()
        if name.startswith(("v.", "mm.")) and name != _COPY_OF_LIMITS
    }
    kind, up = _PROJECTORS.get(model.architecture), tensors.get("v.blk.0.ffn_up.weight")
    if not (kind and up):
        return None
    own, prefix = model.metadata, f"{model.architecture}.vision."
    keys = {
        "projector_type": kind,
        "projection_dim": own.get(f"{model.architecture}.embedding_length"),
        "feed_forward_length": up.shape[0],
        "image_size": 224,  # only Gemma 3 reads it, and states its own
    }
    keys |= {key.removeprefix(prefix): own[key] for key in own if key.startswith(prefix)}
    return GgufModel(model.origin, {f"clip.vision.{k}": v for k, v in keys.items()}, tensors)
