"""How attention of one shape is cut up, and what its kernels have in common."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx

from mlcspec.artifact.layout import TILE
from mlcspec.compiler.gpu import simt
from mlcspec.compiler.gpu.dialect import Dialect, exp2, fma
from mlcspec.compiler.gpu.simt import QUAD, Array, Block, divide, extent, integer, tensor
from mlcspec.compiler.ops import AttentionShape
from mlcspec.compiler.tir import Expr, let

TOTAL, PEAK = 0, 1  # in a partial result, these follow the weighted sum of values
MOST_SPLIT_ROWS = 128
MOST_PARTIAL_BYTES = 96 << 20
WARP_QUERIES = 16


@dataclass(frozen=True)
class QueryTiling:
    """One way to launch attention. Only `positions` and `tensor_cores` bear on the bits."""

    tensor_cores: bool
    split: bool  # whether each split has a thread block of its own
    positions: int  # in a block
    queries: int  # in a tile
    threads: int


@dataclass(frozen=True)
class SplitKv:
    dialect: Dialect
    shape: AttentionShape

    @property
    def tile_heads(self) -> int:
        """Of each row in a tile. They have one KV head."""
        return _largest_divisor(self.shape.heads // self.shape.kv_heads, WARP_QUERIES)

    @property
    def head_groups(self) -> int:
        return self.shape.heads // self.tile_heads

    @property
    def splits(self) -> int:
        """Enough for one row to fill a large GPU."""
        return 32 if self.head_groups <= 8 else 16

    @property
    def split_rows(self) -> int:
        """The most rows for which splits are spread over the device. More can fill it alone."""
        row_bytes = 4 * self.splits * math.prod(self.partials_shape(None)[1:])
        return min(MOST_SPLIT_ROWS, MOST_PARTIAL_BYTES // row_bytes)

    @property
    def value_dim(self) -> int:
        """The part of a value that one warp has the registers to sum."""
        return TILE * _largest_divisor(self.shape.cache_dim // TILE, 4)

    def tiling(self, tensor_cores: bool, split: bool) -> QueryTiling:
        dim = self.shape.cache_dim
        positions = 32 if dim <= 128 else 16 if dim <= 256 else 8
        if tensor_cores:
            warps = min(positions // 4, 4 if split else 8)  # within sm_86's shared memory
            return QueryTiling(True, split, 2 * positions, warps * WARP_QUERIES, 32 * warps)
        per_thread = max(1, min(4, 32 * positions // dim))
        return QueryTiling(False, split, positions, per_thread * 256 // positions, 256)

    def chosen(self, rows: Expr, fast: Expr, field: Callable[[QueryTiling], int]) -> Expr:
        """Of the tiling that a launch takes."""

        def of(tensor_cores: bool) -> Expr:
            few, many = (field(self.tiling(tensor_cores, split)) for split in (True, False))
            return tirx.Select(rows <= self.split_rows, integer(few), integer(many))

        return let(tirx.Select(fast > 0, of(self.dialect.has_tensor_cores), of(False)))

    def results(self, rows: Expr) -> Expr:
        """At least as many as a launch has work items, or partial results for each head."""
        return tirx.max(rows, tirx.min(rows, self.split_rows) * self.splits)

    def partials_shape(self, results: Expr) -> tuple[Expr, ...]:
        """Indexed by row and split, or by row alone if the splits are already folded."""
        return results, self.shape.heads, self.shape.cache_dim + QUAD

    def cache_arguments(self) -> tuple[Array, Array | None]:
        """(cache, [scales])"""
        shape = (2 * self.shape.kv_heads, extent("slots"))
        cache = tensor("cache", (*shape, self.shape.cache_words), "int32")
        return cache, tensor("scales", (*shape, 1), "int32") if self.shape.int8 else None

    def begin(self, end: Expr) -> Expr:
        """The first position that a row sees, given where its window ends."""
        return let(tirx.max(end - self.shape.window, 0) if self.shape.window else integer(0))


def _largest_divisor(number: int, most: int) -> int:
    return max(n for n in range(1, most + 1) if number % n == 0)


@dataclass(frozen=True)
class KvBlocks:
    """A range of blocks, and the splits that have any of them."""

    splits: int
    first: Expr
    stop: Expr

    @staticmethod
    def between(plan: SplitKv, positions: Expr, begin: Expr, end: Expr) -> "KvBlocks":
        stop = let(tirx.truncdiv(end + positions - 1, positions))
        return KvBlocks(plan.splits, let(tirx.truncdiv(begin, positions)), stop)

    @property
    def count(self) -> Expr:
        """Of those splits."""
        return tirx.min(self.stop - self.first, self.splits)

    def first_of(self, turn: Expr) -> Expr:
        """The first block of the split that is folded in that turn."""
        offset = let(self.first & (self.splits - 1))
        wrapped = let(tirx.max(offset + self.count - self.splits, 0))  # so they have low numbers
        return let(self.first + turn + tirx.Select(turn < wrapped, self.splits - offset, -wrapped))

    def split_of(self, turn: Expr) -> Expr:
        return let(self.first_of(turn) & (self.splits - 1))


class Fold:
    """Adds a split's sums to those of the splits before it. An empty one changes no bit."""

    def __init__(self, earlier_peak: Expr, peak: Expr) -> None:
        self.peak = let(tirx.max(earlier_peak, peak))
        self._keep, self._share = exp2(earlier_peak - self.peak), exp2(peak - self.peak)

    def __call__(self, earlier: Expr, part: Expr) -> Expr:
        return fma(part, self._share, earlier * self._keep)


@dataclass(frozen=True)
class HeadQuad:
    """A thread's four values of a head. One that does not exist has another's place."""

    block: Block
    exists: Expr
    row: Expr
    head: Expr
    first: Expr  # of its values


@contextmanager
def each_head_quad(rows: Expr, heads: int, dim: int) -> Iterator[HeadQuad]:
    """A thread block takes whole heads."""
    together = max(1, 128 * QUAD // dim)
    with simt.launch(simt.pieces(rows * heads, together), together * dim // QUAD) as block:
        within, quad = divide(block.thread, dim // QUAD)
        index = let(block.index * together + within)
        row, head = divide(tirx.min(index, rows * heads - 1), heads)
        yield HeadQuad(block, let(index < rows * heads), row, head, let(quad * QUAD))
