"""How tensors are stored: one layout, read in place by every device.

A matrix [outputs, inputs] is cut into tiles of 32 outputs (an output tile) by 32 inputs (an input
tile). A scale group is the neighbouring tiles that share their scales. The matrix is stored as
int32 words [output tiles, scale groups, words], in the order in which a matmul reads it.

- Floats: a scale group is one tile, as [input, output] in the stored type.
- Quantized: a scale group is its tiles' codes, then 32 float16 scales. A weight is its scale times
  code - 2**(bits-1). A tile is `bits` lines of 32 words, a word for each output. A quad is four
  neighbouring inputs, one in each byte of a word. At 8 bits, line j holds quad j. Otherwise its
  nibbles hold the low four bits of quads 2j and 2j+1, and further lines hold the quads' other bits.
- In mxfp4 the codes are 4-bit floats, and a weight is its scale times FP4_LEVELS[code].
- With offsets, 32 float16 offsets follow the scales. With sub-groups, each tile ends with 32 int8
  sub-scales for each of them, and then any sub-offsets. loaders/arrays.py has their arithmetic.

A rotated matrix multiplies rotate(x * input scales), and a permuted one x[input order], and not x.

A gated matrix alternates gate and up output tiles, and a stack is its matrices in turn. Vectors are
float32. Every axis is padded to a multiple of 32 with zeros; ids are int32, padded with PADDING_ID.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import product
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from mlcspec.errors import MlcspecError
from mlcspec.loaders.arrays import Codes, Coding, Offsets
from mlcspec.spec.layers import TensorSpec

TILE = 32
QUADS = TILE // 4
PADDING_ID = -2
HALF_WORDS, BYTE_WORDS = (
    TILE // 2,
    TILE // 4,
)  # that hold such a number for each of a tile's outputs


@dataclass(frozen=True)
class Quantization:
    name: str
    bits: int
    float_type: str | None = None  # None: integer codes and scales
    rotated: bool = False
    group: int = TILE  # the inputs that share a scale, where it divides the matrix's width
    offsets: Offsets = "none"
    sub_group: int = 0
    permuted: bool = False
    fp4: bool = False

    def scale_group(self, in_tiles: int) -> int:
        """How many tiles of a matrix this wide share their scales."""
        return math.gcd(in_tiles, self.group // TILE)

    def coding(self, in_tiles: int) -> Coding:
        group = TILE * self.scale_group(in_tiles)
        return Coding(self.bits, group, self.offsets, self.sub_group, self.fp4)

    def scale_group_words(self, tiles: int = 1) -> int:
        return tiles * self.tile_words + (0 if self.float_type else self.factors * HALF_WORDS)

    def out_tile_shape(self, in_tiles: int) -> tuple[int, int]:
        tiles = self.scale_group(in_tiles)
        return in_tiles // tiles, self.scale_group_words(tiles)

    @property
    def tile_words(self) -> int:
        return self.code_words + bool(self.sub_group) * self.runs * self.factors * BYTE_WORDS

    @property
    def code_words(self) -> int:
        """Of a tile."""
        return TILE * self.bits

    @property
    def has_offsets(self) -> bool:
        return self.offsets != "none"

    @property
    def factors(self) -> int:
        """A scale, and perhaps an offset."""
        return 1 + self.has_offsets

    @property
    def runs(self) -> int:
        """The parts of a tile's inputs that differ in their scales."""
        return TILE // (self.sub_group or TILE)

    def sub_factor_word(self, factor: int, run: int) -> int:
        """Where in a tile a run's sub-scales (0) or its sub-offsets (1) start."""
        return self.code_words + (factor * self.runs + run) * BYTE_WORDS

    @property
    def high_bits(self) -> int:
        """Of a code, that are stored apart from its low four."""
        return self.bits % 4

    @property
    def unpacked_bits(self) -> int:
        """Of a code as kernels multiply it. A 4-bit float becomes the 5-bit code of its level."""
        return self.bits + self.fp4

    @property
    def zero_code(self) -> int:
        """Among unpacked codes."""
        return 1 << (self.unpacked_bits - 1)

    @property
    def code_origin(self) -> int:
        """The code whose weight is the offset, or zero if there is none."""
        return 0 if self.has_offsets else self.zero_code

    @property
    def float_dtype(self) -> np.dtype[Any]:
        return np.dtype(ml_dtypes.bfloat16 if self.float_type == "bfloat16" else self.float_type)


