"""A multimodal checkpoint's tower, or a GGUF model's."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mlcspec.loaders.arrays import LazyArray
from mlcspec.loaders.checkpoint import Checkpoint, Tensors
from mlcspec.loaders.encoders.family import Reader
from mlcspec.loaders.families import language_model
from mlcspec.loaders.fields import ConfigFields
from mlcspec.loaders.files.source import Source
from mlcspec.loaders.towers.family import TowerFamily
from mlcspec.loaders.towers.gemma4 import Gemma4, Gemma4Unified
from mlcspec.loaders.towers.qwen import Qwen35
from mlcspec.loaders.towers.siglip import Gemma3, Idefics3
from mlcspec.spec.model import ModelSpec

if TYPE_CHECKING:
    from mlcspec.loaders.gguf.mmproj import Mmproj
    from mlcspec.loaders.gguf.model import GgufModel

TOWERS: dict[str, type[TowerFamily]] = {
    "idefics3": Idefics3,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "gemma4_unified": Gemma4Unified,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
}


class TowerLoader:
    def __init__(
        self,
        config: ConfigFields,
        processing: dict[str, Any],
        text: ModelSpec,
        mmproj: "Mmproj | None" = None,
    ) -> None:
        """`processing` has the image processor's settings, and `text` is the language model."""
        config = replace(config, notes=[])
        processor = replace(config, values=processing, prefix="the image processor's ")
        self._family = family = TOWERS[config.values["model_type"]](config, processor, text)
        self.vision, self.spec, self.mmproj = family.vision(), family.spec(), mmproj
        config.check()

    @classmethod
    def find(cls, source: Source, config: ConfigFields) -> "TowerLoader | None":
        """None if it has no tower of a family that we load. No checkpoint's weights are fetched."""
        if source.gguf:
            file, model = _mmproj_of(source), source.gguf.model
            return cls.of_mmproj(file, model, language_model.read_spec(config)) if file else None
        if config.text("model_type") not in TOWERS or not config.has("vision_config"):
            return None
        newer = (source.json("processor_config.json") or {}).get("image_processor")
        processing = newer if isinstance(newer, dict) else source.json("preprocessor_config.json")
        return cls(config, processing or {}, language_model.read_spec(config))

    @classmethod
    def of_mmproj(cls, file: "GgufModel", model: "GgufModel", text: ModelSpec) -> "TowerLoader":
        from mlcspec.loaders.gguf.mmproj import Mmproj  # the gguf package is slow to import

        mmproj = Mmproj(file, model, text)
        return cls(ConfigFields(mmproj.config, file.origin), mmproj.processing, text, mmproj)

    def checkpoint(self, arrays: Mapping[str, LazyArray], origin: str) -> Checkpoint:
        """`arrays` may be all of the model's."""
        start = re.compile(f"{language_model.NESTING}({self._family.modules})")
        own = {name[m.end() :]: array for name, array in arrays.items() if (m := start.match(name))}
        tensors = Tensors(own, f"the tower of {origin}")
        shapes = {name: tensor.shape for name, tensor in self.spec.tensors().items()}
        taken = self._family.take(Reader(tensors, shapes), self.spec)
        tensors.check()
        return Checkpoint(self.spec, tuple(self._family.whole.notes), None, taken)


def _mmproj_of(source: Source) -> "GgufModel | None":
    from mlcspec.loaders.gguf.header import read_file
    from mlcspec.loaders.gguf.model import GgufModel
    from mlcspec.loaders.gguf.ollama_tower import tower_inside

    assert source.gguf
    if source.mmproj and (path := source.file(source.mmproj)):
        return GgufModel(str(path), *read_file(path, str(path)))
    return tower_inside(source.gguf.model)
