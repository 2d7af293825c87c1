"""Warp tiles: the threads that multiply an output tile by some rows, one step at a time.

A thread sums a quad of neighbouring outputs for some pairs of rows. For quantized weights a step
adds round(dot * weight's scale) * input's scale in one fma. The integer `dot` is exact, so it does
not matter whether a tensor core or a thread takes it. A second run's dot, and each run's offset
times the sum of its inputs, join the rounded term first, each in an fma.
"""

import itertools
import struct
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import ClassVar

from tvm import tirx

from mlcspec.artifact.layout import BYTE_WORDS, HALF_WORDS, QUADS, TILE
from mlcspec.compiler.factors import fp4_codes, group_factors, run_factors
from mlcspec.compiler.gpu import simt
from mlcspec.compiler.gpu.activations import ACT_ROWS, SCALES
from mlcspec.compiler.gpu.dialect import fma, instruction, real, returning, signed_byte
from mlcspec.compiler.gpu.product import Product
from mlcspec.compiler.gpu.simt import QUAD, Array, divide, integer, unrolled
from mlcspec.compiler.tir import Expr, bits_as, let, when

Weights = Callable[[Expr, int], list[Expr]]  # (first word, count) -> words of an output tile's step
# (activation tile or, of floats, row; first word; count) -> words of that step's inputs
Inputs = Callable[[Expr, Expr, int], list[Expr]]
Add = Callable[[Array], None]


def _each_byte(byte: int) -> int:
    return int.from_bytes([byte] * 4, signed=True)


_SIGNS, _ONES = _each_byte(0x80), _each_byte(1)


def _moved(word: Expr, start: int, count: int, to: int) -> Expr:
    """Only `count` bits of each byte, in another place."""
    shifted = word << (to - start) if to >= start else word >> (start - to)
    return shifted & _each_byte(((1 << count) - 1) << to)


@dataclass(frozen=True)
class _Factors:
    """Of one output's signed codes in a step, by run."""

    scales: list[Expr]
    offsets: list[Expr]  # if there are any

    def term(self, first: Expr, later_dots: list[Expr], sums: list[Expr]) -> Expr:
        """`first` is the first run's dot, already scaled."""
        for value, factor in zip(later_dots + sums, self.scales[1:] + self.offsets, strict=True):
            first = fma(value, factor, first)
        return first


