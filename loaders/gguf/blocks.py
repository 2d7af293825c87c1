"""A GGUF file's matrices, mapped. Rows are reordered without being read, and unpacked on demand."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import ml_dtypes
import numpy as np
from gguf import GGML_QUANT_SIZES, dequantize
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from mlcspec.loaders.arrays import MXFP4, CodedMatrix, Codes, Coding, Rows, mxfp4_codes
from mlcspec.loaders.gguf.header import StoredTensor, unsupported_type

Bytes = NDArray[np.uint8]  # [rows, blocks, bytes of a block]

_FLOATS: dict[Type, np.dtype[Any]] = {
    Type.F16: np.dtype(np.float16),
    Type.BF16: np.dtype(ml_dtypes.bfloat16),
    Type.F32: np.dtype(np.float32),
    Type.F64: np.dtype(np.float64),
}


@dataclass(frozen=True)
class _Mapped:
    kind: Type
    data: NDArray[np.uint8]  # [rows, bytes in a row]
    rows: NDArray[Any] | None = None  # those that count, if not all in order
    order: NDArray[np.int32] | None = None  # the input that each column multiplies, if not its own

    @property
    def shape(self) -> tuple[int, int]:
        weights, size = GGML_QUANT_SIZES[self.kind]
        rows = self.data if self.rows is None else self.rows
        return len(rows), self.data.shape[1] // size * weights

    def __getitem__(self, rows: Rows, /) -> Self:
        if self.rows is not None:
            return replace(self, rows=self.rows[rows])
        if isinstance(rows, slice):
            return replace(self, data=self.data[rows])
        return replace(self, rows=rows)

    def _bytes(self) -> NDArray[np.uint8]:
        return self.data if self.rows is None else self.data[self.rows]

    def _in_order(self, weights: NDArray[np.float32]) -> NDArray[np.float32]:
        return weights if self.order is None else weights[:, np.argsort(self.order)]


class FloatMatrix(_Mapped):
    @property
    def dtype(self) -> np.dtype[Any]:
        return _FLOATS[self.kind]

    def astype(self, dtype: type[np.float32], /) -> NDArray[np.float32]:
        return self._in_order(self._bytes().view(self.dtype).astype(dtype))


class CoarseMatrix(_Mapped):
    """Of a type whose codes we cannot store."""

    @property
    def type_name(self) -> str:
        return str(self.kind.name)

    @property
    def bits_per_weight(self) -> float:
        return 8 * int(self.data.shape[1]) / self.shape[1]

    def astype(self, dtype: type[np.float32], /) -> NDArray[np.float32]:
        if not self.shape[0]:
            return np.zeros(self.shape, dtype)
        with np.errstate(all="ignore"):  # conversion names a tensor that is not finite
            return self._in_order(dequantize(self._bytes(), self.kind))


class BlockMatrix(_Mapped, CodedMatrix):
    @property
    def coding(self) -> Coding:
        return _CODED[self.kind][0]

    @property
    def input_order(self) -> NDArray[np.int32] | None:
        return self.order

    def read(self) -> Codes:
        size = GGML_QUANT_SIZES[self.kind][1]
        blocks = self._bytes().reshape(self.shape[0], self.data.shape[1] // size, size)
        return _CODED[self.kind][1](blocks)


Matrix = FloatMatrix | CoarseMatrix | BlockMatrix


def as_matrix(tensor: StoredTensor, name: str, origin: str) -> Matrix:
    """All its axes but the last are rows."""
    if tensor.kind in _FLOATS:
        return FloatMatrix(tensor.kind, tensor.data)
    if tensor.kind in _CODED:
        return BlockMatrix(tensor.kind, tensor.data)
    if not _can_widen(tensor.kind):
        raise unsupported_type(origin, name, tensor.kind.name)
    return CoarseMatrix(tensor.kind, tensor.data)


@cache
def _can_widen(kind: Type) -> bool:
    with suppress(NotImplementedError):
        return bool(dequantize(np.zeros(GGML_QUANT_SIZES[kind][1], np.uint8), kind).size)
    return False


def _fields(data: Bytes, run: int, bits: int) -> NDArray[Any]:
    """[rows, values]: each run of bytes gives all its lowest fields, then all its next ones."""
    rows, blocks, size = data.shape
    runs = np.ascontiguousarray(data).reshape(-1, run)
    fields = np.empty((len(runs), 8 // bits, run), np.uint8)
    for index in range(8 // bits):
        fields[:, index] = runs >> index * bits & (1 << bits) - 1
    return fields.reshape(rows, blocks * size * 8 // bits)


def _half(blocks: Bytes, at: int) -> NDArray[np.float16]:
    return blocks[..., at : at + 2].view(np.float16)[..., 0].copy()


def _by_row(values: NDArray[Any]) -> NDArray[np.int8]:
    return values.reshape(len(values), values.shape[1] * values.shape[2]).view(np.int8)


def _nibbles(blocks: Bytes) -> NDArray[np.uint8]:
    return _fields(blocks[..., -16:], 16, 4)


def _five_bits(blocks: Bytes) -> NDArray[np.uint8]:
    codes = _nibbles(blocks)
    codes |= np.unpackbits(blocks[..., -20:-16], bitorder="little").reshape(codes.shape) << 4
    return codes


def _q8_0(blocks: Bytes) -> Codes:
    return Codes(_fields(blocks[..., 2:], 32, 8) ^ np.uint8(128), _half(blocks, 0))


def _q4_k(blocks: Bytes) -> Codes:
    """Eight scales and eight minimums, of six bits each, are packed into three words."""
    scales, minimums, rest = blocks[..., 4:8], blocks[..., 8:12], blocks[..., 12:16]
    sub_scales = np.concatenate([scales & 63, rest & 15 | scales >> 6 << 4], axis=-1)
    sub_offsets = np.concatenate([minimums & 63, rest >> 4 | minimums >> 6 << 4], axis=-1)
    codes, scale, offset = _fields(blocks[..., -128:], 32, 4), _half(blocks, 0), -_half(blocks, 2)
    return Codes(codes, scale, offset, _by_row(sub_scales), _by_row(sub_offsets))


def _q5_k(blocks: Bytes) -> Codes:
    low = _q4_k(blocks)
    return replace(low, codes=low.codes | _fields(blocks[..., 16:48], 32, 1) << 4)


def _q6_k(blocks: Bytes) -> Codes:
    codes = _fields(blocks[..., :128], 64, 4) | _fields(blocks[..., 128:192], 32, 2) << 4
    return Codes(codes, _half(blocks, 208), sub_scales=_by_row(blocks[..., 192:208].copy()))


def _q3_k(blocks: Bytes) -> Codes:
    codes = _fields(blocks[..., 32:96], 32, 2) | _fields(blocks[..., :32], 32, 1) << 2
    scales = _fields(blocks[..., 96:104], 8, 4) | _fields(blocks[..., 104:108], 4, 2) << 4
    return Codes(codes, _half(blocks, 108), sub_scales=scales.view(np.int8) - np.int8(32))


_CODED: dict[Type, tuple[Coding, Callable[[Bytes], Codes]]] = {
    Type.Q4_0: (Coding(4, 32), lambda b: Codes(_nibbles(b), _half(b, 0))),
    Type.Q4_1: (Coding(4, 32, "added"), lambda b: Codes(_nibbles(b), _half(b, 0), _half(b, 2))),
    Type.Q5_0: (Coding(5, 32), lambda b: Codes(_five_bits(b), _half(b, 0))),
    Type.Q5_1: (Coding(5, 32, "added"), lambda b: Codes(_five_bits(b), _half(b, 0), _half(b, 2))),
    Type.Q8_0: (Coding(8, 32), _q8_0),
    Type.Q3_K: (Coding(3, 256, "none", 16), _q3_k),
    Type.Q4_K: (Coding(4, 256, "added", 32), _q4_k),
    Type.Q5_K: (Coding(5, 256, "added", 32), _q5_k),
    Type.Q6_K: (Coding(6, 256, "none", 16), _q6_k),
    Type.MXFP4: (MXFP4, lambda b: mxfp4_codes(_nibbles(b), b[..., 0])),
}
