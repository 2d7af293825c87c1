"""Which rows share their loads of keys and values, and the list of attention's work.

A tile is neighbouring rows of one table. Its leaves are the rows whose slots no later row's begin
with: one for a prompt or a chain, and one for each path of a tree. A block that lies before every
branch is read once for the tile. Any other is read once for each leaf, and masked for the rest.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from tvm import tirx

from mlcspec.artifact.library import BRANCH, BRANCH_COUNT, ROW_FIELDS, SHARED, SHARED_COUNT
from mlcspec.compiler.gpu import simt
from mlcspec.compiler.gpu.attention.split_kv import KvBlocks, QueryTiling, SplitKv
from mlcspec.compiler.gpu.simt import QUAD, Array, Block, divide, extent, integer, scalar, tensor
from mlcspec.compiler.tir import Expr, let, when

NEVER = 1 << 30


class SlotList(NamedTuple):
    """What a row sees: `length` slots of the table from `shared` on, then some from `branch` on."""

    shared: Expr
    length: Expr
    branch: Expr
    end: Expr

    @staticmethod
    def of(rows: Array, row: Expr) -> "SlotList":
        shared, count, branch = (let(rows[row, at]) for at in (SHARED, SHARED_COUNT, BRANCH))
        return SlotList(shared, count, branch, let(count + rows[row, BRANCH_COUNT]))

    def place(self, position: Expr) -> Expr:
        """In the table."""
        start = tirx.Select(position < self.length, self.shared, self.branch - self.length)
        return start + position


def window_end(plan: SplitKv, rows: Array, row: Expr, end: Expr) -> Expr:
    """Where a window is counted back from: the end of the row's list, less what lies ahead."""
    return let(end + tirx.min(rows[row, BRANCH], 0)) if plan.shape.window else end


class Item(NamedTuple):
    """Some of a tile's splits."""

    first_row: Expr
    rows: Expr
    leaves: Expr
    common: Expr  # the positions before any branch
    first_block: Expr
    stop_block: Expr
    first_turn: Expr
    stop_turn: Expr


# A record of `items` is an Item, and then the count of records.
ITEM_COUNT, ITEM_WORDS = 8, 12
# A tile's rows of `leaves` have the lists of its leaves, and then each row's own leaf and end, and
# the end of its window.
OWN, WINDOW_END, LEAF_WORDS = 4, 6, 8