CODE_BITS = (4, 5, 6, 8)
_Q4 = Quantization("q4f16_1", 4)
# Each matrix keeps its checkpoint's own format. It is no format itself: overrides name them all.
NATIVE = Quantization("native", 8)
QUANTIZATIONS = {
    "q0f32": Quantization("q0f32", 32, "float32"),
    "q0f16": Quantization("q0f16", 16, "float16"),
    "q0bf16": Quantization("q0bf16", 16, "bfloat16"),
    "q8f16_1": Quantization("q8f16_1", 8),
    "q4f16_1": _Q4,
    "q4f16_0": _Q4,
    "q4f32_1": _Q4,
    **{f"q{bits}": Quantization(f"q{bits}", bits, rotated=True, group=128) for bits in CODE_BITS},
    NATIVE.name: NATIVE,
}
FP4 = Quantization("mxfp4", 4, fp4=True)
_USUAL_NAMES = {  # MLC-LLM's and llama.cpp's
    "q4g32": "q4f16_1",
    "q8g32": "q8f16_1",
    "q5g32": "q5_0",
    "q4g32m": "q4_1",
    "q5g32m": "q5_1",
    "q4g256s32m": "q4_k",
    "q5g256s32m": "q5_k",
    "q6g256s16": "q6_k",
}
_OFFSET_LETTERS: dict[Offsets, str] = {"none": "", "added": "m", "zero points": "z"}


def integer_format(coding: Coding, permuted: bool = False) -> Quantization:
    """The unrotated one that stores such codes."""
    bits, group, offsets, sub_group = coding.bits, coding.group, coding.offsets, coding.sub_group
    name = f"q{bits}g{group}" + f"s{sub_group}" * bool(sub_group) + _OFFSET_LETTERS[offsets]
    name += "p" * permuted
    name = _USUAL_NAMES.get(name, name)
    return Quantization(name, bits, None, False, group, offsets, sub_group, permuted)


def _integer_formats() -> Iterator[Quantization]:
    """Every tile is a multiple of 64 bytes, which rules out lone sub-scales for 32 inputs."""
    kinds: list[tuple[Offsets, int]] = [(offsets, 0) for offsets in _OFFSET_LETTERS]
    kinds += [("none", 16), ("added", 16), ("added", 32)]
    for bits, group, kind, permuted in product(CODE_BITS, (32, 64, 128, 256), kinds, (False, True)):
        yield integer_format(Coding(bits, group, *kind), permuted)


# What a matrix can be stored as. Those that are not QUANTIZATIONS only keep a checkpoint's codes.
FORMATS = {kind.name: kind for kind in (*_integer_formats(), FP4)} | {
    name: kind for name, kind in QUANTIZATIONS.items() if kind != NATIVE
}


def find_quantization(name: str) -> Quantization:
    if name in QUANTIZATIONS:
        return QUANTIZATIONS[name]
    nearest = {"q3": "q4", "q4": "q4", "q5": "q5", "q6": "q6"}
    nearest |= dict.fromkeys(("q8", "e4", "e5"), "q8f16_1")
    hint = f"; the nearest is {nearest[kind]}" if (kind := name[:2].lower()) in nearest else ""
    raise MlcspecError(
        f"The quantization {name} is not supported{hint}. Choose from {', '.join(QUANTIZATIONS)}."
    )


