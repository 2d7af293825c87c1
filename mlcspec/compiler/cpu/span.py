"""One KV head's keys and values at 64 positions, arranged in L1 in the order that products want.

A vector of keys holds one word of each of several keys, and a vector of values holds several
channels of `depth` positions. So no sum crosses lanes, and queries run past either as rows run past
a matmul's weights. Halves are widened only as they are multiplied, since floats would overfill L1.
"""

import math
from collections.abc import Callable, Sequence

from tvm import tirx
from tvm.tirx.script import builder as T

from mlcspec.compiler.cpu import vector as v
from mlcspec.compiler.cpu.kv_cache import AttentionPlan
from mlcspec.compiler.cpu.vector import LANES, load, loop, splat, store
from mlcspec.compiler.formulas import LOG2_E
from mlcspec.compiler.tir import Buffer, Expr, bits_as, cast, i64, lanes_of, let, like, when

SPAN = 64
HELD_QUERIES = 4  # whose sums fit in registers together
_LINE_BYTES = 64
_LEAST_SCALE = 1e-18  # keeps sums of inverse scales finite, where values are all zeros

ByTwo = Callable[[Expr, Expr], Expr]
Result = Callable[[Expr, Expr, Expr], None]  # takes (query, first column, a vector of sums)


class Prefetcher:
    """Fetches the next span a little at each `step`, so that memory is never idle or flooded."""

    def __init__(
        self, cache: Buffer, scales: Buffer | None, heads: Sequence[Expr], queries: Expr
    ) -> None:
        self.cache, self.scales, self.heads = cache, scales, heads
        self.slots, self.done = v.scratch(SPAN, "int32"), v.scratch(1, "int64")
        steps = (1 + (scales is not None)) * SPAN // LANES + 3 * tirx.ceildiv(queries, HELD_QUERIES)
        self.share = v.opaque(tirx.ceildiv(SPAN, steps))

    def start(self) -> None:
        """Call when `slots` are listed."""
        store(self.done, [0], i64(0))
        for head in self.heads if self.scales is not None else ():
            for position in (*range(0, SPAN, LANES), SPAN - 1):
                v.prefetch(load(self.scales, [head, load(self.slots, [position]), 0]))

    def step(self) -> None:
        done = v.opaque(load(self.done, [0]))
        count = v.opaque(tirx.min(self.share, SPAN - done))
        store(self.done, [0], done + count)
        with loop(count) as i:
            slot = let(i64(load(self.slots, [done + i])))
            for head in self.heads:
                for line in range(0, 4 * int(self.cache.shape[-1]), _LINE_BYTES):
                    v.prefetch(load(self.cache, [head, slot, 0]), line)


