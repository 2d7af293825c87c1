"""The families of language models, each as its differences from Llama."""

# A family only ever reads its defaults.
# ruff: noqa: RUF012

from dataclasses import replace
from typing import ClassVar

from mlcspec.loaders.llama import Llama, usual_sizes
from mlcspec.loaders.rope import ORIGINAL_CONTEXT, read_phi_rope, read_rope, read_scaling, rope_key
from mlcspec.loaders.spec import Attention, Decoder, Layer, ModelSpec, Rope


class Mistral(Llama):
    model_type = "mistral"
    sizes = usual_sizes(
        layers=32, hidden=4096, mlp=14336, heads=32, vocab=32000, context=131072, eps=1e-6
    ) | {"num_key_value_heads": 8}
    defaults = {"sliding_window": 4096}
    unread: ClassVar[tuple[str, ...]] = ("attention_bias", "mlp_bias")

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), window=self.window(index))


class Ministral3(Mistral):
    model_type = "ministral3"
    sizes = usual_sizes(
        layers=34, hidden=4096, mlp=14336, heads=32, vocab=131072, context=262144, eps=1e-5
    ) | {"num_key_value_heads": 8, "head_dim": 128}
    defaults = {}
    unread = (*Mistral.unread, "layer_types")
    usual_rope = {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16,
        "original_max_position_embeddings": 16384,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1,
    }

    def rope(self, index: int) -> Rope:
        key = rope_key(self.config)
        config = replace(self.config, values={key: self.usual_rope} | self.config.values)
        rope, stated = read_rope(config), config.section(key)
        if not stated.values.get("llama_4_scaling_beta"):
            return rope
        return replace(
            rope,
            original_context=rope.original_context or stated.size(ORIGINAL_CONTEXT),
            query_growth=stated.number("llama_4_scaling_beta"),
        )


class _Qwen(Llama):
    sizes = usual_sizes(
        layers=32, hidden=4096, mlp=22016, heads=32, vocab=151936, context=32768, eps=1e-6
    ) | {"num_key_value_heads": 32}
    defaults = {"sliding_window": 4096}
    unread = ("mlp_bias",)

    def attention(self, index: int) -> Attention:
        attention = super().attention(index)
        if not self.config.flag("use_sliding_window"):
            return attention
        first = self.config.size("max_window_layers", 28, least=0)
        return replace(attention, window=self.window(index, usually=index >= first))


class Qwen2(_Qwen):
    model_type = "qwen2"

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), qkv_bias=True, out_bias=False)


class Qwen3(_Qwen):
    model_type = "qwen3"
    sizes = _Qwen.sizes | {"head_dim": 128}

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), qk_norm=True)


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


class Phi3(Mistral):
    model_type = "phi3"
    sizes = usual_sizes(
        layers=32, hidden=3072, mlp=8192, heads=32, vocab=32064, context=4096, eps=1e-5
    )
    defaults = {ORIGINAL_CONTEXT: 4096}
    unread = (*Mistral.unread, "layer_types")

    def rope(self, index: int) -> Rope:
        return read_phi_rope(self.config, head_dim=self.heads[2])


class Granite(Llama):
    model_type = "granite"

    def spec(self) -> ModelSpec:
        return replace(
            super().spec(),
            embedding_scale=self.config.number("embedding_multiplier", 1),
            logit_scale=1 / self.config.number("logits_scaling", 1),
        )

    def decoder(self) -> Decoder:
        return replace(super().decoder(), branch_scale=self.config.number("residual_multiplier", 1))

    def attention(self, index: int) -> Attention:
        scale = self.config.number("attention_multiplier", 1)
        return replace(super().attention(index), score_scale=scale)


class SmolLM3(Llama):
    model_type = "smollm3"
    sizes = usual_sizes(
        layers=36, hidden=2048, mlp=11008, heads=16, vocab=128256, context=32768, eps=1e-6
    ) | {"num_key_value_heads": 4}
    defaults = {"rope_theta": 2e6, "tie_word_embeddings": True}

    def attention(self, index: int) -> Attention:
        attention = super().attention(index)
        usually = self.config.flag("use_sliding_window") and attention.rope is None
        return replace(attention, window=self.window(index, usually))

    def rope(self, index: int) -> Rope | None:
        # Despite the key's name, 1 means that the layer is rotated.
        stated = self.config.choices("no_rope_layers", (0, 1), self.layer_count)
        period = self.config.size("no_rope_layer_interval", 4)
        rotated = stated[index] if stated else (index + 1) % period
        return super().rope(index) if rotated else None


FAMILIES = {
    family.model_type: family
    for family in (Llama, Mistral, Ministral3, Qwen2, Qwen3, Gemma2, Gemma3, Phi3, Granite, SmolLM3)
}
# Models that also see images, each with the type that its text_config has unless it says.
MULTIMODAL = {"mistral3": Mistral.model_type, "gemma3": Gemma3.model_type}
LANGUAGE_MODEL_TYPES = tuple(sorted([*FAMILIES, *MULTIMODAL]))
