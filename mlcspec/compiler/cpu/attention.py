"""Attention over slots listed in logical order. Its sums follow that order alone.

Positions are cut into spans, and runs of spans are dealt in turn to a fixed number of splits. Each
split has a softmax of its own, and those are added in order. A task takes one KV head and a tile of
the queries that read it through one table, so a prompt's or a tree's rows read each span once. How
queries are tiled, and whether splits are tasks of their own, changes no sum.
"""

import math

from tvm import tirx
from tvm.tirx.script import builder as T

from mlcspec.artifact.layout import padded
from mlcspec.artifact.library import BRANCH, BRANCH_COUNT, ROW_FIELDS, SHARED, SHARED_COUNT
from mlcspec.compiler.cpu import vector as v
from mlcspec.compiler.cpu.float16_span import Float16Span
from mlcspec.compiler.cpu.int8_span import WEIGHT_UNIT, Int8Span
from mlcspec.compiler.cpu.kv_cache import AttentionPlan, rotate_head
from mlcspec.compiler.cpu.softmax import Record, RunningSoftmax, record_words
from mlcspec.compiler.cpu.span import HELD_QUERIES, SPAN, Span
from mlcspec.compiler.cpu.vector import LANES, load, loop, opaque, rolled_loop, splat, store
from mlcspec.compiler.formulas import sigmoid
from mlcspec.compiler.tir import Buffer, Expr, argument, cast, i64, size, when

TURN = 8  # spans that a split takes in a row
SPLITS = 16
SPLIT_ROWS = 32  # more rows than this make enough tasks without splits
TASKS_PER_THREAD = 4
_NO_LIMIT = 2**31 - 1


def split_count(plan: AttentionPlan) -> int:
    """A window's sums must not depend on how much lies before it, and it is short anyway."""
    return 1 if plan.shape.window else SPLITS


def workspace_shapes(plan: AttentionPlan, rows: Expr) -> tuple[tuple[Expr, ...], tuple[int]]:
    """Of each tile's first query, and of the splits' records."""
    records = SPLIT_ROWS * plan.shape.heads * split_count(plan)
    return (rows * plan.group + 1,), (records * record_words(plan),)


def attend(plan: AttentionPlan) -> None:
    """(queries, rows, table, cache, [scales], [qkv], [sinks], *workspace, out)"""
    _Kernel(plan).run()


def _whole_blocks(queries: Expr) -> Expr:
    return (queries + HELD_QUERIES - 1) // HELD_QUERIES * HELD_QUERIES


