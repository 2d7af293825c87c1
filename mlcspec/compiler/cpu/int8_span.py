"""A span of an int8 cache, arranged in L1 in the order that integer products want.

A vector of keys holds one word of each of several keys, and a vector of values holds several
channels of `depth` positions. So queries run past either as rows run past a matmul's weights.

Each value's scale is part of its weight: its logarithm is added to the score, and the total divides
it out again. Weights are rounded to bytes, so their sum with the values is an exact integer too.
"""

import math
from dataclasses import replace

from tvm import tirx
from tvm.tirx.script import builder as T

from mlcspec.compiler.cpu import vector as v
from mlcspec.compiler.cpu.kv_cache import AttentionPlan
from mlcspec.compiler.cpu.span import HELD_QUERIES, LINE_BYTES, SPAN, Block, Span, multiply
from mlcspec.compiler.cpu.vector import LANES, load, loop, rolled_loop, splat, store
from mlcspec.compiler.formulas import LOG2_E
from mlcspec.compiler.tir import Buffer, Expr, bits_as, cast, i64, let, like, when

WEIGHT_UNIT = 255.0  # the weight of a span's greatest score
_LEAST_SCALE = 1e-18  # keeps sums of inverse scales finite, where values are all zeros


class _Operand:
    """The cache's side of a product. Its `words` are by step, and within a step by column."""

    def __init__(self, plan: AttentionPlan, terms: int, columns: int, bias: int) -> None:
        """Each column's sum has so many terms, and the queries' side is too great by `bias`."""
        self.plan, self.columns, self.bias = plan, columns, bias
        self.steps = terms // plan.terms.depth
        self.words = v.scratch(self.steps * columns, "int32")
        self.starts = v.scratch(columns, "int32") if bias else None

    def cancel_bias(self) -> None:
        """Call when the words have changed. Sums then start from minus what the bias adds."""
        if self.bias:
            word = splat(int.from_bytes(bytes([self.bias % 256] * 4), signed=True), 1)
            block = Block(1, lambda *_: word, lambda _, at, sums: store(self.starts, [at], -sums))
            multiply(self.plan, block, self.steps, self.columns, self._vectors)

    def multiply(self, block: Block) -> None:
        """The results are given as floats."""

        def result(query: Expr, column: Expr, sums: Expr) -> None:
            block.result(query, column, cast(sums, "float32"))

        in_floats = replace(block, result=result)
        multiply(self.plan, in_floats, self.steps, self.columns, self._vectors, self.starts)

    def _vectors(self, step: Expr, firsts: list[Expr]) -> list[Expr]:
        return [load(self.words, [step * self.columns + at], self.plan.isa.lanes) for at in firsts]


