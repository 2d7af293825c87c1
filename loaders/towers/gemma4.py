"""Gemma 4's tower, whose layers are like its language model's."""

from collections.abc import Iterator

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
_USUAL_ROWS, _TOKEN = 280, "<|image|>"


class Gemma4(TowerFamily):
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
    processing = {"do_normalize": False, "max_soft_tokens": _USUAL_ROWS}
    modules = r"vision_tower\.|embed_vision\."

    def vision(self) -> Vision:
        text, rows = self.whole.section("text_config"), self.processor.size("max_soft_tokens")
        both_ways = text.text("use_bidirectional_attention") == "vision"
        if both_ways and rows > MOST_ROWS_BOTH_WAYS:
            self.whole.notes.append(f"A picture takes up to {_USUAL_ROWS} tokens, not {rows}.")
            rows = _USUAL_ROWS
        cell, pixels = self.patch * self.config.size("pooling_kernel_size"), self.pixels()
        # The tower goes on to map 0..1 to -1..1.
        pixels["std"] = tuple(std / 2 for std in pixels["std"])
        pixels["mean"] = tuple(map(sum, zip(pixels["mean"], pixels["std"], strict=True)))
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
            **pixels,
        )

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
