"""The inner loops of every matrix product: rows of activations, run past one output tile."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from mlcspec.artifact.layout import HALF_WORDS, QUADS, TILE, Quantization
from mlcspec.compiler.cpu import row_pairs
from mlcspec.compiler.cpu import vector as v
from mlcspec.compiler.cpu.activations import ActivationFormat
from mlcspec.compiler.cpu.isa import Isa, begin_dot, finish_dot
from mlcspec.compiler.cpu.vector import load, loop, splat, store
from mlcspec.compiler.factors import group_factors, run_factors
from mlcspec.compiler.tir import Buffer, Expr, argument, bits_as, cast, lanes_of, let, like, when

ROW_CHUNK = 64  # rows in one pass over the weights, so that their activations stay in L2
PREFETCH_BYTES = 12288
LINE_WORDS = 16
FLOAT_STEP = 8  # inputs whose float weights are held at a time
HELD_ROWS = 6  # whose sums fit in registers beside a tile's weights
BLOCK_ROWS = 8
BLOCKED_FROM = 22  # rows. For fewer, an even stream of weights matters more
PAIRED_FROM = 4  # rows. For fewer, arranging the operands takes more instructions than it saves

Factors = tuple[list[Expr], list[Expr]]  # of a vector of channels: each run's scale, and offset


@dataclass(frozen=True)
class Product:
    isa: Isa
    weights: Quantization
    out_tiles: int
    in_tiles: int
    first_out_tile: int  # where this segment lies in its matrix
    all_out_tiles: int

    @property
    def inputs(self) -> ActivationFormat:
        return ActivationFormat.read_by(self.weights, self.in_tiles)

    @property
    def group_tiles(self) -> int:
        return self.weights.scale_group(self.in_tiles)

    def tiles_argument(self) -> Buffer:
        shape = (self.out_tiles, *self.weights.out_tile_shape(self.in_tiles))
        return argument("tiles", shape, "int32")

    def arguments(self, rows: Expr) -> tuple[Buffer, Buffer]:
        return argument("x", self.inputs.shape(rows), "int32"), self.tiles_argument()


class MainLoop:
    """Leaves one output tile's results in `sums`, as [count * 32], for row(0) to row(count - 1).

    Some weights are unpacked into registers and every row is run past them, with the sums in L1.
    So weights stream at an even pace whatever the count, under the arithmetic. In a scale group
    the sums stay integers: in `dots`, or in registers where the dot product adds to its start.

    Scale groups are those of the activations here. Several may lie in one of the weights'.
    """

    def __init__(
        self,
        product: Product,
        x: Buffer,
        tiles: Buffer,
        row: Callable[[Expr], Expr],
        count: Expr,
        out_tile: Expr,
    ) -> None:
        self.isa, self.weights, self.form = product.isa, product.weights, product.inputs
        self.x, self.tiles, self.out_tile = x, tiles, out_tile
        self.row, self.count, self.stored_tiles = row, count, product.group_tiles
        self.runs = [
            slice(j, j + QUADS // self.form.runs) for j in range(0, QUADS, QUADS // self.form.runs)
        ]
        self.sums = v.scratch(ROW_CHUNK * TILE)
        self.dots = v.scratch(ROW_CHUNK * TILE, "int32") if self.form.group_tiles > 1 else None
        with loop(tirx.ceildiv(count, BLOCK_ROWS) * BLOCK_ROWS) as r:  # some may be spare
            store(self.sums, [r * TILE], splat(0.0, TILE))
            if self.dots is not None:
                store(self.dots, [r * TILE], splat(0, TILE))
        if self.weights.float_type:
            with loop(product.in_tiles) as in_tile:
                for channels in self._held_channels():
                    self._add_floats(in_tile, channels)
        elif self.isa.pairs_rows:
            with when(count < PAIRED_FROM):
                self._each_tile(self._add_codes)
            with when(count >= PAIRED_FROM):
                self._each_tile(self._add_code_pairs)
                self._separate_pairs()
        elif self.isa.blocks_rows and self.form.runs == 1:
            with when(count < BLOCKED_FROM):
                if self.form.group_tiles > 1:
                    self._add_in_registers()
                else:
                    self._each_tile(self._add_codes)
            with when(count >= BLOCKED_FROM), loop(self.form.scale_groups) as scale_group:
                for channels in self._held_channels():
                    self._add_group_in_blocks(scale_group, channels)
        else:
            self._each_tile(self._add_codes)

    def _held_channels(self, parts: int = 1) -> list[range]:
        """The first channel of each vector, in the sets that registers hold together."""
        lanes, width = self.isa.lanes, parts * self.isa.held * self.isa.lanes
        return [range(start, start + width, lanes) for start in range(0, TILE, width)]

    def _each_tile(self, add: Callable[[Expr, Expr, bool], None]) -> None:
        """add(scale group, tile, whether it is the group's last)"""
        with loop(self.form.scale_groups) as scale_group:
            if self.form.group_tiles > 1:
                with loop(self.form.group_tiles - 1) as tile:
                    add(scale_group, tile, False)
            add(scale_group, self.form.group_tiles - 1, True)

    def _place(self, scale_group: Expr, word: Expr) -> list[Expr]:
        """Of a word that is counted from the scale group's first tile."""
        stored, within = self._stored_group(scale_group)
        return [self.out_tile, stored, within * self.weights.tile_words + word]

    def _stored_group(self, scale_group: Expr) -> tuple[Expr, Expr]:
        """The weights' scale group, and the tiles before this one in it."""
        each = self.stored_tiles // self.form.group_tiles
        if each == 1:
            return scale_group, 0
        return scale_group >> (each.bit_length() - 1), scale_group & (each - 1)

    def _read_lines(self, scale_group: Expr, tile: Expr, channel: int, part: int = 0) -> list[Expr]:
        """Each part of a tile takes its share of the prefetches. LLVM drops the unused loads."""
        lines, bits, start = [], self.weights.bits, tile * self.weights.tile_words
        for j in range(bits):
            if channel % LINE_WORDS == 0 and j * self.isa.tile_parts // bits == part:
                self._fetch_ahead(self._place(scale_group, start + channel * bits + j * LINE_WORDS))
            at = self._place(scale_group, start + j * TILE + channel)
            lines.append(let(load(self.tiles, at, self.isa.lanes)))
        return lines

    def _read_codes(self, scale_group: Expr, tile: Expr, channel: int, part: int = 0) -> list[Expr]:
        return self.isa.unpack(self._read_lines(scale_group, tile, channel, part), self.weights)

    def _read_factors(self, scale_group: Expr, channel: int) -> Factors:
        """The offsets are those of codes from which the activations' `zero_code` is taken."""
        kind, lanes, (stored, within) = (
            self.weights,
            self.isa.lanes,
            self._stored_group(scale_group),
        )
        start = self.stored_tiles * kind.tile_words
        if channel == 0:
            for word in range(kind.code_words, kind.tile_words, LINE_WORDS):
                self._fetch_ahead(self._place(scale_group, word))
        if channel + lanes == TILE:  # tiles that share these lines take them in turn
            for line in range(kind.factors) if isinstance(within, int) else [within % kind.factors]:
                self._fetch_ahead([self.out_tile, stored, start + line * HALF_WORDS])

        def read_halves(word: Expr) -> Expr:
            return v.load_halves(self.tiles, [self.out_tile, stored, word + channel // 2], lanes)

        def read_bytes(word: Expr) -> Expr:
            return v.load_bytes(self.tiles, self._place(scale_group, word + channel // 4), lanes)

        scales, offsets = run_factors(kind, group_factors(kind, read_halves, start), read_bytes)
        if offsets and (zero := self.form.zero_code):
            offsets = [
                let(v.fma(s, like(s, zero), o)) for s, o in zip(scales, offsets, strict=True)
            ]
        return scales, offsets

    def _fetch_ahead(self, place: list[Expr]) -> None:
        """One line at a time between the loads: a burst of prefetches streams a fifth slower."""
        v.prefetch(load(self.tiles, place), PREFETCH_BYTES)

    def _row_word(self, scale_group: Expr, row: Expr, word: int) -> Expr:
        return splat(let(load(self.x, [scale_group, row, word])), self.isa.lanes)

    def _starts(self, scale_group: Expr, row: Expr) -> list[Expr]:
        """For each run, the term that cancels the codes' zero."""
        is_cancelled = self.isa.centres_bytes and self.weights.bits == 8
        words = () if is_cancelled else range(self.form.start_word, self.form.scale_word)
        starts = [self._row_word(scale_group, row, word) for word in words]
        return starts or [splat(0, self.isa.lanes)] * self.form.runs

    def _row_factors(self, scale_group: Expr, row: Expr) -> list[Expr]:
        """Its scale, and then any sums."""
        words = range(self.form.scale_word, self.form.words)
        return [bits_as(self._row_word(scale_group, row, word), "float32") for word in words]

    def _started(self, at: Expr, start: Expr | None) -> Expr:
        """Where a tile's dot products start. A scale group's last tile is given its own start."""
        if self.dots is None:
            return start
        carried = load(self.dots, [at], self.isa.lanes)
        return let(carried if start is None else carried + start)

    def _keep(self, at: Expr, dots: list[Expr], factors: Factors | None, row: list[Expr]) -> None:
        """A scale group's last tile is given its factors."""
        dots = [let(dot) for dot in dots]
        if self.dots is not None:
            store(self.dots, [at], dots[0] if factors is None else like(dots[0], 0))
        if factors is not None:
            self._add(at, dots, factors, row)

    def _add(self, at: Expr, dots: list[Expr], factors: Factors, row: list[Expr]) -> None:
        (scales, offsets), (row_scale, *row_sums) = factors, row
        terms = [cast(dot, "float32") for dot in dots] + row_sums
        (total, scale), *rest = zip(terms, scales + offsets, strict=True)
        if rest:
            total = total * scale
            for term, factor in rest:
                total = v.fma(term, factor, total)
        earlier = load(self.sums, [at], lanes_of(total))
        store(self.sums, [at], v.fma(total, row_scale if rest else scale * row_scale, earlier))

    def _add_codes(self, scale_group: Expr, tile: Expr, last: bool) -> None:
        isa, bits, parts = self.isa, self.weights.unpacked_bits, self.isa.tile_parts
        begun = v.scratch(ROW_CHUNK * TILE, "int32") if parts > 1 else None
        for channels, part in itertools.product(self._held_channels(parts), range(parts)):
            quads = slice(part * QUADS // parts, (part + 1) * QUADS // parts)
            codes = [self._read_codes(scale_group, tile, c, part) for c in channels]
            ends = last and part == parts - 1
            factors = [self._read_factors(scale_group, c) if ends else None for c in channels]
            with loop(self.count) as r:
                row = let(self.row(r))
                inputs = isa.read_inputs(self.x, scale_group, row, tile)
                starts = self._starts(scale_group, row) if last else [None]
                row_factors = self._row_factors(scale_group, row) if ends else []
                for i, at in enumerate(r * TILE + channel for channel in channels):
                    own = (codes[i][quads], inputs[quads], bits)
                    if parts == 1:
                        dots = [
                            isa.dot(codes[i][run], inputs[run], bits, self._started(at, start))
                            for run, start in zip(self.runs, starts, strict=True)
                        ]
                    elif part == 0:  # with two runs, each part is one
                        first = isa.dot(*own, starts[0]) if self.runs[1:] else begin_dot(*own)
                        store(begun, [at], first)
                        continue
                    elif self.runs[1:]:
                        dots = [load(begun, [at], isa.lanes), isa.dot(*own, starts[1])]
                    else:
                        earlier = load(begun, [at], isa.lanes)
                        dots = [finish_dot(earlier, *own, self._started(at, starts[0]))]
                    self._keep(at, dots, factors[i], row_factors)

    def _add_in_registers(self) -> None:
        """For few rows, in blocks of about equal size. Each size has its own code."""
        blocks = let(tirx.ceildiv(self.count, HELD_ROWS))
        each = let(tirx.ceildiv(self.count, blocks))
        with loop(self.form.scale_groups) as scale_group, loop(blocks) as block:
            first = let(block * each)
            count = let(tirx.min(each, self.count - first))
            for rows in range(1, HELD_ROWS + 1):
                with when(count == rows):
                    for channels in self._held_channels():
                        self._add_group(scale_group, channels, first, rows)

    def _add_group(self, scale_group: Expr, channels: range, first: Expr, count: int) -> None:
        """LLVM unrolls the rows and gives `dots` registers, far sooner than if Python did."""
        isa, lanes = self.isa, self.isa.lanes
        dots = [v.scratch(count * lanes, "int32") for _ in channels]
        with loop(count) as r:
            for dot in dots:
                store(dot, [r * lanes], *self._starts(scale_group, self.row(first + r)))
        with loop(self.form.group_tiles) as tile:
            codes = [self._read_codes(scale_group, tile, channel) for channel in channels]
            with loop(count) as r:
                inputs = isa.read_inputs(self.x, scale_group, let(self.row(first + r)), tile)
                for quads, dot in zip(codes, dots, strict=True):
                    start = load(dot, [r * lanes], lanes)
                    store(
                        dot, [r * lanes], isa.dot(quads, inputs, self.weights.unpacked_bits, start)
                    )
        factors = [self._read_factors(scale_group, channel) for channel in channels]
        with loop(count) as r:
            row = self._row_factors(scale_group, self.row(first + r))
            for channel, own, dot in zip(channels, factors, dots, strict=True):
                self._add((first + r) * TILE + channel, [load(dot, [r * lanes], lanes)], own, row)

    def _add_group_in_blocks(self, scale_group: Expr, channels: range) -> None:
        """For many rows: the unpacked weights wait in L1, and the sums stay in registers."""
        isa, lanes, width = self.isa, self.isa.lanes, len(channels) * self.isa.lanes
        codes = v.scratch(self.form.group_tiles * QUADS * width, "int32")
        with loop(self.form.group_tiles) as tile:
            for i, channel in enumerate(channels):
                for j, quad in enumerate(self._read_codes(scale_group, tile, channel)):
                    store(codes, [(tile * QUADS + j) * width + i * lanes], quad)
        factors = [self._read_factors(scale_group, channel) for channel in channels]
        with loop(tirx.ceildiv(self.count, BLOCK_ROWS)) as block:
            rows = [block * BLOCK_ROWS + r for r in range(BLOCK_ROWS)]
            sources = [let(self.row(tirx.min(r, self.count - 1))) for r in rows]  # some repeat
            dots = [[v.scratch(lanes, "int32") for _ in channels] for _ in rows]
            for r, held in zip(sources, dots, strict=True):
                for dot in held:
                    store(dot, [0], *self._starts(scale_group, r))
            with loop(self.form.group_tiles * QUADS) as j:
                quads = [let(load(codes, [j * width + i], lanes)) for i in range(0, width, lanes)]
                for r, held in zip(sources, dots, strict=True):
                    word = let(load(self.x, [scale_group, r, j]))
                    for quad, dot in zip(quads, held, strict=True):
                        start = load(dot, [0], lanes)
                        store(dot, [0], isa.dot([quad], [word], self.weights.unpacked_bits, start))
            for r, source, held in zip(rows, sources, dots, strict=True):
                row = self._row_factors(scale_group, source)
                for channel, own, dot in zip(channels, factors, held, strict=True):
                    self._add(r * TILE + channel, [load(dot, [0], lanes)], own, row)

    def _pair_up(self, scale_group: Expr, tile: Expr) -> tuple[Buffer, int]:
        """For each pair, its inputs and then a vector for each of a row's other words; their size.

        An odd last row pairs with itself.
        """
        x, others = self.x, self.form.words - self.form.start_word
        paired = v.scratch(ROW_CHUNK // 2 * (words := 2 * QUADS + 4 * others), "int32")
        with loop(tirx.ceildiv(self.count, 2)) as pair:
            rows = [self.row(r) for r in (2 * pair, tirx.min(2 * pair + 1, self.count - 1))]
            upper, lower = (load(x, [scale_group, row, tile * QUADS], QUADS) for row in rows)
            store(paired, [pair * words], row_pairs.arrange_inputs(upper, lower, self.weights.bits))
            tails = [load(x, [scale_group, row, self.form.start_word], others) for row in rows]
            lanes = (word + row * others for word in range(others) for row in (0, 1, 0, 1))
            store(paired, [pair * words + 2 * QUADS], v.pick(2 * tails, lanes))
        return paired, words

    def _add_code_pairs(self, scale_group: Expr, tile: Expr, last: bool) -> None:
        """Leaves a pair's sums interleaved."""
        (paired, words), form = self._pair_up(scale_group, tile), self.form
        runs = [slice(run.start // 2, run.stop // 2) for run in self.runs]

        def twice(factors: list[Expr], c: int) -> list[Expr]:
            return [let(v.pick([factor], [c, c, c + 1, c + 1])) for factor in factors]

        for channels in self._held_channels():
            held = []
            for channel in channels:
                lines = self._read_lines(scale_group, tile, channel)
                codes = row_pairs.arrange_weights(self.isa, lines, self.weights)
                scales, offsets = self._read_factors(scale_group, channel) if last else ([], [])
                for c in (0, 2):
                    factors = (twice(scales, c), twice(offsets, c)) if last else None
                    held.append((channel, c, codes, factors))
            with loop(tirx.ceildiv(self.count, 2)) as pair:
                vectors = [let(load(paired, [pair * words + j], 4)) for j in range(0, words, 4)]
                inputs, first_factor = vectors[:4], 4 + form.scale_word - form.start_word
                starts = vectors[4:first_factor] or [splat(0, 4)] * form.runs
                row_factors = [bits_as(word, "float32") for word in vectors[first_factor:]]
                for channel, c, codes, factors in held:
                    at = 2 * (pair * TILE + channel + c)
                    dots = [
                        row_pairs.dot(codes[run], inputs[run], c, self._started(at, start))
                        for run, start in zip(runs, starts if last else [None], strict=True)
                    ]
                    self._keep(at, dots, factors, row_factors)

    def _separate_pairs(self) -> None:
        with loop(tirx.ceildiv(self.count, 2)) as pair:
            both = let(load(self.sums, [2 * pair * TILE], 2 * TILE))
            for row, totals in enumerate(row_pairs.separate(both)):
                store(self.sums, [(2 * pair + row) * TILE], totals)

    def _add_floats(self, in_tile: Expr, channels: range) -> None:
        lanes, bits, sums = self.isa.lanes, self.weights.bits, self.sums
        with loop(TILE // FLOAT_STEP) as step:
            inputs = [step * FLOAT_STEP + j for j in range(FLOAT_STEP)]
            held: list[list[Expr]] = [[] for _ in channels]
            for j in inputs:
                for channel, weights in zip(channels, held, strict=True):
                    if channel * bits % (32 * LINE_WORDS) == 0:
                        self._fetch_ahead(self._place(in_tile, j * bits + channel * bits // 32))
                    place = (self.out_tile, in_tile, j, channel)
                    weights.append(let(float_weights(self.tiles, self.weights, place, lanes)))
            with loop(self.count) as row:
                words = (load(self.x, [in_tile, self.row(row), j]) for j in inputs)
                values = [let(bits_as(word, "float32")) for word in words]
                for channel, weights in zip(channels, held, strict=True):
                    # Summing apart from `sums` lets one step start before the last has ended.
                    total = weights[0] * splat(values[0], lanes)
                    for weight, value in zip(weights[1:], values[1:], strict=True):
                        total = v.fma(weight, splat(value, lanes), total)
                    at = [row * TILE + channel]
                    store(sums, at, load(sums, at, lanes) + total)


def float_weights(tiles: Buffer, kind: Quantization, place: tuple[Expr, ...], lanes: int) -> Expr:
    assert kind.float_type
    out_tile, in_tile, j, channel = place
    if kind.bits == 32:
        return bits_as(load(tiles, [out_tile, in_tile, j * TILE + channel], lanes), "float32")
    at = [out_tile, in_tile, j * (TILE // 2) + channel // 2]
    return v.load_halves(tiles, at, lanes, kind.float_type)
