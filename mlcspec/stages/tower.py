"""A model's vision tower in the stages. It has a file and a library of its own."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mlcspec import loaders
from mlcspec.artifact.layout import Quantization
from mlcspec.artifact.library import Manifest
from mlcspec.artifact.quant_config import ENCODER_QUANTIZATIONS, QuantConfig
from mlcspec.artifact.weights import TOWER_NAME, Weights
from mlcspec.errors import MlcspecError
from mlcspec.host.files import in_memory, short_digest
from mlcspec.loaders.checkpoint import Checkpoint
from mlcspec.loaders.files.address import HubError
from mlcspec.loaders.files.safetensors_file import read_metadata
from mlcspec.loaders.files.source import Source
from mlcspec.log import logger
from mlcspec.spec.model import ModelSpec
from mlcspec.spec.vision import Vision
from mlcspec.stages.compile import cached_library, compiler_key


def vision_of(source: Source, spec: ModelSpec) -> Vision | None:
    """A tower that cannot be read does not keep text from being served. Conversion says why."""
    try:
        return None if spec.is_head or spec.encoder else loaders.describe_vision(source)
    except HubError:
        raise
    except MlcspecError:
        return None


def tower_of(source: Source, spec: ModelSpec) -> Checkpoint | None:
    try:
        return None if spec.is_head or spec.encoder else loaders.load_tower(source)
    except HubError:
        raise
    except MlcspecError as error:
        logger.warning(f"{source.name} will read text, but no images. {error}")
        return None


def tower_quant_config(tower: ModelSpec, of_model: Quantization) -> QuantConfig:
    """A tower is limited by arithmetic and not by memory, so fewer bits would gain nothing."""
    if of_model.float_type:
        return QuantConfig(of_model)
    ends = (name for name in tower.matrices() if not name.startswith("layers."))
    return QuantConfig.find(ENCODER_QUANTIZATIONS["embed"], dict.fromkeys(ends, "q0f16"))


@dataclass
class TowerFiles:
    """Nothing is read or compiled until it is asked for."""

    name: str
    folder: Path
    source_name: str
    vision: Vision

    @cached_property
    def fingerprint(self) -> str:
        """Of what decides a picture's embeddings. The metadata has every tensor's checksum."""
        metadata = sorted(read_metadata(self.folder / TOWER_NAME).items())
        return short_digest((self.vision, metadata, compiler_key()))

    def open(self) -> Weights:
        return Weights.open_tower(self.folder, self.source_name)

    def library(
        self, weights: Weights, of_model: Path, device_kind: str, arch: tuple[str, ...]
    ) -> AbstractContextManager[Path]:
        """The one that `compile` put into its model's library, or else one from the cache."""
        if code := Manifest.tower_library_in(of_model):
            with in_memory(code) as path:
                manifest = Manifest.read(path)
            if (manifest.spec, manifest.quant_config) == (weights.spec, weights.quant_config):
                return in_memory(code)
        inputs = weights.spec, weights.quant_config, device_kind, arch
        return nullcontext(cached_library(f"the tower of {self.name}", *inputs))