def padded(size: int) -> int:
    return -(-size // TILE) * TILE


def stored_width(tensor: TensorSpec) -> int:
    return tensor.blocks * padded(tensor.shape[-1] // tensor.blocks)


def stored_out_tiles(tensor: TensorSpec) -> int:
    pieces = tensor.stack * (2 if tensor.gated else 1)
    return pieces * padded(tensor.shape[0] // pieces) // TILE


def segment_step(tensor: TensorSpec) -> int:
    """The output tiles that a kernel needs in one format: an expert's, or a gate's and an up's."""
    if tensor.stack > 1:
        return stored_out_tiles(tensor) // tensor.stack
    return 2 if tensor.gated else 1


def stored_shape(tensor: TensorSpec, quantization: Quantization) -> tuple[int, ...]:
    width = stored_width(tensor)
    if tensor.role != "matrix":
        return (width,)
    return stored_out_tiles(tensor), *quantization.out_tile_shape(width // TILE)


HADAMARD = np.array(
    [[(-1) ** (i & j).bit_count() for j in range(TILE)] for i in range(TILE)], np.float32
)


def rotate(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Each 32 values of the last axis times Hadamard's matrix. Twice is times 32."""
    return (values.reshape(-1, TILE) @ HADAMARD).reshape(values.shape)


def pack_floats(matrix: NDArray[Any], quantization: Quantization) -> NDArray[np.int32]:
    """A padded float matrix [N, K] -> tiles."""
    out_tiles, in_tiles = (size // TILE for size in matrix.shape)
    tiles = matrix.reshape(out_tiles, TILE, in_tiles, TILE).transpose(0, 2, 3, 1)
    stored = np.ascontiguousarray(tiles, quantization.float_dtype)
    return stored.reshape(out_tiles, in_tiles, -1).view(np.int32)


def pack_codes(
    codes: NDArray[np.uint8], scales: NDArray[np.float16], quantization: Quantization
) -> NDArray[np.int32]:
    """Padded codes [N, K] and scales [N, scale groups] -> tiles."""
    return pack(Codes(codes, scales), quantization)


def pack(matrix: Codes, kind: Quantization) -> NDArray[np.int32]:
    """Padded, in the format's own coding, with float16 scales and offsets -> tiles."""
    out_tiles, scale_groups = len(matrix.codes) // TILE, matrix.scales.shape[1]
    quads = np.ascontiguousarray(matrix.codes).view(np.uint32).reshape(out_tiles, TILE, -1, QUADS)
    lines = quads.transpose(0, 2, 3, 1)  # [output tiles, input tiles, lines, outputs]
    parts = [lines]
    if kind.bits < 8:
        parts = [_joined(lines & 0x0F0F0F0F, 4)]
        parts += [_joined((lines & 0xF0F0F0F0) >> 4, kind.high_bits)] if kind.high_bits else []

    def across(factors: NDArray[Any], count: int) -> NDArray[np.uint32]:
        """[N, some] -> [output tiles, count, words]"""
        turned = np.ascontiguousarray(factors.reshape(out_tiles, TILE, -1).mT)
        return turned.view(np.uint32).reshape(out_tiles, count, -1)

    in_tiles = lines.shape[1]
    tiles = [part.reshape(out_tiles, in_tiles, -1) for part in parts]
    tiles += [across(f, in_tiles) for f in (matrix.sub_scales, matrix.sub_offsets) if f is not None]
    groups = [np.concatenate(tiles, axis=-1).reshape(out_tiles, scale_groups, -1)]
    groups += [across(f, scale_groups) for f in (matrix.scales, matrix.offsets) if f is not None]
    return np.concatenate(groups, axis=-1).view(np.int32)


def unpack(
    tiles: NDArray[np.int32], kind: Quantization, rows: NDArray[Any] | None = None
) -> NDArray[np.float32]:
    """Tiles -> the padded matrix [N, K] or those rows, still rotated or permuted if it was."""

    def by_row(words: NDArray[np.int32], dtype: Any) -> NDArray[Any]:
        """Lines that have a value for each output -> [rows, values]. It reads only those rows."""
        lines = words.view(dtype).reshape(*words.shape[:-1], -1, TILE)
        if rows is not None:
            return np.ascontiguousarray(lines[rows // TILE, ..., rows % TILE]).reshape(
                len(rows), -1
            )
        return np.ascontiguousarray(np.moveaxis(lines, -1, 1)).reshape(len(lines) * TILE, -1)

    def factors(words: NDArray[np.int32], dtype: type, *names: str) -> dict[str, NDArray[Any]]:
        each = np.split(words, kind.factors, axis=-1)
        return {name: by_row(part, dtype) for name, part in zip(names, each, strict=False)}

    if kind.float_type:
        return by_row(tiles, kind.float_dtype).astype(np.float32)
    words, of_groups = np.split(tiles, [-kind.factors * HALF_WORDS], axis=-1)
    words = words.reshape(*words.shape[:2], -1, kind.tile_words)
    fields = factors(of_groups, np.float16, "scales", "offsets")
    if kind.sub_group:
        fields |= factors(words[..., kind.code_words :], np.int8, "sub_scales", "sub_offsets")
    quads = by_row(words[..., : kind.code_words], np.uint32)
    quads = quads.reshape(len(quads), -1, kind.bits)
    if kind.bits < 8:
        quads, high_lines = _parted(quads[..., :4], 4), quads[..., 4:]
        if kind.high_bits:
            quads |= _parted(high_lines, kind.high_bits) << 4
    codes = quads.reshape(len(quads), -1).view(np.uint8)
    return Codes(codes, **fields).weights(kind.coding(quads.shape[1]))


def _joined(quads: NDArray[Any], bits: int) -> NDArray[Any]:
    """Lines whose bytes hold `bits` each -> lines whose bytes are full."""
    count = 8 // bits
    fields = (quads[:, :, i::count] << (i * bits) for i in range(count))
    return np.asarray(reduce(np.bitwise_or, fields))


def _parted(lines: NDArray[Any], bits: int) -> NDArray[Any]:
    """The converse, on words [rows, input tiles, lines]."""
    fields = [(lines >> shift) & (0x01010101 * ((1 << bits) - 1)) for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).reshape(*lines.shape[:2], QUADS)
