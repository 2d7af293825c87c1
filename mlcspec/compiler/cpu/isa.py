"""The instruction sets, which differ in their integer dot product and their registers.

A dot product adds, to each int32 lane of `start`, the products of that lane's unsigned code bytes
in `weights` with the signed bytes of the words in `inputs`. All of them are exact.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from tvm import tirx

from mlcspec.compiler.cpu.vector import llvm, splat
from mlcspec.compiler.tir import Expr, lanes_of, let, like

Dot = Callable[[Expr, Sequence[Expr], Sequence[Expr], int], Expr]


@dataclass(frozen=True)
class Isa:
    dot: Dot
    lanes: int
    held: int  # vectors of output channels whose weights fit in registers together


def _as(element: str, count: int, words: Expr) -> Expr:
    return tirx.reinterpret(f"{element}x{count * lanes_of(words)}", words)


def _dot_vnni(start: Expr, weights: Sequence[Expr], inputs: Sequence[Expr], bits: int) -> Expr:
    for w, x in zip(weights, inputs, strict=True):
        w, x = _as("uint8", 4, w), _as("int8", 4, splat(x, 16))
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
                f"int16x{2 * lanes}", of_bytes, _as("uint8", 4, w), _as("int8", 4, splat(x, lanes))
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
        w, x = let(_as("int16", 2, w)), let(_as("int16", 2, splat(x, lanes_of(start))))
        eight, byte = like(w, 8), like(w, 0xFF)
        products += [(w & byte) * ((x << eight) >> eight), ((w >> eight) & byte) * (x >> eight)]
    if bits == 4:  # their sum fits in int16
        products = [reduce(add, products)]
    for product in products:
        pair, half = let(tirx.reinterpret(str(start.ty.dtype), product)), like(start, 16)
        start = start + ((pair << half) >> half) + (pair >> half)
    return start


ISAS = {
    "avx512vnni": Isa(_dot_vnni, lanes=16, held=2),
    "avx512": Isa(_dot_pairs, lanes=16, held=2),
    "avx2": Isa(_dot_pairs, lanes=8, held=1),
    "portable": Isa(_dot_portable, lanes=4, held=1),
}
