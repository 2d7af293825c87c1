"""ModernBERT: RoPE, a gated MLP, and a window in most layers."""

from mlcspec.loaders.encoders.family import EncoderFamily, HeadLayer, Reader
from mlcspec.loaders.families.decoder import Taken
from mlcspec.loaders.families.llama import read_heads
from mlcspec.loaders.families.rope import read_scaling
from mlcspec.spec.encoder import Dense, Encoder, PoolingMode
from mlcspec.spec.layers import Attention, Layer, Mlp, Rope
from mlcspec.spec.model import ModelSpec

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_LAYER = {
    "attention_norm": "attn_norm",
    "qkv": "attn.Wqkv",
    "attention_out": "attn.Wo",
    "mlp_norm": "mlp_norm",
    "gate_up": "mlp.Wi",
    "down": "mlp.Wo",
}


class ModernBert(EncoderFamily):
    model_type = "modernbert"
    defaults = {
        "vocab_size": 50368,
        "hidden_size": 768,
        "num_hidden_layers": 22,
        "num_attention_heads": 12,
        "intermediate_size": 1152,
        "max_position_embeddings": 8192,
        "norm_eps": 1e-5,
        "local_attention": 128,
        "global_attn_every_n_layers": 3,
        "global_rope_theta": 160000.0,
        "local_rope_theta": 10000.0,
    }
    table, prefix = "embeddings.tok_embeddings", "model."
    unused = (r"(head|decoder|classifier)\..*",)

    def spec(self) -> ModelSpec:
        config = self.config
        config.refuse_variants({"mlp_bias": False})
        count, period = config.size("num_hidden_layers"), config.size("global_attn_every_n_layers")
        usual = [_LOCAL if index % period else _GLOBAL for index in range(count)]
        types = config.choices("layer_types", (_GLOBAL, _LOCAL), count)[:count] or usual
        mlp = Mlp(config.size("intermediate_size"), self.activation("hidden_activation"))
        layers = [Layer(self._attention(kind), mlp) for kind in types]
        context = config.size("max_position_embeddings")
        return self.with_layer_norms(layers, "norm_eps", Encoder(embedding_norm=True), context)

    def _attention(self, kind: str) -> Attention:
        config, biased = self.config, self.config.flag("attention_bias")
        window = config.size("local_attention") // 2 * 2 + 1 if kind == _LOCAL else 0
        return Attention(*read_heads(config), self._rope(kind), window, biased, biased)

    def _rope(self, kind: str) -> Rope:
        config = self.config
        stated = config.section("rope_parameters").section(kind)
        stated.values.update(config.section("rope_scaling").values)
        theta = config.number("local_rope_theta" if kind == _LOCAL else "global_rope_theta")
        return read_scaling(stated, stated.number("rope_theta", theta), config)

    def take(self, reader: Reader, spec: ModelSpec) -> Taken:
        modules = {"embedding": self.table, "embedding_norm": "embeddings.norm"}
        for at in (f"layers.{index}." for index in range(len(spec.layers))):
            modules |= {at + name: at + module for name, module in _LAYER.items()}
        modules["final_norm"] = "final_norm"
        del modules["layers.0.attention_norm"]
        taken: Taken = {}
        for name, module in modules.items():
            biased = not name.endswith("norm") or self.config.flag("norm_bias")
            taken |= reader.take(name, module, biased=biased)
        return taken

    def classifier(self, prefix: str) -> tuple[PoolingMode, list[HeadLayer]]:
        config = self.config
        is_mean = config.choice("classifier_pooling", ("cls", "mean"), "cls") == "mean"
        activation = self.activation("classifier_activation")
        assert activation != "clamped_swiglu"
        dense = Dense(config.size("hidden_size"), activation, normed=True)
        head = [HeadLayer(dense, "head.dense", "head.norm"), HeadLayer(Dense(1), "classifier")]
        return "mean" if is_mean else "cls", head
