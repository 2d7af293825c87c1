"""Attention in float32, with each block of keys and of values staged in shared memory.

Threads stand in lines as long as a block, and a line takes some of the tile's queries. Each of its
threads scores one position for them, and then sums its own part of every value.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import reduce

from tvm import tirx
from tvm.tirx.script import builder as T

from mlcspec.compiler.formulas import LOG2_E, SoftCap
from mlcspec.compiler.gpu import simt
from mlcspec.compiler.gpu.attention.plan import Cursor, Step, Work, Worker
from mlcspec.compiler.gpu.attention.split_kv import Fold
from mlcspec.compiler.gpu.dialect import LOWEST, exp, exp2, fma, real, signed_byte
from mlcspec.compiler.gpu.simt import QUAD, Array, divide, unrolled
from mlcspec.compiler.tir import Expr, bits_as, let, when


class ScalarAttention:
    def __init__(self, worker: Worker) -> None:
        self.worker, self.given, self.shape = worker, worker.given, worker.plan.shape
        self.positions, self.dim = worker.tiling.positions, self.shape.cache_dim
        self.lines = worker.tiling.threads // self.positions
        self.line, self.lane = divide(worker.block.thread, self.positions)
        self.held = worker.tiling.queries // self.lines  # a thread's queries
        self.depth = self.dim // self.positions  # and its values of each
        self.words = math.gcd(self.depth, QUAD)
        self.stage = simt.shared(self.positions, self.dim + QUAD)
        self.scores = simt.shared(worker.tiling.queries, self.positions)
        self.weights = simt.shared(worker.tiling.queries, self.positions)

    def run(self, work: Work) -> None:
        self.work, self.starts = work, simt.private(self.held, dtype="int32")  # in `queries`
        # By query: the weighted values, the weights' total and the peak score.
        sums, folded = (simt.private(self.held, self.depth + 2) for _ in range(2))
        with unrolled(self.held) as i:
            query = work.query(i * self.lines + self.line)
            self.starts[i] = (query.row * self.shape.heads + query.head) * self.dim
            self._clear(sums, i)
            self._clear(folded, i)

        cursor = Cursor(work.first_step())
        with T.While(work.has(cursor.step)):
            self._attend(cursor.step, sums)
            after = work.after(cursor.step)
            with when(after.turn > cursor.step.turn), self._each_query() as (i, _):
                fold = Fold(folded[i, self.depth + 1], sums[i, self.depth + 1])
                with unrolled(self.depth + 1) as d:
                    folded[i, d] = fold(folded[i, d], sums[i, d])
                folded[i, self.depth + 1] = fold.peak
                self._clear(sums, i)
            cursor.move(after)
            simt.barrier()

        with self._each_query() as (i, index), when(index < work.queries):
            at = (work.result(query := work.query(index)), query.head)
            with unrolled(self.depth) as d:
                self.given.partials[*at, self._column(d)] = folded[i, d]
            with when(self.lane < 1):
                ends = [folded[i, self.depth], folded[i, self.depth + 1]]
                self.given.partials.store_run(*at, self.dim, values=ends)

    def _attend(self, step: Step, sums: Array) -> None:
        place, member = divide(self.worker.block.thread, self.lines)
        (slot,) = self.work.slots(step, [place])
        heads = (self.work.kv_head, self.work.kv_head + self.shape.kv_heads)
        keys, values = (self._load(head, slot, member) for head in heads)
        self._stage(*keys, place, member)
        simt.barrier()
        self._score(step)
        simt.barrier()
        self._weigh(sums)
        self._stage(*values, place, member)
        simt.barrier()
        self._add_values(sums)

    def _load(self, head: Expr, slot: Expr, member: Expr) -> tuple[Array, Expr]:
        """The thread's quads of a key or a value, and their scale."""
        quads = self.shape.cache_words // QUAD
        held = simt.private(-(-quads // self.lines), QUAD, dtype="int32")
        with unrolled(held.shape[0]) as i:
            quad = tirx.min(i * self.lines + member, quads - 1)
            for j, word in enumerate(self.given.cache.run(head, slot, quad * QUAD)):
                held[i, j] = word
        if not self.given.scales:
            return held, None
        scale = bits_as(self.given.scales[head, slot, 0], "float32")
        return held, let(scale * real(1 / self.shape.hadamard))

    def _stage(self, held: Array, scale: Expr, place: Expr, member: Expr) -> None:
        with unrolled(held.shape[0]) as i:
            quad, words = let(i * self.lines + member), [let(held[i, j]) for j in range(QUAD)]
            with when(quad < self.shape.cache_words // QUAD):
                if self.shape.int8:
                    values = [signed_byte(word, j) * scale for word in words for j in range(QUAD)]
                else:
                    values = [x for word in words for x in self.worker.plan.dialect.widen(word)]
                for j in range(0, len(values), QUAD):
                    self.stage.store_run(place, quad * len(values) + j, values=values[j : j + QUAD])

    def _score(self, step: Step) -> None:
        dots = simt.zeros(self.held)
        with simt.loop(self.dim // 16) as run, unrolled(16 // QUAD) as quad:
            d = let(run * 16 + quad * QUAD)
            key = self.stage.run(self.lane, d)
            with self._each_query() as (i, _):
                asked = self.given.queries.flat.run(self.starts[i] + d)
                for a, b in zip(asked, key, strict=True):
                    dots[i] = fma(a, b, dots[i])
        with self._each_query() as (i, index):
            begin, stop = self.work.visible(step, self.work.query(index))
            score = SoftCap(self.shape.cap * LOG2_E)(exp, dots[i]) if self.shape.cap else dots[i]
            counts = tirx.all(self.lane >= begin, self.lane < stop)
            self.scores[index, self.lane] = tirx.Select(counts, score, real(LOWEST))

    def _weigh(self, sums: Array) -> None:
        with self._each_query() as (i, index):
            earlier = let(sums[i, self.depth + 1])
            quads = (self.scores.run(index, first) for first in range(0, self.positions, QUAD))
            peak = let(reduce(tirx.max, (let(reduce(tirx.max, quad)) for quad in quads), earlier))
            score, keep = let(self.scores[index, self.lane]), exp2(earlier - peak)
            weight = tirx.Select(score > real(LOWEST), exp2(score - peak), real(0))
            self.weights[index, self.lane], sums[i, self.depth + 1] = weight, peak
            with unrolled(self.depth + 1) as d:
                sums[i, d] = sums[i, d] * keep

    def _add_values(self, sums: Array) -> None:
        with simt.loop(self.positions // QUAD) as quad, unrolled(self.depth // self.words) as run:
            first, column = let(quad * QUAD), self._column(run * self.words)
            values = [self.stage.run(first + j, column, words=self.words) for j in range(QUAD)]
            with self._each_query() as (i, index):
                weights = self.weights.run(index, first)
                for weight, value in zip(weights, values, strict=True):
                    for j, x in enumerate(value):
                        at = (i, run * self.words + j)
                        sums[at] = fma(weight, x, sums[at])
                with when(run < 1):
                    sums[i, self.depth] = sum(weights, sums[i, self.depth])

    def _column(self, d: Expr) -> Expr:
        """Of the thread's value d. Neighbouring threads have neighbouring runs."""
        run, within = divide(d, self.words)
        return let((run * self.positions + self.lane) * self.words + within)

    @contextmanager
    def _each_query(self) -> Iterator[tuple[Expr, Expr]]:
        """(its index among the thread's, and among the tile's)

        Threads with room for just one repeat the tile's last sooner than idle. PoCL 3.1 miscompiles
        barriers that stand between two tests of the same condition.
        """
        with unrolled(self.held) as i:
            index = let(i * self.lines + self.line)
            with when(index < self.work.queries) if self.held > 1 else nullcontext():
                yield i, index

    def _clear(self, sums: Array, i: Expr) -> None:
        with unrolled(self.depth + 1) as d:
            sums[i, d] = 0.0
        sums[i, self.depth + 1] = real(LOWEST)