def plan_work(plan: SplitKv) -> None:
    """(rows, table, items, leaves, fast). The thread of a tile's first row describes the tile."""
    count = extent("count")
    rows, table = tensor("rows", (count, ROW_FIELDS), "int32"), _table_argument()
    items, leaves = _plan_arguments(count)
    fast = scalar("fast")
    positions = plan.chosen(count, fast, lambda tiling: tiling.positions)
    most_rows = plan.chosen(count, fast, lambda tiling: tiling.queries // plan.tile_heads)

    def item_count(blocks: KvBlocks) -> Expr:
        return let(tirx.Select(count <= plan.split_rows, blocks.count, 1))

    with simt.each(count) as own:
        first, low, high, total = (simt.variable(start) for start in (0, NEVER, 0, 0))
        size, first_block, stop_block, earlier = (simt.variable(0) for _ in range(4))
        with simt.loop(count) as row:  # each thread finds every tile, so none waits for another
            seen, after = SlotList.of(rows, row), let(row + 1)
            low[0] = tirx.min(low[0], window_end(plan, rows, row, seen.end))
            high[0] = tirx.max(high[0], seen.end)
            other_table = tirx.NE(let(rows[tirx.min(after, count - 1), SHARED]), seen.shared)
            with when(tirx.any(after >= tirx.min(count, first[0] + most_rows), other_table)):
                blocks = KvBlocks.between(plan, positions, plan.begin(low[0]), high[0])
                with when(tirx.EQ(first[0], own)):
                    size[0], earlier[0] = after - own, total[0]
                    first_block[0], stop_block[0] = blocks.first, blocks.stop
                total[0] = total[0] + item_count(blocks)
                first[0], low[0], high[0] = after, NEVER, 0

        if plan.shape.window:
            leaves[own, WINDOW_END] = window_end(plan, rows, own, SlotList.of(rows, own).end)
        with when(size[0] > 0):
            found, common = _find_leaves(rows, table, leaves, own, let(size[0]))
            blocks = KvBlocks(plan.splits, first_block[0], stop_block[0])
            with simt.loop(item_count(blocks)) as turn:
                stop = tirx.Select(count <= plan.split_rows, turn + 1, blocks.count)
                item = Item(own, size[0], found, common, blocks.first, blocks.stop, turn, stop)
                at = let(total[0] - 1 - earlier[0] - turn)  # a prompt's longest tiles start first
                for word, value in enumerate([*item, total[0]]):
                    items[at, word] = value


def _find_leaves(
    rows: Array, table: Array, leaves: Array, first_row: Expr, size: Expr
) -> tuple[Expr, Expr]:
    """Returns their count, and how many positions all of them have in common."""
    found, common = simt.variable(0), simt.variable(NEVER)
    with simt.loop(size) as back:
        row = let(first_row + size - 1 - back)
        seen, own = SlotList.of(rows, row), simt.variable(found[0])
        with simt.loop(let(found[0])) as leaf:
            theirs = SlotList(*leaves.run(first_row + leaf, 0))
            with when(seen.end <= theirs.end):
                alike, differing = let(tirx.min(seen.length, theirs.length)), simt.variable(0)
                with simt.loop(seen.end - alike) as i:
                    a, b = (table[each.place(alike + i)] for each in (seen, theirs))
                    differing[0] = differing[0] | (a ^ b)
                own[0] = tirx.Select(tirx.EQ(differing[0], 0), leaf, own[0])
        with when(tirx.EQ(own[0], found[0])):
            leaves.store_run(first_row + found[0], 0, values=seen)
            found[0], common[0] = found[0] + 1, tirx.min(common[0], seen.length)
        leaves.store_run(row, OWN, values=[own[0], seen.end])
    return let(found[0]), let(tirx.Select(found[0] > 1, common[0], NEVER))


def _table_argument() -> Array:
    return tensor("table", (extent("seen"),), "int32")


def _plan_arguments(rows: Expr) -> tuple[Array, Array]:
    items = tensor("items", (extent("most_items"), ITEM_WORDS), "int32")
    return items, tensor("leaves", (rows, LEAF_WORDS), "int32")


class AttendArguments:
    """(queries, table, items, leaves, cache, [scales], partials)"""

    def __init__(self, plan: SplitKv) -> None:
        self.rows = extent("count")
        self.queries = tensor("queries", plan.shape.queries_shape(self.rows))
        self.table = _table_argument()
        self.items, self.leaves = _plan_arguments(self.rows)
        self.cache, self.scales = plan.cache_arguments()
        self.partials = tensor("partials", plan.partials_shape(extent("results")))


class Step(NamedTuple):
    """One reading of a block."""

    turn: Expr
    block: Expr
    leaf: Expr


class Query(NamedTuple):
    row: Expr
    head: Expr
    leaf: Expr
    end: Expr


class Work:
    """One item, for one group of heads."""

    def __init__(
        self, plan: SplitKv, positions: int, given: AttendArguments, index: Expr, group: Expr
    ) -> None:
        self._plan, self._positions, self._given = plan, positions, given
        self.item = item = Item(*given.items.run(index, 0), *given.items.run(index, QUAD))
        self.blocks = KvBlocks(plan.splits, item.first_block, item.stop_block)
        self.queries = let(item.rows * plan.tile_heads)
        self._first_head = let(group * plan.tile_heads)
        self.kv_head, _ = divide(self._first_head, plan.shape.heads // plan.shape.kv_heads)

    def query(self, index: Expr) -> Query:
        """Past the tile's last, the last."""
        row, head = divide(tirx.min(index, self.queries - 1), self._plan.tile_heads)
        row = let(self.item.first_row + row)
        return Query(row, let(self._first_head + head), *self._given.leaves.run(row, OWN, words=2))

    def first_step(self) -> Step:
        return Step(self.item.first_turn, self.blocks.first_of(self.item.first_turn), integer(0))

    def after(self, step: Step) -> Step:
        again = let(tirx.all(self._branches(step), step.leaf + 1 < self.item.leaves))
        block = let(step.block + tirx.Select(again, 0, self._plan.splits))
        ends_split = let(block >= self.blocks.stop)
        turn = let(step.turn + tirx.Select(ends_split, 1, 0))
        block = let(tirx.Select(ends_split, self.blocks.first_of(turn), block))
        return Step(turn, block, let(tirx.Select(again, step.leaf + 1, 0)))

    def has(self, step: Step) -> Expr:
        return step.turn < self.item.stop_turn

    def slots(self, step: Step, offsets: list[Expr]) -> list[Expr]:
        """At these places in the block. Past the end, the last: an unwritten one may hold NaN."""
        leaf = SlotList(*self._given.leaves.run(self.item.first_row + step.leaf, 0))
        positions = (let(tirx.min(step.block * self._positions + o, leaf.end - 1)) for o in offsets)
        return [let(self._given.table[leaf.place(position)]) for position in positions]

    def visible(self, step: Step, query: Query) -> tuple[Expr, Expr]:
        """The range of places in the block that count for the query."""
        start = let(step.block * self._positions)
        is_anothers = tirx.all(self._branches(step), tirx.NE(step.leaf, query.leaf))
        stop = tirx.Select(is_anothers, 0, query.end - start)
        end = self._given.leaves[query.row, WINDOW_END] if self._plan.shape.window else query.end
        return let(self._plan.begin(end) - start), let(stop)

    def result(self, query: Query) -> Expr:
        """Where in `partials` the item's sums go."""
        spread = query.row * self._plan.splits + self.blocks.split_of(self.item.first_turn)
        return let(tirx.Select(self._given.rows <= self._plan.split_rows, spread, query.row))

    def _branches(self, step: Step) -> Expr:
        return (step.block + 1) * self._positions > self.item.common


class Cursor:
    """A step, as a loop's variable."""

    def __init__(self, step: Step) -> None:
        self._fields = [simt.variable(field) for field in step]

    @property
    def step(self) -> Step:
        return Step(*(field[0] for field in self._fields))

    def move(self, step: Step) -> None:
        simt.assign(self._fields, [let(field) for field in step])


@dataclass(frozen=True)
class Worker:
    """A thread block. The host does not know how many items there are, so it may take several."""

    plan: SplitKv
    tiling: QueryTiling
    given: AttendArguments
    block: Block
    group: Expr
    part: Expr  # of each value
    _first: Expr
    _stride: Expr

    @contextmanager
    def each_work(self) -> Iterator[Work]:
        left = let(self.given.items[0, ITEM_COUNT] - self._first)
        with simt.loop(tirx.truncdiv(tirx.max(left, 0) + self._stride - 1, self._stride)) as i:
            index = let(self._first + i * self._stride)
            yield Work(self.plan, self.tiling.positions, self.given, index, self.group)


@contextmanager
def launch_workers(
    plan: SplitKv, tiling: QueryTiling, given: AttendArguments, parts: int = 1
) -> Iterator[Worker]:
    """About as many as there will be items: those with nothing to do take time too."""
    rows, most_blocks = given.rows, simt.pieces(given.table.shape[0], tiling.positions)
    spread = tirx.min(rows * tirx.min(most_blocks, plan.splits), plan.splits + 8 * rows)
    folded = tirx.min(rows, simt.pieces(rows, tiling.queries // plan.tile_heads) + 32)
    stride = let(tirx.Select(rows <= plan.split_rows, spread, folded))
    with simt.launch(stride * (plan.head_groups * parts), tiling.threads) as block:
        rest, part = divide(block.index, parts)
        first, group = divide(rest, plan.head_groups)
        yield Worker(plan, tiling, given, block, group, part, first, stride)
