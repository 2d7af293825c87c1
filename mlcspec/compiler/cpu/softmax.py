"""The running softmax of some queries that read one KV head.

A query's *record* has its weighted sum of values, sixteen parts of its sum of weights, and its
peak: the score whose weight is one unit. Scores are logarithms to base two.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import reduce

from tvm import tirx

from mlcspec.compiler.cpu import vector as v
from mlcspec.compiler.cpu.kv_cache import AttentionPlan
from mlcspec.compiler.cpu.span import SPAN, Span, Words, in_blocks
from mlcspec.compiler.cpu.vector import LANES, LOWEST, load, loop, rolled_loop, splat, store
from mlcspec.compiler.tir import Buffer, Expr, cast, lanes_of, let, when

_PARTS = range(0, SPAN, LANES)


def record_words(plan: AttentionPlan) -> int:
    return plan.shape.cache_dim + 2 * LANES


class Record:
    def __init__(self, plan: AttentionPlan, buffer: Buffer, index: Expr) -> None:
        self.buffer, self.dim = buffer, plan.shape.cache_dim
        self.start = let(index * record_words(plan))

    def __getitem__(self, at: Expr) -> Expr:
        return load(self.buffer, [self.start + at], LANES)

    def __setitem__(self, at: Expr, vector: Expr) -> None:
        store(self.buffer, [self.start + at], vector)

    @property
    def totals(self) -> Expr:
        return self[self.dim]

    @property
    def peak(self) -> Expr:
        """In every lane."""
        return self[self.dim + LANES]

    def clear(self) -> None:
        with loop(self.dim // LANES + 1) as part:
            self[part * LANES] = splat(0.0)
        self[self.dim + LANES] = splat(LOWEST)

    def add(self, other: "Record") -> None:
        """If either has seen nothing, the result is exactly the other."""
        peak = let(tirx.Max(self.peak, other.peak))
        kept, gained = (v.exp2(each.peak - peak) for each in (self, other))
        with loop(self.dim // LANES + 1) as part:
            self[part * LANES] = v.fma(other[part * LANES], gained, self[part * LANES] * kept)
        self[self.dim + LANES] = peak


class RunningSoftmax:
    """For `count` queries, of at most `most`. Query i sees length(i) slots."""

    def __init__(
        self,
        span: Span,
        most: int,
        count: Expr,
        query: Words,
        length: Callable[[Expr], Expr],
        window_end: Callable[[Expr], Expr],
    ) -> None:
        self.span, self.plan, self.count, self.query = span, (plan := span.plan), count, query
        self.records, self.peaks = v.scratch(most * record_words(plan)), v.scratch(most + LANES)
        self.lengths = v.scratch(most + LANES, "int32")
        with rolled_loop(count + LANES) as i:
            store(self.lengths, [i], cast(length(tirx.min(i, count - 1)), "int32"))
        if window := plan.shape.window:
            self.begins = v.scratch(most + LANES, "int32")
            with rolled_loop(count + LANES) as i:
                store(self.begins, [i], cast(window_end(tirx.min(i, count - 1)) - window, "int32"))
        # For sixteen queries at a time.
        self.scores, self.tops = v.scratch(LANES * SPAN), v.scratch(LANES * LANES)
        self.weights = v.scratch(LANES * SPAN // plan.terms.depth, "int32")
        self.kept, self.gained = v.scratch(LANES), v.scratch(LANES)
        store(self.tops, [0], splat(LOWEST, LANES * LANES))

    def clear(self) -> None:
        with rolled_loop(self.count + LANES) as i:
            store(self.peaks, [i], splat(LOWEST, 1))
        with rolled_loop(self.count) as i:
            Record(self.plan, self.records, i).clear()

    @contextmanager
    def each_record(self) -> Iterator[tuple[Expr, Record]]:
        with rolled_loop(self.count) as i:
            record = Record(self.plan, self.records, i)
            record[record.dim + LANES] = splat(load(self.peaks, [i]))
            yield i, record

    def add(self, start: Expr, first: Expr, count: Expr) -> None:
        """The span as last read, to these queries. What one does not see adds exactly nothing."""
        window = self.plan.shape.window
        with rolled_loop(tirx.ceildiv(count, LANES)) as turn:
            at = v.opaque(first + turn * LANES)
            few = v.opaque(tirx.min(count - turn * LANES, LANES))
            ahead = let(load(self.lengths, [at], LANES) - splat(cast(start, "int32")))
            sees, is_cut = ahead > splat(0), ahead < splat(SPAN)
            if window:
                unseen = let(load(self.begins, [at], LANES) - splat(cast(start, "int32")))
                sees = tirx.And(sees, unseen < splat(SPAN))
                is_cut = tirx.Or(is_cut, unseen > splat(0))
            with when(v.any_lane(sees)):
                self._score(at, few)
                with when(v.any_lane(is_cut)):
                    self._mask(start, at, few)
                tops = self._raise_peaks(at, few)
                with rolled_loop(few) as i:
                    self._weigh(i, Record(self.plan, self.records, at + i), tops)
                self._add_values(at, few)

    def _score(self, first: Expr, count: Expr) -> None:
        def query(i: Expr, at: Expr, words: int) -> Expr:
            return self.query(first + i, at, words)

        def keep(i: Expr, at: Expr, scores: Expr) -> None:
            store(self.scores, [i * SPAN + at], scores)

        in_blocks(count, query, keep, self.span.multiply_keys)

    def _mask(self, start: Expr, first: Expr, count: Expr) -> None:
        with rolled_loop(count) as i, loop(SPAN // LANES) as part:
            end = load(self.lengths, [first + i]) - cast(start + part * LANES, "int32")
            behind, at = let(tirx.Ramp(end, -1, LANES)), [i * SPAN + part * LANES]
            seen = behind > splat(0)
            if self.plan.shape.window:
                reach = load(self.lengths, [first + i]) - load(self.begins, [first + i])
                seen = tirx.And(seen, behind <= splat(reach))
            # Far below the lowest peak, so that it has no weight even if it is all that there is.
            store(
                self.scores, at, tirx.Select(seen, load(self.scores, at, LANES), splat(2 * LOWEST))
            )

    def _raise_peaks(self, first: Expr, count: Expr) -> Buffer:
        """Leaves the factors of earlier sums and of the span's. Returns the span's own peaks."""
        with rolled_loop(count) as i:
            parts = (load(self.scores, [i * SPAN + at], LANES) for at in _PARTS)
            store(self.tops, [i * LANES], reduce(tirx.Max, parts))
        tops = v.lane_maxima([load(self.tops, [i * LANES], LANES) for i in range(LANES)])
        is_own = tirx.Ramp(0, 1, LANES) < splat(cast(count, "int32"))
        tops = let(tirx.Select(is_own, tirx.Max(tops, splat(LOWEST)), splat(LOWEST)))
        earlier = let(load(self.peaks, [first], LANES))
        peaks, own = let(tirx.Max(earlier, tops)), v.scratch(LANES)
        store(self.peaks, [first], peaks)
        store(self.kept, [0], v.exp2(earlier - peaks))
        store(self.gained, [0], v.exp2(tops - peaks))
        store(own, [0], tops)
        return own

    def _updated(self, i: Expr, earlier: Expr, added: Expr) -> Expr:
        lanes = lanes_of(earlier)
        kept, gained = (splat(load(each, [i]), lanes) for each in (self.kept, self.gained))
        return v.fma(added, gained, earlier * kept)

    def _weigh(self, i: Expr, record: Record, tops: Buffer) -> None:
        depth, top, total = self.plan.terms.depth, splat(let(load(tops, [i]))), splat(0.0)
        for at in _PARTS:
            below = load(self.scores, [i * SPAN + at], LANES) - top
            words, total = self.span.weigh(at, below, total)
            store(self.weights, [i * (SPAN // depth) + at // depth], words)
        record[record.dim] = self._updated(i, record.totals, total)

    def _add_values(self, first: Expr, count: Expr) -> None:
        def keep(i: Expr, channel: Expr, sums: Expr) -> None:
            at = [(first + i) * record_words(self.plan) + channel]
            earlier = load(self.records, at, self.plan.isa.lanes)
            store(self.records, at, self._updated(i, earlier, sums))

        def weights(i: Expr, at: Expr, words: int) -> Expr:
            return load(self.weights, [i * (SPAN // self.plan.terms.depth) + at], words)

        in_blocks(count, weights, keep, self.span.multiply_values)
