"""weights.safetensors: a model's tensors in the stored layout, described by its own metadata."""

import json
import math
import shlex
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError

from mlcspec.artifact.layout import rotate, unpack
from mlcspec.artifact.quant_config import (
    QuantConfig,
    Segment,
    input_order_of,
    input_scales_of,
    is_input_order,
)
from mlcspec.artifact.refusals import (
    refuse_newer,
    refuse_unknown,
    refuse_unknown_formats,
    refuse_unknown_keys,
)
from mlcspec.errors import MlcspecError
from mlcspec.host.cpu import default_threads
from mlcspec.loaders.files.safetensors_file import map_tensors, read_metadata
from mlcspec.spec.model import ModelSpec

WEIGHTS_NAME = "weights.safetensors"
TOWER_NAME = "tower.safetensors"  # a vision tower's, in the same format
FORMAT = "mlcspec-weights"
FORMAT_VERSION = 3
_ALIGNMENT = 64
_METADATA = "__metadata__"
_KEYS = {"format", "format_version", "spec", "quantization", "exceptions"}
_KEYS |= {"source_name", "base_model", "embedding_sample"}
_SPEC = TypeAdapter(ModelSpec)
_BY_TENSOR = TypeAdapter(dict[str, str])


@dataclass(frozen=True)
class Header:
    spec: ModelSpec
    quant_config: QuantConfig
    source_name: str
    base_model: str | None
    embedding_sample: list[float] | None  # tells a head that was made for another model

    def encode(self, sums: dict[str, str] | None = None) -> tuple[bytes, dict[str, int], int]:
        """The start of the file, where each tensor goes, and the size of the whole.

        Without the tensors' checksums, room is left for `seal` to put them in.
        """
        metadata = {
            "format": FORMAT,
            "format_version": str(FORMAT_VERSION),
            "spec": _SPEC.dump_json(self.spec).decode(),
            "quantization": self.quant_config.default.name,
            "exceptions": json.dumps(self.quant_config.override_names),
            "source_name": json.dumps(self.source_name),
            "base_model": json.dumps(self.base_model),
            "embedding_sample": json.dumps(self.embedding_sample),
        }
        sums = sums or dict.fromkeys(self._layout(), _checksum(b""))
        metadata["checksums"] = json.dumps({_METADATA: _metadata_checksum(metadata)} | sums)
        entries: dict[str, Any] = {_METADATA: metadata}
        offsets, end = {}, 0
        for name, (shape, floats) in self._layout().items():
            offsets[name], end = end, end + 4 * math.prod(shape)
            assert end % _ALIGNMENT == 0  # safetensors allows no gaps, and the layout needs none
            dtype = "F32" if floats else "I32"
            entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": (offsets[name], end)}
        text = json.dumps(entries, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % _ALIGNMENT)
        start = len(text).to_bytes(8, "little") + text
        return start, {name: len(start) + at for name, at in offsets.items()}, len(start) + end

    def _layout(self) -> dict[str, tuple[tuple[int, ...], bool]]:
        """Each stored tensor's shape, and whether it is of floats."""
        ids = {name for name, tensor in self.spec.tensors().items() if tensor.role == "ids"}
        return {
            name: (shape, len(shape) == 1 and name not in ids and not is_input_order(name))
            for name, shape in self.quant_config.shapes(self.spec).items()
        }

    def seal(self, path: Path) -> None:
        """Call once every tensor is written."""
        start, _, _ = self.encode(_checksums(map_tensors(path)))
        with path.open("r+b") as file:
            file.write(start)