class _Kernel:
    """The queries that read a KV head are numbered by row, and within a row by head."""

    def __init__(self, plan: AttentionPlan) -> None:
        self.plan, self.shape, self.count = plan, (shape := plan.shape), (count := size("rows"))
        self.queries = argument("queries", plan.queries_shape(count), "int32")
        self.rows = argument("rows", (count, ROW_FIELDS), "int32")
        self.table = argument("table", (size("seen"),), "int32")
        self.cache, self.scales = plan.cache_arguments()
        self.qkv = argument("qkv", (count, shape.qkv_width)) if shape.gated else None
        self.sinks = argument("sinks", (padded(shape.heads),)) if shape.sinks else None
        self.tiles = argument("tiles", (size("tiles"),), "int32")
        self.partials = argument("partials", workspace_shapes(plan, count)[1])
        self.out = argument("out", (count, shape.out_width))
        # Queries in a tile, to stay near L1. A tile is rounded up to whole blocks, so this is too.
        self.most = _whole_blocks(max(2 * LANES, 8192 // shape.cache_dim))

    def run(self) -> None:
        shape, queries = self.shape, self.count * self.plan.group
        if padding := shape.out_width - shape.heads * shape.head_dim:
            with rolled_loop(self.count) as row:
                store(self.out, [row, shape.out_width - padding], splat(0.0, padding))
        tiles, splits = self._plan_tasks()
        with v.parallel(shape.kv_heads * tiles * splits) as task:
            tile, split = opaque(task // splits % tiles), opaque(task % splits)
            first, end = (opaque(i64(load(self.tiles, [tile + i]))) for i in (0, 1))
            self._task(opaque(task // (tiles * splits)), first, opaque(end - first), split, splits)
        with when(splits > 1), v.each_row(shape.kv_heads * queries, LANES) as item:
            head, query = opaque(item // queries), opaque(item % queries)
            record = Record(self.plan, v.scratch(record_words(self.plan)), 0)
            record.clear()
            with rolled_loop(splits) as split:
                record.add(self._partial(head, query, split))
            self._finish(head, query, record)

    def _field(self, row: Expr, name: int) -> Expr:
        return i64(load(self.rows, [row, name]))

    def _length(self, row: Expr) -> Expr:
        return opaque(self._field(row, SHARED_COUNT) + self._field(row, BRANCH_COUNT))

    def _window_end(self, row: Expr) -> Expr:
        """Where a window is counted back from: the row's length, less what lies ahead of it."""
        return opaque(self._length(row) + tirx.min(self._field(row, BRANCH), 0))

    def _splits_in(self, length: Expr) -> Expr:
        return opaque(tirx.min(tirx.ceildiv(length, TURN * SPAN), split_count(self.plan)))

    def _partial(self, head: Expr, query: Expr, split: Expr) -> Record:
        place = (head * split_count(self.plan) + split) * (self.count * self.plan.group) + query
        return Record(self.plan, self.partials, place)

    def _ends_table(self, row: Expr) -> Expr:
        after = self._field(tirx.min(row + 1, self.count - 1), SHARED)
        return opaque(
            i64(tirx.any(row + 1 >= self.count, tirx.NE(after, self._field(row, SHARED))))
        )

    def _plan_tasks(self) -> tuple[Expr, Expr]:
        """Fills `tiles`. Returns their count, and how many tasks share each one's splits."""
        longest, tables, tiles, first = (v.Variable(0) for _ in range(4))
        with rolled_loop(self.count) as row:
            longest.set(tirx.max(longest.get(), self._length(row)))
            tables.set(tables.get() + self._ends_table(row))
        threads, kv_heads = v.thread_count(), self.shape.kv_heads
        wanted = opaque(TASKS_PER_THREAD * threads)
        too_few = tirx.all(
            threads > 1, self.count <= SPLIT_ROWS, kv_heads * tables.get() < 2 * wanted
        )
        splits = opaque(tirx.Select(too_few, self._splits_in(longest.get()), i64(1)))

        # Each tile reads the context anew, so tiles get small only where threads would be idle.
        work = opaque(self.count * self.shape.heads * splits)
        least = tirx.min(tirx.ceildiv(work, threads), 2 * LANES)
        height = opaque(tirx.min(tirx.max(tirx.ceildiv(work, wanted), least), self.most))
        store(self.tiles, [0], splat(0, 1))
        with rolled_loop(self.count) as row, when(self._ends_table(row) > 0):
            start, end = first.get(), opaque((row + 1) * self.plan.group)
            even = opaque(tirx.ceildiv(end - start, tirx.ceildiv(end - start, height)))
            step = opaque(tirx.Select(even > HELD_QUERIES, _whole_blocks(even), even))
            with rolled_loop(tirx.ceildiv(end - start, step)) as i:
                tiles.set(tiles.get() + 1)
                store(
                    self.tiles, [tiles.get()], cast(tirx.min(start + (i + 1) * step, end), "int32")
                )
            first.set(end)
        return tiles.get(), splits

    def _task(self, head: Expr, first: Expr, count: Expr, own_split: Expr, splits: Expr) -> None:
        plan, group = self.plan, self.plan.group
        stride = int(self.queries.shape[-1])
        span = self._span(head, count)
        softmax = RunningSoftmax(
            span,
            self.most,
            count,
            lambda i, at, words: load(self.queries, [head, 0, 0, (first + i) * stride + at], words),
            lambda i: self._length((first + i) // group),
            lambda i: self._window_end((first + i) // group),
        )
        merged = v.scratch(self.most * record_words(plan))
        with rolled_loop(count) as i:
            Record(plan, merged, i).clear()
        first_row = opaque(first // group)
        rows = opaque((first + count - 1) // group + 1 - first_row)
        longest_row, longest, common, unseen = self._extents(first_row, rows)

        def add_span(start: Expr, following: Expr) -> None:
            """Before any branch, the longest row's slots serve the whole tile."""
            is_common, slots = opaque(i64(start + SPAN <= common)) > 0, v.scratch(SPAN, "int32")
            self._list_slots(longest_row, following, span.following)
            span.start_prefetching()
            with rolled_loop(tirx.Select(is_common, i64(1), rows)) as r:
                row = opaque(tirx.Select(is_common, longest_row, first_row + r))
                own = opaque(tirx.Select(is_common, i64(0), tirx.max(row * group - first, 0)))
                end = opaque(
                    tirx.Select(is_common, count, tirx.min((row + 1) * group - first, count))
                )
                with when(start < self._length(row)):
                    self._list_slots(row, start, slots)
                    span.read(slots, tirx.min(self._length(row) - start, SPAN))
                    softmax.add(start, own, end - own)

        def start_of(split: Expr, step: Expr) -> Expr:
            return opaque(((step // TURN * split_count(plan) + split) * TURN + step % TURN) * SPAN)

        spans, cycle = opaque(tirx.ceildiv(longest, SPAN)), TURN * split_count(plan)
        with rolled_loop(tirx.Select(splits > 1, i64(1), self._splits_in(longest))) as turn:
            split = opaque(own_split + turn)
            rest = tirx.min(tirx.max(spans % cycle - split * TURN, 0), TURN)
            steps = opaque(spans // cycle * TURN + rest)
            softmax.clear()
            with rolled_loop(steps - unseen) as i:
                step = opaque(unseen + i)
                after = start_of(split, step + 1), start_of(split + 1, 0)
                add_span(start_of(split, step), opaque(tirx.Select(step + 1 < steps, *after)))
            with softmax.each_record() as (i, record):
                Record(plan, merged, i).add(record)

        with rolled_loop(count) as i:
            record = Record(plan, merged, i)
            with T.If(splits > 1):
                with T.Then():
                    partial = self._partial(head, first + i, own_split)
                    with loop(record_words(plan) // LANES) as part:
                        partial[part * LANES] = record[part * LANES]
                with T.Else():
                    self._finish(head, first + i, record)

    def _span(self, head: Expr, queries: Expr) -> Span:
        if self.scales is None:
            return Float16Span(self.plan, self.cache, head)
        return Int8Span(self.plan, self.cache, self.scales, head, queries)

    def _extents(self, first: Expr, count: Expr) -> tuple[Expr, Expr, Expr, Expr]:
        """The longest row, its length, the start of the first branch, and the unseen spans."""
        longest_row, shortest, common = map(v.Variable, (first, _NO_LIMIT, _NO_LIMIT))
        with rolled_loop(count) as r:
            row = opaque(first + r)
            with when(self._length(row) > self._length(longest_row.get())):
                longest_row.set(row)
            shortest.set(tirx.min(shortest.get(), self._window_end(row)))
            with when(self._field(row, BRANCH_COUNT) > 0):
                common.set(tirx.min(common.get(), self._field(row, SHARED_COUNT)))
        window, row = self.shape.window, longest_row.get()
        unseen = opaque(tirx.max(shortest.get() - window, 0) // SPAN) if window else 0
        return row, self._length(row), common.get(), unseen

    def _list_slots(self, row: Expr, start: Expr, slots: Buffer) -> None:
        """Of a span. Past the row's end they are its first, since an unwritten one may hold NaN."""
        table, length = self.table, self._length(row)
        shared, shared_count = (
            opaque(self._field(row, SHARED)),
            opaque(self._field(row, SHARED_COUNT)),
        )
        branch = opaque(self._field(row, BRANCH) - shared_count)

        def slot(position: Expr) -> Expr:
            return load(table, [tirx.Select(position < shared_count, shared, branch) + position])

        with loop(SPAN // LANES) as block:
            first, to = opaque(start + block * LANES), block * LANES
            with T.If(first + LANES <= shared_count):
                with T.Then():
                    store(slots, [to], load(table, [shared + first], LANES))
                with T.Else():
                    store(slots, [to], splat(slot(i64(0))))
                    with rolled_loop(tirx.min(length - first, LANES)) as i:
                        store(slots, [to + i], slot(first + i))

    def _finish(self, head: Expr, query: Expr, record: Record) -> None:
        shape, group, mean = self.shape, self.plan.group, v.scratch(self.shape.cache_dim)
        row, h = opaque(query // group), opaque(head * group + query % group)
        total = splat(v.lane_sum(record.totals))
        if shape.sinks:  # exp stays finite, however far a sink is above the peak
            above = v.fma(record.peak, splat(-math.log(2)), splat(load(self.sinks, [h])))
            total = v.fma(v.exp(above), splat(WEIGHT_UNIT if shape.int8 else 1.0), total)
        inverse = opaque(splat(1 / shape.hadamard if shape.int8 else 1.0) / total)
        with loop(shape.cache_dim // LANES) as part:
            store(mean, [part * LANES], record[part * LANES] * inverse)
        if shape.int8:
            rotate_head(shape, mean)
        result = load(mean, [0], shape.head_dim)
        if shape.gated:
            at = [row, (shape.first_gate + h) * shape.head_dim]
            result = result * sigmoid(v.exp, opaque(load(self.qkv, at, shape.head_dim)))
        store(self.out, [row, h * shape.head_dim], result)
