"""What a family says of its tower, and how the parts that all towers have are read."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from mlcspec.loaders.checkpoint import Tensor
from mlcspec.loaders.encoders.family import ACTIVATIONS, Reader
from mlcspec.loaders.families.decoder import Taken
from mlcspec.loaders.fields import ConfigFields
from mlcspec.spec.encoder import Dense, Encoder
from mlcspec.spec.layers import Activation, Attention, Layer, Mlp, Rope
from mlcspec.spec.model import Decoder, ModelSpec
from mlcspec.spec.vision import Patches, Vision

Floats = NDArray[np.float32]


class TowerFamily(ABC):
    """Faults are only noted in the config, so nothing read here counts until `config.check()`."""

    defaults: ClassVar[dict[str, Any]]  # of its vision config's class in transformers
    processing: ClassVar[dict[str, Any]] = {}  # as its image processor's file is published
    modules: ClassVar[str]  # a pattern for what its tensors' names start with, which is dropped
    width_key = "hidden_size"

    def __init__(self, config: ConfigFields, processor: ConfigFields, text: ModelSpec) -> None:
        self.whole, self.text = config, text
        self.config = _with_defaults(config.section("vision_config"), self.defaults)
        self.processor = _with_defaults(processor, self.processing)
        self.hidden, self.patch = self.config.size(self.width_key), self.config.size("patch_size")
        fixed = {"do_resize": True, "do_rescale": True, "do_pan_and_scan": False}
        self.processor.refuse_variants(fixed)

    @abstractmethod
    def vision(self) -> Vision: ...

    @abstractmethod
    def spec(self) -> ModelSpec: ...

    @abstractmethod
    def take(self, reader: Reader, spec: ModelSpec) -> Taken: ...

    def pixels(self) -> dict[str, Any]:
        """The fields of `Vision` that every image processor has."""
        processor, normalizes = self.processor, self.processor.flag("do_normalize", True)
        fields = {"resample": min(processor.size("resample", 3, least=0), 5)}
        colours: dict[str, tuple[float, ...]] = {"mean": (0.0,) * 3, "std": (1.0,) * 3}
        for name in colours if normalizes else ():
            key = f"image_{name}"
            colours[name] = processor.numbers(key, 3) if processor.has(key) else (0.5,) * 3
        return fields | colours

    def activation(self, key: str) -> Activation:
        return ACTIVATIONS[self.config.choice(key, ACTIVATIONS, "gelu_pytorch_tanh")]

    def biased_layer(self, heads: int, rope: Rope | None) -> Layer:
        if self.hidden % (heads * (4 if rope else 2)):
            self.config.reject("hidden_size", f"cannot be divided among {heads} heads")
        self.whole.check()
        sizes = heads, heads, self.hidden // heads
        mlp = Mlp(self.config.size("intermediate_size"), self.activation("hidden_act"), gated=False)
        return Layer(Attention(*sizes, rope, qkv_bias=True, out_bias=True), mlp)

    def tower(self, decoder: Decoder, patches: Patches, *inner: Dense) -> ModelSpec:
        """Its head ends with a layer as wide as the language model."""
        encoder = Encoder(head=(*inner, Dense(self.text.hidden_size)), patches=patches)
        return ModelSpec("llama", self.hidden, None, None, "tower", decoder, encoder=encoder)


def floats(reader: Reader, name: str, *shape: int) -> Floats:
    """A small tensor of any rank. What is missing is noted, and is zeros meanwhile."""
    parts = reader.tensors.take(name, *shape).parts
    return parts[0].astype(np.float32) if parts else np.zeros(shape, np.float32)


def made(**arrays: NDArray[Any]) -> Taken:
    return {name: Tensor((array,)) for name, array in arrays.items()}


def as_patch_matrix(kernels: Floats) -> Floats:
    """From a convolution's [outputs, channel, y, x]."""
    return kernels.transpose(0, 2, 3, 1).reshape(len(kernels), -1)


def take_layers(
    reader: Reader, spec: ModelSpec, published: str, modules: dict[str, tuple[str, ...]]
) -> Taken:
    taken: Taken = {}
    for index in range(len(spec.layers)):
        for name, own in modules.items():
            theirs = (f"{published}.{index}.{module}" for module in own)
            taken |= reader.take(f"layers.{index}.{name}", *theirs)
    return taken


def _with_defaults(config: ConfigFields, defaults: dict[str, Any]) -> ConfigFields:
    stated = {key: value for key, value in config.values.items() if value is not None}
    return replace(config, values=defaults | stated)
