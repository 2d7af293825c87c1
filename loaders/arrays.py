"""What a checkpoint's tensors may be: mapped floats, or something that stands for them."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

Rows = slice | NDArray[Any]
Offsets = Literal["none", "added", "zero points"]
# What each 4-bit float (E2M1) stands for, doubled to make it whole.
FP4_LEVELS = np.array([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12], np.int8)


@lru_cache(64)
def row_numbers(count: int) -> NDArray[np.intp]:
    """Shared, since a mixture of experts has thousands of matrices of one size."""
    return np.arange(count)


class LazyArray(Protocol):
    """A NumPy array, or a matrix whose rows are read only by `astype`."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, rows: Rows, /) -> "LazyArray": ...

    def astype(self, dtype: type[np.float32], /) -> NDArray[np.float32]: ...


@runtime_checkable
class FloatArray(LazyArray, Protocol):
    """One whose values are all of a type of float."""

    @property
    def dtype(self) -> np.dtype[Any]: ...


@runtime_checkable
class CoarseArray(LazyArray, Protocol):
    """One that was quantized in a way that no stored format can keep."""

    @property
    def type_name(self) -> str: ...

    @property
    def bits_per_weight(self) -> float:
        """In its file, scales included."""


@dataclass(frozen=True)
class Coding:
    """How a matrix's integer codes become weights. By `offsets`, a weight is:

    none         scale * sub_scale * (code - 2**(bits - 1))
    added        scale * sub_scale * code + offset * sub_offset
    zero points  scale * (code - offset)

    With `fp4` it is scale * FP4_LEVELS[code].

    Without sub-groups, sub_scale and sub_offset are 1. Zero points never have sub-groups.
    """

    bits: int  # 8 at most
    group: int  # neighbouring inputs that share a scale and an offset. The last may be cut short
    offsets: Offsets = "none"
    sub_group: int = 0  # those that share a sub-scale and a sub-offset: 16 or 32, if any do
    fp4: bool = False


MXFP4 = Coding(4, 32, fp4=True)


@dataclass(frozen=True)
class Codes:
    """Some rows of a matrix, unpacked."""

    codes: NDArray[np.uint8]  # [rows, inputs]
    scales: NDArray[Any]  # [rows, groups], of any float type
    offsets: NDArray[Any] | None = None  # likewise; zero points may be integers
    sub_scales: NDArray[np.int8] | None = None  # [rows, sub-groups]
    sub_offsets: NDArray[np.int8] | None = None

    def weights(self, coding: Coding) -> NDArray[np.float32]:
        rows, inputs = self.codes.shape
        run = coding.sub_group or coding.group
        runs = -(-inputs // run)

        def by_run(factors: NDArray[Any], integers: NDArray[np.int8] | None) -> NDArray[Any]:
            each = factors.astype(np.float32).repeat(coding.group // run, axis=1)[:, :runs]
            return (each if integers is None else each * integers)[..., None]

        codes = np.pad(self.codes, ((0, 0), (0, -inputs % run))) if inputs % run else self.codes
        levels = FP4_LEVELS[codes] if coding.fp4 else codes
        values = levels.reshape(rows, runs, run).astype(np.float32)
        with np.errstate(all="ignore"):  # conversion names a tensor that is not finite
            if self.offsets is None:
                values -= 0 if coding.fp4 else 1 << (coding.bits - 1)
            elif coding.offsets == "zero points":
                values -= by_run(self.offsets, None)
            values *= by_run(self.scales, self.sub_scales)
            if self.offsets is not None and coding.offsets == "added":
                values += by_run(self.offsets, self.sub_offsets)
        return values.reshape(rows, runs * run)[:, :inputs]


def mxfp4_codes(codes: NDArray[np.uint8], exponents: NDArray[np.uint8]) -> Codes:
    """Each exponent is an E8M0 scale, which is halved since the levels are doubled."""
    return Codes(codes, np.ldexp(np.float32(1), exponents.astype(np.int32) - 128))


class CodedMatrix(ABC):
    """A mapped matrix of integer codes, which conversion can keep without rounding again."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]: ...

    @property
    @abstractmethod
    def coding(self) -> Coding: ...

    @abstractmethod
    def __getitem__(self, rows: Rows, /) -> "CodedMatrix":
        """Reads nothing, at least for a slice."""

    @abstractmethod
    def read(self) -> Codes:
        """All of its rows, so slice it first."""

    @property
    def input_order(self) -> NDArray[np.int32] | None:
        """The input that each column of `read` multiplies, if that is not its own number."""
        return None

    @property
    def scales_fit_float16(self) -> bool:
        """Of the whole matrix, whichever rows these are."""
        return True

    def as_shape(self, shape: tuple[int, ...]) -> "CodedMatrix | None":
        """None if it is not of that shape. A file may record only a padded one."""
        return self if shape == self.shape else None

    def astype(self, dtype: type[np.float32], /) -> NDArray[np.float32]:
        weights, order = self.read().weights(self.coding), self.input_order
        return weights if order is None else weights[:, np.argsort(order)]


@dataclass(frozen=True)
class Recut:
    """A matrix with each of its rows cut into several of `columns` values."""

    whole: LazyArray
    columns: int
    rows: range

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.columns

    def __getitem__(self, rows: Rows, /) -> LazyArray:
        return (
            Recut(self.whole, self.columns, self.rows[rows])
            if isinstance(rows, slice)
            else self._read(self.rows.start + self.rows.step * rows)
        )

    def astype(self, dtype: type[np.float32], /) -> NDArray[np.float32]:
        return self._read(np.arange(self.rows.start, self.rows.stop, self.rows.step))

    def _read(self, rows: NDArray[Any]) -> NDArray[np.float32]:
        each = self.whole.shape[1] // self.columns
        sources, places = np.unique(rows // each, return_inverse=True)
        values = self.whole[sources].astype(np.float32).reshape(len(sources), each, self.columns)
        return np.asarray(values[places, rows % each])
