"""Qwen3's embedding models and rerankers, which are its language model without the output."""

from dataclasses import replace

from mlcspec.loaders.encoders.family import EncoderFamily, HeadLayer, Reader
from mlcspec.loaders.families.decoder import Taken, take_layer
from mlcspec.loaders.families.language_model import read_spec
from mlcspec.loaders.families.qwen import Qwen3
from mlcspec.spec.encoder import Dense, Encoder, PoolingMode
from mlcspec.spec.model import ModelSpec


class Qwen3Encoder(EncoderFamily):
    model_type = Qwen3.model_type
    table, prefix = "embed_tokens", "model."
    unused = (r"(lm_head|score)\.weight",)

    def spec(self) -> ModelSpec:
        return replace(read_spec(self.config), tied_embeddings=False, encoder=Encoder(causal=True))

    def take(self, reader: Reader, spec: ModelSpec) -> Taken:
        taken = reader.take("embedding", self.table) | reader.take("final_norm", "norm")
        for index in range(len(spec.layers)):
            at = f"{reader.prefix}layers.{index}."
            taken |= take_layer(reader.tensors, at, spec, index, Qwen3)
        return taken

    def classifier(self, prefix: str) -> tuple[PoolingMode, list[HeadLayer]]:
        return "lasttoken", [HeadLayer(Dense(1), "score")]
