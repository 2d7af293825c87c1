"""The Gemma families, each as its differences from Llama."""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from mlcspec.loaders.families.llama import Llama, read_heads, usual_sizes
from mlcspec.loaders.families.rope import ORIGINAL_CONTEXT, read_proportional_rope, read_scaling
from mlcspec.loaders.fields import ConfigFields
from mlcspec.spec.layers import Attention, Layer, Mlp, Rope
from mlcspec.spec.model import Decoder, ModelSpec


class _Gemma(Llama):
    sizes = usual_sizes(
        layers=26, hidden=2304, mlp=9216, heads=8, vocab=256000, context=8192, eps=1e-6
    ) | {"num_key_value_heads": 4, "head_dim": 256}
    unread: ClassVar[tuple[str, ...]] = ("mlp_bias",)
    defaults = {"sliding_window": 4096, "tie_word_embeddings": True}
    activation = ("hidden_activation", "gelu_pytorch_tanh")
    norms_from_one = True

    def spec(self) -> ModelSpec:
        spec, cap = super().spec(), self.config.optional_number("final_logit_softcapping")
        return replace(spec, embedding_scale=spec.hidden_size**0.5, logit_cap=cap)

    def layer(self, index: int) -> Layer:
        return replace(super().layer(index), out_norms=True)

    def attention(self, index: int) -> Attention:
        scale = self.config.number("query_pre_attn_scalar", 256) ** -0.5
        return replace(super().attention(index), score_scale=scale)


class Gemma2(_Gemma):
    model_type = "gemma2"
    defaults = _Gemma.defaults | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30}

    def attention(self, index: int) -> Attention:
        return replace(
            super().attention(index),
            window=self.window(index, usually=index % 2 == 0),
            score_cap=self.config.optional_number("attn_logit_softcapping"),
        )


class Gemma3(_Gemma):
    model_type = "gemma3_text"
    sizes = _Gemma.sizes | {"vocab_size": 262208, "max_position_embeddings": 131072}
    unread = ("mlp_bias", ORIGINAL_CONTEXT)

    def attention(self, index: int) -> Attention:
        window = self.window(index, self._usually_local(index))
        return replace(super().attention(index), window=window, qk_norm=True)

    def rope(self, index: int) -> Rope:
        """transformers 5 writes one for each type of layer; 4 wrote them at the top level."""
        config, by_type = self.config, self.config.section("rope_parameters")
        if self.is_local(index, self._usually_local(index)):
            stated, theta = by_type.section("sliding_attention"), ("rope_local_base_freq", 1e4)
        else:
            stated, theta = by_type.section("full_attention"), ("rope_theta", 1e6)
            if config.has("rope_scaling"):
                scaling = config.section("rope_scaling")
                stated = replace(scaling, values=stated.values | scaling.values)
        return read_scaling(stated, stated.number("rope_theta", config.number(*theta)), config)

    def _usually_local(self, index: int) -> bool:
        return (index + 1) % self.config.size("sliding_window_pattern", 6) > 0


