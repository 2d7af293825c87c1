"""The instruction sets, which differ in their integer dot product and their registers.

A dot product adds, to each int32 lane of `start`, the products of that lane's unsigned code bytes
in `weights` with the signed bytes of the words in `inputs`. `start` is the term that cancels the
codes' offset. All of them are exact.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Literal

from tvm import tirx

from mlcspec.artifact.layout import QUADS, Quantization
from mlcspec.compiler.cpu.terms import FLOATS, PAIRS, SDOT, VNNI, Terms
from mlcspec.compiler.cpu.vector import as_parts, llvm, load, pick, splat
from mlcspec.compiler.factors import fp4_codes
from mlcspec.compiler.tir import Buffer, Expr, lanes_of, let, like
from mlcspec.loaders.arrays import FP4_LEVELS

Dot = Callable[[Sequence[Expr], Sequence[Expr], int, Expr], Expr]


def _high_nibbles(words: Expr) -> Expr:
    return (words >> like(words, 4)) & like(words, 0x0F0F0F0F)


def _high_nibbles_by_byte(words: Expr) -> Expr:
    """NEON can shift bytes, which needs no mask."""
    codes = as_parts("uint8", 4, words)
    return tirx.reinterpret(str(words.ty.dtype), codes >> like(codes, 4))


def _high_bits(lines: list[Expr], count: int, quad: int) -> Expr:
    """Those of a quad's codes that lie above the low four, in their place."""
    line, at = divmod(quad * count, 8)
    word = lines[4 + line]
    moved = word << like(word, 4 - at) if at < 4 else word >> like(word, at - 4)
    return moved & like(word, 0x10101010 * ((1 << count) - 1))


