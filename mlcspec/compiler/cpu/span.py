"""One KV head's keys and values at 64 positions, copied into L1 in the order that products want.

A vector of keys holds one word of each of several keys, and a vector of values holds several
channels of `depth` positions. So no sum crosses lanes, and queries run past either as rows run past
a matmul's weights.
"""

import math
from collections.abc import Callable, Sequence

from tvm import tirx

from mlcspec.compiler.cpu import vector as v
from mlcspec.compiler.cpu.kv_cache import LOG2_E, AttentionPlan
from mlcspec.compiler.cpu.vector import LANES, load, loop, splat, store
from mlcspec.compiler.tir import Buffer, Expr, bits_as, cast, i64, lanes_of, let, like, when

SPAN = 64
HELD_QUERIES = 4  # whose sums fit in registers together
_LINE_BYTES = 64
_LEAST_SCALE = 1e-18  # keeps sums of inverse scales finite, where values are all zeros

Word = Callable[[Expr, Expr], Expr]  # (query, step) -> the word that meets that step's vectors
Result = Callable[[Expr, Expr, Expr], None]  # takes (query, first column, a vector of floats)


class Packed:
    """[steps, width] words, by which queries' own words are multiplied."""

    def __init__(self, plan: AttentionPlan, depth: int, width: int, bias: int) -> None:
        """Each sum has `depth` terms, and the queries' side of each is too great by `bias`."""
        self.terms, self.lanes, self.width, self.bias = plan.terms, plan.isa.lanes, width, bias
        self.steps, self.held = depth // self.terms.depth, 2 * plan.isa.held
        self.words = v.scratch(self.steps * width, "int32")
        self.excess = v.scratch(width, "int32") if bias else None

    def measure_excess(self) -> None:
        """What the bias adds to each column's sum."""
        if self.bias:
            word = splat(int.from_bytes(bytes([self.bias % 256] * 4), signed=True), 1)
            self._block(1, lambda *_: word, lambda _, at, sums: store(self.excess, [at], sums))

    def multiply(self, count: Expr, word: Word, result: Result) -> None:
        def block(first: Expr, queries: int) -> None:
            def finish(query: Expr, at: Expr, sums: Expr) -> None:
                if self.bias:
                    sums = sums - load(self.excess, [at], self.lanes)
                result(first + query, at, cast(sums, "float32"))

            self._block(queries, lambda query, step: word(first + query, step), finish)

        blocks = let(count // HELD_QUERIES)
        with loop(blocks) as each:
            block(each * HELD_QUERIES, HELD_QUERIES)
        with loop(count - blocks * HELD_QUERIES) as each:
            block(blocks * HELD_QUERIES + each, 1)

    def _block(self, queries: int, word: Word, result: Result) -> None:
        lanes, dtype = self.lanes, self.terms.sum_type
        width = math.gcd(self.width, self.held * lanes)
        with loop(self.width // width) as turn:
            columns = [turn * width + at for at in range(0, width, lanes)]
            sums = [[v.scratch(lanes, dtype) for _ in columns] for _ in range(queries)]
            for total in (total for own in sums for total in own):
                store(total, [0], splat(tirx.const(0, dtype), lanes))
            with loop(self.steps) as step:
                held = [let(load(self.words, [step * self.width + at], lanes)) for at in columns]
                for query, own in enumerate(sums):
                    each = let(splat(word(query, step), lanes))
                    for total, cached in zip(own, held, strict=True):
                        store(total, [0], self.terms.step(load(total, [0], lanes), cached, each))
            for query, own in enumerate(sums):
                for total, at in zip(own, columns, strict=True):
                    result(query, at, load(total, [0], lanes))


class Span:
    """With an int8 cache, it also has `key_scales`, and the values' scales' logs and inverses."""

    def __init__(
        self, plan: AttentionPlan, cache: Buffer, scales: Buffer | None, head: Expr
    ) -> None:
        self.plan, self.cache, self.scales = plan, cache, scales
        self.heads, dim, terms = (
            (head, head + plan.shape.kv_heads),
            plan.shape.cache_dim,
            plan.terms,
        )
        self.keys = Packed(plan, dim, SPAN, terms.query_bias)
        self.values = Packed(plan, SPAN, dim, terms.weight_bias)
        if scales is not None:
            self.key_scales, self.value_logs, self.value_inverses = (v.scratch(SPAN) for _ in "klv")
        self.slots = v.scratch(SPAN, "int32")
        store(self.slots, [0], splat(-1, SPAN))

    def read(self, slots: Buffer, meanwhile: Callable[[Expr], None]) -> None:
        """The branches of a tree differ in a few slots, and only those are read anew."""
        with loop(SPAN // LANES) as block:
            first = let(block * LANES)
            wanted = let(load(slots, [first], LANES))
            with when(v.any_lane(tirx.NE(wanted, load(self.slots, [first], LANES)))):
                store(self.slots, [first], wanted)
                self._read_keys(first)
                self._read_values(first, meanwhile)
                if self.scales is not None:
                    self._read_scales(first)
        self.keys.measure_excess()
        self.values.measure_excess()

    def prefetch(self, side: int, slot: Expr) -> None:
        """A key, or with side 1 a value."""
        at = [self.heads[side], let(i64(slot)), 0]
        for line in range(0, 4 * self.plan.shape.cache_words, _LINE_BYTES):
            v.prefetch(load(self.cache, at), line)

    def prefetch_scales(self, slot: Expr) -> None:
        for head in self.heads if self.scales is not None else ():
            v.prefetch(load(self.scales, [head, slot, 0]))

    def _slot(self, position: Expr) -> Expr:
        return let(i64(load(self.slots, [position])))

    def _elements(self, words: Expr) -> Expr:
        kind = ("int8", 4) if self.plan.shape.int8 else ("uint16", 2)
        return let(v.as_parts(*kind, words))

    def _as_terms(self, elements: Expr) -> Expr:
        return self.plan.terms.words(elements if self.plan.shape.int8 else v.widen_halves(elements))

    def _read_keys(self, first: Expr) -> None:
        lanes, depth, shape = self.plan.isa.lanes, self.plan.terms.depth, self.plan.shape
        per_word = shape.cache_dim // shape.cache_words
        with loop(LANES // lanes) as turn, loop(shape.cache_words // 4) as piece:
            column = first + turn * lanes
            pieces = [
                load(self.cache, [self.heads[0], self._slot(column + i), 4 * piece], 4)
                for i in range(lanes)
            ]
            joined = [v.pick(pieces[i::4], range(lanes)) for i in range(4)]
            for j, words in enumerate(_transposed_fours(joined)):
                elements = self._elements(words)
                for start in range(0, per_word, depth):
                    own = (i * per_word + start + t for i in range(lanes) for t in range(depth))
                    step = (4 * piece + j) * (per_word // depth) + start // depth
                    terms = self._as_terms(v.pick([elements], own))
                    store(self.keys.words, [step * SPAN + column], terms)

    def _read_values(self, first: Expr, meanwhile: Callable[[Expr], None]) -> None:
        depth, shape = self.plan.terms.depth, self.plan.shape
        width = math.gcd(shape.cache_dim, self.plan.isa.lanes * depth)
        words = width * shape.cache_words // shape.cache_dim
        with loop(LANES // depth) as turn:
            step = first // depth + turn
            slots = [self._slot(step * depth + t) for t in range(depth)]
            for t in range(depth):
                meanwhile(step * depth + t)
            with loop(shape.cache_dim // width) as part:
                read = (
                    load(self.cache, [self.heads[1], slot, part * words], words) for slot in slots
                )
                by_channel = (t * width + d for d in range(width) for t in range(depth))
                terms = self._as_terms(v.pick([*map(self._elements, read)], by_channel))
                store(self.values.words, [step * shape.cache_dim + part * width], terms)

    def _read_scales(self, first: Expr) -> None:
        slots = [self._slot(first + i) for i in range(LANES)]
        keys, values = (
            bits_as(
                v.pick([load(self.scales, [head, at, 0]) for at in slots], range(LANES)), "float32"
            )
            for head in self.heads
        )
        values = let(tirx.Max(values, splat(_LEAST_SCALE)))
        store(self.key_scales, [first], keys)
        store(self.value_logs, [first], v.log(values) * splat(LOG2_E))
        store(self.value_inverses, [first], like(values, 1) / values)


def _transposed_fours(vectors: Sequence[Expr]) -> Sequence[Expr]:
    """Four vectors, transposed within each four lanes, as every vector unit does in two steps."""
    lanes = lanes_of(vectors[0])
    for low in ((0, lanes, 1, lanes + 1), (0, 1, lanes, lanes + 1)):
        a, b, c, d = vectors
        pairs = ((a, b), (c, d)) if low[1] == lanes else ((a, c), (b, d))
        vectors = [
            v.opaque(v.pick(pair, (four + half + i for four in range(0, lanes, 4) for i in low)))
            for pair in pairs
            for half in (0, 2)
        ]
    return vectors
