"""A mixture of experts.

Each pair of a row and one of its experts gets a place. Places are sorted by expert, and cut into
groups that one pass over that expert's weights can take. No sum depends on that order.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from mlcspec.artifact.layout import TILE, padded
from mlcspec.compiler.cpu import vector as v
from mlcspec.compiler.cpu.main_loop import ROW_CHUNK, MainLoop, Product
from mlcspec.compiler.cpu.matmul import gated_outputs
from mlcspec.compiler.cpu.vector import LANES, LOWEST, load, loop, splat, store
from mlcspec.compiler.formulas import sigmoid
from mlcspec.compiler.ops import Mixture
from mlcspec.compiler.tir import Buffer, Expr, argument, cast, i64, let, size, when


def route(mixture: Mixture, scaled: bool) -> None:
    """(scores, [scales], weights, places, each place's row, *groups)"""
    rows, pairs = size("rows"), size("pairs")
    scores = argument("scores", (rows, mixture.score_width))
    scales = argument("scales", (padded(mixture.experts),)) if scaled else None
    weights = argument("weights", (rows, mixture.taken))
    places = argument("places", (rows, mixture.taken), "int32")  # at first, the experts
    sources, groups = argument("sources", (pairs,), "int32"), _Groups(pairs)

    with v.each_row(rows, 16) as row:
        _choose(mixture, scores, row, places, weights)
        if scaled:
            with loop(mixture.chosen) as j:
                scale = load(scales, [load(places, [row, j])])
                store(weights, [row, j], load(weights, [row, j]) * scale)
        for j in range(mixture.shared):
            store(places, [row, mixture.chosen + j], splat(mixture.experts + j, 1))
            gate = let(load(scores, [row, mixture.experts]))
            store(weights, [row, mixture.chosen + j], sigmoid(v.exp, gate))

    counts, taken = v.scratch(mixture.stacked, "int32"), v.scratch(1, "int32")
    with loop(mixture.stacked) as expert:
        store(counts, [expert], splat(0, 1))
    with loop(rows) as row, loop(mixture.taken) as j:
        _advance(counts, let(load(places, [row, j])), 1)
    store(taken, [0], splat(0, 1))
    store(groups.count, [0], splat(0, 1))
    with loop(mixture.stacked) as expert:
        count = let(load(counts, [expert]))
        first = _advance(taken, 0, count)
        groups.add(cast(expert, "int32"), first, count)
        store(counts, [expert], first)  # from here on, its next place
    with loop(rows) as row, loop(mixture.taken) as j:
        place = _advance(counts, let(load(places, [row, j])), 1)
        store(places, [row, j], place)
        store(sources, [place], cast(row, "int32"))


def _advance(counters: Buffer, index: Expr, step: Expr) -> Expr:
    """Returns what it was before."""
    before = let(load(counters, [index]))
    store(counters, [index], before + step)
    return before


def _choose(mixture: Mixture, scores: Buffer, row: Expr, chosen: Buffer, weights: Buffer) -> None:
    blocks, last = -(-mixture.experts // LANES), mixture.experts - 1
    left, running = v.scratch(blocks * LANES), v.scratch(LANES)

    def experts(block: Expr) -> Expr:
        return tirx.Ramp(cast(block * LANES, "int32"), 1, LANES)

    def best_score() -> Expr:
        store(running, [0], splat(LOWEST))
        with loop(blocks) as block:
            both = load(running, [0], LANES), load(left, [block * LANES], LANES)
            store(running, [0], tirx.Max(*both))
        return v.lane_max(load(running, [0], LANES))

    def first_with(score: Expr) -> Expr:
        found = v.scratch(LANES, "int32")
        store(found, [0], splat(last))  # a NaN equals nothing, and must not lead out of the stack
        with loop(blocks) as block:
            equal = tirx.EQ(load(left, [block * LANES], LANES), splat(score))
            own = tirx.Select(equal, experts(block), splat(last))
            store(found, [0], tirx.Min(load(found, [0], LANES), own))
        return let(v.llvm("int32", "vector.reduce.smin", load(found, [0], LANES)))

    with loop(blocks) as block:
        own = load(scores, [row, block * LANES], LANES)
        store(left, [block * LANES], tirx.Select(experts(block) <= splat(last), own, splat(LOWEST)))
    peak, total = best_score(), v.scratch(1)
    store(total, [0], splat(0.0, 1))
    with loop(mixture.chosen) as j:
        score = best_score()
        expert, weight = first_with(score), v.exp(score - peak)
        store(left, [expert], splat(LOWEST, 1))
        store(chosen, [row, j], expert)
        store(weights, [row, j], weight)
        _advance(total, 0, weight)
    if not mixture.normalized:
        with loop(blocks) as block:
            _advance(total, 0, v.lane_sum(v.exp(load(left, [block * LANES], LANES) - splat(peak))))
    with loop(mixture.chosen) as j:
        store(weights, [row, j], load(weights, [row, j]) / load(total, [0]))


class _Groups:
    """A kernel's next two arguments: the groups' (expert, first place, places), and how many."""

    def __init__(self, pairs: Expr) -> None:
        self.fields = argument("groups", (pairs, 3), "int32")
        self.count = argument("group_count", (1,), "int32")

    def add(self, expert: Expr, first: Expr, count: Expr) -> None:
        with loop(tirx.ceildiv(count, ROW_CHUNK)) as chunk:
            group, before = _advance(self.count, 0, 1), cast(chunk, "int32") * ROW_CHUNK
            fields = (expert, first + before, tirx.min(count - before, ROW_CHUNK))
            for i, value in enumerate(fields):
                store(self.fields, [group, i], value)

    @contextmanager
    def tasks(self, each: int, product: Product, mixture: Mixture) -> Iterator[tuple[Expr, ...]]:
        """(which of its group's `each` tasks, expert within the segment, first place, places)"""
        expert_out_tiles = product.all_out_tiles // mixture.stacked
        with v.parallel(let(i64(load(self.count, [0])) * each)) as task:
            expert, *rest = (let(i64(load(self.fields, [task // each, i]))) for i in range(3))
            expert = let(expert - product.first_out_tile // expert_out_tiles)
            with when(tirx.all(expert >= 0, expert < product.out_tiles // expert_out_tiles)):
                yield let(task % each), expert, *rest


def _add_bias(gemm: MainLoop, bias: Buffer | None, first_out_tile: int) -> MainLoop:
    if bias is not None:
        own = let(load(bias, [(first_out_tile + gemm.out_tile) * TILE], TILE))
        with loop(gemm.count) as r:
            store(gemm.sums, [r * TILE], load(gemm.sums, [r * TILE], TILE) + own)
    return gemm


def gate_up(product: Product, mixture: Mixture, biased: bool) -> None:
    """(x, tiles, *groups, each place's row, [bias], y by place)"""
    pairs, each = size("pairs"), product.all_out_tiles // mixture.stacked // 2
    x, tiles = product.arguments(size("rows"))
    groups, sources = _Groups(pairs), argument("sources", (pairs,), "int32")
    bias = argument("bias", (product.all_out_tiles * TILE,)) if biased else None
    y = argument("y", (pairs, each * TILE))

    def gemm(out_tile: Expr) -> MainLoop:
        plain = MainLoop(product, x, tiles, lambda r: load(sources, [first + r]), count, out_tile)
        return _add_bias(plain, bias, product.first_out_tile)

    with groups.tasks(each, product, mixture) as (own, expert, first, count):
        pair = expert * each + own
        with gated_outputs(gemm, pair, count, mixture.activation) as (r, outputs):
            store(y, [first + r, own * TILE], outputs)


def down(product: Product, mixture: Mixture, biased: bool) -> None:
    """(x by place, tiles, *groups, [bias], y by place)"""
    pairs, each = size("pairs"), product.all_out_tiles // mixture.stacked
    x, tiles = product.arguments(pairs)
    groups = _Groups(pairs)
    bias = argument("bias", (product.all_out_tiles * TILE,)) if biased else None
    y = argument("y", (pairs, each * TILE))
    with groups.tasks(each, product, mixture) as (own, expert, first, count):
        gemm = MainLoop(product, x, tiles, lambda r: first + r, count, expert * each + own)
        sums = _add_bias(gemm, bias, product.first_out_tile).sums
        with loop(count) as r:
            store(y, [first + r, own * TILE], load(sums, [r * TILE], TILE))


def mix(mixture: Mixture, width: int, with_residual: bool) -> None:
    """(outputs by place, weights, places, [residual], y)"""
    rows = size("rows")
    outputs = argument("outputs", (size("pairs"), width))
    weights = argument("weights", (rows, mixture.taken))
    places = argument("places", (rows, mixture.taken), "int32")
    residual = argument("residual", (rows, width)) if with_residual else None
    y = argument("y", (rows, width))
    with v.each_row(rows, 2) as row, loop(width // TILE) as tile:
        at, total = [row, tile * TILE], splat(0.0, TILE)
        for j in range(mixture.taken):
            output = load(outputs, [load(places, [row, j]), tile * TILE], TILE)
            total = v.fma(splat(load(weights, [row, j]), TILE), output, total)
        store(y, at, total + load(residual, at, TILE) if with_residual else total)
