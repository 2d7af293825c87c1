"""The scales, offsets and levels of stored codes, on any device, as scalars or as vectors.

A weight is its run's scale * (code - code_origin) + its run's offset. Every product here is exact
in float32.
"""

from collections.abc import Callable

from mlcspec.artifact.layout import HALF_WORDS, Quantization
from mlcspec.compiler.tir import Expr, bits_as, let, like

Read = Callable[[Expr], Expr]  # the first of some words -> the wanted outputs' values, as float32


def group_factors(kind: Quantization, read_halves: Read, start: Expr) -> list[Expr]:
    """A scale group's scale, and any offset, from the words that follow its tiles."""
    scale, *offset = (let(read_halves(start + i * HALF_WORDS)) for i in range(kind.factors))
    return [scale, let(-scale * offset[0])] if kind.offsets == "zero points" else [scale, *offset]


def run_factors(
    kind: Quantization, of_group: list[Expr], read_bytes: Read
) -> tuple[list[Expr], list[Expr]]:
    """The scale of each run of a tile, and the offset of each if there are any."""

    def of_runs(factor: int) -> list[Expr]:
        if not kind.sub_group:
            return [of_group[factor]]
        words = (kind.sub_factor_word(factor, run) for run in range(kind.runs))
        return [let(of_group[factor] * read_bytes(word)) for word in words]

    return of_runs(0), of_runs(1) if kind.has_offsets else []


def fp4_codes(line: Expr) -> list[Expr]:
    """A word's low nibbles and then its high ones, as bytes that hold 16 + FP4_LEVELS[nibble]."""
    word = let(bits_as(line, "uint32"))
    one, two, ones = (like(word, n) for n in (1, 2, 0x11111111))
    # A level's size is its three bits, to which 5, 6 and 7 add 1, 2 and 5. It fits in a nibble.
    past_four = let(word & (((word >> two) & ones) * like(word, 3)))
    sevens = past_four & (past_four >> one) & ones
    sizes = let((word & like(word, 0x77777777)) + past_four + (sevens << one))
    quads = []
    for shift in (0, 4):
        signs = let((word >> like(word, shift + 3)) & like(word, 0x01010101))
        positive = (sizes >> like(word, shift)) & like(word, 0x0F0F0F0F) | like(word, 0x10101010)
        quads.append(bits_as((positive ^ (signs * like(word, 31))) + signs, "int32"))
    return quads
