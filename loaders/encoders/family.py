"""What a family of encoders says of its checkpoints, and how their common parts are read."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from mlcspec.loaders.checkpoint import Tensor, Tensors, stacked
from mlcspec.loaders.families.decoder import Taken
from mlcspec.loaders.fields import ConfigFields
from mlcspec.spec.encoder import Dense, Encoder, PoolingMode
from mlcspec.spec.layers import Activation, Layer
from mlcspec.spec.model import Decoder, ModelSpec

ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh"),
    **dict.fromkeys(("silu", "swish"), "silu"),
}


@dataclass(frozen=True)
class HeadLayer:
    """With the published names of its modules."""

    dense: Dense
    linear: str
    norm: str = ""


@dataclass(frozen=True)
class Reader:
    """Takes a module's weight and bias for a tensor of the spec, under our names."""

    tensors: Tensors
    shapes: dict[str, tuple[int, ...]]
    prefix: str = ""

    def take(self, name: str, *modules: str, biased: bool = True) -> Taken:
        """Several modules are stacked. A bias that the spec has and they lack is zeros."""
        rows, *columns = self.shapes[name]
        rows //= len(modules)

        def parts(kind: str, *shape: int) -> Tensor:
            return stacked([self.tensors.take(f"{self.prefix}{m}.{kind}", *shape) for m in modules])

        taken = {name: parts("weight", rows, *columns)}
        if shape := self.shapes.get(f"{name}_bias"):
            zeros = Tensor((np.zeros(shape, np.float32),))
            taken[f"{name}_bias"] = parts("bias", rows) if biased else zeros
        return taken


class EncoderFamily(ABC):
    """Faults are only noted in the config, so nothing read here counts until `config.check()`."""

    model_type: ClassVar[str]
    defaults: ClassVar[dict[str, Any]] = {}  # of its config class in transformers
    table: ClassVar[str]  # the module of its tokens' embeddings
    prefix: ClassVar[str]  # before the names of its modules, if it was saved with a head
    unused: ClassVar[tuple[str, ...]] = ()  # patterns for the tensors of heads that may go unused

    def __init__(self, config: ConfigFields) -> None:
        stated = {key: value for key, value in config.values.items() if value is not None}
        self.config = replace(config, values=self.defaults | stated)

    @abstractmethod
    def spec(self) -> ModelSpec:
        """Its encoder's pooling and head are left as they come."""

    @abstractmethod
    def take(self, reader: Reader, spec: ModelSpec) -> Taken:
        """All but the head."""

    @abstractmethod
    def classifier(self, prefix: str) -> tuple[PoolingMode, list[HeadLayer]]:
        """What transformers puts on it to classify a text, with one label."""

    def activation(self, key: str) -> Activation:
        return ACTIVATIONS[self.config.choice(key, ACTIVATIONS, "gelu")]

    def with_layer_norms(
        self, layers: list[Layer], eps: str, encoder: Encoder, context: int
    ) -> ModelSpec:
        size = self.config.size
        decoder = Decoder(tuple(layers), self.config.number(eps), layer_norm=True)
        sizes = size("hidden_size"), size("vocab_size"), context
        return ModelSpec("llama", *sizes, self.model_type, decoder, encoder=encoder)