class Operand:
    """The cache's side of a product: vector(step, first column) reads its words."""

    def __init__(
        self, plan: AttentionPlan, terms: int, columns: int, bias: int, vector: ByTwo
    ) -> None:
        """Each column's sum has so many terms, and the queries' side is too great by `bias`."""
        self.isa, self.terms, self.columns, self.bias = plan.isa, plan.terms, columns, bias
        self.steps, self.vector = terms // plan.terms.depth, vector
        self.starts = v.scratch(columns, "int32") if bias else None

    def cancel_bias(self) -> None:
        """Call when the words have changed. Sums then start from minus what the bias adds."""
        if self.bias:
            word = splat(int.from_bytes(bytes([self.bias % 256] * 4), signed=True), 1)
            self._block(1, lambda *_: word, lambda _, at, sums: store(self.starts, [at], -sums))

    def multiply(self, count: Expr, word: ByTwo, result: Result, ahead: Prefetcher) -> None:
        """By word(query, step), for `count` queries. The results are given as floats."""

        def block(first: Expr, queries: int) -> None:
            def finish(query: Expr, at: Expr, sums: Expr) -> None:
                result(first + query, at, cast(sums, "float32"))

            ahead.step()
            self._block(queries, lambda query, step: word(first + query, step), finish, self.starts)

        blocks = let(count // HELD_QUERIES)
        with loop(blocks) as each:
            block(each * HELD_QUERIES, HELD_QUERIES)
        with loop(count - blocks * HELD_QUERIES) as each:
            block(blocks * HELD_QUERIES + each, 1)

    def _block(self, queries: int, word: ByTwo, result: Result, starts: Buffer = None) -> None:
        lanes, dtype = self.isa.lanes, self.terms.sum_type
        width = math.gcd(self.columns, 2 * self.isa.held * lanes)
        with loop(self.columns // width) as turn:
            columns = [turn * width + at for at in range(0, width, lanes)]
            sums = [[v.scratch(lanes, dtype) for _ in columns] for _ in range(queries)]
            zero = splat(tirx.const(0, dtype), lanes)
            for own in sums:
                for total, at in zip(own, columns, strict=True):
                    store(total, [0], zero if starts is None else load(starts, [at], lanes))
            with v.rolled_loop(self.steps) as step:
                held = [let(self.vector(step, at)) for at in columns]
                for query, own in enumerate(sums):
                    each = let(splat(word(query, step), lanes))
                    for total, cached in zip(own, held, strict=True):
                        store(total, [0], self.terms.step(load(total, [0], lanes), cached, each))
            for query, own in enumerate(sums):
                for total, at in zip(own, columns, strict=True):
                    result(query, at, load(total, [0], lanes))


class Span:
    """With an int8 cache, it also has `key_scales`, and the logs and inverses of the values'."""

    def __init__(
        self, plan: AttentionPlan, cache: Buffer, scales: Buffer | None, head: Expr, queries: Expr
    ) -> None:
        shape, terms, dim = plan.shape, plan.terms, plan.shape.cache_dim
        self.shape, self.terms, self.lanes = shape, terms, plan.isa.lanes
        self.cache, self.scales, self.heads = cache, scales, (head, head + shape.kv_heads)
        self.keys = Operand(plan, dim, SPAN, terms.query_bias, self._key_vector)
        self.values = Operand(plan, SPAN, dim, terms.weight_bias, self._value_vector)
        self._keys = v.scratch(SPAN * dim // (terms.depth if shape.int8 else 2), "int32")
        if shape.int8:
            self._values = v.scratch(SPAN * dim // terms.depth, "int32")
            self.key_scales, self._value_scales = v.scratch(SPAN), v.scratch(SPAN)
            self.value_logs, self.value_inverses = v.scratch(SPAN), v.scratch(SPAN)
        self.ahead, self.slots = (
            Prefetcher(cache, scales, self.heads, queries),
            v.scratch(SPAN, "int32"),
        )
        store(self.slots, [0], splat(-1, SPAN))

    def read(self, slots: Buffer) -> None:
        """The branches of a tree differ in a few slots, and only those are read anew."""
        with loop(SPAN // LANES) as block:
            first = let(block * LANES)
            wanted = let(load(slots, [first], LANES))
            with when(v.any_lane(tirx.NE(wanted, load(self.slots, [first], LANES)))):
                store(self.slots, [first], wanted)
                self._read_keys(first)
                if self.shape.int8:
                    self._read_values(first)
                    self._read_scales(first)
        if self.shape.int8:
            scales = let(tirx.Max(load(self._value_scales, [0], SPAN), splat(_LEAST_SCALE, SPAN)))
            store(self.value_logs, [0], v.log(scales) * like(scales, LOG2_E))
            store(self.value_inverses, [0], like(scales, 1) / scales)
            self.keys.cancel_bias()
            self.values.cancel_bias()

    def _slot(self, position: Expr) -> Expr:
        return let(i64(load(self.slots, [position])))

    def _key_vector(self, step: Expr, position: Expr) -> Expr:
        if self.shape.int8:
            return load(self._keys, [step * SPAN + position], self.lanes)
        at = [step * (SPAN // 2) + position // 2]
        return self.terms.words(v.load_halves(self._keys, at, self.lanes))

    def _value_vector(self, step: Expr, channel: Expr) -> Expr:
        if self.shape.int8:
            return load(self._values, [step * self.shape.cache_dim + channel], self.lanes)
        at = [self.heads[1], self._slot(step), channel // 2]
        return self.terms.words(v.load_halves(self.cache, at, self.lanes))

    def _read_keys(self, first: Expr) -> None:
        shape, lanes, depth = self.shape, self.lanes, self.terms.depth
        element, per_word = ("int8", 4) if shape.int8 else ("int16", 2)
        width = math.gcd(shape.cache_words, lanes)
        self.ahead.step()
        with loop(LANES // lanes) as turn, loop(shape.cache_words // width) as part:
            position = first + turn * lanes
            slots = (self._slot(position + i) for i in range(lanes))
            keys = [let(load(self.cache, [self.heads[0], at, part * width], width)) for at in slots]
            for j, words in enumerate(v.transposed(keys)):
                elements = v.fenced(v.as_parts(element, per_word, words))
                for start in range(0, per_word, depth):
                    own = (i * per_word + start + t for i in range(lanes) for t in range(depth))
                    step = (part * width + j) * (per_word // depth) + start // depth
                    at, picked = step * SPAN + position, v.pick([elements], own)
                    if shape.int8:
                        store(self._keys, [at], self.terms.words(picked))
                    else:
                        pairs = tirx.reinterpret(f"int32x{lanes_of(picked) // 2}", picked)
                        store(self._keys, [at // 2], pairs)

    def _read_values(self, first: Expr) -> None:
        depth, dim = self.terms.depth, self.shape.cache_dim
        width = math.gcd(dim, self.lanes * depth)
        self.ahead.step()
        with loop(LANES // depth) as turn, loop(dim // width) as part:
            step = first // depth + turn
            slots = (self._slot(step * depth + t) for t in range(depth))
            read = (
                load(self.cache, [self.heads[1], at, part * (width // 4)], width // 4)
                for at in slots
            )
            codes = [v.fenced(v.as_parts("int8", 4, words)) for words in read]
            by_channel = v.pick(codes, (t * width + d for d in range(width) for t in range(depth)))
            store(self._values, [step * dim + part * width], self.terms.words(by_channel))

    def _read_scales(self, first: Expr) -> None:
        sides = [*zip(self.heads, (self.key_scales, self._value_scales), strict=True)]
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
