"""Matrix products, and the kernels that put activations in the form that they read.

Activations are int32 records [groups, rows, words], one for each 32 inputs of a row. For float
weights a record is the inputs themselves. For quantized weights it is 32 int8 values, the term
that cancels the codes' offset, and a scale.
"""

from dataclasses import dataclass

from tvm import tirx

from mlcspec.artifact.layout import TILE, Quantization
from mlcspec.compiler.cpu import row_pairs
from mlcspec.compiler.cpu import vector as v
from mlcspec.compiler.cpu.isa import Isa
from mlcspec.compiler.cpu.rowwise import inverse_rms
from mlcspec.compiler.cpu.vector import load, loop, splat, store
from mlcspec.compiler.formulas import ACTIVATIONS
from mlcspec.compiler.tir import (
    Buffer,
    Expr,
    argument,
    bits_as,
    cast,
    lanes_of,
    let,
    like,
    size,
    when,
)

OFFSET, SCALE = 8, 9
ROW_CHUNK = 64  # rows in one sweep of the weights, so that their records stay in L2
PREFETCH_BYTES = 12288
LINE_WORDS = 16
FLOAT_STEP = 8  # inputs whose float weights are held at a time
PAIRED_FROM = 4  # rows. For fewer, arranging the operands takes more instructions than it saves
PAIR_WORDS = 24  # two rows' inputs, then their offsets and their scales in a vector each


def record_words(quantization: Quantization) -> int:
    return TILE if quantization.float_type else SCALE + 1


def _store_record(records: Buffer, group: Expr, row: Expr, x: Expr, weights: Quantization) -> None:
    if weights.float_type:
        store(records, [group, row, 0], bits_as(x, "int32"))
        return
    x = let(x)
    peak = v.lane_max(v.unary("fabs", x))
    inverse = like(peak, 127) / tirx.max(peak, like(peak, 1e-30))
    codes = let(cast(v.unary("roundeven", x * splat(inverse, TILE)), "int32"))
    offset = v.llvm("int32", "vector.reduce.add", codes) * -weights.zero_code
    store(records, [group, row, 0], tirx.reinterpret("int32x8", cast(codes, "int8")))
    store(records, [group, row, OFFSET], offset)
    store(records, [group, row, SCALE], bits_as(peak * like(peak, 1 / 127), "int32"))


def prepare(groups: int, weights: Quantization, norm: tuple[int, float] | None) -> None:
    """(x, [norm weight], records)"""
    rows = size("rows")
    x = argument("x", (rows, groups * TILE))
    weight = argument("weight", (groups * TILE,)) if norm else None
    records = argument("records", (groups, rows, record_words(weights)), "int32")
    with v.each_row(rows) as row:
        scale = inverse_rms(x, row, groups, *norm) if norm else None
        with loop(groups) as group:
            values = load(x, [row, group * TILE], TILE)
            if norm:
                values = values * splat(scale, TILE) * load(weight, [group * TILE], TILE)
            _store_record(records, group, row, values, weights)


