"""The Qwen families, each as its differences from Llama."""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from mlcspec.loaders.families.llama import Llama, usual_sizes
from mlcspec.loaders.families.rope import read_partial_rope, without_mrope
from mlcspec.loaders.fields import ConfigFields
from mlcspec.spec.layers import Attention, DeltaNet, Experts, Layer, Mlp, Rope
from mlcspec.spec.model import ModelSpec

_MOST_SHARED = 32


class _Qwen(Llama):
    sizes = usual_sizes(
        layers=32, hidden=4096, mlp=22016, heads=32, vocab=151936, context=32768, eps=1e-6
    ) | {"num_key_value_heads": 32}
    defaults = {"sliding_window": 4096}
    unread: ClassVar[tuple[str, ...]] = ("mlp_bias",)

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


class Qwen25Vl(Qwen2):
    model_type = "qwen2_5_vl_text"
    sizes = usual_sizes(
        layers=80, hidden=8192, mlp=29568, heads=64, vocab=152064, context=32768, eps=1e-5
    ) | {"num_key_value_heads": 8}
    defaults = Qwen2.defaults | {"rope_theta": 1e6, "max_window_layers": 80}

    def __init__(self, config: ConfigFields) -> None:
        super().__init__(without_mrope(config))


class Qwen3Vl(Qwen3):
    model_type = "qwen3_vl_text"
    sizes = Qwen3.sizes | {"max_position_embeddings": 128000}
    defaults = {"rope_theta": 5e5}
    unread = ("mlp_bias", "use_sliding_window")


class Qwen3Moe(Llama):
    model_type = "qwen3_moe"
    sizes = usual_sizes(
        layers=24, hidden=2048, mlp=6144, heads=32, vocab=151936, context=32768, eps=1e-6
    ) | {"num_key_value_heads": 4}
    defaults = {
        "sliding_window": 4096,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    }
    unread = ("mlp_bias", "layer_types")

    def attention(self, index: int) -> Attention:
        window = self.window(index, usually=self.config.flag("use_sliding_window"))
        return replace(super().attention(index), window=window, qk_norm=True)

    def feed(self, index: int) -> Mlp | Experts:
        config = self.config
        if _is_dense(config, index):
            return super().feed(index)
        count = "num_local_experts" if config.has("num_local_experts") else "num_experts"
        experts = self.experts(count, "num_experts_per_tok")
        return replace(experts, normalized=config.flag("norm_topk_prob"))


class Qwen35(Llama):
    """Qwen3.6 and Qwen3.8 too."""

    model_type = "qwen3_5_text"
    sizes = usual_sizes(
        layers=32, hidden=4096, mlp=12288, heads=16, vocab=248320, context=32768, eps=1e-6
    ) | {"num_key_value_heads": 4, "head_dim": 256}
    defaults = {
        "partial_rotary_factor": 0.25,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }
    unread = ("mlp_bias",)
    norms_from_one = True

    def spec(self) -> ModelSpec:
        """With an MTP layer, which only the tensors can show to be missing."""
        self.config.refuse_variants({"attn_output_gate": True})
        wanted = self.config.size("mtp_num_hidden_layers", 1, least=0)
        mtp = Layer(self.attention(0), self.feed(0)) if wanted else None
        if not (spec := super().spec()).attentions and not self.config.problems:
            self.config.reject("layer_types", "with no full_attention layer is not supported")
        return replace(spec, mtp=mtp)

    def mixer(self, index: int) -> Attention | DeltaNet:
        kinds = ("full_attention", "linear_attention")
        types = self.config.choices("layer_types", kinds, self.layer_count)
        period = self.config.size("full_attention_interval", 4)
        is_linear = types[index] == kinds[1] if types else (index + 1) % period
        return self._delta_net if is_linear else self.attention(index)

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), qk_norm=True, gated=True)

    def rope(self, index: int) -> Rope:
        """Its mrope settings deal frequencies among three axes, which for text are all one."""
        return read_partial_rope(self.config, head_dim=self.heads[2])

    @cached_property
    def _delta_net(self) -> DeltaNet:
        config = self.config
        keys, values = (config.size(f"linear_num_{kind}_heads") for kind in ("key", "value"))
        if values % keys:
            config.reject("linear_num_key_heads", f"({keys}) must divide the {values} value heads")
            keys = values
        key_dim, value_dim = (config.size(f"linear_{kind}_head_dim") for kind in ("key", "value"))
        config.choice("hidden_act", ("silu", "swish"), "silu")  # it also follows the convolution
        config.choice("output_gate_type", ("silu", "swish"), "silu")
        taps = max(config.size("linear_conv_kernel_dim", least=2), 2)
        return DeltaNet(keys, values, key_dim, value_dim, taps)


class Qwen35Moe(Qwen35):
    model_type = "qwen3_5_moe_text"
    sizes = {key: n for key, n in Qwen35.sizes.items() if key != "intermediate_size"} | {
        "num_hidden_layers": 40,
        "hidden_size": 2048,
        "num_key_value_heads": 2,
    }
    defaults = Qwen35.defaults | {
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    }

    def feed(self, index: int) -> Mlp | Experts:
        experts = self.experts("num_experts", "num_experts_per_tok")
        key = "shared_expert_intermediate_size"
        if (
            size := self.config.size(key)
        ) > _MOST_SHARED * experts.size and not self.config.problems:
            self.config.reject(key, f"is above the limit of {_MOST_SHARED} experts' size")
        return replace(experts, shared_size=size)


class Qwen3Next(Qwen35Moe):
    """Qwen3.5's forerunner, which chooses its dense layers and weighs its experts as Qwen3 does."""

    model_type = "qwen3_next"
    sizes = Qwen35Moe.sizes | {
        "num_hidden_layers": 48,
        "intermediate_size": 5632,
        "vocab_size": 151936,
    }
    defaults = Qwen35Moe.defaults | {"num_experts": 512, "num_experts_per_tok": 10}

    def feed(self, index: int) -> Mlp | Experts:
        if _is_dense(self.config, index):
            return Llama.feed(self, index)
        experts = super().feed(index)
        assert isinstance(experts, Experts)
        return replace(experts, normalized=self.config.flag("norm_topk_prob", True))


def _is_dense(config: ConfigFields, index: int) -> bool:
    stated = config.values.get("mlp_only_layers", [])
    if not (isinstance(stated, list) and all(type(each) is int for each in stated)):
        config.reject("mlp_only_layers", "must be a list of layer numbers")
        return False
    return index in stated or (index + 1) % config.size("decoder_sparse_step", 1) > 0
