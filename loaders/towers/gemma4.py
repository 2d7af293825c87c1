"""Gemma 4's tower, whose layers are like its language model's. The 12B's has none."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from mlcspec.loaders.checkpoint import Tensor, stacked
from mlcspec.loaders.encoders.family import Reader
from mlcspec.loaders.families.decoder import Taken
from mlcspec.loaders.towers.family import Floats, TowerFamily, floats, made, take_layers
from mlcspec.spec.layers import Attention, Layer, Mlp, Rope
from mlcspec.spec.model import Decoder, ModelSpec
from mlcspec.spec.vision import LIMITS, MOST_ROWS_BOTH_WAYS, Patches, Vision

_NORMS: dict[str, tuple[str, ...]] = {
    "attention_norm": ("input_layernorm",),
    "q_norm": ("self_attn.q_norm",),
    "k_norm": ("self_attn.k_norm",),
    "attention_out_norm": ("post_attention_layernorm",),
    "mlp_norm": ("pre_feedforward_layernorm",),
    "down_norm": ("post_feedforward_layernorm",),
}
_PROJECTIONS = {name: f"self_attn.{name}_proj" for name in "qkv"}
_PROJECTIONS |= {"attention_out": "self_attn.o_proj"}
_PROJECTIONS |= {name: f"mlp.{name}_proj" for name in ("gate", "up", "down")}
_JOINED = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}
_UNIFIED = {
    "pixels_norm": "patch_ln1",
    "patches": "patch_dense",
    "patches_norm": "patch_ln2",
    "embedding_norm": "pos_norm",
}
_LAYER_NORM_EPS = 1e-5  # PyTorch's
_USUAL_ROWS, _TOKEN = 280, "<|image|>"


class _Gemma4(TowerFamily):
    processing = {"do_normalize": False, "max_soft_tokens": _USUAL_ROWS}
    usual_attention: str | None = None

    def vision(self) -> Vision:
        text, rows = self.whole.section("text_config"), self.processor.size("max_soft_tokens")
        both_ways = text.values.get("use_bidirectional_attention", self.usual_attention) == "vision"
        if both_ways and rows > MOST_ROWS_BOTH_WAYS:
            self.whole.notes.append(f"A picture takes up to {_USUAL_ROWS} tokens, not {rows}.")
            rows = _USUAL_ROWS
        cell = self.patch * self.config.size("pooling_kernel_size")
        return Vision(
            cell=cell,
            resizing="filled",
            most_pixels=rows * cell**2,
            written=_TOKEN,
            placeholder=_TOKEN,
            row_token=_TOKEN,
            before="<|image>",
            after="<image|>",
            pad_id=text.size("pad_token_id", 0, least=0),
            both_ways="sliding" if both_ways else "none",
            **self.pixels(),
        )


class Gemma4(_Gemma4):
    defaults = {
        "hidden_size": 768,
        "intermediate_size": 3072,
        "num_hidden_layers": 16,
        "num_attention_heads": 12,
        "num_key_value_heads": 12,
        "head_dim": 64,
        "pooling_kernel_size": 3,
        "patch_size": 16,
        "position_embedding_size": 10240,
    }
    modules = r"vision_tower\.|embed_vision\."

    def pixels(self) -> dict[str, Any]:
        """The tower goes on to map 0..1 to -1..1."""
        pixels = super().pixels()
        std = tuple(each / 2 for each in pixels["std"])
        return pixels | {"std": std, "mean": tuple(map(sum, zip(pixels["mean"], std, strict=True)))}

    def spec(self) -> ModelSpec:
        config, size, clipped = (
            self.config,
            self.config.size,
            self.config.flag("use_clipped_linears"),
        )
        heads, kv_heads, dim = map(size, ("num_attention_heads", "num_key_value_heads", "head_dim"))
        if heads % kv_heads or dim % 4 or (clipped and (heads != kv_heads or heads * dim % 32)):
            config.reject("num_attention_heads", "is not supported with these other sizes of heads")
        self.whole.check()
        rope = Rope(config.section("rope_parameters").number("rope_theta", 100.0))
        mixer = Attention(heads, kv_heads, dim, rope, qk_norm=True, score_scale=1, value_norm=True)
        mlp = Mlp(size("intermediate_size"), self.activation("hidden_activation"))
        layers = (Layer(mixer, mlp, out_norms=True),) * size("num_hidden_layers")
        patches = Patches(
            self.patch,
            size("pooling_kernel_size"),
            "average",
            size("position_embedding_size"),
            by_axis=True,
            final_norm=False,
            clipped=clipped,
        )
        return self.tower(Decoder(layers, config.number("rms_norm_eps", 1e-6)), patches)

    def take(self, reader: Reader, spec: ModelSpec) -> Taken:
        hidden, root = self.hidden, self.hidden**0.5
        table = "patch_embedder.position_embedding_table"
        positions = floats(reader, table, 2, self.config.size("position_embedding_size"), hidden)
        shift, scale = np.zeros(hidden, np.float32), np.ones(hidden, np.float32)
        if self.config.flag("standardize"):
            shift, scale = (floats(reader, name, hidden) for name in ("std_bias", "std_scale"))
        taken = made(
            patch_positions=positions.ravel(), merged_shift=-shift / root, merged_scale=scale * root
        )
        taken |= reader.take("patches", "patch_embedder.input_proj", biased=False)
        taken |= reader.take("head.0.dense", "embedding_projection", biased=False)
        taken |= take_layers(reader, spec, "encoder.layers", _NORMS)
        for index in range(len(spec.layers)):
            at = f"layers.{index}."
            own = dict(self._projections(reader, f"encoder.{at}"))
            own |= {norm: taken[at + norm] for norm in ("q_norm", "k_norm")}
            for name in ("q", "k", "q_norm", "k_norm"):
                own[name] = own[name].changed(self._with_pairs_apart)
            if not self.config.flag("use_clipped_linears"):
                own |= {name: stacked([*map(own.pop, parts)]) for name, parts in _JOINED.items()}
            taken |= {at + name: tensor for name, tensor in own.items()}
        return taken

    def _projections(self, reader: Reader, layer: str) -> Iterator[tuple[str, Tensor]]:
        size, hidden, largest = self.config.size, self.hidden, np.finfo(np.float32).max
        queries, keys = (
            size(f"num_{n}_heads") * size("head_dim") for n in ("attention", "key_value")
        )
        inner = size("intermediate_size")
        shapes = {
            "q": (queries, hidden),
            "attention_out": (hidden, queries),
            "down": (hidden, inner),
        }
        for name, module in _PROJECTIONS.items():
            shape = shapes.get(name, (keys if name in ("k", "v") else inner, hidden))
            yield name, reader.tensors.take(f"{layer}{module}.linear.weight", *shape)
            for limit, axis in LIMITS.items() if self.config.flag("use_clipped_linears") else ():
                value = floats(reader, f"{layer}{module}.{limit}").clip(-largest, largest)
                yield f"{name}_{limit}", Tensor((np.full(shape[axis], value),))

    def _with_pairs_apart(self, rows: Floats) -> Floats:
        """A head's quarters turn as (x, x, y, y). Ours turn as (y, x, y, x)."""
        quarters = rows.reshape(-1, 4, self.config.size("head_dim") // 4, *rows.shape[1:])
        return quarters[:, [2, 0, 3, 1]].reshape(rows.shape)


class Gemma4Unified(_Gemma4):
    """A patch is a whole cell, and goes through a matrix and three LayerNorms."""

    defaults = {
        "patch_size": 16,
        "pooling_kernel_size": 3,
        "mm_embed_dim": 3840,
        "mm_posemb_size": 1120,
    }
    modules = r"vision_embedder\.|embed_vision\.(multimodal_embedder\.)?"
    width_key, usual_attention = "mm_embed_dim", "vision"

    def spec(self) -> ModelSpec:
        size = self.config.size
        cell, positions = self.patch * size("pooling_kernel_size"), size("mm_posemb_size")
        patches = Patches(
            cell, 1, "average", positions, by_axis=True, final_norm=False, normed=True
        )
        spec = self.tower(Decoder((), _LAYER_NORM_EPS, layer_norm=True), patches)
        assert spec.encoder
        return replace(spec, encoder=replace(spec.encoder, embedding_norm=True))

    def take(self, reader: Reader, spec: ModelSpec) -> Taken:
        """A scale before the last norm makes up for its epsilon, which is not the LayerNorms'."""
        hidden, eps = self.hidden, self.config.number("rms_norm_eps", 1e-6)
        positions = floats(reader, "pos_embedding", self.config.size("mm_posemb_size"), 2, hidden)
        taken = made(
            patch_positions=positions.swapaxes(0, 1).ravel(),
            merged_shift=np.zeros(hidden),
            merged_scale=np.full(hidden, (_LAYER_NORM_EPS / eps) ** 0.5),
        )
        for name, module in _UNIFIED.items():
            taken |= reader.take(name, module)
        return taken | reader.take("head.0.dense", "embedding_projection", biased=False)