@dataclass(frozen=True)
class Product:
    isa: Isa
    weights: Quantization
    panels: int
    groups: int

    def arguments(self, rows: Expr) -> tuple[Buffer, Buffer]:
        return (
            argument("records", (self.groups, rows, record_words(self.weights)), "int32"),
            argument("tiles", (self.panels, self.groups, self.weights.tile_words), "int32"),
        )

    def sweep(
        self, records: Buffer, tiles: Buffer, panel: Expr, first: Expr, count: Expr
    ) -> Buffer:
        """One panel's outputs for `count` rows, as [count * 32].

        Some weights are unpacked into registers and every row is run past them, with the sums in
        L1. So weights stream at an even pace whatever the count, under the arithmetic.
        """
        sums = v.scratch(ROW_CHUNK * TILE)
        if self.isa.pairs_rows and not self.weights.float_type:
            with when(count < PAIRED_FROM):
                self._sweep_rows(records, tiles, sums, panel, first, count)
            with when(count >= PAIRED_FROM):
                self._sweep_pairs(records, tiles, sums, panel, first, count)
        else:
            self._sweep_rows(records, tiles, sums, panel, first, count)
        return sums

    def _held_channels(self) -> list[range]:
        """The first channel of each vector, in the sets that registers hold together."""
        lanes, width = self.isa.lanes, self.isa.held * self.isa.lanes
        return [range(start, start + width, lanes) for start in range(0, TILE, width)]

    def _sweep_rows(
        self, records: Buffer, tiles: Buffer, sums: Buffer, panel: Expr, first: Expr, count: Expr
    ) -> None:
        add = self._add_floats if self.weights.float_type else self._add_codes
        with loop(count) as row:
            store(sums, [row * TILE], splat(0.0, TILE))
        with loop(self.groups) as group:
            for channels in self._held_channels():
                add(records, tiles, sums, panel, group, channels, first, count)

    def _sweep_pairs(
        self, records: Buffer, tiles: Buffer, sums: Buffer, panel: Expr, first: Expr, count: Expr
    ) -> None:
        """Until the end, a pair's sums are interleaved. An odd last row pairs with itself."""
        pairs = tirx.ceildiv(count, 2)
        paired = v.scratch(ROW_CHUNK // 2 * PAIR_WORDS, "int32")
        with loop(pairs) as pair:
            store(sums, [2 * pair * TILE], splat(0.0, 2 * TILE))
        with loop(self.groups) as group:
            with loop(pairs) as pair:
                rows = first + 2 * pair, first + tirx.min(2 * pair + 1, count - 1)
                upper, lower = (load(records, [group, row, 0], OFFSET) for row in rows)
                at = pair * PAIR_WORDS
                store(paired, [at], row_pairs.arrange_inputs(upper, lower, self.weights.bits))
                tails = [load(records, [group, row, OFFSET], 2) for row in rows]
                store(paired, [at + 2 * OFFSET], v.pick(2 * tails, [0, 2, 0, 2, 1, 3, 1, 3]))
            for channels in self._held_channels():
                self._add_code_pairs(paired, tiles, sums, panel, group, channels, pairs)
        with loop(pairs) as pair:
            both = let(load(sums, [2 * pair * TILE], 2 * TILE))
            for row, totals in enumerate(row_pairs.separate(both)):
                store(sums, [(2 * pair + row) * TILE], totals)

    def _read_words(self, tiles: Buffer, panel: Expr, group: Expr, channel: int) -> list[Expr]:
        words, bits = [], self.weights.bits
        for j in range(bits):
            if channel % LINE_WORDS == 0:
                _fetch_ahead(tiles, panel, group, channel * bits + j * LINE_WORDS)
            words.append(let(load(tiles, [panel, group, j * TILE + channel], self.isa.lanes)))
        return words

    def _read_scales(self, tiles: Buffer, panel: Expr, group: Expr, channel: int) -> Expr:
        lanes, start = self.isa.lanes, self.weights.bits * TILE
        if channel + lanes == TILE:
            _fetch_ahead(tiles, panel, group, start)
        return let(v.load_halves(tiles, [panel, group, start + channel // 2], lanes))

    def _add_codes(
        self,
        records: Buffer,
        tiles: Buffer,
        sums: Buffer,
        panel: Expr,
        group: Expr,
        channels: range,
        first: Expr,
        count: Expr,
    ) -> None:
        lanes, bits = self.isa.lanes, self.weights.bits
        held = []
        for channel in channels:
            codes = self.isa.unpack(self._read_words(tiles, panel, group, channel), bits)
            held.append((channel, codes, self._read_scales(tiles, panel, group, channel)))
        with loop(count) as row:
            inputs = self.isa.read_inputs(records, [group, first + row], OFFSET)
            offset, scale = (let(load(records, [group, first + row, j])) for j in (OFFSET, SCALE))
            row_scale = splat(bits_as(scale, "float32"), lanes)
            for channel, codes, scales in held:
                dot = self.isa.dot(splat(offset, lanes), codes, inputs, bits)
                _add_scaled(sums, row * TILE + channel, dot, scales * row_scale)

    def _add_code_pairs(
        self,
        paired: Buffer,
        tiles: Buffer,
        sums: Buffer,
        panel: Expr,
        group: Expr,
        channels: range,
        pairs: Expr,
    ) -> None:
        held = []
        for channel in channels:
            words = row_pairs.arrange_weights(self._read_words(tiles, panel, group, channel))
            codes = self.isa.unpack(words, self.weights.bits)
            scales = self._read_scales(tiles, panel, group, channel)
            for c in (0, 2):
                held.append((channel, c, codes, let(v.pick([scales], [c, c, c + 1, c + 1]))))
        with loop(pairs) as pair:
            *inputs, offsets, row_scales = (
                let(load(paired, [pair * PAIR_WORDS + j], 4)) for j in range(0, PAIR_WORDS, 4)
            )
            for channel, c, codes, scales in held:
                dot = row_pairs.dot(offsets, codes, inputs, c)
                at = 2 * (pair * TILE + channel + c)
                _add_scaled(sums, at, dot, scales * bits_as(row_scales, "float32"))

    def _add_floats(
        self,
        records: Buffer,
        tiles: Buffer,
        sums: Buffer,
        panel: Expr,
        group: Expr,
        channels: range,
        first: Expr,
        count: Expr,
    ) -> None:
        lanes, bits = self.isa.lanes, self.weights.bits
        with loop(TILE // FLOAT_STEP) as step:
            inputs = [step * FLOAT_STEP + j for j in range(FLOAT_STEP)]
            held: list[list[Expr]] = [[] for _ in channels]
            for j in inputs:
                for channel, weights in zip(channels, held, strict=True):
                    if channel * bits % (32 * LINE_WORDS) == 0:
                        _fetch_ahead(tiles, panel, group, j * bits + channel * bits // 32)
                    weight = float_weights(tiles, self.weights, panel, group, j, channel, lanes)
                    weights.append(let(weight))
            with loop(count) as row:
                xs = [
                    let(bits_as(load(records, [group, first + row, j]), "float32")) for j in inputs
                ]
                for channel, weights in zip(channels, held, strict=True):
                    # Summing apart from `sums` lets one step start before the last has ended.
                    total = weights[0] * splat(xs[0], lanes)
                    for weight, x in zip(weights[1:], xs[1:], strict=True):
                        total = v.fma(weight, splat(x, lanes), total)
                    at = [row * TILE + channel]
                    store(sums, at, load(sums, at, lanes) + total)


def _add_scaled(sums: Buffer, at: Expr, dot: Expr, scales: Expr) -> None:
    store(sums, [at], v.fma(cast(dot, "float32"), scales, load(sums, [at], lanes_of(dot))))


def _fetch_ahead(tiles: Buffer, panel: Expr, group: Expr, word: Expr) -> None:
    """One line at a time between the loads: a burst of prefetches streams a fifth slower."""
    v.prefetch(load(tiles, [panel, group, word]), PREFETCH_BYTES)


def float_weights(
    tiles: Buffer, kind: Quantization, panel: Expr, group: Expr, j: Expr, channel: Expr, lanes: int
) -> Expr:
    assert kind.float_type
    if kind.bits == 32:
        return bits_as(load(tiles, [panel, group, j * TILE + channel], lanes), "float32")
    at = [panel, group, j * (TILE // 2) + channel // 2]
    return v.load_halves(tiles, at, lanes, kind.float_type)


def matmul(product: Product, biased: bool, with_residual: bool, listed: bool) -> None:
    """(records, tiles, [bias], [residual], [panels], y)"""
    rows = size("rows")
    panels = size("panels") if listed else product.panels
    records, tiles = product.arguments(rows)
    bias = argument("bias", (panels * TILE,)) if biased else None
    residual = argument("residual", (rows, panels * TILE)) if with_residual else None
    wanted = argument("wanted", (panels,), "int32") if listed else None
    y = argument("y", (rows, size("columns") if listed else panels * TILE))
    with loop(tirx.ceildiv(rows, ROW_CHUNK)) as chunk, v.parallel(panels) as task:
        first = chunk * ROW_CHUNK
        count = tirx.min(rows - first, ROW_CHUNK)
        panel = let(load(wanted, [task])) if listed else task
        sums = product.sweep(records, tiles, panel, first, count)
        with loop(count) as row:
            total = load(sums, [row * TILE], TILE)
            if biased:
                total = total + load(bias, [task * TILE], TILE)
            if with_residual:
                total = total + load(residual, [first + row, task * TILE], TILE)
            store(y, [first + row, task * TILE], total)


def gated_matmul(product: Product, activation: str, read_by: Quantization) -> None:
    """(records, tiles, next records). A gate and an up panel make one group of the next product."""
    rows, pairs = size("rows"), product.panels // 2
    records, tiles = product.arguments(rows)
    out = argument("out", (pairs, rows, record_words(read_by)), "int32")
    with loop(tirx.ceildiv(rows, ROW_CHUNK)) as chunk, v.parallel(pairs) as pair:
        first = chunk * ROW_CHUNK
        count = tirx.min(rows - first, ROW_CHUNK)
        gates, ups = (product.sweep(records, tiles, 2 * pair + i, first, count) for i in (0, 1))
        with loop(count) as row:
            gate = ACTIVATIONS[activation](v.exp, let(load(gates, [row * TILE], TILE)))
            gated = gate * load(ups, [row * TILE], TILE)
            _store_record(out, pair, first + row, gated, read_by)


def embed(product: Product) -> None:
    """(tokens, tiles, y): a token's weights are one channel of a panel."""
    rows, kind = size("rows"), product.weights
    tokens = argument("tokens", (rows,), "int32")
    tiles = argument("tiles", (product.panels, product.groups, kind.tile_words), "int32")
    y = argument("y", (rows, product.groups * TILE))
    with v.each_row(rows) as row, loop(product.groups) as group:
        token = let(load(tokens, [row]))
        panel, channel = let(token // TILE), let(token % TILE)
        across = v.scratch(TILE)
        if kind.float_type:
            with loop(TILE) as j:
                store(across, [0], float_weights(tiles, kind, panel, group, j, 0, TILE))
                store(y, [row, group * TILE + j], load(across, [channel]))
            return
        store(across, [0], v.load_halves(tiles, [panel, group, kind.bits * TILE], TILE))
        for j in range(TILE // 4):
            word = load(tiles, [panel, group, j * kind.bits // 8 * TILE + channel])
            if kind.bits == 4:
                word = (word >> like(word, 4 * (j % 2))) & like(word, 0x0F0F0F0F)
            codes = cast(tirx.reinterpret("uint8x4", word), "int32") - splat(kind.zero_code, 4)
            values = cast(codes, "float32") * splat(load(across, [channel]), 4)
            store(y, [row, group * TILE + 4 * j], values)
