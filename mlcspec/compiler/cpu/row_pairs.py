"""Two rows at a time, for ARM's usmmla.

The instruction multiplies 8 bytes of each of two channels by 8 bytes of each of two rows. So here
a vector of results has channel c by row r in lane 2c + r, and its operands are arranged to match.
"""

from collections.abc import Sequence

from mlcspec.artifact.layout import Quantization
from mlcspec.compiler.cpu.isa import Isa
from mlcspec.compiler.cpu.vector import as_parts, llvm, pick
from mlcspec.compiler.tir import Expr, lanes_of, let


def interleave(left: Expr, right: Expr) -> Expr:
    lanes = lanes_of(left)
    return let(pick([left, right], [lane + side for lane in range(lanes) for side in (0, lanes)]))


def separate(results: Expr) -> list[Expr]:
    return [let(pick([results], range(row, lanes_of(results), 2))) for row in (0, 1)]


def arrange_weights(isa: Isa, lines: list[Expr], weights: Quantization) -> list[Expr]:
    """Unpacked, with two words of each channel in a vector. Nibbles are fewer to move packed."""

    def paired(words: list[Expr]) -> list[Expr]:
        return [interleave(*words[j : j + 2]) for j in range(0, len(words), 2)]

    if weights.bits == 4:
        return isa.unpack(paired(lines), weights)
    return paired(isa.unpack(lines, weights))


def arrange_inputs(upper: Expr, lower: Expr, bits: int) -> Expr:
    """Two rows' 8 words, in the order in which arranged weights meet them once unpacked."""
    steps = [(0, 2), (1, 3), (4, 6), (5, 7)] if bits == 4 else [(0, 1), (2, 3), (4, 5), (6, 7)]
    return pick([upper, lower], [row + word for step in steps for row in (0, 8) for word in step])


def dot(weights: Sequence[Expr], inputs: Sequence[Expr], channel: int, start: Expr) -> Expr:
    """The results of `channel` and the next, among those that `weights` holds."""
    for w, x in zip(weights, inputs, strict=True):
        w = as_parts("uint8", 4, pick([w], range(2 * channel, 2 * channel + 4)))
        start = llvm("int32x4", "aarch64.neon.usmmla", start, w, as_parts("int8", 4, x))
    return start
