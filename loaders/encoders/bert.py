"""BERT, and XLM-RoBERTa, which differs in its positions and its classifier."""

from dataclasses import replace

from mlcspec.loaders.encoders.family import EncoderFamily, HeadLayer, Reader
from mlcspec.loaders.families.decoder import Taken
from mlcspec.loaders.families.llama import read_heads
from mlcspec.spec.encoder import Dense, Encoder, PoolingMode
from mlcspec.spec.layers import Attention, Layer, Mlp
from mlcspec.spec.model import ModelSpec

_EMBEDDINGS = {
    "embedding": "word_embeddings",
    "position_embedding": "position_embeddings",
    "segment_embedding": "token_type_embeddings",
    "embedding_norm": "LayerNorm",
}
_LAYER = {
    "qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
    "attention_out": ("attention.output.dense",),
    "attention_out_norm": ("attention.output.LayerNorm",),
    "up": ("intermediate.dense",),
    "down": ("output.dense",),
    "down_norm": ("output.LayerNorm",),
}


class Bert(EncoderFamily):
    model_type = "bert"
    defaults = {
        "vocab_size": 30522,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "max_position_embeddings": 512,
        "type_vocab_size": 2,
        "layer_norm_eps": 1e-12,
    }
    table, prefix = "embeddings.word_embeddings", "bert."
    unused = (r"(\w+\.)?(pooler\..*|embeddings\.\w+_ids)", r"(cls|lm_head|classifier)\..*")

    def spec(self) -> ModelSpec:
        config = self.config
        config.refuse_variants({"is_decoder": False, "add_cross_attention": False})
        config.choice("position_embedding_type", ("absolute",), "absolute")
        attention = Attention(*read_heads(config), rope=None, qkv_bias=True, out_bias=True)
        mlp = Mlp(config.size("intermediate_size"), self.activation("hidden_act"), gated=False)
        layers = [Layer(attention, mlp, norms_last=True)] * config.size("num_hidden_layers")
        encoder = self.encoder()
        context = encoder.positions - (0 if encoder.pad_id is None else encoder.pad_id + 1)
        if context < 1:
            config.reject("pad_token_id", "leaves no positions after it")
        return self.with_layer_norms(layers, "layer_norm_eps", encoder, context)

    def encoder(self) -> Encoder:
        positions, segments = map(self.config.size, ("max_position_embeddings", "type_vocab_size"))
        return Encoder(positions=positions, segments=segments, embedding_norm=True)

    def take(self, reader: Reader, spec: ModelSpec) -> Taken:
        taken: Taken = {}
        for name, module in _EMBEDDINGS.items():
            taken |= reader.take(name, f"embeddings.{module}")
        for index in range(len(spec.layers)):
            for name, modules in _LAYER.items():
                published = (f"encoder.layer.{index}.{module}" for module in modules)
                taken |= reader.take(f"layers.{index}.{name}", *published)
        return taken

    def classifier(self, prefix: str) -> tuple[PoolingMode, list[HeadLayer]]:
        return self._two_layers(f"{prefix}pooler.dense", "classifier")

    def _two_layers(self, first: str, second: str) -> tuple[PoolingMode, list[HeadLayer]]:
        pooler = Dense(self.config.size("hidden_size"), "tanh")
        return "cls", [HeadLayer(pooler, first), HeadLayer(Dense(1), second)]


class XlmRoberta(Bert):
    model_type = "xlm-roberta"
    prefix = "roberta."

    def encoder(self) -> Encoder:
        return replace(super().encoder(), pad_id=self.config.size("pad_token_id", 1, least=0))

    def classifier(self, prefix: str) -> tuple[PoolingMode, list[HeadLayer]]:
        return self._two_layers("classifier.dense", "classifier.out_proj")
