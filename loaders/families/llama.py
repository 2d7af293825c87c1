"""Llama's config, read into a spec. Every other family overrides what it does differently."""

from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from mlcspec.loaders.families.rope import read_rope, with_divisors
from mlcspec.loaders.fields import ConfigFields
from mlcspec.spec.layers import Activation, Attention, DeltaNet, Experts, Layer, Mlp, Rope
from mlcspec.spec.limits import LARGEST_SIZE
from mlcspec.spec.model import Decoder, ModelSpec

# Null switches these off, or derives them from the heads. In any other key it counts as absent.
_NULLABLE = (
    "sliding_window",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "num_key_value_heads",
    "head_dim",
)
_ACTIVATIONS = ("silu", "swish", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast")


def usual_sizes(
    *, layers: int, hidden: int, mlp: int, heads: int, vocab: int, context: int, eps: float
) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "rms_norm_eps": eps,
    }


class Llama:
    """Faults are only noted in the config, so nothing read here counts until `config.check()`."""

    model_type: ClassVar[str] = "llama"
    # The defaults of its config class in transformers. A draft head takes none of the sizes.
    sizes: ClassVar[dict[str, Any]] = usual_sizes(
        layers=32, hidden=4096, mlp=11008, heads=32, vocab=32000, context=2048, eps=1e-6
    )
    defaults: ClassVar[dict[str, Any]] = {}
    unread: ClassVar[tuple[str, ...]] = ()  # other families' keys, which transformers ignores here
    activation: ClassVar[tuple[str, str]] = ("hidden_act", "silu")  # the key and its default
    norms_from_one: ClassVar[bool] = False  # a norm's published weight w stands for 1 + w

    def __init__(self, config: ConfigFields) -> None:
        stated = {key: value for key, value in _stated(config).items() if key not in self.unread}
        self.config = replace(config, values=self.defaults | stated)

    @classmethod
    def sizes_left_out(cls, config: ConfigFields) -> dict[str, Any]:
        stated = set(_stated(config))
        if "max_sequence_length" in stated:
            stated.add("max_position_embeddings")
        return {key: value for key, value in cls.sizes.items() if key not in stated}

    def spec(self) -> ModelSpec:
        decoder = self.decoder()
        return ModelSpec(
            kind="llama",
            hidden_size=self.config.size("hidden_size"),
            vocab_size=self.config.size("vocab_size"),
            context_size=self._context(decoder),
            family=self.model_type,
            decoder=decoder,
            tied_embeddings=self.config.flag("tie_word_embeddings"),
        )

    def decoder(self) -> Decoder:
        self.config.refuse_variants(
            {"mlp_bias": False, "use_bidirectional_attention": False, "is_causal": True}
        )
        if self.config.values.get("per_layer_config"):
            self.config.reject("per_layer_config", "is not supported")
        layers = tuple(map(self.layer, range(self.layer_count)))
        return Decoder(layers, self.config.number("rms_norm_eps"))

    def layer(self, index: int) -> Layer:
        return Layer(self.mixer(index), self.feed(index))

    def mixer(self, index: int) -> Attention | DeltaNet:
        return self.attention(index)

    def feed(self, index: int) -> Mlp | Experts:
        return Mlp(self.config.size("intermediate_size"), self.mlp_activation)

    def experts(
        self, count_key: str, chosen_key: str, size_key: str = "moe_intermediate_size"
    ) -> Experts:
        """For families that have some."""
        config, known_problems = self.config, len(self.config.problems)
        count, chosen = config.size(count_key), config.size(chosen_key)
        if chosen > count and len(config.problems) == known_problems:
            config.reject(chosen_key, f"({chosen}) is more than the {count} experts")
        return Experts(count, min(chosen, count), config.size(size_key), self.mlp_activation)

    def attention(self, index: int) -> Attention:
        biased = self.config.flag("attention_bias")
        return Attention(*self.heads, self.rope(index), qkv_bias=biased, out_bias=biased)

    def rope(self, index: int) -> Rope | None:
        rope, config = read_rope(self.config), self.config
        return with_divisors(rope, config, self.heads[2]) if config.has("rope_freqs") else rope

    def window(self, index: int, usually: bool = True) -> int:
        """For families that have one."""
        if not self.config.has("sliding_window"):
            return 0
        return self.config.size("sliding_window") * self.is_local(index, usually)

    def is_local(self, index: int, usually: bool) -> bool:
        """The config's layer_types overrule what is usual."""
        kinds = ("full_attention", "sliding_attention")
        types = self.config.choices("layer_types", kinds, self.layer_count)
        return types[index] == "sliding_attention" if types else usually

    @cached_property
    def mlp_activation(self) -> Activation:
        key, default = self.activation
        is_gelu = self.config.choice(key, _ACTIVATIONS, default).startswith("gelu")
        return "gelu_tanh" if is_gelu else "silu"

    @cached_property
    def layer_count(self) -> int:
        return self.config.size("num_hidden_layers")

    @cached_property
    def heads(self) -> tuple[int, int, int]:
        return read_heads(self.config)

    def _context(self, decoder: Decoder) -> int:
        # Early Llamas use the second name; long Vicunas give both, and mean the larger.
        names = ("max_position_embeddings", "max_sequence_length")
        sizes = [self.config.size(key) for key in [*filter(self.config.has, names)] or names[:1]]
        mixers = (layer.mixer for layer in decoder.layers)
        for rope in {mixer.rope for mixer in mixers if isinstance(mixer, Attention)}:
            if rope and rope.scaling == "yarn":  # Qwen's recipe leaves the stated size unscaled
                sizes.append(min(int(rope.factor * rope.original_context), LARGEST_SIZE))
        return max(sizes)


def read_heads(config: ConfigFields) -> tuple[int, int, int]:
    """Query heads, KV heads and the size of one."""
    known_problems = len(config.problems)
    hidden, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    head_dim = config.size("head_dim", 2)
    if len(config.problems) == known_problems:  # stand-ins would only add false complaints
        if heads % kv_heads:
            config.reject("num_key_value_heads", f"({kv_heads}) must divide the {heads} heads")
        if hidden % heads and not config.has("head_dim"):
            config.reject("num_attention_heads", f"({heads}) must divide hidden_size ({hidden})")
        else:
            head_dim = config.size("head_dim", hidden // heads)
    if head_dim % 2 and len(config.problems) == known_problems:
        config.reject("head_dim", f"must be even, not {head_dim}")
    return (heads, kv_heads, head_dim) if len(config.problems) == known_problems else (1, 1, 2)


def _stated(config: ConfigFields) -> dict[str, Any]:
    return {k: v for k, v in config.values.items() if v is not None or k in _NULLABLE}
