"""Attention over slots listed in logical order. Its sums follow that order alone."""

from tvm import tirx
from tvm.tirx.script import builder as T

from mlcspec.artifact.layout import padded
from mlcspec.artifact.library import BRANCH, BRANCH_COUNT, ROW_FIELDS, SHARED, SHARED_COUNT, SLOT
from mlcspec.compiler.cpu import vector as v
from mlcspec.compiler.cpu.isa import Isa
from mlcspec.compiler.cpu.query_tiled import SPAN, QueryTile, prefetch_head, tile_height, weight_of
from mlcspec.compiler.cpu.rowwise import inverse_root_mean
from mlcspec.compiler.cpu.vector import LANES, LOWEST, load, loop, splat, store
from mlcspec.compiler.formulas import HALF_MAX, SoftCap, sigmoid
from mlcspec.compiler.ops import AttentionShape, Tables
from mlcspec.compiler.tir import Buffer, Expr, argument, cast, i64, let, size, when


def _cache_argument(shape: AttentionShape) -> Buffer:
    return argument("cache", (2 * shape.kv_heads, size("slots"), shape.cache_dim // 2), "int32")


def rotate_and_cache(shape: AttentionShape, tables: Tables) -> None:
    """(qkv, [q norm], [k norm], rows, rotations, cache, queries)"""
    count, dim, half = size("rows"), shape.head_dim, shape.head_dim // 2
    qkv = argument("qkv", (count, shape.qkv_width))
    norms = {name: argument(name, (shape.cache_dim,)) for name in shape.norms}
    rows = argument("rows", (count, ROW_FIELDS), "int32")
    rotations = argument("rotations", (count, 2 * tables.pairs))
    cache = _cache_argument(shape)
    queries = argument("queries", shape.queries_shape(count))

    def read(index: Expr, normed: bool, weight: Buffer | None = None) -> None:
        """Head `index` of qkv, into `head`."""
        store(head, [0], load(qkv, [row, index * dim], dim))
        if normed:
            assert shape.norm_eps is not None
            squares = splat(0.0)
            for d in range(0, dim, LANES):
                squares = v.fma(load(head, [d], LANES), load(head, [d], LANES), squares)
            scale = splat(inverse_root_mean(squares, dim, shape.norm_eps), dim)
            scaled = load(head, [0], dim) * scale
            store(head, [0], scaled if weight is None else scaled * load(weight, [0], dim))

    def rotate(index: Expr, norm: str, table: int) -> None:
        read(index, norm in norms, norms.get(norm))
        low, high = (let(load(head, [d], half)) for d in (0, half))
        cos, sin = (let(load(rotations, [row, table + d], half)) for d in (0, tables.pairs))
        store(head, [0], v.fma(low, cos, -(high * sin)))
        store(head, [half], v.fma(high, cos, low * sin))

    def cache_head(index: Expr) -> None:
        for d in range(0, shape.cache_dim, LANES):
            finite = tirx.Min(tirx.Max(load(head, [d], LANES), splat(-HALF_MAX)), splat(HALF_MAX))
            pairs = tirx.reinterpret(f"int32x{LANES // 2}", cast(finite, "float16"))
            store(cache, [index, load(rows, [row, SLOT]), d // 2], pairs)

    with v.each_row(count, 2) as row:
        head = v.scratch(shape.cache_dim)
        store(head, [0], splat(0.0, shape.cache_dim))
        with loop(shape.heads) as h:
            rotate(h, "q_norm", tables.query)
            scale = splat(float(shape.scale), shape.cache_dim)
            store(queries, [row, h, 0], load(head, [0], shape.cache_dim) * scale)
        if shape.projected != "q":
            with loop(shape.kv_heads) as h:
                rotate(shape.heads + h, "k_norm", tables.key)
                cache_head(h)
                read(shape.first_value + h, shape.value_norm)
                cache_head(shape.kv_heads + h)


def attend(shape: AttentionShape, isa: Isa) -> None:
    """(queries, rows, table, cache, [qkv], [sinks], out)"""
    count, dim = size("rows"), shape.cache_dim
    queries = argument("queries", shape.queries_shape(count))
    rows = argument("rows", (count, ROW_FIELDS), "int32")
    table = argument("table", (size("seen"),), "int32")
    cache = _cache_argument(shape)
    qkv = argument("qkv", (count, shape.qkv_width)) if shape.gated else None
    sinks = argument("sinks", (padded(shape.heads),)) if shape.sinks else None
    out = argument("out", (count, shape.out_width))
    parts = range(0, shape.head_dim, LANES)
    row_tile = tile_height(isa)  # they take their turns on a span while it is in L1

    def field(row: Expr, name: int) -> Expr:
        return i64(load(rows, [row, name]))

    def length_of(row: Expr) -> Expr:
        return let(field(row, SHARED_COUNT) + field(row, BRANCH_COUNT))

    def list_slots(row: Expr, start: Expr, length: Expr) -> Buffer:
        """This span's slots and, to prefetch, the next one's. Past the end the last repeats."""
        slots = v.scratch(2 * SPAN, "int32")
        shared, shared_count = let(field(row, SHARED)), let(field(row, SHARED_COUNT))
        branch = let(field(row, BRANCH) - shared_count)
        with loop(2 * SPAN // LANES) as block:
            first = start + block * LANES
            with T.If(first + LANES <= shared_count):
                with T.Then():
                    store(slots, [block * LANES], load(table, [shared + first], LANES))
                with T.Else():
                    last = tirx.Select(length > shared_count, branch, shared) + length - 1
                    store(slots, [block * LANES], splat(load(table, [last])))
                    with loop(tirx.min(length - first, LANES)) as i:
                        base = tirx.Select(first + i < shared_count, shared, branch)
                        store(slots, [block * LANES + i], load(table, [base + first + i]))
        return slots

    def score_span(row: Expr, slots: Buffer, start: Expr, length: Expr, blocks: Expr) -> Buffer:
        scores = v.scratch(SPAN)
        query = [let(load(queries, [row, h, d], LANES)) for d in parts]
        with loop(blocks) as block:
            products = []
            for i in range(LANES):
                slot = let(i64(load(slots, [block * LANES + i])))
                prefetch_head(shape, cache, values, slot)
                total = query[0] * v.load_halves(cache, [keys, slot, 0], LANES)
                for d, part in zip(parts[1:], query[1:], strict=True):
                    total = v.fma(part, v.load_halves(cache, [keys, slot, d // 2], LANES), total)
                products.append(v.opaque(total))
            score = v.lane_sums(products)
            if shape.cap:
                score = SoftCap(shape.cap)(v.exp, score)
            behind = let(tirx.Ramp(cast(length - start - block * LANES, "int32"), -1, LANES))
            seen = behind > splat(0)
            if shape.window:
                seen = tirx.And(seen, behind <= splat(shape.window))
            store(scores, [block * LANES], tirx.Select(seen, score, splat(LOWEST)))
        return scores

    def add_span(r: Expr, start: Expr, length: Expr) -> None:
        span = let(tirx.min(length - start, SPAN))
        blocks = let(tirx.ceildiv(span, LANES))
        slots = list_slots(first + r, start, length)
        scores = score_span(first + r, slots, start, length, blocks)

        old_peak = let(splat(load(peaks, [r])))
        running = v.scratch(LANES)
        store(running, [0], old_peak)
        with loop(blocks) as block:
            score = load(scores, [block * LANES], LANES)
            store(running, [0], tirx.Max(load(running, [0], LANES), score))
        peak = v.lane_max(load(running, [0], LANES))
        store(peaks, [r], peak)
        shrink = v.exp(old_peak - splat(peak))

        store(running, [0], load(totals, [r * LANES], LANES) * shrink)
        with loop(blocks) as block:
            score = let(load(scores, [block * LANES], LANES))
            store(scores, [block * LANES], weight_of(score, splat(peak)))
            store(running, [0], load(running, [0], LANES) + load(scores, [block * LANES], LANES))
        store(totals, [r * LANES], load(running, [0], LANES))

        held = v.scratch(dim)
        for d in parts:
            store(held, [d], load(sums, [r * dim + d], LANES) * shrink)
        with loop(span) as i:
            slot, weight = let(i64(load(slots, [i]))), splat(let(load(scores, [i])))
            prefetch_head(shape, cache, keys, load(slots, [SPAN + i]))
            for d in parts:
                value = v.load_halves(cache, [values, slot, d // 2], LANES)
                store(held, [d], v.fma(weight, value, load(held, [d], LANES)))
        for d in parts:
            store(sums, [r * dim + d], load(held, [d], LANES))

    def count_common_spans() -> Expr:
        """The first spans, which all of the tile's rows list whole, in one table."""
        seen = v.scratch(1, "int64")
        too_few = 3 * tile_rows < row_tile  # the idle lanes would cost more than sharing saves
        store(seen, [0], tirx.Select(too_few, i64(0), field(first, SHARED_COUNT)))
        with loop(tile_rows) as r:
            alike = tirx.EQ(field(first + r, SHARED), field(first, SHARED))
            own = tirx.Select(alike, field(first + r, SHARED_COUNT), i64(0))
            store(seen, [0], tirx.min(load(seen, [0]), own))
        return let(load(seen, [0]) // SPAN)

    def add_common_spans() -> None:
        def row(lane: Expr) -> Expr:
            return first + tirx.min(lane, tile_rows - 1)

        def query(lane: Expr, d: Expr) -> Expr:
            return load(queries, [row(lane), h, d])

        def slot(i: Expr) -> Expr:
            return load(table, [shared + tirx.min(step * SPAN + i, common * SPAN - 1)])

        tiled = QueryTile(shape, isa, query, lambda lane: length_of(row(lane)))
        shared = let(field(first, SHARED))
        with loop(common - unseen) as turn:
            step = let(unseen + turn)
            tiled.add_span(cache, keys, values, step * SPAN, slot)
        with loop(tile_rows) as r:
            store(peaks, [r], tiled.peaks.lane(0, r))
            with loop(LANES) as i:
                store(totals, [r * LANES + i], tiled.totals.lane(i, r))
            with loop(tiled.dim) as d:
                store(sums, [r * dim + d], tiled.sums.lane(d, r))

    if padding := shape.out_width - shape.heads * shape.head_dim:
        with loop(count) as row:
            store(out, [row, shape.out_width - padding], splat(0.0, padding))

    tiles = let(tirx.ceildiv(count, row_tile))
    with v.parallel(shape.heads * tiles) as task:
        h, first = let(task // tiles), let(task % tiles * row_tile)
        keys = let(h // (shape.heads // shape.kv_heads))
        values = let(keys + shape.kv_heads)
        tile_rows = let(tirx.min(count - first, row_tile))
        peaks, totals, sums = (v.scratch(row_tile * width) for width in (1, LANES, dim))
        longest, shortest = v.scratch(1, "int64"), v.scratch(1, "int64")
        store(longest, [0], i64(0))
        store(shortest, [0], length_of(first))
        with loop(tile_rows) as r:
            store(longest, [0], tirx.max(load(longest, [0]), length_of(first + r)))
            store(shortest, [0], tirx.min(load(shortest, [0]), length_of(first + r)))
            store(peaks, [r], splat(LOWEST, 1))
            store(totals, [r * LANES], splat(0.0))
            store(sums, [r * dim], splat(0.0, dim))

        common = count_common_spans()
        unseen = let(tirx.max(load(shortest, [0]) - shape.window, 0) // SPAN) if shape.window else 0
        with when(common > unseen):
            add_common_spans()
        spans = let(tirx.ceildiv(load(longest, [0]), SPAN))
        with loop(spans - common) as step, loop(tile_rows) as r:
            start, length = (common + step) * SPAN, length_of(first + r)
            in_window = start + SPAN > length - shape.window if shape.window else True
            with when(tirx.all(start < length, in_window)):
                add_span(r, start, length)

        with loop(tile_rows) as r:
            total = v.lane_sum(load(totals, [r * LANES], LANES))
            if shape.sinks:  # exp stays finite, however far a sink is above the peak
                total += v.lane_max(v.exp(splat(load(sinks, [h]) - load(peaks, [r]))))
            mean = load(sums, [r * dim], shape.head_dim) / splat(total, shape.head_dim)
            if shape.gated:
                at = [first + r, (shape.first_gate + h) * shape.head_dim]
                mean = mean * sigmoid(v.exp, let(load(qkv, at, shape.head_dim)))
            store(out, [first + r, h * shape.head_dim], mean)