@dataclass(frozen=True)
class WarpTile(ABC):
    threads: ClassVar[int]
    product: Product
    height: int  # in rows
    rows: Expr  # that exist
    lane: Expr

    @classmethod
    def slice_rows(cls) -> int:
        """The rows of which each thread has one pair, for its quad."""
        return 2 * cls.threads // QUADS

    def place(self) -> tuple[Expr, Expr]:
        """This thread's quad, and its pair in each slice."""
        return divide(self.lane, self.threads // QUADS)

    def new_sums(self) -> Array:
        """[slice and row of the pair, output]"""
        return simt.zeros(2 * self.height // self.slice_rows(), QUAD)

    @property
    def held_words(self) -> int:
        """About how many registers a step's loads fill."""
        kind = self.product.weights
        sub_factors = (kind.tile_words - kind.code_words) // BYTE_WORDS
        return self.product.step_words // self.threads + 2 * kind.factors + sub_factors

    @abstractmethod
    def load(self, weights: Weights, inputs: Inputs) -> Add:
        """Starts a step's loads. Returns what adds its products to the sums."""

    def finish_loads(self) -> None:  # noqa: B027  (those that share a warp must not wait)
        """Keeps the device's compiler from putting each load off until it is needed."""

    def _load_lines(self, weights: Weights, numbers: Iterable[Expr]) -> list[Expr]:
        quad, _ = self.place()
        return [word for number in numbers for word in weights(number * TILE + quad * QUAD, QUAD)]

    def _load_factors(self, weights: Weights) -> Callable[[], list[_Factors]]:
        """Returns what decodes them, for each output."""
        (quad, _), kind = self.place(), self.product.weights
        starts = range(kind.tile_words, self.product.step_words, HALF_WORDS)
        pairs = {start: weights(start + quad * 2, 2) for start in starts}
        starts = range(kind.code_words, kind.tile_words, BYTE_WORDS)
        quads = {start: weights(start + quad, 1)[0] for start in starts}

        def decode() -> list[_Factors]:
            widen = self.product.dialect.widen
            halves = {start: [*widen(low), *widen(high)] for start, (low, high) in pairs.items()}
            return [of_output(halves, output) for output in range(QUAD)]

        def of_output(halves: dict[int, list[Expr]], i: int) -> _Factors:
            of_group = group_factors(kind, lambda start: halves[start][i], kind.tile_words)
            scales, offsets = run_factors(kind, of_group, lambda at: signed_byte(quads[at], i))
            zero = real(kind.zero_code)  # which `_signed` takes from the codes
            offsets = [let(fma(s, zero, o)) for s, o in zip(scales, offsets, strict=False)]
            return _Factors(scales, offsets)

        return decode

    def _decode(self, lines: list[Expr]) -> list[list[Expr]]:
        """Each output's signed bytes, in `_unit`s."""
        return [self._signed(lines[i::QUAD]) for i in range(QUAD)]

    def _signed(self, lines: list[Expr]) -> list[Expr]:
        """Each code goes to the top of its byte. Flipping its top bit takes the offset from it."""
        bits, high = self.product.weights.bits, self.product.weights.high_bits
        if bits == 8:
            return [let(line ^ _SIGNS) for line in lines]
        if self.product.weights.fp4:
            return [let((quad << 3) ^ _SIGNS) for line in lines for quad in fp4_codes(line)]
        if not high:
            flipped = [let(line ^ _each_byte(0x88)) for line in lines]
            return [let((line << by) & _each_byte(0xF0)) for line in flipped for by in (4, 0)]
        quads, nibbles = [], 4 if len(lines) == bits else 1  # all of a tile's lines, or one
        for j in range(2 * nibbles):
            line, at = divmod(j * high, 8)
            low = _moved(lines[j // 2], 4 * (j % 2), 4, to=4 - high)
            quads.append(let((low | _moved(lines[nibbles + line], at, high, 8 - high)) ^ _SIGNS))
        return quads

    @property
    def _unit(self) -> float:
        return 2.0 ** (self.product.weights.unpacked_bits - 8)


class Eight(WarpTile):
    """Eight threads, whose 16-byte loads join into whole lines."""

    threads = QUADS

    @contextmanager
    def _each_row(self) -> Iterator[Expr]:
        branches = len(self.product.dialect.row_tiles) == 1
        with unrolled(self.height) as r, when(r < self.rows) if branches else nullcontext():
            yield r


class Dots(Eight):
    def load(self, weights: Weights, inputs: Inputs) -> Add:
        kind, dot = self.product.weights, self.product.dialect.dot
        held, decode = self._load_lines(weights, range(kind.bits)), self._load_factors(weights)
        length = QUADS // kind.runs
        runs = [slice(start, start + length) for start in range(0, QUADS, length)]

        def add(sums: Array) -> None:
            codes, unit = self._decode(held), real(self._unit)
            factors = [replace(f, scales=[let(s * unit) for s in f.scales]) for f in decode()]
            with self._each_row() as r:
                row = [*inputs(0, r * QUADS, QUAD), *inputs(0, r * QUADS + QUAD, QUAD)]
                scale = let(bits_as(inputs(0, SCALES + r, 1)[0], "float32"))
                ones = [integer(_ONES)] * length
                totals = [let(dot(ones, row[run])) for run in runs if kind.has_offsets]
                for output, own in enumerate(factors):
                    first, *later = (dot(codes[output][run], row[run]) for run in runs)
                    term = own.term(first * own.scales[0], later, totals)
                    sums[r, output] = fma(term, scale, sums[r, output])

        return add


class Floats(Eight):
    def load(self, weights: Weights, inputs: Inputs) -> Add:
        kind, widen = self.product.weights, self.product.dialect.widen
        lines, words = range(0, self.product.step_words, kind.bits), kind.bits // QUADS
        held = [word for line in lines for word in weights(line + self.lane * words, words)]

        def add(sums: Array) -> None:
            if kind.bits == 32:
                values = [let(bits_as(word, "float32")) for word in held]
            else:
                values = [value for word in held for value in widen(word, str(kind.float_type))]
            with self._each_row() as r:
                row = [x for j in range(0, len(lines), QUAD) for x in inputs(r, j, QUAD)]
                for output in range(QUAD):
                    total = sums[r, output]
                    for weight, x in zip(values[output::QUAD], row, strict=True):
                        total = fma(weight, x, total)
                    sums[r, output] = total

        return add


class TensorCore(WarpTile):
    """A warp. Thread (quad, pair) brings the 8 inputs from 8 * pair on, of its four outputs and
    of row `quad`. That is not the instruction's order of inputs, but both sides agree on it.

    Each run takes an instruction, with zeros for the other's inputs. Weights of one give the sums.
    """

    threads = 32

    @property
    def held_words(self) -> int:
        return super().held_words + QUAD * self.height // ACT_ROWS

    def finish_loads(self) -> None:
        instruction("__syncwarp")

    def load(self, weights: Weights, inputs: Inputs) -> Add:
        (quad, pair), kind, act_tiles = self.place(), self.product.weights, self.height // ACT_ROWS
        lines = [2 * pair, 2 * pair + 1] if kind.bits == 8 else [pair]
        if kind.high_bits:
            line, shift = divide(pair * (2 * kind.high_bits), 8)
            lines.append(4 + line)
        held, decode = self._load_lines(weights, lines), self._load_factors(weights)
        if kind.high_bits:  # as if this thread's quads were the first
            held[QUAD : 2 * QUAD] = [word >> shift for word in held[QUAD : 2 * QUAD]]
        brought = let(tirx.min(quad, self.rows - 1)) if act_tiles == 1 else quad
        rows = [inputs(i, brought * QUADS + pair * 2, 2) for i in range(act_tiles)]
        row_scales = [inputs(i, SCALES + pair * 2, 2) for i in range(act_tiles)]
        # Added to the bits of this float, an integer counts in units, so none need be converted.
        origin = 1.5 * 2**23 * self._unit
        start = integer(struct.unpack("i", struct.pack("f", origin))[0])

        def multiply(fragment: list[Expr], row: list[Expr]) -> list[list[Expr]]:
            """By output and row, each plus `origin`."""
            dots = simt.private(2, 2, dtype="int32")
            instruction("mma_s8", dots.address(0, 0), *fragment, *row, start)
            return [[bits_as(dots[output, r], "float32") for r in (0, 1)] for output in (0, 1)]

        def add(sums: Array) -> None:
            codes, factors = self._decode(held), decode()
            # Exact, in at most 20 bits.
            corrections = [let(own.scales[0] * real(-origin)) for own in factors]
            per_unit = real(1 / self._unit)
            factors = [replace(f, offsets=[let(o * per_unit) for o in f.offsets]) for f in factors]
            for act_tile, row in enumerate(rows):
                by_run = [row]
                if kind.runs > 1:
                    by_run = [
                        [let(tirx.Select(own, x, 0)) for x in row] for own in (pair < 2, pair > 1)
                    ]
                ones = [integer(_ONES)] * QUAD
                totals = [multiply(ones, x)[0] for x in by_run if kind.has_offsets]
                by_row = [[let(total[r] - real(origin)) for total in totals] for r in (0, 1)]
                for first in (0, 2):
                    fragment = [codes[first + i][half] for half in (0, 1) for i in (0, 1)]
                    dots = [multiply(fragment, x) for x in by_run]
                    for i, r in itertools.product((0, 1), (0, 1)):
                        own, at = factors[first + i], (2 * act_tile + r, first + i)
                        term = fma(dots[0][i][r], own.scales[0], corrections[first + i])
                        later = [dot[i][r] - real(origin) for dot in dots[1:]]
                        row_scale = bits_as(row_scales[act_tile][r], "float32")
                        sums[at] = fma(own.term(term, later, by_row[r]), row_scale, sums[at])

        return add


class FloatTensorCore(TensorCore):
    """For 16-bit floats, which TF32 holds exactly. Inputs are rounded to it: unlike float16 it has
    their range, and unlike bfloat16 it keeps 11 bits. A step is 8 inputs, two for each thread.
    """

    @property
    def held_words(self) -> int:
        return QUAD + 2 * self.height // ACT_ROWS

    def load(self, weights: Weights, inputs: Inputs) -> Add:
        (quad, pair), kind = self.place(), self.product.weights
        held = [weights((2 * pair + k) * HALF_WORDS + 2 * quad, 2) for k in (0, 1)]
        rows = [inputs(first + quad, 2 * pair, 2) for first in range(0, self.height, ACT_ROWS)]

        def add(sums: Array) -> None:
            for word in (0, 1):  # each has two outputs
                by_input = (self.product.dialect.widen(w[word], str(kind.float_type)) for w in held)
                fragment = [bits_as(x, "int32") for outputs in by_input for x in outputs]
                for act_tile, row in enumerate(rows):
                    places = [(2 * act_tile + r, 2 * word + i) for i in (0, 1) for r in (0, 1)]
                    dots = simt.private(QUAD)
                    for j, at in enumerate(places):
                        dots[j] = sums[at]
                    rounded = [returning("int32", "to_tf32", bits_as(x, "int32")) for x in row]
                    instruction("mma_tf32", dots.address(0), *fragment, *rounded)
                    for j, at in enumerate(places):
                        sums[at] = dots[j]

        return add