@dataclass(frozen=True)
class Weights(Header):
    tensors: dict[str, NDArray[Any]]  # by canonical name; mapped copy-on-write

    @classmethod
    def open(cls, folder: Path, source_name: str = "", quantization: str = "") -> "Weights":
        """The last two are the config's. They complete the advice if the file cannot be used."""
        path = Path(folder, WEIGHTS_NAME)
        words = [source_name or "MODEL", "--quantization", quantization or "QUANTIZATION"]
        remedy = f"`mlcspec convert_weight {shlex.join([*words, '-o', str(folder)])}`"
        return cls._open(path, remedy)

    @classmethod
    def open_tower(cls, folder: Path, source_name: str) -> "Weights":
        words = [source_name or "MODEL", "--tower-only", "-o", str(folder)]
        return cls._open(folder / TOWER_NAME, f"`mlcspec convert_weight {shlex.join(words)}`")

    @classmethod
    def _open(cls, path: Path, remedy: str) -> "Weights":
        if not path.is_file():
            raise MlcspecError(f"{path.parent} has no {path.name}. Run {remedy}.")
        try:
            weights, sums = cls._read(path, remedy)
        except OSError as error:
            raise MlcspecError(f"Cannot read {path}: {error}.") from error
        except (SafetensorError, KeyError, ValueError) as error:
            if isinstance(error, ValidationError):
                refuse_unknown(path, error, remedy)
            raise MlcspecError(f"{path} is truncated or damaged. Run {remedy}.") from error
        if fault := weights._fault(sums):
            raise MlcspecError(f"{path} {fault}. Run {remedy}.")
        return weights

    @classmethod
    def _read(cls, path: Path, remedy: str) -> tuple["Weights", dict[str, str] | None]:
        metadata, sums = read_metadata(path), None
        if metadata.get("format") != FORMAT:
            raise MlcspecError(f"{path} was not written by mlcspec, or is damaged. Run {remedy}.")
        version = int(metadata["format_version"])
        refuse_newer(path, version, FORMAT_VERSION, remedy)
        if version > 1 or "checksums" in metadata:  # the damage may be to the version
            sums = _BY_TENSOR.validate_json(metadata.pop("checksums"))
            if sums[_METADATA] != _metadata_checksum(metadata):
                raise ValueError("the metadata fails its checksum")
        overrides = _BY_TENSOR.validate_json(metadata.get("exceptions", "{}"))
        if version > 2:
            refuse_unknown_keys(path, metadata.keys() - _KEYS, remedy)
        refuse_unknown_formats(path, (metadata["quantization"], *overrides.values()), remedy)
        weights = cls(
            spec=_SPEC.validate_json(metadata["spec"]),
            quant_config=QuantConfig.find(metadata["quantization"], overrides),
            source_name=json.loads(metadata["source_name"]),
            base_model=json.loads(metadata["base_model"]),
            embedding_sample=json.loads(metadata["embedding_sample"]),
            tensors=map_tensors(path, writable=True),
        )
        return weights, sums

    def matrix(self, name: str) -> NDArray[np.float32]:
        """The padded values that a matrix stands for, with no rotation or permutation."""
        first, *rest = map(
            self._values, self.quant_config.segments(name, self.spec.tensors()[name])
        )
        return np.concatenate([first, *rest]) if rest else first

    def _values(self, segment: Segment) -> NDArray[np.float32]:
        name, kind = segment.name, segment.quantization
        values = unpack(self.tensors[name], kind)
        if kind.rotated:
            values = rotate(values)
            values *= self.tensors[input_scales_of(name)]
        if kind.permuted:
            values = values[:, np.argsort(self.tensors[input_order_of(name)])]
        return values

    def _fault(self, sums: dict[str, str] | None) -> str | None:
        for name, (shape, floats) in self._layout().items():
            array, dtype = self.tensors.get(name), "float32" if floats else "int32"
            if array is None or array.shape != shape or array.dtype != dtype:
                return f"is damaged: {name} does not fit the model"
            if array.ctypes.data % _ALIGNMENT:
                return "was saved again by another tool"
            if is_input_order(name) and not np.array_equal(np.sort(array), range(len(array))):
                return f"is damaged: {name} is no permutation"
        if sums is not None:
            for name, found in _checksums(self.tensors).items():
                if found != sums.get(name):
                    return f"is damaged: {name} fails its checksum"
        return None


def holds_our_weights(folder: Path) -> bool:
    """True even of a truncated file, so that converting again can replace it."""
    path = folder / WEIGHTS_NAME
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return FORMAT.encode() in file.read(_ALIGNMENT)


def _checksum(data: bytes | memoryview) -> str:
    return f"{zlib.crc32(data):08x}"


def _checksums(tensors: dict[str, NDArray[Any]]) -> dict[str, str]:
    with ThreadPoolExecutor(default_threads()) as pool:
        sums = pool.map(_checksum, (array.data for array in tensors.values()))
        return dict(zip(tensors, sums, strict=True))


def _metadata_checksum(metadata: dict[str, str]) -> str:
    return _checksum(json.dumps(metadata, sort_keys=True).encode())
