"""The instruction sets, which differ in their integer dot product and their registers.

A dot product adds, to each int32 lane of `start`, the products of that lane's unsigned code bytes
in `weights` with the signed bytes of the words in `inputs`. `start` is the term that cancels the
codes' offset. All of them are exact.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

from tvm import tirx

from mlcspec.compiler.cpu.vector import as_parts, llvm, load, pick, splat
from mlcspec.compiler.tir import Buffer, Expr, lanes_of, let, like

Dot = Callable[[Expr, Sequence[Expr], Sequence[Expr], int], Expr]


def _high_nibbles(words: Expr) -> Expr:
    return (words >> like(words, 4)) & like(words, 0x0F0F0F0F)


def _high_nibbles_by_byte(words: Expr) -> Expr:
    """NEON can shift bytes, which needs no mask."""
    codes = as_parts("uint8", 4, words)
    return tirx.reinterpret(str(words.ty.dtype), codes >> like(codes, 4))


@dataclass(frozen=True)
class Isa:
    dot: Dot
    lanes: int
    held: int  # vectors of output channels whose weights fit in registers together
    high_nibbles: Callable[[Expr], Expr] = _high_nibbles
    words_per_load: int = 1  # of inputs. More, where the dot product can name a register's lane
    pairs_rows: bool = False  # whether it has the instruction of row_pairs.py

    def unpack(self, words: list[Expr], bits: int) -> list[Expr]:
        """A byte for each code."""
        if bits == 8:
            return words
        mask = like(words[0], 0x0F0F0F0F)
        return [let(half) for word in words for half in (word & mask, self.high_nibbles(word))]

    def read_inputs(self, records: Buffer, record: Sequence[Expr], count: int) -> list[Expr]:
        """The record's first words."""
        step = self.words_per_load
        loads = [let(load(records, [*record, j], step)) for j in range(0, count, step)]
        return loads if step == 1 else [pick([x], [lane]) for x in loads for lane in range(step)]


def _dot_vnni(start: Expr, weights: Sequence[Expr], inputs: Sequence[Expr], bits: int) -> Expr:
    for w, x in zip(weights, inputs, strict=True):
        w, x = as_parts("uint8", 4, w), as_parts("int8", 4, splat(x, 16))
        start = llvm("int32x16", "x86.avx512.vpdpbusd.512", start, w, x)
    return start


_PAIR_SUMS = {  # by lanes: products of bytes, and of int16s, each added to its neighbour
    8: ("x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd"),
    16: ("x86.avx512.pmaddubs.w.512", "x86.avx512.pmaddw.d.512"),
}


def _dot_pairs(start: Expr, weights: Sequence[Expr], inputs: Sequence[Expr], bits: int) -> Expr:
    lanes = lanes_of(start)
    of_bytes, of_shorts = _PAIR_SUMS[lanes]

    def dot_of_nibbles(nibbles: Sequence[Expr], factor: int) -> Expr:
        # 16 products of at most 15 * 127 fit in int16; whole bytes would saturate.
        pairs = [
            llvm(
                f"int16x{2 * lanes}",
                of_bytes,
                as_parts("uint8", 4, w),
                as_parts("int8", 4, splat(x, lanes)),
            )
            for w, x in zip(nibbles, inputs, strict=True)
        ]
        total = let(reduce(add, pairs))
        return llvm(f"int32x{lanes}", of_shorts, total, like(total, factor))

    if bits == 4:
        return start + dot_of_nibbles(weights, 1)
    mask = like(start, 0x0F0F0F0F)
    low, high = [w & mask for w in weights], [(w >> like(w, 4)) & mask for w in weights]
    return start + dot_of_nibbles(low, 1) + dot_of_nibbles(high, 16)


def _dot_portable(start: Expr, weights: Sequence[Expr], inputs: Sequence[Expr], bits: int) -> Expr:
    products = []
    for w, x in zip(weights, inputs, strict=True):
        w, x = let(as_parts("int16", 2, w)), let(as_parts("int16", 2, splat(x, lanes_of(start))))
        eight, byte = like(w, 8), like(w, 0xFF)
        products += [(w & byte) * ((x << eight) >> eight), ((w >> eight) & byte) * (x >> eight)]
    if bits == 4:  # their sum fits in int16
        products = [reduce(add, products)]
    for product in products:
        pair, half = let(tirx.reinterpret(str(start.ty.dtype), product)), like(start, 16)
        start = start + ((pair << half) >> half) + (pair >> half)
    return start


def _dot_sdot(start: Expr, weights: Sequence[Expr], inputs: Sequence[Expr], bits: int) -> Expr:
    codes = [as_parts("int8", 4, w) for w in weights]
    if bits == 8:  # sdot's bytes are signed, so take the offset from the codes themselves
        start, codes = like(start, 0), [w ^ like(w, -128) for w in codes]
    for w, x in zip(codes, inputs, strict=True):
        start = llvm("int32x4", "aarch64.neon.sdot", start, w, as_parts("int8", 4, splat(x, 4)))
    return start


_SDOT = Isa(_dot_sdot, lanes=4, held=2, high_nibbles=_high_nibbles_by_byte, words_per_load=4)
ISAS = {
    "avx512vnni": Isa(_dot_vnni, lanes=16, held=2),
    "avx512": Isa(_dot_pairs, lanes=16, held=2),
    "avx2": Isa(_dot_pairs, lanes=8, held=1),
    "aarch64-i8mm": replace(_SDOT, pairs_rows=True),
    "aarch64-dotprod": _SDOT,
    "portable": Isa(_dot_portable, lanes=4, held=1),
}
