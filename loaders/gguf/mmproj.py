"""An mmproj file, presented as the configs and the tensors of the checkpoint that it came from."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlcspec.errors import MlcspecError
from mlcspec.loaders.arrays import LazyArray
from mlcspec.loaders.gguf.blocks import as_matrix
from mlcspec.loaders.gguf.model import GgufModel
from mlcspec.spec.model import ModelSpec

# By projector type: the model_type of its checkpoint, and the start of its text model's.
_TYPES = {
    "idefics3": ("idefics3", "llama"),
    "gemma3": ("gemma3", "gemma3"),
    "gemma4v": ("gemma4", "gemma4"),
    "gemma4uv": ("gemma4_unified", "gemma4"),
    "qwen3vl_merger": ("qwen3_5", "qwen3_5"),
}
_PROJECTIONS = {f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"}
_SIGLIP = _PROJECTIONS | {
    "v.patch_embd": "embeddings.patch_embedding",
    "v.position_embd": "embeddings.position_embedding",
    "v.post_ln": "post_layernorm",
    "v.blk": "encoder.layers",
    "ln1": "layer_norm1",
    "ln2": "layer_norm2",
    "attn_out": "self_attn.out_proj",
    "ffn_up": "mlp.fc1",
    "ffn_down": "mlp.fc2",
    "mm.model.fc": "modality_projection.proj",
    "mm.input_projection.weight": "mm_input_projection_weight",
    "mm.soft_emb_norm": "mm_soft_emb_norm",
}
_QWEN = {
    "v.patch_embd": "patch_embed.proj",
    "v.position_embd": "pos_embed",
    "v.post_ln": "merger.norm",
    "v.blk": "blocks",
    "ln1": "norm1",
    "ln2": "norm2",
    **{f"attn_{name}": f"attn.{name}" for name in ("qkv", *"qkv")},
    "attn_out": "attn.proj",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
    "mm.0": "merger.linear_fc1",
    "mm.2": "merger.linear_fc2",
}
_GEMMA4 = _PROJECTIONS | {
    "v.patch_embd": "patch_embedder.input_proj",
    "v.position_embd.weight": "patch_embedder.position_embedding_table",
    "v.std_bias": "std_bias",
    "v.std_scale": "std_scale",
    "v.blk": "encoder.layers",
    "ln1": "input_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_out": "self_attn.o_proj",
    "attn_post_norm": "post_attention_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    "mm.input_projection": "embedding_projection",
}
_UNIFIED = {
    "v.patch_norm.1": "patch_ln1",
    "v.patch_embd": "patch_dense",
    "v.patch_norm.2": "patch_ln2",
    "v.position_embd.weight": "pos_embedding",
    "v.patch_norm.3": "pos_norm",
    "mm.input_projection": "embedding_projection",
}
_NAMES = {
    "idefics3": ("vision_model.", _SIGLIP),
    "gemma3": ("vision_tower.", _SIGLIP),
    "gemma4": ("vision_tower.", _GEMMA4),
    "gemma4_unified": ("vision_embedder.", _UNIFIED),
    "qwen3_5": ("visual.", _QWEN),
}
_AUDIO = ("a.", "mm.a.")
_KERNELS = "v.patch_embd.weight"


class Mmproj:
    def __init__(self, file: GgufModel, model: GgufModel, text: ModelSpec) -> None:
        """`model` and `text` are the language model."""
        self._file, path = file, file.origin
        self._fields = fields = file.fields("clip.vision")
        kind = fields.text("projector_type") or file.fields("clip").text("projector_type") or ""
        self._type, family = _TYPES.get(kind, ("", ""))
        if not self._type or not text.family.startswith(family):
            raise MlcspecError(
                f"{path} is of the type {kind or '(none)'}, which is not supported with a "
                f"{model.architecture} model."
            )
        if fields.size("projection_dim") != text.hidden_size:
            raise MlcspecError(f"{path} was made for a model of another width.")
        sections = model.fields(model.architecture).values.get("rope.dimension_sections")
        self.config = self._config(text, sections[:3] if isinstance(sections, list) else None)
        self.processing: dict[str, Any] = {
            key: fields.values.get(key) for key in ("image_mean", "image_std")
        }
        # Its own token for a row lies past the end of some files' vocabularies.
        self.processing["image_token"] = "<pad>"
        if self._type == "idefics3" and fields.has("preproc_image_size"):
            self.processing["size"] = {"longest_edge": fields.size("preproc_image_size")}
        fields.check()

    def _config(self, text: ModelSpec, mrope_section: list[Any] | None) -> dict[str, Any]:
        """With the keys of every family, each of which reads its own."""
        fields, tensors = self._fields, self._file.tensors
        hidden, patch, side = map(fields.size, ("embedding_length", "patch_size", "image_size"))
        heads, layers, inner = (
            fields.size(key, least=int(self._type != "gemma4_unified"))  # which has no layers
            for key in ("attention.head_count", "block_count", "feed_forward_length")
        )
        merge = fields.size("projector.scale_factor", 3 if "gemma4" in self._type else 4)
        queries, keys = (self._size(f"v.blk.0.attn_{name}.weight", 0) for name in "qk")
        eps = fields.number("attention.layer_norm_epsilon", 1e-6)
        positions = self._size("v.position_embd.weight", 1)
        vision = {
            **dict.fromkeys(("hidden_size", "mm_embed_dim"), hidden),
            "intermediate_size": inner,
            "patch_size": patch,
            "image_size": side,
            **dict.fromkeys(("num_hidden_layers", "depth"), layers),
            **dict.fromkeys(("num_attention_heads", "num_heads"), heads),
            "num_key_value_heads": heads * keys // queries if keys and queries else heads,
            **dict.fromkeys(("layer_norm_eps", "rms_norm_eps"), float(f"{eps:.6g}")),
            "head_dim": self._size("v.blk.0.attn_q_norm.weight", 0),
            "spatial_merge_size": fields.size("spatial_merge_size", 2),
            "num_position_embeddings": self._size("v.position_embd.weight", 0),
            **dict.fromkeys(("position_embedding_size", "mm_posemb_size"), positions),
            "pooling_kernel_size": merge,
            "use_clipped_linears": "v.blk.0.attn_q.input_min" in tensors,
            "standardize": "v.std_bias" in tensors,
        }
        # No file says so, but of Gemma 4 only E2B and E4B are causal, and have such embeddings.
        both_ways = None if text.token_width else "vision"
        rope = {"mrope_section": mrope_section}
        return {
            "model_type": self._type,
            "vision_config": vision,
            "text_config": {"use_bidirectional_attention": both_ways, "rope_parameters": rope},
            "scale_factor": merge,
            "mm_tokens_per_image": max(side // patch // merge, 1) ** 2,
        }

    def arrays(self) -> dict[str, LazyArray]:
        prefix, names = _NAMES[self._type]
        up = self._size("v.blk.0.ffn_up.weight", -1)
        if up and up != self._fields.size("embedding_length"):  # early files have these two swapped
            names = names | {"ffn_up": names["ffn_down"], "ffn_down": names["ffn_up"]}
        whole_parts = re.compile(rf"\b({'|'.join(map(re.escape, names))})\b")
        arrays = {}
        for name, array in self._restored():
            name = whole_parts.sub(lambda part: names[part[0]], name)
            if self._type == "gemma4" and name.startswith("encoder."):
                name = name.replace("_proj.weight", "_proj.linear.weight")
            arrays[prefix + name] = array
        return arrays

    def _restored(self) -> Iterator[tuple[str, LazyArray]]:
        """With what llama.cpp's converter did to them undone."""
        for name, stored in self._file.tensors.items():
            if name.startswith(_AUDIO) or name == f"{_KERNELS}.1":
                continue
            if name.startswith("v.blk.") and len(stored.shape) == 2:
                yield name, as_matrix(stored, name, self._file.origin)
                continue
            array = self._floats(name)
            if name == _KERNELS and f"{name}.1" in self._file.tensors:  # one for each time
                array = np.stack([array, self._floats(f"{name}.1")], axis=2)
            elif name == _KERNELS and self._type == "qwen3_5":  # Ollama joins the first two axes
                array = array.reshape(-1, 3, *array.shape[-3:])
            elif self._type == "gemma4_unified":
                array = _as_unified(name, array)
            elif name == _KERNELS and self._type == "gemma4" and array.ndim == 4:
                array = array.transpose(0, 2, 3, 1).reshape(len(array), -1)
            elif name == "mm.soft_emb_norm.weight":
                array = array - 1
            yield name, array.squeeze() if name.endswith(("_min", "_max")) else array

    def _floats(self, name: str) -> NDArray[np.float32]:
        stored = self._file.tensors[name]
        return as_matrix(stored, name, self._file.origin).astype(np.float32).reshape(stored.shape)

    def _size(self, name: str, axis: int) -> int | None:
        stored = self._file.tensors.get(name)
        return stored.shape[axis] if stored and axis < len(stored.shape) else None


def _as_unified(name: str, array: NDArray[np.float32]) -> NDArray[np.float32]:
    if name == "v.position_embd.weight" and array.ndim == 3:
        return array.swapaxes(0, 1)
    if name.startswith((_KERNELS, "v.patch_norm.1.")) and array.shape[-1] % 3 == 0:
        return array.reshape(*array.shape[:-1], 3, -1).swapaxes(-1, -2).reshape(array.shape)
    return array
