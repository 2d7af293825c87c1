"""Choosing one of a source's weight formats, and mapping its files."""

from collections.abc import Collection, Mapping
from functools import cached_property
from typing import Any, NoReturn

from numpy.typing import NDArray

from mlcspec.errors import MlcspecError
from mlcspec.loaders.arrays import LazyArray
from mlcspec.loaders.checkpoint import listed
from mlcspec.loaders.files import mlc
from mlcspec.loaders.files.safetensors_file import read_safetensors
from mlcspec.loaders.files.source import Source
from mlcspec.loaders.files.torch_file import read_torch_file

MODEL_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    *mlc.INDEX_NAMES,
)
MEDUSA_FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt")


def find_weights(source: Source, prefer_medusa: bool = False) -> str | None:
    """The name of the file that holds or lists the tensors."""
    if source.gguf_parts:
        return source.gguf_parts[0]
    order: tuple[str, ...] = (
        MEDUSA_FILES + MODEL_FILES if prefer_medusa else MODEL_FILES + MEDUSA_FILES
    )
    if isinstance(stated := (source.json("config.json") or {}).get("transformers_weights"), str):
        order = (*MEDUSA_FILES * prefer_medusa, stated)
    names = source.names()
    return next((name for name in order if name in names), None)


def mask_embedding(source: Source) -> dict[str, NDArray[Any]]:
    """Some block drafts have trained their mask's embedding, and keep it in a file of its own."""
    if not (path := source.file("mask_embedding.pt")):
        return {}
    if (embedding := read_torch_file(path, unnamed="embedding").get("embedding")) is None:
        raise MlcspecError(f"{path} holds no tensor named embedding. Download it again.")
    return {"mask_embedding": embedding.ravel()}


class WeightFiles:
    def __init__(self, source: Source, prefer_medusa: bool = False) -> None:
        self.source = source
        self.entry = find_weights(source, prefer_medusa) or self._refuse()

    def names(self) -> Collection[str]:
        """From the index if there is one, so that a mistake is found before a long download."""
        return self._shards or self.arrays

    def are_at_hand(self) -> bool:
        at_hand = self.source.at_hand
        if self.entry in mlc.INDEX_NAMES:
            return self.source.folder is not None
        if self.source.gguf_parts:
            return all(map(at_hand, self.source.gguf_parts))
        return bool(at_hand(self.entry)) and all(map(at_hand, set(self._shards.values())))

    @cached_property
    def arrays(self) -> Mapping[str, LazyArray]:
        if self.source.gguf:
            return self.source.gguf.tensors
        if self.entry in mlc.INDEX_NAMES:
            return mlc.read_tensors(self.source, self.entry)
        files = sorted(set(self._shards.values())) or [self.entry]
        if missing := sorted(set(files) - self.source.names()):
            raise MlcspecError(
                f"{self.source.name} lacks {listed(missing)}, which {self.entry} lists. "
                f"{self.source.advice_if_incomplete}"
            )
        arrays: dict[str, NDArray[Any]] = {}
        for name in files:
            path = self.source.file(name)
            assert path
            arrays |= (read_safetensors if "safetensors" in self.entry else read_torch_file)(path)
        if missing := sorted(self._shards.keys() - arrays.keys()):
            raise MlcspecError(
                f"No shard of {self.source.name} holds {listed(missing)}, which {self.entry} "
                "lists. Download the model again."
            )
        return arrays

    @cached_property
    def _shards(self) -> dict[str, str]:
        if not self.entry.endswith(".index.json"):
            return {}
        shards = (self.source.json(self.entry) or {}).get("weight_map")
        if not isinstance(shards, dict) or {type(file) for file in shards.values()} != {str}:
            raise MlcspecError(
                f"{self.entry} in {self.source.name} has no weight_map from tensors to files. "
                "Download it again."
            )
        return shards

    def _refuse(self) -> NoReturn:
        shards = sorted(name for name in self.source.names() if "-of-0" in name)
        fault = (
            f"has shards such as {shards[0]} but not their index.json"
            if shards
            else "has no weights: expected model.safetensors or pytorch_model.bin (whole or "
            "sharded), medusa_lm_head.pt, or the file that the config's transformers_weights names"
        )
        raise MlcspecError(f"{self.source.name} {fault}. {self.source.advice_if_incomplete}")
