"""Attention on tensor cores: float16 products, and float32 sums.

A warp takes 16 queries. As the instructions lay them out, thread (group, pair) has queries `group`
and `group` + 8, and of every 8 scores or values the two from 2 * `pair` on.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx
from tvm.tirx.script import builder as T

from mlcspec.compiler.formulas import LOG2_E, SoftCap
from mlcspec.compiler.gpu import simt
from mlcspec.compiler.gpu.attention.plan import Cursor, Query, Step, Work, Worker
from mlcspec.compiler.gpu.attention.split_kv import WARP_QUERIES, Fold
from mlcspec.compiler.gpu.dialect import LOWEST, exp, fma, instruction, real, returning
from mlcspec.compiler.gpu.simt import QUAD, Array, divide, unrolled
from mlcspec.compiler.tir import Expr, bits_as, let, when

MASKED = -3e38  # so far below any peak, LOWEST included, that its weight is 0


class Stages:
    """Blocks of float16 keys and values in shared memory, fetched one step ahead of their use.

    A position's key, and then the part of its value that the thread block sums, make a row. A quad
    of padding spreads the rows over the banks. Float16 arrives in two such stages by turns. Int8
    arrives beside a single one, into which each thread widens what it fetched.
    """

    def __init__(self, worker: Worker, spare_words: int) -> None:
        self.worker, self.given, self.shape = worker, worker.given, worker.plan.shape
        positions, threads = worker.tiling.positions, worker.tiling.threads
        self.dims = (self.shape.cache_dim, worker.plan.value_dim)
        self.per_quad = 16 if self.shape.int8 else 8  # values, as the cache holds them
        quads = (dim // self.per_quad for dim in self.dims)
        self.sharing = math.gcd(*quads, max(8, threads // positions))  # threads to a position
        place, self.member = divide(worker.block.thread, self.sharing)
        self.places = [place + first for first in range(0, positions, threads // self.sharing)]
        shape = (2, positions, sum(self.dims) // 2 + QUAD)
        self.first_spare = math.prod(shape)  # a kernel has only one array that may be large
        self.memory = Array(
            simt.shared(self.first_spare + spare_words, dtype="int32").buffer, shape
        )
        self.slots = simt.private(len(self.places), dtype="int32")
        self.scales = simt.private(len(self.places), 2, dtype="int32")

    def look_up(self, work: Work, step: Step) -> None:
        """The slots that `fetch` will take."""
        with when(work.has(step)):
            for i, slot in enumerate(work.slots(step, self.places)):
                self.slots[i] = slot

    def fetch(self, work: Work, stage: Expr) -> None:
        stage, given = 1 if self.shape.int8 else stage, self.given
        for i, kind, first in self._each_part():
            head = work.kv_head + kind * self.shape.kv_heads
            skipped = kind * self.worker.part * (self.dims[1] // self.per_quad * QUAD)
            if given.scales:
                self.scales[i, kind] = given.scales[head, self.slots[i], 0]
            for word in self._quads(kind):
                to = self.memory.address(stage, self.places[i], first + word)
                source = given.cache.address(head, self.slots[i], skipped + word)
                instruction("copy_async", to, source)

    def arrive(self, stage: Expr) -> Expr:
        """Waits for the block, and for all to finish with the one before. Returns its stage."""
        instruction("await_copies")
        simt.barrier()
        if not self.shape.int8:
            return stage
        for i, kind, first in self._each_part():
            # Over the rotation's length, no value is larger than float16 holds.
            scale = bits_as(self.scales[i, kind], "float32") * real(128 / self.shape.hadamard)
            scales, halves = _halves(scale, scale), simt.private(2 * QUAD, dtype="int32")
            for word in self._quads(kind):
                for j, codes in enumerate(self.memory.run(1, self.places[i], first + word)):
                    instruction("scale_bytes", halves.address(2 * j), codes, scales)
                for j in (0, QUAD):
                    values = [halves[j + k] for k in range(QUAD)]
                    self.memory.store_run(0, self.places[i], first + 2 * word + j, values=values)
        return simt.integer(0)

    def _each_part(self) -> Iterator[tuple[int, int, int]]:
        """(the thread's position, 0 for its key or 1 for its value, where that starts in a row)"""
        for i, place in enumerate(self.places):
            with when(place < self.worker.tiling.positions):
                yield i, 0, 0
                yield i, 1, self.dims[0] // 2

    def _quads(self, kind: int) -> list[Expr]:
        """The first word of each that the thread copies."""
        starts = range(0, self.dims[kind] // self.per_quad, self.sharing)
        return [(self.member + start) * QUAD for start in starts]


class Sums:
    """Of a running softmax, for the thread's two queries."""

    def __init__(self, dim: int) -> None:
        self.values = simt.private(dim // 8, 2, 2)  # [8 values, query, value]
        self.totals, self.peaks = simt.private(2), simt.private(2)
        self.clear()

    def clear(self) -> None:
        with unrolled(math.prod(self.values.shape)) as i:
            self.values.flat[i] = 0.0
        for i in (0, 1):
            self.totals[i], self.peaks[i] = 0.0, real(LOWEST)

    def end_split(self) -> None:
        """Until now, a thread's totals were of its own positions."""
        for i in (0, 1):
            self.totals[i] = _across_pairs(self.totals[i], tirx.Add)

    def fold(self, split: "Sums") -> None:
        for i in (0, 1):
            fold = Fold(self.peaks[i], split.peaks[i])
            self.peaks[i], self.totals[i] = fold.peak, fold(self.totals[i], split.totals[i])
            with unrolled(self.values.shape[0]) as n:
                for j in (0, 1):
                    self.values[n, i, j] = fold(self.values[n, i, j], split.values[n, i, j])


class TensorCoreAttention:
    def __init__(self, worker: Worker) -> None:
        self.worker, self.given, self.shape = worker, worker.given, worker.plan.shape
        self.positions, self.value_dim = worker.tiling.positions, worker.plan.value_dim
        warp, self.lane = divide(worker.block.thread, 32)
        self.first_query, (self.group, self.pair) = let(warp * WARP_QUERIES), divide(self.lane, 4)
        # The queries stay in shared memory where the sums leave no registers for them.
        steps, threads = self.shape.cache_dim // 16, worker.tiling.threads
        fits = worker.tiling.split and self.shape.cache_dim <= 128
        self.held = simt.private(steps, QUAD, dtype="int32") if fits else None
        self.stages = Stages(worker, 0 if fits else steps * threads * QUAD)

    def run(self, work: Work) -> None:
        stages, is_split, first = self.stages, self.worker.tiling.split, work.first_step()
        current, stage = Cursor(first), simt.variable(0)
        stages.look_up(work, first)
        own = [self.first_query + self.group + 8 * i for i in (0, 1)]
        queries = [*map(work.query, own)]  # and again at each use, for lack of registers
        stages.fetch(work, 0)
        stages.look_up(work, work.after(first))
        self._hold(queries)
        sums = Sums(self.value_dim)
        folded = sums if is_split else Sums(self.value_dim)

        with T.While(work.has(current.step)):
            ready, coming = let(stages.arrive(stage[0])), work.after(current.step)
            with when(work.has(coming)):
                stages.fetch(work, 1 - stage[0])
            stages.look_up(work, work.after(coming))
            if self.shape.int8:
                simt.barrier()
            with when(self.first_query < work.queries):
                visible = [work.visible(current.step, work.query(index)) for index in own]
                scores = self._score(ready)
                self._weigh(scores, visible, sums)
                self._add_values(ready, scores, sums)
                with when(coming.turn > current.step.turn):
                    sums.end_split()
                    if not is_split:
                        folded.fold(sums)
                        sums.clear()
            current.move(coming)
            stage[0] = 1 - stage[0]

        for i, index in enumerate(own):
            with when(index < work.queries):
                query = work.query(index)
                self._write(work.result(query), query, folded, i)
        simt.barrier()  # the next item fills the stages again

    def _hold(self, queries: list[Query]) -> None:
        """As the instructions' operands, each for 16 of their values."""
        for k in range(self.shape.cache_dim // 16):
            starts = (16 * k + 8 * half + 2 * self.pair for half in (0, 1))
            places = ((query.row, query.head, d) for d in starts for query in queries)
            words = [_halves(*self.given.queries.run(*place, words=2)) for place in places]
            if self.held:
                for j, word in enumerate(words):
                    self.held[k, j] = word
            else:
                self.stages.memory.flat.store_run(self._spare(k), values=words)

    def _operand(self, k: Expr) -> list[Expr]:
        if self.held:
            return [self.held[k, j] for j in range(QUAD)]
        return self.stages.memory.flat.run(self._spare(k))

    def _spare(self, k: Expr) -> Expr:
        block = self.worker.block
        return self.stages.first_spare + (k * block.threads + block.thread) * QUAD

    def _score(self, stage: Expr) -> Array:
        """[8 positions, query, position]"""
        scores, keys = simt.zeros(self.positions // 8, 2, 2), simt.private(2, 2, dtype="int32")
        (matrix, row), pitch = divide(self.lane, 8), self.stages.memory.shape[-1]
        start = self.stages.memory.address(stage, row, QUAD * matrix)
        for d in range(self.shape.cache_dim // 32):
            operands = [self._operand(2 * d + half) for half in (0, 1)]
            with unrolled(self.positions // 8) as n:
                instruction("load_matrices", keys.address(0, 0), start, 8 * n * pitch + 16 * d)
                for half, operand in enumerate(operands):
                    _multiply(scores.address(n, 0, 0), operand, keys, half)
        return scores

    def _weigh(self, scores: Array, visible: list[tuple[Expr, Expr]], sums: Sums) -> None:
        """Turns scores into weights, and brings the sums to the new peaks."""
        for i, (begin, stop) in enumerate(visible):
            if self.shape.cap:
                with self._each_score() as (n, j):
                    scores[n, i, j] = SoftCap(self.shape.cap * LOG2_E)(exp, scores[n, i, j])
            low, high = let(begin - 2 * self.pair), let(stop - 2 * self.pair)
            with when(tirx.any(begin > 0, stop < self.positions)), self._each_score() as (n, j):
                counts = tirx.all(8 * n + j >= low, 8 * n + j < high)
                scores[n, i, j] = tirx.Select(counts, scores[n, i, j], real(MASKED))
        for i in (0, 1):
            earlier = let(sums.peaks[i])
            with self._each_score() as (n, j):
                sums.peaks[i] = tirx.max(sums.peaks[i], scores[n, i, j])
            sums.peaks[i] = _across_pairs(sums.peaks[i], tirx.max)
            keep, added = _power(earlier - sums.peaks[i]), simt.zeros(1)
            with self._each_score() as (n, j):
                scores[n, i, j] = _power(scores[n, i, j] - sums.peaks[i])
                added[0] = added[0] + scores[n, i, j]
            sums.totals[i] = fma(sums.totals[i], keep, added[0])
            with unrolled(self.value_dim // 8) as n:
                for j in (0, 1):
                    sums.values[n, i, j] = sums.values[n, i, j] * keep

    def _add_values(self, stage: Expr, weights: Array, sums: Sums) -> None:
        values, (matrix, row) = simt.private(2, 2, dtype="int32"), divide(self.lane, 16)
        start = self.stages.memory.address(stage, row, self.shape.cache_dim // 2 + QUAD * matrix)
        with unrolled(self.positions // 16) as k:
            pairs = ((2 * k + half, i) for half in (0, 1) for i in (0, 1))
            operand = [_halves(weights[n, i, 0], weights[n, i, 1]) for n, i in pairs]
            with unrolled(self.value_dim // 16) as n:
                words = 16 * k * self.stages.memory.shape[-1] + 8 * n
                instruction("load_transposed_matrices", values.address(0, 0), start, words)
                for half in (0, 1):
                    _multiply(sums.values.address(2 * n + half, 0, 0), operand, values, half)

    def _write(self, result: Expr, query: Query, sums: Sums, i: int) -> None:
        store, first = self.given.partials.store_run, self.worker.part * self.value_dim
        for n in range(self.value_dim // 8):
            values = [sums.values[n, i, j] for j in (0, 1)]
            store(result, query.head, first + 8 * n + 2 * self.pair, values=values)
        with when(self.pair + self.worker.part < 1):
            store(result, query.head, self.shape.cache_dim, values=[sums.totals[i], sums.peaks[i]])

    @contextmanager
    def _each_score(self) -> Iterator[tuple[Expr, Expr]]:
        with unrolled(self.positions // 8) as n, unrolled(2) as j:
            yield n, j


def _multiply(sums: Expr, operand: list[Expr], matrices: Array, half: int) -> None:
    instruction("mma_f16", sums, *operand, matrices[half, 0], matrices[half, 1])


def _halves(low: Expr, high: Expr) -> Expr:
    return returning("int32", "to_halves", low, high)


def _power(x: Expr) -> Expr:
    return returning("float32", "power_of_two", x)


def _across_pairs(value: Expr, combine: Expr) -> Expr:
    """Over the four threads of a group, which all get the same bits."""
    for distance in (1, 2):
        value = let(combine(value, returning("float32", "from_lane_xor", value, distance)))
    return value
