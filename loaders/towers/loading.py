"""A multimodal checkpoint's tower, or that in a GGUF model's mmproj file."""

import re
from collections.abc import Mapping
from dataclasses import replace

from mlcspec.loaders.arrays import LazyArray
from mlcspec.loaders.checkpoint import Checkpoint, Tensors
from mlcspec.loaders.encoders.family import Reader
from mlcspec.loaders.families import language_model
from mlcspec.loaders.fields import ConfigFields
from mlcspec.loaders.files.source import Source
from mlcspec.loaders.gguf.mmproj import Mmproj
from mlcspec.loaders.towers.family import TowerFamily
from mlcspec.loaders.towers.gemma4 import Gemma4
from mlcspec.loaders.towers.qwen import Qwen35
from mlcspec.loaders.towers.siglip import Gemma3, Idefics3

TOWERS: dict[str, type[TowerFamily]] = {
    "idefics3": Idefics3,
    "gemma3": Gemma3,
    "gemma4": Gemma4,
    "qwen3_5": Qwen35,
    "qwen3_5_moe": Qwen35,
}


class TowerLoader:
    def __init__(self, family: TowerFamily, mmproj: Mmproj | None) -> None:
        self._family, self.mmproj = family, mmproj
        self.vision, self.spec = family.vision(), family.spec()
        family.whole.check()

    @classmethod
    def find(cls, source: Source, config: ConfigFields) -> "TowerLoader | None":
        """None if it has no tower of a family that we load. No checkpoint's weights are fetched."""
        mmproj = None
        if source.gguf and source.mmproj and (path := source.file(source.mmproj)):
            text = language_model.read_spec(config)
            mmproj = Mmproj(path, source.gguf.model, text)
            config, processing = ConfigFields(mmproj.config, str(path)), mmproj.processing
        elif config.text("model_type") in TOWERS and config.has("vision_config"):
            text = language_model.read_spec(config)
            newer = (source.json("processor_config.json") or {}).get("image_processor")
            older = source.json("preprocessor_config.json") or {}
            processing = newer if isinstance(newer, dict) else older
        else:
            return None
        config = replace(config, notes=[])
        processor = replace(config, values=processing, prefix="the image processor's ")
        return cls(TOWERS[config.values["model_type"]](config, processor, text), mmproj)

    def checkpoint(self, arrays: Mapping[str, LazyArray], origin: str) -> Checkpoint:
        """`arrays` may be all of the model's."""
        start = re.compile(f"{language_model.NESTING}({self._family.modules})")
        own = {name[m.end() :]: array for name, array in arrays.items() if (m := start.match(name))}
        tensors = Tensors(own, f"the tower of {origin}")
        shapes = {name: tensor.shape for name, tensor in self.spec.tensors().items()}
        taken = self._family.take(Reader(tensors, shapes), self.spec)
        tensors.check()
        return Checkpoint(self.spec, tuple(self._family.whole.notes), None, taken)
