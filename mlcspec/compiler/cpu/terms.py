"""How attention multiplies, on each instruction set.

Each word of an operand holds `depth` successive terms of a sum. One step multiplies a vector of
such words by one word, and adds each lane's products to that lane's sum. Integer sums are exact.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from mlcspec.compiler.cpu import vector as v
from mlcspec.compiler.tir import Expr, bits_as, cast, lanes_of, like


@dataclass(frozen=True)
class Terms:
    element: str
    depth: int
    step: Callable[[Expr, Expr, Expr], Expr]  # (sums, cached words, a word in each lane)
    # Queries are signed and weights are not, so one is shifted if the instruction takes the other.
    query_bias: int = 0
    weight_bias: int = 0

    @property
    def sum_type(self) -> str:
        return "float32" if self.element == "float32" else "int32"

    def words(self, values: Expr) -> Expr:
        if not str(values.ty.dtype).startswith(self.element):
            values = cast(values, self.element)
        return tirx.reinterpret(f"int32x{lanes_of(values) // self.depth}", values)

    def unpacked(self, quads: Expr) -> list[Expr]:
        """Words of four signed bytes, as the words of successive steps. Each keeps its lane."""
        if self.depth == 4:
            return [quads]
        codes, size = v.fenced(v.as_parts("int8", 4, quads)), 4 // self.depth
        count, words = lanes_of(codes), []
        for first in range(0, 4, self.depth):
            # A code fills each byte of its element, and a shift then extends its sign.
            filled = v.pick([codes], (i - i % 4 + first + i % 4 // size for i in range(count)))
            wide = tirx.reinterpret(f"int{8 * size}x{count // size}", v.fenced(filled))
            words.append(self.words(wide >> like(wide, 8 * size - 8)))
        return words

    def rounded_words(self, values: Expr, bias: int) -> Expr:
        """Of the integers nearest to some floats, plus the bias."""
        whole = values + like(values, v.ROUNDER + bias)
        if self.element == "float32":
            return self.words(whole - like(values, v.ROUNDER))
        return self.words(bits_as(whole, "int32"))


def _floats(sums: Expr, cached: Expr, word: Expr) -> Expr:
    return v.fma(bits_as(cached, "float32"), bits_as(word, "float32"), sums)


def _vnni(sums: Expr, cached: Expr, word: Expr) -> Expr:
    operands = v.as_parts("uint8", 4, word), v.as_parts("int8", 4, cached)
    return v.llvm(str(sums.ty.dtype), f"x86.avx512.vpdpbusd.{32 * lanes_of(sums)}", sums, *operands)


def _pairs(sums: Expr, cached: Expr, word: Expr) -> Expr:
    name = {8: "x86.avx2.pmadd.wd", 16: "x86.avx512.pmaddw.d.512"}[lanes_of(sums)]
    operands = (v.as_parts("int16", 2, each) for each in (cached, word))
    return sums + v.llvm(str(sums.ty.dtype), name, *operands)


def _sdot(sums: Expr, cached: Expr, word: Expr) -> Expr:
    operands = (v.as_parts("int8", 4, each) for each in (cached, word))
    return v.llvm("int32x4", "aarch64.neon.sdot", sums, *operands)


FLOATS = Terms("float32", 1, _floats)  # exact for codes too, whose sums stay under 2**24
VNNI = Terms("int8", 4, _vnni, query_bias=128)
PAIRS = Terms("int16", 2, _pairs)  # products of whole bytes would saturate
SDOT = Terms("int8", 4, _sdot, weight_bias=-128)