class Gemma4(_Gemma):
    model_type = "gemma4_text"
    sizes = Gemma3.sizes | {"num_hidden_layers": 30, "vocab_size": 262144}
    defaults = _Gemma.defaults | {
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
        "rope_parameters": {
            "sliding_attention": {},
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25},
        },
    }
    unread: ClassVar[tuple[str, ...]] = (
        "mlp_bias",
        "query_pre_attn_scalar",
        "per_layer_config",
        "use_bidirectional_attention",
    )
    norms_from_one = False

    def __init__(self, config: ConfigFields) -> None:
        super().__init__(config)
        self._whole = config

    def decoder(self) -> Decoder:
        if self._whole.has(key := "use_bidirectional_attention"):  # images alone may look ahead
            self._whole.choice(key, ("vision",), "vision")
        decoder = super().decoder()
        if decoder.layers[0].token_size:
            vocab, key = self.config.size("vocab_size"), "vocab_size_per_layer_input"
            if self.config.size(key) < vocab:
                self.config.reject(key, "below vocab_size is not supported")
        return replace(decoder, rolling=True)

    def layer(self, index: int) -> Layer:
        config, layer = self.config, super().layer(index)
        has_experts = config.flag("enable_moe_block")
        experts = self.experts("num_experts", "top_k_experts") if has_experts else None
        return replace(
            layer,
            experts=experts and replace(experts, scaled=True),
            token_size=config.size("hidden_size_per_layer_input", least=0),
            scaled=True,
        )

    def feed(self, index: int) -> Mlp:
        doubled = self.config.flag("use_double_wide_mlp") and index >= self.own_kv_layers
        return Mlp(self.config.size("intermediate_size") * (1 + doubled), self.mlp_activation)

    def attention(self, index: int) -> Attention:
        config, is_local = self.config, self._is_sliding(index)
        heads, biased = read_heads(self._layer_config(index)), config.flag("attention_bias")
        attention = Attention(
            *heads,
            self._rope(is_local, heads[2]),
            config.size("sliding_window") * is_local,
            qkv_bias=biased,
            out_bias=biased,
            qk_norm=True,
            score_scale=1.0,
        )
        if index >= self.own_kv_layers:
            return self.sharing(replace(attention, projected="q"))
        keys_only = config.flag("attention_k_eq_v") and not is_local
        return replace(attention, value_norm=True, projected="qk" if keys_only else "qkv")

    def sharing(self, reader: Attention) -> Attention:
        """A layer that reads an earlier one's KV."""
        earlier = map(self.attention, reversed(range(self.own_kv_layers)))
        source = next((each for each in earlier if each.window == reader.window), None)
        if not source or (source.kv_heads, source.head_dim) != (reader.kv_heads, reader.head_dim):
            self.config.reject("num_kv_shared_layers", "leaves a layer with no KV of its kind")
        return reader

    @cached_property
    def own_kv_layers(self) -> int:
        return self.layer_count - self.config.size("num_kv_shared_layers", 0, least=0)

    def _is_sliding(self, index: int) -> bool:
        return self.is_local(index, usually=(index + 1) % 6 > 0) and index < self.layer_count - 1

    def _layer_config(self, index: int) -> ConfigFields:
        """With the layer's own heads. transformers once gave them by type, and now by layer."""
        config, own = self.config, {}
        if self._whole.has("per_layer_config"):
            by_layer = self._whole.section("per_layer_config")
            key = next((key for key in by_layer.values if key.lstrip("0") == f"{index or ''}"), "")
            own = by_layer.section(key).values
            for other in own.keys() - {"head_dim", "num_key_value_heads"}:
                by_layer.reject(f"{key}.{other}", "is not supported")
        elif not self._is_sliding(index):
            own = {"head_dim": config.size("global_head_dim", 512)}
            if config.flag("attention_k_eq_v") and config.has(key := "num_global_key_value_heads"):
                own["num_key_value_heads"] = config.size(key)
        return replace(config, values=config.values | own)

    def _rope(self, is_local: bool, head_dim: int) -> Rope:
        kind, theta = ("sliding_attention", 1e4) if is_local else ("full_attention", 1e6)
        stated = self.config.section("rope_parameters").section(kind)
        theta = stated.number("rope_theta", theta)
        if stated.text("rope_type") == "proportional":
            return read_proportional_rope(stated, theta, head_dim)
        return read_scaling(stated, theta, self.config)


class Gemma4Unified(Gemma4):
    """The 12B. Its class in transformers has no per-layer embeddings and no experts."""

    model_type = "gemma4_unified_text"
    sizes = Gemma4.sizes | {"max_position_embeddings": 262144}
    defaults = Gemma4.defaults | {"sliding_window": 1024, "hidden_size_per_layer_input": 0}
    unread = (*Gemma4.unread, "hidden_size_per_layer_input", "enable_moe_block")
