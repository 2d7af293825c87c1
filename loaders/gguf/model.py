"""A model's GGUF files, opened as one. What is no language model that we load is refused here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlcspec.errors import MlcspecError
from mlcspec.loaders.fields import ConfigFields
from mlcspec.loaders.gguf.header import StoredTensor, read_file
from mlcspec.spec.limits import LIMITS

# With the model_type of each one's config.json.
ARCHITECTURES = {
    "llama": "llama",
    "mistral3": "ministral3",
    "smollm3": "smollm3",
    "granite": "granite",
    "phi3": "phi3",
    "qwen2": "qwen2",
    "qwen2vl": "qwen2_5_vl_text",
    "qwen25vl": "qwen2_5_vl_text",  # Ollama's
    "qwen3": "qwen3",
    "qwen3vl": "qwen3_vl_text",
    "qwen3next": "qwen3_next",
    "qwen3moe": "qwen3_moe",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4-assistant": "gemma4_assistant",
    "gpt-oss": "gpt_oss",
    "gptoss": "gpt_oss",  # Ollama's
}
_OTHER_TYPES = {
    "mmproj": "a multimodal projector (mmproj), not a language model. Give the model's own file",
    "adapter": "a LoRA adapter, not a model. Merge it into its base with llama-export-lora, or "
    "give the PEFT adapter that it was made from",
    "imatrix": "an importance matrix, not a model. Give the model's own file",
}


@dataclass(frozen=True)
class GgufModel:
    origin: str  # for messages
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]

    @classmethod
    def open(cls, origin: str, parts: Sequence[str], fetch: Callable[[str], Path]) -> "GgufModel":
        """The first part is checked before the others are fetched."""
        labels = [origin] if len(parts) == 1 else [f"{part} of {origin}" for part in parts]
        model = cls(origin, *read_file(fetch(parts[0]), labels[0]))
        model._check_part(model.metadata, 0, len(parts), labels[0])
        model._check_kind()
        for number, part in enumerate(parts[1:], 1):
            metadata, tensors = read_file(fetch(part), labels[number])
            model._check_part(metadata, number, len(parts), labels[number])
            model.tensors.update(tensors)
        if model.fields("split").size("tensors.count", 0, least=0) not in (0, len(model.tensors)):
            raise MlcspecError(
                f"The parts of {origin} do not hold the tensors that the first one counts. "
                "Download them all again."
            )
        return model

    @property
    def architecture(self) -> str:
        return self.fields("general").text("architecture") or ""

    @property
    def is_gpt_oss(self) -> bool:
        return ARCHITECTURES.get(self.architecture) == "gpt_oss"

    @property
    def is_recurrent(self) -> bool:
        return self.architecture in ("qwen3next", "qwen35", "qwen35moe")

    def fields(self, prefix: str) -> ConfigFields:
        """The keys that begin so. Short arrays become lists."""
        values = {
            key.removeprefix(f"{prefix}."): value
            for key, value in self.metadata.items()
            if key.startswith(f"{prefix}.")
        }
        for key, value in values.items():
            if isinstance(value, np.ndarray) and len(value) <= 2 * LIMITS["num_hidden_layers"]:
                values[key] = value.tolist()
            elif not isinstance(value, str | int | float):
                values[key] = ["..."]
        return ConfigFields(values, self.origin, f"{prefix}.")

    def _check_part(self, metadata: dict[str, Any], number: int, count: int, label: str) -> None:
        split = GgufModel(label, metadata, {}).fields("split")
        stated = split.size("no", 0, least=0), max(split.size("count", 1, least=0), 1)
        split.check()
        if stated != (number, count):
            raise MlcspecError(
                f"{label} is part {stated[0] + 1} of {stated[1]}, but its name does not say so. "
                f"Give the parts their names back, such as NAME-00001-of-{stated[1]:05}.gguf."
            )

    def _check_kind(self) -> None:
        architecture = self.architecture
        kind = "mmproj" if architecture == "clip" else self.fields("general").text("type")
        if kind in _OTHER_TYPES:
            raise MlcspecError(f"{self.origin} is {_OTHER_TYPES[kind]}.")
        if architecture not in ARCHITECTURES:
            raise MlcspecError(
                f"{self.origin} has the architecture {architecture or '(none)'}, which is not "
                f"supported. Those that load from GGUF are {', '.join(ARCHITECTURES)}."
            )
        if any(key.startswith("prism.hadamard.") for key in self.metadata):
            raise MlcspecError(
                f"{self.origin} holds rotated weights (prism.hadamard), which are not supported. "
                "Use another file of the model."
            )
