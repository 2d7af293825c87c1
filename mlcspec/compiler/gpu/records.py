"""Activations in the form that a matmul reads: a record for each 32 inputs of a row.

For float weights a record is the inputs themselves. For quantized weights it is 32 int8 values,
the term that cancels the offset of 4-bit codes, and a scale.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from mlcspec.artifact.layout import TILE, Quantization
from mlcspec.compiler.gpu.dialect import Dialect, fma, inverse_root_mean, magnitude, real
from mlcspec.compiler.gpu.simt import (
    QUAD,
    Array,
    divide,
    each,
    extent,
    launch,
    private,
    summing,
    tensor,
    unrolled,
)
from mlcspec.compiler.tir import Expr, bits_as, let

OFFSET, SCALE = 8, 9
NIBBLE_ZERO = 8
Quads = Callable[[Expr], list[Expr]]  # j -> inputs j to j + 3 of a group


@dataclass(frozen=True)
class Records:
    dialect: Dialect
    quantized: bool
    groups: int

    @staticmethod
    def read_by(dialect: Dialect, weights: Quantization, groups: int) -> "Records":
        return Records(dialect, not weights.float_type, groups)

    @property
    def dtype(self) -> str:
        return "int32" if self.quantized else "float32"

    @property
    def words(self) -> int:
        return 3 * QUAD if self.quantized else TILE

    def shape(self, rows: Expr) -> tuple[Expr, int]:
        return rows, self.groups * self.words

    def argument(self, name: str, rows: Expr) -> Array:
        return tensor(name, self.shape(rows), self.dtype)

    def store(self, records: Array, row: Expr, group: Expr, quads: Quads) -> None:
        """One thread writes one record."""
        at = let(group * self.words)
        if not self.quantized:
            with unrolled(TILE // QUAD) as j:
                for i, value in enumerate(quads(j * QUAD)):
                    records[row, at + j * QUAD + i] = value
            return
        values, peak, total = private(TILE), private(1), private(1, dtype="int32")
        peak[0], total[0] = 0.0, 0
        with unrolled(TILE // QUAD) as j:
            for i, value in enumerate(quads(j * QUAD)):
                values[j * QUAD + i] = value
                peak[0] = tirx.max(peak[0], magnitude(values[j * QUAD + i]))
        inverse = let(real(127) / tirx.max(peak[0], real(1e-30)))
        with unrolled(TILE // QUAD) as j:
            a, b, c, d = (
                let(self.dialect.nearest(values[j * QUAD + i] * inverse)) for i in range(4)
            )
            records[row, at + j] = (
                (a & 0xFF) | ((b & 0xFF) << 8) | ((c & 0xFF) << 16) | (d * (1 << 24))
            )
            total[0] = total[0] + a + b + c + d
        records[row, at + OFFSET] = total[0] * -NIBBLE_ZERO
        records[row, at + SCALE] = bits_as(peak[0] * real(1 / 127), "int32")


def quantize(form: Records) -> None:
    """(x, records)"""
    rows = extent("rows")
    x, records = tensor("x", (rows, form.groups * TILE)), form.argument("records", rows)
    with each(rows * form.groups, 32) as item:
        row, group = divide(item, form.groups)
        form.store(records, row, group, lambda j: x.run(row, group * TILE + j))


def norm(form: Records, count: int, eps: float) -> None:
    """(x, weight, records). A block takes a row."""
    rows, width = extent("rows"), form.groups * TILE
    x, weight = tensor("x", (rows, width)), tensor("weight", (width,))
    records = form.argument("records", rows)
    with launch(rows, min(-(-form.groups // 8) * 8, 256)) as block:
        row, squares = block.index, private(1)
        squares[0] = 0.0
        with block.spread(form.groups) as group, unrolled(TILE // QUAD) as j:
            for value in x.run(row, group * TILE + j * QUAD):
                squares[0] = fma(value, value, squares[0])
        scale = inverse_root_mean(summing(block)(squares[0])[0], count, eps)

        def normed(j: Expr) -> list[Expr]:
            pairs = zip(x.run(row, group * TILE + j), weight.run(group * TILE + j), strict=True)
            return [value * scale * gain for value, gain in pairs]

        with block.spread(form.groups) as group:
            form.store(records, row, group, normed)
