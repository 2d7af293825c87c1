"""Attention for rows that see the same keys, with a row in each lane.

A key or value is widened once for all of them, and no sum crosses lanes. Each row gets the sums of
attention.py, term for term, so it does not matter which of the two takes a span.
"""

from collections.abc import Callable

from tvm import tirx

from mlcspec.compiler.cpu import vector as v
from mlcspec.compiler.cpu.isa import Isa
from mlcspec.compiler.cpu.vector import LANES, LOWEST, load, loop, splat, store
from mlcspec.compiler.formulas import SoftCap
from mlcspec.compiler.ops import Attention
from mlcspec.compiler.tir import Buffer, Expr, i64, let, like

SPAN = 64  # positions in one step of the running softmax; their keys and values fit in L1


def weight_of(score: Expr, peak: Expr) -> Expr:
    return tirx.Select(score > splat(LOWEST), v.exp(score - peak), like(score, 0))


class Abreast:
    """The running softmax of 16 rows: `peaks` [row], `totals` [16, row] and `sums` [dim, row]."""

    def __init__(self, shape: Attention, isa: Isa, query: Callable[[Expr, Expr], Expr]) -> None:
        """`query(lane, d)` is a value of that lane's row."""
        self.shape, self.dim = shape, -(-shape.head_dim // LANES) * LANES
        self.keys_at_once, self.dims_at_once = (4, 16) if isa.lanes == LANES else (2, 4)
        self.queries, self.sums = v.scratch(self.dim * LANES), v.scratch(self.dim * LANES)
        self.peaks, self.totals = v.scratch(LANES), v.scratch(LANES * LANES)
        self.widened, self.weights = v.scratch(SPAN * self.dim), v.scratch(SPAN * LANES)
        store(self.peaks, [0], splat(LOWEST))
        store(self.totals, [0], splat(0.0, LANES * LANES))
        with loop(self.dim) as d:
            store(self.sums, [d * LANES], splat(0.0))
            with loop(LANES) as lane:
                store(self.queries, [d * LANES + lane], query(lane, d))

    def add_span(
        self, cache: Buffer, keys: Expr, values: Expr, slot: Callable[[Expr], Expr]
    ) -> None:
        """`slot(i)` is that of the span's position i, which may lie in the next span."""
        self._widen(cache, keys, slot)
        self._score(lambda i: self._fetch(cache, values, slot(i)))
        shrink = self._weigh(lambda i: self._fetch(cache, keys, slot(SPAN + i)))
        self._widen(cache, values, slot)
        self._add_values(shrink)

    def _fetch(self, cache: Buffer, head: Expr, slot: Expr) -> None:
        for line in range(0, 2 * self.dim, 64):
            v.prefetch(load(cache, [head, slot, 0]), line)

    def _widen(self, cache: Buffer, head: Expr, slot: Callable[[Expr], Expr]) -> None:
        with loop(SPAN) as i:
            at = let(i64(slot(i)))
            for d in range(0, self.dim, LANES):
                halves = v.load_halves(cache, [head, at, d // 2], LANES)
                store(self.widened, [i * self.dim + d], halves)

    def _value(self, position: Expr, d: Expr) -> Expr:
        return splat(load(self.widened, [position * self.dim + d]))

    def _score(self, meanwhile: Callable[[Expr], None]) -> None:
        """A score is the sum of 16 strided sums, added as a balanced tree."""
        count = self.keys_at_once
        quarters = v.scratch(4 * count * LANES)
        with loop(SPAN // count) as turn:
            keys = [turn * count + i for i in range(count)]
            with loop(4) as quarter:
                pairs = [self._pair(keys, 4 * quarter + first) for first in (0, 2)]
                for i, (low, high) in enumerate(zip(*pairs, strict=True)):
                    store(quarters, [(4 * i + quarter) * LANES], low + high)
            for i, key in enumerate(keys):
                meanwhile(key)
                a, b, c, d = (load(quarters, [(4 * i + j) * LANES], LANES) for j in range(4))
                score = let((a + b) + (c + d))
                score = SoftCap(self.shape.cap)(v.exp, score) if self.shape.cap else score
                store(self.weights, [key * LANES], score)

    def _pair(self, keys: list[Expr], first: Expr) -> list[Expr]:
        """For each key, the strided sums that start at `first` and at the next value, added."""
        both = []
        for start in (first, first + 1):
            dims = [start + d for d in range(0, self.dim, LANES)]
            query = [let(load(self.queries, [d * LANES], LANES)) for d in dims]
            sums = [query[0] * self._value(key, dims[0]) for key in keys]
            for q, d in zip(query[1:], dims[1:], strict=True):
                sums = [v.fma(q, self._value(k, d), s) for k, s in zip(keys, sums, strict=True)]
            both.append([v.opaque(total) for total in sums])
        return [v.opaque(a + b) for a, b in zip(*both, strict=True)]

    def _weigh(self, meanwhile: Callable[[Expr], None]) -> Expr:
        """Scores become weights. Returns what earlier sums must shrink by."""
        weights, peaks = self.weights, self.peaks
        old_peak = let(load(peaks, [0], LANES))
        with loop(SPAN // 4) as turn:
            a, b, c, d = (load(weights, [(4 * turn + i) * LANES], LANES) for i in range(4))
            largest = tirx.Max(tirx.Max(a, b), tirx.Max(c, d))
            store(peaks, [0], tirx.Max(load(peaks, [0], LANES), largest))
        peak = let(load(peaks, [0], LANES))
        shrink = v.exp(old_peak - peak)
        with loop(LANES) as i:
            store(self.totals, [i * LANES], load(self.totals, [i * LANES], LANES) * shrink)
        with loop(SPAN) as i:
            meanwhile(i)
            weight, at = let(weight_of(let(load(weights, [i * LANES], LANES)), peak)), i % LANES
            store(weights, [i * LANES], weight)
            store(self.totals, [at * LANES], load(self.totals, [at * LANES], LANES) + weight)
        return shrink

    def _add_values(self, shrink: Expr) -> None:
        count = self.dims_at_once
        with loop(self.dim // count) as turn:
            held = v.scratch(count * LANES)
            places = [(j * LANES, turn * count + j) for j in range(count)]
            for at, d in places:
                store(held, [at], load(self.sums, [d * LANES], LANES) * shrink)
            with loop(SPAN) as i:
                weight = let(load(self.weights, [i * LANES], LANES))
                for at, d in places:
                    store(held, [at], v.fma(weight, self._value(i, d), load(held, [at], LANES)))
            for at, d in places:
                store(self.sums, [d * LANES], load(held, [at], LANES))