class Int8Span(Span):
    def __init__(
        self, plan: AttentionPlan, cache: Buffer, scales: Buffer, head: Expr, queries: Expr
    ) -> None:
        super().__init__(plan, cache, head)
        self.shape, self.terms, self.lanes = plan.shape, plan.terms, plan.isa.lanes
        self.scales = scales
        self._keys = _Operand(plan, self.shape.cache_dim, SPAN, self.terms.query_bias)
        self._values = _Operand(plan, SPAN, self.shape.cache_dim, self.terms.weight_bias)
        self._key_scales, self._value_scales = v.scratch(SPAN), v.scratch(SPAN)
        self._value_logs, self._value_inverses = v.scratch(SPAN), v.scratch(SPAN)
        store(self.slots, [0], splat(-1, SPAN))
        # Reading calls `_prefetch_some` twice for sixteen slots, and a block calls it three times.
        calls = 2 * SPAN // LANES + 3 * tirx.ceildiv(queries, HELD_QUERIES)
        self._share, self._prefetched = v.opaque(tirx.ceildiv(SPAN, calls)), v.Variable(0)

    def start_prefetching(self) -> None:
        self._prefetched.set(0)
        for head in self.heads:
            for position in (*range(0, SPAN, LANES), SPAN - 1):
                v.prefetch(load(self.scales, [head, load(self.following, [position]), 0]))

    def read(self, slots: Buffer, seen: Expr) -> None:
        """The branches of a tree differ in a few slots, and only those are read anew."""
        with loop(SPAN // LANES) as block:
            first = let(block * LANES)
            wanted = let(load(slots, [first], LANES))
            with when(v.any_lane(tirx.NE(wanted, load(self.slots, [first], LANES)))):
                store(self.slots, [first], wanted)
                self._read_keys(first)
                self._read_values(first)
                self._read_scales(first)
        scales = let(tirx.Max(load(self._value_scales, [0], SPAN), splat(_LEAST_SCALE, SPAN)))
        store(self._value_logs, [0], v.log(scales) * like(scales, LOG2_E))
        store(self._value_inverses, [0], like(scales, 1) / scales)
        self._keys.cancel_bias()
        self._values.cancel_bias()

    def multiply_keys(self, block: Block) -> None:
        def score(query: Expr, position: Expr, sums: Expr) -> None:
            lanes, bits = self.lanes, block.words(query, self.plan.query_words, 1)
            scale = splat(bits_as(bits, "float32"), lanes)
            scores = sums * load(self._key_scales, [position], lanes)
            if self.shape.cap:
                scores, scale = self._capped(scores * scale), splat(1.0, lanes)
            logs = load(self._value_logs, [position], lanes)
            block.result(query, position, v.fma(scores, scale, logs))

        self._prefetch_some()
        self._keys.multiply(replace(block, result=score))
        self._prefetch_some()

    def weigh(self, position: int, below: Expr, total: Expr) -> tuple[Expr, Expr]:
        weights = v.exp2(below, WEIGHT_UNIT, degree=3)  # its error is far less than the rounding's
        total = v.opaque(v.fma(weights, load(self._value_inverses, [position], LANES), total))
        return self.terms.rounded_words(weights, self.terms.weight_bias), total

    def multiply_values(self, block: Block) -> None:
        self._prefetch_some()
        self._values.multiply(block)

    def _prefetch_some(self) -> None:
        """A little at a time, so that memory is never idle or flooded."""
        done = self._prefetched.get()
        count = v.opaque(tirx.min(self._share, SPAN - done))
        self._prefetched.set(done + count)
        with rolled_loop(count) as i:
            slot = let(i64(load(self.following, [done + i])))
            for head in self.heads:
                for line in range(0, 4 * self.shape.cache_words, LINE_BYTES):
                    v.prefetch(load(self.cache, [head, slot, 0]), line)

    def _read_keys(self, first: Expr) -> None:
        words, lanes, depth = self.shape.cache_words, self.lanes, self.terms.depth
        width = math.gcd(words, lanes)
        self._prefetch_some()
        with loop(LANES // lanes) as turn, loop(words // width) as part:
            position = first + turn * lanes
            slots = (self._slot(position + i) for i in range(lanes))
            keys = [let(load(self.cache, [self.heads[0], at, part * width], width)) for at in slots]
            for j, column in enumerate(v.transposed(keys)):
                for k, word in enumerate(self.terms.unpacked(column)):
                    step = (part * width + j) * (4 // depth) + k
                    store(self._keys.words, [step * SPAN + position], word)

    def _read_values(self, first: Expr) -> None:
        depth, dim = self.terms.depth, self.shape.cache_dim
        width = math.gcd(dim, self.lanes * depth)
        self._prefetch_some()
        with loop(LANES // depth) as turn, loop(dim // width) as part:
            step = first // depth + turn
            slots = (self._slot(step * depth + t) for t in range(depth))
            read = (
                load(self.cache, [self.heads[1], at, part * (width // 4)], width // 4)
                for at in slots
            )
            codes = [v.fenced(v.as_parts("int8", 4, words)) for words in read]
            by_channel = v.pick(codes, (t * width + d for d in range(width) for t in range(depth)))
            store(self._values.words, [step * dim + part * width], self.terms.words(by_channel))

    def _read_scales(self, first: Expr) -> None:
        sides = [*zip(self.heads, (self._key_scales, self._value_scales), strict=True)]
        lowest = let(load(self.slots, [first]))
        in_order = tirx.Ramp(lowest, 1, LANES)
        with T.If(v.any_lane(tirx.NE(load(self.slots, [first], LANES), in_order))):
            with T.Then(), loop(LANES) as i:
                for head, to in sides:
                    bits = load(self.scales, [head, self._slot(first + i), 0])
                    store(to, [first + i], bits_as(bits, "float32"))
            with T.Else():  # a text's slots mostly follow one another
                for head, to in sides:
                    bits = load(self.scales, [head, 0, lowest], LANES)
                    store(to, [first], bits_as(bits, "float32"))
