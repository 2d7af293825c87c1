"""Which stored format keeps a checkpoint's weights exactly, and their codes in that format."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlcspec.artifact.layout import (
    CODE_BITS,
    FP4,
    QUANTIZATIONS,
    TILE,
    Quantization,
    integer_format,
    padded,
)
from mlcspec.artifact.quant_config import QuantConfig
from mlcspec.loaders.arrays import (
    FP4_LEVELS,
    CodedMatrix,
    Codes,
    Coding,
    FloatArray,
    LazyArray,
    Offsets,
    Recut,
)
from mlcspec.loaders.checkpoint import Tensor
from mlcspec.spec.layers import TensorSpec

F32, Q8 = QUANTIZATIONS["q0f32"], QUANTIZATIONS["q8f16_1"]
_FLOATS = {kind.float_type: kind for kind in QUANTIZATIONS.values() if kind.float_type}
_LARGEST_GROUP = 256


def input_order(part: LazyArray) -> NDArray[np.int32] | None:
    return part.input_order if isinstance(part, CodedMatrix) else None


def exact_format(part: LazyArray, matrix: TensorSpec) -> Quantization | None:
    """The smallest that has the same weights. None if it has neither floats nor such codes."""
    if not isinstance(part, CodedMatrix):
        return _FLOATS.get(part.dtype.name, F32) if isinstance(part, FloatArray) else None
    coding, inputs = part.coding, matrix.shape[1]
    group = math.gcd(
        padded(coding.group) if coding.group >= inputs else coding.group, _LARGEST_GROUP
    )
    if group < TILE:
        return None
    if not part.scales_fit_float16:
        return F32
    if inputs // matrix.blocks % TILE and (matrix.blocks > 1 or coding.offsets != "none"):
        return F32  # padding would move the groups, or would not be zero
    permuted = part.input_order is not None
    if coding.fp4:
        return _format(FP4.unpacked_bits, group, "none", 0, permuted) if permuted else FP4
    return _format(coding.bits, group, coding.offsets, coding.sub_group, permuted)


def common_format(formats: Iterable[Quantization]) -> Quantization:
    """The smallest that loses nothing of any. Permuted ones must have one order."""
    kinds = set(formats)
    if len(kinds) == 1 or all(kind.rotated for kind in kinds):
        return max(kinds, key=lambda kind: kind.bits)
    kinds = {Q8 if kind.rotated else kind for kind in kinds}
    offsets = {kind.offsets for kind in kinds} - {"none"}
    sub_groups = {kind.sub_group for kind in kinds} - {0}
    if (
        any(kind.float_type for kind in kinds)
        or len({kind.permuted for kind in kinds}) > 1
        or ("zero points" in offsets and (sub_groups or len(offsets) > 1))
    ):
        return F32
    return _format(
        max(kind.unpacked_bits for kind in kinds),
        min(kind.group for kind in kinds),
        min(offsets, default="none"),
        min(sub_groups, default=0),
        any(kind.permuted for kind in kinds),
    )


def holds(kind: Quantization, part: LazyArray, matrix: TensorSpec) -> bool:
    """Whether the part's codes carry over into that integer format."""
    own = exact_format(part, matrix)
    return own is not None and common_format([own, kind]) == kind


def _format(
    bits: int, group: int, offsets: Offsets, sub_group: int, permuted: bool
) -> Quantization:
    if sub_group and offsets == "none":  # see the layout's formats
        sub_group = TILE // 2
    bits = min(stored for stored in CODE_BITS if stored >= bits)
    return integer_format(Coding(bits, group, offsets, sub_group), permuted)


def recoded(given: Codes, coding: Coding, kind: Quantization) -> Codes:
    """The same weights in a format that holds them, with padded columns and float32 factors."""
    codes, zero = given.codes, 1 << (coding.bits - 1)
    rows, width = len(codes), padded(codes.shape[1])
    if kind.fp4:  # its rows are whole groups
        return Codes(codes, given.scales.astype(np.float32))
    if coding.fp4:
        codes, zero = (FP4_LEVELS[codes] + FP4.zero_code).view(np.uint8), FP4.zero_code
    if width > codes.shape[1]:
        codes = np.pad(codes, ((0, 0), (0, width - codes.shape[1])), constant_values=zero)
    if not kind.has_offsets and kind.zero_code != zero:
        codes = codes + np.uint8(kind.zero_code - zero)

    def repeated(factors: NDArray[Any], given_run: int, run: int) -> NDArray[Any]:
        return factors if given_run == run else factors[:, np.arange(0, width, run) // given_run]

    def of_groups(factors: NDArray[Any]) -> NDArray[np.float32]:
        return repeated(factors.astype(np.float32), coding.group, kind.coding(width // TILE).group)

    def of_sub_groups(integers: NDArray[np.int8] | None) -> NDArray[np.int8] | None:
        if not kind.sub_group:
            return None
        if integers is None:
            return np.ones((rows, width // kind.sub_group), np.int8)
        return repeated(integers, coding.sub_group, kind.sub_group)

    scales, sub_scales = of_groups(given.scales), of_sub_groups(given.sub_scales)
    if given.offsets is not None:
        offsets, sub_offsets = of_groups(given.offsets), of_sub_groups(given.sub_offsets)
        return Codes(codes, scales, offsets, sub_scales, sub_offsets)
    if kind.offsets == "added":
        return Codes(codes, scales, scales * -zero, sub_scales, sub_scales)
    return Codes(
        codes, scales, np.full_like(scales, zero) if kind.has_offsets else None, sub_scales
    )


def as_stored(
    name: str, tensor: Tensor, spec: TensorSpec, config: QuantConfig
) -> tuple[Tensor, TensorSpec]:
    """Only the token table can differ from what a loader gives."""
    if (stored := config.as_stored(name, spec)) == spec:
        return tensor, spec
    (part,), (rows, width) = tensor.parts, stored.shape
    whole = part.whole[:rows] if isinstance(part, Recut) else np.asarray(part).reshape(rows, width)
    return Tensor((whole,), tensor.label), stored


def source_rows(matrix: TensorSpec, out_tile: int, count: int) -> list[tuple[int, int]]:
    """The checkpoint's rows for so many output tiles, or for as many as are left of that expert.

    A gated matrix has a span of its gate and one of its up.
    """
    halves = 2 if matrix.gated else 1
    rows = matrix.shape[0] // (halves * matrix.stack)
    member, start = divmod(out_tile // halves * TILE, padded(rows))
    stop = min(start + count // halves * TILE, rows)
    firsts = ((member * halves + half) * rows for half in range(halves))
    return [(first + start, first + stop) for first in firsts]
