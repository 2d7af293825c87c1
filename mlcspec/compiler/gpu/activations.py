"""Activations in the form that a matmul reads.

Float weights read the activations themselves. Quantized weights read quantized activations, in
tiles of 8 rows by 32 inputs: 8 words of int8 values for each row, then the rows' scales, then their
sums of squares. An RMS norm is thus cut in two, and needs no kernel of its own: the kernel that
quantizes applies the gain (and any rotation), and the matmul adds up the squares and divides.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add

from tvm import tirx

from mlcspec.artifact.layout import QUADS, TILE, Quantization
from mlcspec.compiler.gpu import simt
from mlcspec.compiler.gpu.dialect import Dialect, fma, magnitude, real
from mlcspec.compiler.gpu.hadamard import Hadamard
from mlcspec.compiler.gpu.simt import QUAD, Array, Block, divide, extent, tensor
from mlcspec.compiler.tir import Expr, bits_as, let, when

ACT_ROWS = 8  # in a tile of quantized activations
SCALES = ACT_ROWS * QUADS
SQUARES = SCALES + ACT_ROWS
ACT_WORDS = SQUARES + ACT_ROWS
PADDED_ROWS = 32  # the last warp tile may read this far, and the padding may hold anything


@dataclass(frozen=True)
class ActivationFormat:
    dialect: Dialect
    quantized: bool
    in_tiles: int
    rotated: bool = False

    @staticmethod
    def read_by(dialect: Dialect, weights: Quantization, in_tiles: int) -> "ActivationFormat":
        return ActivationFormat(dialect, not weights.float_type, in_tiles, weights.rotated)

    @property
    def dtype(self) -> str:
        return "int32" if self.quantized else "float32"

    def shape(self, rows: Expr) -> tuple[Expr, ...]:
        if not self.quantized:
            return rows, self.in_tiles * TILE
        tiles = (rows + (PADDED_ROWS - 1)) // PADDED_ROWS
        return tiles * (PADDED_ROWS // ACT_ROWS), self.in_tiles, ACT_WORDS

    def argument(self, name: str) -> Array:
        return tensor(name, (extent(f"{name}_length"), *self.shape(1)[1:]), self.dtype)


@dataclass(frozen=True)
class Destination:
    """A kernel's arguments ([gain], [input scales], out)."""

    form: ActivationFormat
    gain: Array | None
    input_scales: Array | None
    out: Array

    @property
    def factors(self) -> list[Array]:
        return [vector for vector in (self.gain, self.input_scales) if vector]

    @staticmethod
    def arguments(form: ActivationFormat, normed: bool = False) -> "Destination":
        gain = tensor("gain", (form.in_tiles * TILE,)) if normed else None
        input_scales = tensor("input_scales", (form.in_tiles * TILE,)) if form.rotated else None
        return Destination(form, gain, input_scales, form.argument("quantized"))


def quantized_quad(dialect: Dialect, quad: Sequence[Expr], peak: Expr) -> tuple[Expr, Expr]:
    """A word of int8 values, such that `peak` becomes 127, and their scale."""
    inverse = let(real(127) / tirx.max(peak, real(1e-30)))
    a, b, c, d = (let(dialect.nearest(x * inverse)) for x in quad)
    word = (a & 0xFF) | ((b & 0xFF) << 8) | ((c & 0xFF) << 16) | (d * (1 << 24))
    return word, peak * real(1 / 127)


class Quantizer:
    """Writes activations for a matmul. Eight neighbouring threads hold a row's input tile."""

    SHARED_WORDS = 2 + QUAD  # at most, for each thread

    def __init__(self, to: Destination, block: Block) -> None:
        self.form, self.to, self.out, self.thread = to.form, to, to.out, block.thread
        self.factors = simt.private(2, QUAD)
        if to.form.quantized:
            self.peaks = simt.shared(block.threads)
            self.squares = simt.shared(block.threads) if to.gain else None
            self.rotate = Hadamard(block, TILE) if to.input_scales else None

    def load(self, wanted: Expr, column: Expr) -> None:
        """Starts to load the factors for the next `store`, which need not wait for its values."""
        with when(wanted):
            for i, factors in enumerate(self.to.factors):
                for j, x in enumerate(factors.run(column)):
                    self.factors[i, j] = x

    def store(self, wanted: Expr, row: Expr, column: Expr, values: Array | list[Expr]) -> None:
        """A quad of values from each thread. All must call, and meet at a barrier between calls."""
        quad = [values[i] for i in range(QUAD)]
        if not self.form.quantized:
            with when(wanted):
                self.out.store_run(row, column, values=quad)
            return
        held = simt.zeros(QUAD)
        with when(wanted):
            if self.squares:
                self.squares[self.thread] = reduce(lambda sum, x: fma(x, x, sum), quad, real(0))
            for i in range(len(self.to.factors)):
                quad = [let(x * self.factors[i, j]) for j, x in enumerate(quad)]
            for i, x in enumerate(quad):
                held[i] = x
        quad = [held[i] for i in range(QUAD)]
        quad = self.rotate(quad) if self.rotate else quad
        self.peaks[self.thread] = reduce(tirx.max, map(magnitude, quad))
        simt.barrier()
        with when(wanted):
            self._quantize(row, column, quad)

    def _quantize(self, row: Expr, column: Expr, quad: Sequence[Expr]) -> None:
        (act_tile, r), (in_tile, member) = divide(row, ACT_ROWS), divide(column >> 2, QUADS)

        def of_tile(array: Array) -> list[Expr]:
            return [*array.run(self.thread - member), *array.run(self.thread - member + QUAD)]

        peak = let(reduce(tirx.max, of_tile(self.peaks)))
        word, scale = quantized_quad(self.form.dialect, quad, peak)
        self.out[act_tile, in_tile, r * QUADS + member] = word
        with when(member < 1):
            self.out[act_tile, in_tile, SCALES + r] = bits_as(scale, "int32")
            if self.squares:
                total = reduce(add, of_tile(self.squares))
                self.out[act_tile, in_tile, SQUARES + r] = bits_as(total, "int32")


def quantize(form: ActivationFormat, normed: bool) -> None:
    """(x, *destination)"""
    rows, width = extent("rows"), form.in_tiles * TILE
    x, to = tensor("x", (rows, width)), Destination.arguments(form, normed)
    with simt.launch(simt.pieces(rows * width, 128 * QUAD), 128) as block:
        row, column = divide((block.index * block.threads + block.thread) * QUAD, width)
        values = simt.private(QUAD)
        for i, value in enumerate(x.run(tirx.min(row, rows - 1), column)):
            values[i] = value
        quantizer = Quantizer(to, block)
        quantizer.load(row < rows, column)
        quantizer.store(row < rows, row, column, values)
