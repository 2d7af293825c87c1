"""Matrix products, and the kernels that put activations in the form that they read.

Activations are int32 records [groups, rows, words], one for each 32 inputs of a row. For float
weights a record is the inputs themselves. For quantized weights it is 32 int8 values, the term
that cancels the codes' offset, and a scale.
"""

from dataclasses import dataclass

from tvm import tirx

from mlcspec.artifact.layout import TILE, Quantization
from mlcspec.compiler.cpu import vector as v
from mlcspec.compiler.cpu.isa import Isa
from mlcspec.compiler.cpu.rowwise import inverse_rms
from mlcspec.compiler.cpu.vector import load, loop, splat, store
from mlcspec.compiler.formulas import ACTIVATIONS
from mlcspec.compiler.tir import Buffer, Expr, argument, bits_as, cast, let, like, size

OFFSET, SCALE = 8, 9
ROW_CHUNK = 64  # rows in one sweep of the weights, so that their records stay in L2
PREFETCH_BYTES = 12288
LINE_WORDS = 16
FLOAT_STEP = 8  # inputs whose float weights are held at a time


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
        lanes = self.isa.lanes
        sums = v.scratch(ROW_CHUNK * TILE)
        with loop(count) as row:
            store(sums, [row * TILE], splat(0.0, TILE))
        with loop(self.groups) as group:
            for start in range(0, TILE, self.isa.held * lanes):
                channels = range(start, start + self.isa.held * lanes, lanes)
                add = self._add_floats if self.weights.float_type else self._add_codes
                add(records, tiles, sums, panel, group, channels, first, count)
        return sums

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
            codes = []
            for j in range(bits):
                if channel % LINE_WORDS == 0:
                    _fetch_ahead(tiles, panel, group, channel * bits + j * LINE_WORDS)
                codes.append(let(load(tiles, [panel, group, j * TILE + channel], lanes)))
            if bits == 4:
                mask, four = splat(0x0F0F0F0F, lanes), splat(4, lanes)
                codes = [let(half & mask) for word in codes for half in (word, word >> four)]
            if channel + lanes == TILE:
                _fetch_ahead(tiles, panel, group, bits * TILE)
            scales = v.load_halves(tiles, [panel, group, bits * TILE + channel // 2], lanes)
            held.append((channel, codes, let(scales)))
        with loop(count) as row:
            record = [let(load(records, [group, first + row, j])) for j in range(SCALE + 1)]
            row_scale = splat(bits_as(record[SCALE], "float32"), lanes)
            for channel, codes, scales in held:
                dot = self.isa.dot(splat(record[OFFSET], lanes), codes, record[:OFFSET], bits)
                at = [row * TILE + channel]
                total = v.fma(cast(dot, "float32"), scales * row_scale, load(sums, at, lanes))
                store(sums, at, total)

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


def gated_matmul(product: Product, activation: str) -> None:
    """(records, tiles, next records). A gate and an up panel make one group of the next product."""
    rows, pairs = size("rows"), product.panels // 2
    records, tiles = product.arguments(rows)
    out = argument("out", (pairs, rows, record_words(product.weights)), "int32")
    with loop(tirx.ceildiv(rows, ROW_CHUNK)) as chunk, v.parallel(pairs) as pair:
        first = chunk * ROW_CHUNK
        count = tirx.min(rows - first, ROW_CHUNK)
        gates, ups = (product.sweep(records, tiles, 2 * pair + i, first, count) for i in (0, 1))
        with loop(count) as row:
            gate = ACTIVATIONS[activation](v.exp, let(load(gates, [row * TILE], TILE)))
            gated = gate * load(ups, [row * TILE], TILE)
            _store_record(out, pair, first + row, gated, product.weights)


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
