"""weights.safetensors: a model's tensors in the stored layout, described by its own metadata."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError

from mlcspec.artifact.layout import QUANTIZATIONS, Quantization, stored_shape
from mlcspec.artifact.refusals import refuse_newer, refuse_unknown
from mlcspec.errors import MlcspecError
from mlcspec.loaders.safetensors_file import map_tensors, read_metadata
from mlcspec.loaders.spec import ModelSpec

WEIGHTS_NAME = "weights.safetensors"
FORMAT = "mlcspec-weights"
FORMAT_VERSION = 1
_ALIGNMENT = 64
_SPEC = TypeAdapter(ModelSpec)


@dataclass(frozen=True)
class Header:
    spec: ModelSpec
    quantization: Quantization
    source_name: str
    base_model: str | None
    embedding_sample: list[float] | None  # tells a head that was made for another model

    def encode(self) -> tuple[bytes, dict[str, int], int]:
        """The start of the file, where each tensor goes, and the size of the whole."""
        entries: dict[str, Any] = {
            "__metadata__": {
                "format": FORMAT,
                "format_version": str(FORMAT_VERSION),
                "spec": _SPEC.dump_json(self.spec).decode(),
                "quantization": self.quantization.name,
                "source_name": json.dumps(self.source_name),
                "base_model": json.dumps(self.base_model),
                "embedding_sample": json.dumps(self.embedding_sample),
            }
        }
        offsets, end = {}, 0
        for name, tensor in self.spec.tensors().items():
            shape = stored_shape(tensor, self.quantization)
            offsets[name], end = end, end + 4 * math.prod(shape)
            assert end % _ALIGNMENT == 0  # safetensors allows no gaps, and the layout needs none
            dtype = "F32" if tensor.role == "vector" else "I32"
            entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": (offsets[name], end)}
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % _ALIGNMENT)
        start = len(text).to_bytes(8, "little") + text
        return start, {name: len(start) + at for name, at in offsets.items()}, len(start) + end


@dataclass(frozen=True)
class Weights(Header):
    tensors: dict[str, NDArray[Any]]  # by canonical name; mapped copy-on-write

    @classmethod
    def open(cls, folder: Path) -> "Weights":
        path = Path(folder, WEIGHTS_NAME)
        if not path.is_file():
            raise MlcspecError(
                f"{folder} has no {WEIGHTS_NAME}. Run `mlcspec convert_weight` with -o {folder}."
            )
        remedy = "`mlcspec convert_weight` again"
        try:
            metadata = read_metadata(path)
            if metadata.get("format") != FORMAT:
                raise MlcspecError(f"{path} was not written by `mlcspec convert_weight`.")
            refuse_newer(path, int(metadata["format_version"]), FORMAT_VERSION, remedy)
            weights = cls(
                spec=_SPEC.validate_json(metadata["spec"]),
                quantization=QUANTIZATIONS[metadata["quantization"]],
                source_name=json.loads(metadata["source_name"]),
                base_model=json.loads(metadata["base_model"]),
                embedding_sample=json.loads(metadata["embedding_sample"]),
                tensors=map_tensors(path, writable=True),
            )
        except OSError as error:
            raise MlcspecError(f"Cannot read {path}: {error}.") from error
        except (SafetensorError, KeyError, ValueError) as error:
            if isinstance(error, ValidationError):
                refuse_unknown(path, error, remedy)
            raise MlcspecError(f"{path} is truncated or damaged. Run {remedy}.") from error
        for name, tensor in weights.spec.tensors().items():
            array, shape = weights.tensors.get(name), stored_shape(tensor, weights.quantization)
            if array is None or array.shape != shape or array.itemsize != 4:
                raise MlcspecError(
                    f"{path} is damaged: {name} does not fit the model. Run {remedy}."
                )
            if array.ctypes.data % _ALIGNMENT:
                raise MlcspecError(f"{path} was saved again by another tool. Run {remedy}.")
        return weights


def holds_our_weights(folder: Path) -> bool:
    """True even of a truncated file, so that converting again can replace it."""
    path = folder / WEIGHTS_NAME
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return FORMAT.encode() in file.read(_ALIGNMENT)
