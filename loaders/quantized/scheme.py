"""What all methods share: finding each matrix's tensors, and naming those that do not fit."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from mlcspec.errors import MlcspecError
from mlcspec.loaders.arrays import LazyArray, row_numbers
from mlcspec.loaders.checkpoint import FLOAT_TYPES
from mlcspec.loaders.fields import ConfigFields
from mlcspec.loaders.quantized.packed import PackedMatrix, Packing, fit_float16

SCALE_TYPES = (*FLOAT_TYPES, "float8_e4m3fn", "float8_e8m0fnu")
_PACKED = re.compile(r"\.(qweight|weight_packed)$")
_BLOCKS = re.compile(r"(?<=_proj)_blocks$")
# Activations and the KV cache are not rounded as the file's maker planned, so their scales go.
_ACTIVATIONS = (
    r".*[._](input|output|activation|q|k|v|kv|prob)_(global_scale|scale|scale_ub|zero_point)"
)


def float_name(name: str) -> str:
    """What a stored tensor is called in the checkpoint that was quantized."""
    return _BLOCKS.sub("", _PACKED.sub(".weight", name))


@dataclass(frozen=True)
class StoredMatrix:
    """The tensors around one name. Those that are taken leave `arrays`."""

    arrays: dict[str, LazyArray]
    name: str  # as in the float checkpoint
    origin: str

    def has(self, part: str) -> bool:
        return self._named(part) in self.arrays

    def type_of(self, part: str) -> str:
        array = self.arrays.get(self._named(part))
        return array.dtype.name if isinstance(array, np.ndarray) else ""

    def take(self, part: str, *types: str, shape: tuple[int, ...] | None = None) -> NDArray[Any]:
        """In `shape`, 0 stands for any size."""
        array = self.arrays.pop(self._named(part), None)
        if not isinstance(array, np.ndarray):
            self.reject(f"lacks its {part}")
        if array.dtype.name not in types:
            self.reject(f"has its {part} in {array.dtype}, not {' or '.join(types)}")
        if shape is not None:
            pairs = zip(shape, array.shape, strict=False)
            if array.ndim != len(shape) or not all(n and size in (0, n) for size, n in pairs):
                wanted = ", ".join(str(size or "any") for size in shape)
                self.reject(f"has its {part} as {list(array.shape)}, not [{wanted}]")
        return array

    def take_number(self, part: str) -> float:
        array = self.take(part, *FLOAT_TYPES)
        if array.size != 1 or not 0 < (number := float(array.ravel()[0])) < np.inf:
            self.reject(f"needs one positive number as its {part}")
        return number

    def packed(
        self,
        codes: Packing,
        scales: NDArray[Any],
        zeros: Packing | None,
        group: int,
        inputs: int,
        groups_part: str = "",
    ) -> PackedMatrix:
        """The tensor `groups_part`, if it is there, gives each input's group."""
        group = min(group or inputs, inputs)
        rows = row_numbers(len(scales))
        matrix = PackedMatrix(codes, scales, zeros, group, inputs, rows, fit_float16(scales))
        if groups_part and self.has(groups_part):
            groups = self.take(groups_part, "int32", "int64", shape=(inputs,))
            if not np.array_equal(groups, in_order := row_numbers(inputs) // group):
                order = np.argsort(groups, kind="stable").astype(np.int32)
                if not np.array_equal(groups[order], in_order):
                    self.reject(f"has a {groups_part} that does not make groups of {group} inputs")
                matrix = replace(matrix, order=order)
        return matrix.without_needless_zeros()

    def reject(self, fault: str) -> NoReturn:
        raise MlcspecError(
            f"In {self.origin}, {self.name} {fault}. Check that the quantization_config is that of "
            "these weights, or download the model again."
        )

    def _named(self, part: str) -> str:
        """Stacked experts are named without .weight, and their scales follow suit."""
        if self.name.endswith(".weight"):
            return self.name.removesuffix("weight") + part
        return self.name + part.removeprefix("weight") if part.startswith("weight") else ""


class Scheme(ABC):
    """One tool's way of storing matrices. Making it refuses settings that cannot be honoured."""

    has_integer_codes = False  # in every quantized matrix, so that none needs rounding again

    @abstractmethod
    def __init__(self, settings: ConfigFields) -> None: ...

    @abstractmethod
    def matrix(self, stored: StoredMatrix) -> LazyArray | None:
        """None if it is not quantized."""

    def needless(self, arrays: Mapping[str, LazyArray]) -> list[str]:
        """Patterns for the tensors that change nothing if the model has no place for them."""
        return [_ACTIVATIONS]

    def joined(self, stored: Mapping[str, LazyArray], origin: str) -> dict[str, LazyArray]:
        """Each quantized matrix in place of its parts."""
        arrays = dict(stored)
        for name in dict.fromkeys(map(float_name, stored)):
            if name.endswith((".weight", "_proj")):
                matrix = self.matrix(each := StoredMatrix(arrays, name, origin))
                if matrix is not None and arrays.setdefault(name, matrix) is not matrix:
                    each.reject("is there both quantized and not")
        return arrays


def group_size(settings: ConfigFields, key: str, default: int | None = None) -> int:
    """0 for a whole row, which a config calls -1."""
    return 0 if settings.values.get(key) == -1 else settings.size(key, default)


def group_count(inputs: int, group: int) -> int:
    return -(-inputs // (group or inputs))


def block_size(settings: ConfigFields, key: str) -> tuple[int, int]:
    down, across = (replace(settings, values={key: n}).size(key) for n in settings.numbers(key, 2))
    return down, across


def bit_width(settings: ConfigFields, key: str, supported: tuple[int, ...]) -> int:
    bits = settings.size(key)
    if bits == settings.values.get(key) and bits not in supported:
        widths = ", ".join(map(str, supported))
        settings.reject(key, f"= {bits} is not supported (only {widths})")
    return bits


def refuse_if_set(settings: ConfigFields, *keys: str) -> None:
    for key in filter(settings.values.get, keys):
        settings.reject(key, "is not supported")
