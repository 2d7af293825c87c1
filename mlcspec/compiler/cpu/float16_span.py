"""A span of a float16 cache, which is multiplied where it lies.

Transposing its keys would cost one query more than its products do. So a score is summed in parts,
one in each lane of a vector, and those are then added as a fixed tree. Halves are widened only as
they are multiplied, since floats would overfill L1.
"""

from collections.abc import Sequence

from tvm import tirx

from mlcspec.compiler.cpu import vector as v
from mlcspec.compiler.cpu.kv_cache import AttentionPlan
from mlcspec.compiler.cpu.span import LINE_BYTES, SPAN, Block, Span, multiply
from mlcspec.compiler.cpu.vector import load, loop, rolled_loop, splat, store
from mlcspec.compiler.tir import Buffer, Expr, bits_as, let, when

_LINE_HALVES = LINE_BYTES // 2


class Float16Span(Span):
    def __init__(self, plan: AttentionPlan, cache: Buffer, head: Expr) -> None:
        super().__init__(plan, cache, head)
        self.lanes, self.dim = plan.isa.lanes, plan.shape.cache_dim
        self._seen, self._is_prefetching = v.Variable(0), v.Variable(0)

    def start_prefetching(self) -> None:
        self._is_prefetching.set(1)

    def read(self, slots: Buffer, seen: Expr) -> None:
        store(self.slots, [0], load(slots, [0], SPAN))
        self._seen.set(seen)

    def multiply_keys(self, block: Block) -> None:
        lanes, at_once = self.lanes, 2 * self.plan.isa.held if block.size > 1 else 1
        parts = v.scratch(block.size * lanes * lanes)  # a vector for each query and key
        with rolled_loop(tirx.ceildiv(self._seen.get(), lanes)) as turn:
            with rolled_loop(lanes // at_once) as step:
                keys = [step * at_once + i for i in range(at_once)]
                sums = self._score_parts(block, [turn * lanes + key for key in keys])
                for query, own in enumerate(sums):
                    for key, total in zip(keys, own, strict=True):
                        store(parts, [(query * lanes + key) * lanes], total)
            with rolled_loop(block.size) as query:
                own = [load(parts, [(query * lanes + key) * lanes], lanes) for key in range(lanes)]
                block.result(query, turn * lanes, self._capped(v.lane_sums(own)))

    def weigh(self, position: int, below: Expr, total: Expr) -> tuple[Expr, Expr]:
        weights = v.exp2(below)
        return self.plan.terms.words(weights), v.opaque(total + weights)

    def multiply_values(self, block: Block) -> None:
        def vectors(position: Expr, channels: list[Expr]) -> list[Expr]:
            self._prefetch([SPAN + position], channels[:: _LINE_HALVES // self.lanes])
            slot = self._slot(position)
            return [self.plan.terms.words(self._floats(self.heads[1], slot, at)) for at in channels]

        multiply(self.plan, block, self._seen.get(), self.dim, vectors)
        self._is_prefetching.set(0)

    def _score_parts(self, block: Block, positions: list[Expr]) -> list[list[Expr]]:
        """By query and key. Lane i sums the channels i, i + lanes, and so on, in that order."""
        lanes, slots = self.lanes, [*map(self._slot, positions)]
        self._prefetch(positions, range(0, self.dim, _LINE_HALVES))
        sums = [[v.scratch(lanes) for _ in slots] for _ in range(block.size)]
        for own in sums:
            for total in own:
                store(total, [0], splat(0.0, lanes))
        with (rolled_loop if block.size > 1 else loop)(self.dim // lanes) as step:
            held = [let(self._floats(self.heads[0], slot, step * lanes)) for slot in slots]
            for query, own in enumerate(sums):
                each = let(bits_as(block.words(query, step * lanes, lanes), "float32"))
                for total, key in zip(own, held, strict=True):
                    store(total, [0], v.fma(key, each, load(total, [0], lanes)))
        return [[load(total, [0], lanes) for total in own] for own in sums]

    def _floats(self, head: Expr, slot: Expr, channel: Expr) -> Expr:
        return v.load_halves(self.cache, [head, slot, channel // 2], self.lanes)

    def _prefetch(self, steps: list[Expr], channels: Sequence[Expr]) -> None:
        """The first block takes a step for each key that it reads, and then for each value.

        Much of a burst would be dropped. The steps fetch keys and values in turn, since memory
        serves two streams faster than one.
        """
        with when(self._is_prefetching.get() > 0):
            for step in steps:
                head = self.heads[0] + step % 2 * self.plan.shape.kv_heads
                slot = let(load(self.following, [step // 2]))
                for channel in channels:
                    v.prefetch(load(self.cache, [head, slot, channel // 2]))
