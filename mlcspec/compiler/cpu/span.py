"""One KV head's keys and values at 64 positions, and their products with blocks of queries."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from mlcspec.compiler.cpu import vector as v
from mlcspec.compiler.cpu.kv_cache import AttentionPlan
from mlcspec.compiler.cpu.vector import load, rolled_loop, splat, store
from mlcspec.compiler.formulas import LOG2_E, SoftCap
from mlcspec.compiler.tir import Buffer, Expr, i64, let

SPAN = 64
LINE_BYTES = 64
HELD_QUERIES = 4  # whose sums fit in registers together
_LONE_SUMS = 8  # vectors that one query works on. With fewer, each step waits for the last

Words = Callable[[Expr, Expr, int], Expr]  # (query, first word, count) -> those words of its side
Result = Callable[[Expr, Expr, Expr], None]  # takes (query, first column, a vector of sums)


@dataclass(frozen=True)
class Block:
    """Queries that are multiplied together. They are numbered from 0."""

    size: int
    words: Words
    result: Result


def in_blocks(count: Expr, words: Words, result: Result, run: Callable[[Block], None]) -> None:
    """Runs `count` queries, as whole blocks and then one at a time."""

    def block(first: Expr, size: int) -> Block:
        return Block(
            size,
            lambda query, at, lanes: words(first + query, at, lanes),
            lambda query, at, sums: result(first + query, at, sums),
        )

    whole = let(count // HELD_QUERIES)
    with rolled_loop(whole) as each:
        run(block(each * HELD_QUERIES, HELD_QUERIES))
    with rolled_loop(count - whole * HELD_QUERIES) as each:
        run(block(whole * HELD_QUERIES + each, 1))


def multiply(
    plan: AttentionPlan,
    block: Block,
    steps: Expr,
    columns: int,
    vectors: Callable[[Expr, list[Expr]], list[Expr]],
    starts: Buffer | None = None,
) -> None:
    """A block times a matrix, with a column in each lane so that no sum crosses lanes.

    vectors(step, first columns) reads the matrix. Each column's sum begins at `starts`, or at zero.
    """
    lanes, dtype = plan.isa.lanes, plan.terms.sum_type
    width = math.gcd(columns, lanes * (2 * plan.isa.held if block.size > 1 else _LONE_SUMS))
    with rolled_loop(columns // width) as turn:
        firsts = [turn * width + at for at in range(0, width, lanes)]
        sums = [[v.scratch(lanes, dtype) for _ in firsts] for _ in range(block.size)]
        zero = splat(tirx.const(0, dtype), lanes)
        for own in sums:
            for total, at in zip(own, firsts, strict=True):
                store(total, [0], zero if starts is None else load(starts, [at], lanes))
        with rolled_loop(steps) as step:
            held = [*map(let, vectors(step, firsts))]
            for query, own in enumerate(sums):
                each = let(splat(block.words(query, step, 1), lanes))
                for total, cached in zip(own, held, strict=True):
                    store(total, [0], plan.terms.step(load(total, [0], lanes), cached, each))
        for query, own in enumerate(sums):
            for total, at in zip(own, firsts, strict=True):
                block.result(query, at, load(total, [0], lanes))


class Span(ABC):
    """While it is multiplied, it prefetches the slots in `following`."""

    def __init__(self, plan: AttentionPlan, cache: Buffer, head: Expr) -> None:
        self.plan, self.cache, self.heads = plan, cache, (head, head + plan.shape.kv_heads)
        self.slots, self.following = v.scratch(SPAN, "int32"), v.scratch(SPAN, "int32")

    @abstractmethod
    def start_prefetching(self) -> None:
        """Call when `following` is listed."""

    @abstractmethod
    def read(self, slots: Buffer, seen: Expr) -> None:
        """Becomes these slots. No query sees more than the first `seen`."""

    @abstractmethod
    def multiply_keys(self, block: Block) -> None:
        """By its queries. The results are scores, and their columns are positions."""

    @abstractmethod
    def weigh(self, position: int, below: Expr, total: Expr) -> tuple[Expr, Expr]:
        """Of scores less the span's greatest. Returns their weights as words, and the total."""

    @abstractmethod
    def multiply_values(self, block: Block) -> None:
        """By its weights. The columns are channels."""

    def _capped(self, scores: Expr) -> Expr:
        cap = self.plan.shape.cap
        return SoftCap(cap * LOG2_E)(v.exp, scores) if cap else scores

    def _slot(self, position: Expr) -> Expr:
        return let(i64(load(self.slots, [position])))