def _looked_up(instruction: str, nibbles: Expr, zero: int) -> Expr:
    """The codes of 4-bit floats, by a byte shuffle. The table repeats for each 16 bytes."""
    count = 4 * lanes_of(nibbles)
    levels = [tirx.const(zero + int(level), "uint8") for level in FP4_LEVELS]
    table = pick(levels * (count // len(levels)), range(count))
    codes = llvm(f"uint8x{count}", instruction, table, as_parts("uint8", 4, nibbles))
    return tirx.reinterpret(str(nibbles.ty.dtype), codes)


def _int16_sums(terms: Sequence[Expr], bits: int, products_each: int) -> list[Expr]:
    """As few as cannot overflow."""
    most = max(1, 2**15 // (products_each * 2**bits * 128))
    return [let(reduce(add, terms[i : i + most])) for i in range(0, len(terms), most)]


@dataclass(frozen=True)
class Isa:
    dot: Dot
    terms: Terms  # of attention over an int8 cache
    lanes: int
    held: int  # vectors of output channels whose weights fit in registers together
    high_nibbles: Callable[[Expr], Expr] = _high_nibbles
    # With 2, registers hold half a tile for twice the channels, which halves the loads of inputs.
    tile_parts: Literal[1, 2] = 1
    words_per_load: int = 1  # of inputs. More, where the dot product can name a register's lane
    centres_bytes: bool = False  # whether its dot product takes the zero from 8-bit codes itself
    blocks_rows: bool = False  # whether a dot product is one slow step that adds to its start
    pairs_rows: bool = False  # whether it has the instruction of row_pairs.py
    shuffle: str | None = None  # its instruction that looks bytes up in a table of 16

    def unpack(self, lines: list[Expr], weights: Quantization) -> list[Expr]:
        """A byte for each code."""
        if weights.bits == 8:
            return lines
        if weights.fp4 and not (self.shuffle and lanes_of(lines[0]) == self.lanes):
            return [let(quad) for line in lines for quad in fp4_codes(line)]
        mask = like(lines[0], 0x0F0F0F0F)
        quads = [half for line in lines[:4] for half in (line & mask, self.high_nibbles(line))]
        if weights.high_bits:
            quads = [low | _high_bits(lines, weights.high_bits, j) for j, low in enumerate(quads)]
        if weights.fp4 and self.shuffle:
            quads = [_looked_up(self.shuffle, quad, weights.zero_code) for quad in quads]
        return [let(quad) for quad in quads]

    def read_inputs(self, x: Buffer, scale_group: Expr, row: Expr, tile: Expr) -> list[Expr]:
        """A tile's quads."""
        step, first = self.words_per_load, tile * QUADS
        loads = [let(load(x, [scale_group, row, first + j], step)) for j in range(0, QUADS, step)]
        return loads if step == 1 else [pick([each], [i]) for each in loads for i in range(step)]


def _dot_vnni(weights: Sequence[Expr], inputs: Sequence[Expr], bits: int, start: Expr) -> Expr:
    lanes = lanes_of(start)
    for w, x in zip(weights, inputs, strict=True):
        w, x = as_parts("uint8", 4, w), as_parts("int8", 4, splat(x, lanes))
        start = llvm(f"int32x{lanes}", f"x86.avx512.vpdpbusd.{32 * lanes}", start, w, x)
    return start


_PAIR_SUMS = {  # by lanes: products of bytes, and of int16s, each added to its neighbour
    8: ("x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd"),
    16: ("x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512"),
}


def _pair_sums(weights: Sequence[Expr], inputs: Sequence[Expr]) -> list[Expr]:
    lanes = lanes_of(weights[0])
    return [
        llvm(
            f"int16x{2 * lanes}",
            _PAIR_SUMS[lanes][0],
            as_parts("uint8", 4, w),
            as_parts("int8", 4, splat(x, lanes)),
        )
        for w, x in zip(weights, inputs, strict=True)
    ]


def _widened(pairs: Sequence[Expr], bits: int, factor: int = 1) -> Expr:
    lanes, sums = lanes_of(pairs[0]) // 2, _int16_sums(pairs, bits, products_each=2)
    wide = (llvm(f"int32x{lanes}", _PAIR_SUMS[lanes][1], s, like(s, factor)) for s in sums)
    return reduce(add, wide)


def _dot_pairs(weights: Sequence[Expr], inputs: Sequence[Expr], bits: int, start: Expr) -> Expr:
    if bits < 8:
        return start + _widened(_pair_sums(weights, inputs), bits)
    mask = like(start, 0x0F0F0F0F)  # whole bytes would saturate
    low, high = [w & mask for w in weights], [(w >> like(w, 4)) & mask for w in weights]
    return start + _widened(_pair_sums(low, inputs), 4) + _widened(_pair_sums(high, inputs), 4, 16)


def begin_dot(weights: Sequence[Expr], inputs: Sequence[Expr], bits: int) -> Expr:
    """Of a tile's first half. At 4 bits it stays in int16, which has room for the second."""
    if bits == 4:
        return tirx.reinterpret(str(weights[0].ty.dtype), reduce(add, _pair_sums(weights, inputs)))
    return _dot_pairs(weights, inputs, bits, like(weights[0], 0))


def finish_dot(
    begun: Expr, weights: Sequence[Expr], inputs: Sequence[Expr], bits: int, start: Expr
) -> Expr:
    if bits == 4:
        return start + _widened([as_parts("int16", 2, begun), *_pair_sums(weights, inputs)], bits)
    return _dot_pairs(weights, inputs, bits, start + begun)


def _dot_portable(weights: Sequence[Expr], inputs: Sequence[Expr], bits: int, start: Expr) -> Expr:
    products = []
    for w, x in zip(weights, inputs, strict=True):
        w, x = let(as_parts("int16", 2, w)), let(as_parts("int16", 2, splat(x, lanes_of(start))))
        eight, byte = like(w, 8), like(w, 0xFF)
        products += [(w & byte) * ((x << eight) >> eight), ((w >> eight) & byte) * (x >> eight)]
    for product in _int16_sums(products, bits, products_each=1):
        pair, half = let(tirx.reinterpret(str(start.ty.dtype), product)), like(start, 16)
        start = start + ((pair << half) >> half) + (pair >> half)
    return start


def _dot_sdot(weights: Sequence[Expr], inputs: Sequence[Expr], bits: int, start: Expr) -> Expr:
    codes = [as_parts("int8", 4, w) for w in weights]
    if bits == 8:  # sdot's bytes are signed, so take the offset from the codes themselves
        codes = [w ^ like(w, -128) for w in codes]
    for w, x in zip(codes, inputs, strict=True):
        start = llvm("int32x4", "aarch64.neon.sdot", start, w, as_parts("int8", 4, splat(x, 4)))
    return start


_SDOT = Isa(
    _dot_sdot,
    SDOT,
    lanes=4,
    held=2,
    high_nibbles=_high_nibbles_by_byte,
    words_per_load=4,
    centres_bytes=True,
    shuffle="aarch64.neon.tbl1",
)
_SHUFFLE_256, _SHUFFLE_512 = "x86.avx2.pshuf.b", "x86.avx512.pshuf.b.512"
ISAS = {
    "avx512vnni": Isa(_dot_vnni, VNNI, lanes=16, held=2, blocks_rows=True, shuffle=_SHUFFLE_512),
    "avx512": Isa(_dot_pairs, PAIRS, lanes=16, held=2, shuffle=_SHUFFLE_512),
    "avxvnni": Isa(_dot_vnni, VNNI, lanes=8, held=1, blocks_rows=True, shuffle=_SHUFFLE_256),
    "avx2": Isa(_dot_pairs, PAIRS, lanes=8, held=1, tile_parts=2, shuffle=_SHUFFLE_256),
    "aarch64-i8mm": replace(_SDOT, pairs_rows=True),
    "aarch64-dotprod": _SDOT,
    "portable": Isa(_dot_portable, FLOATS, lanes=4, held=1),
}
