"""The GEMM main loop: how a block goes through its share of a product.

With few rows, reading the weights is all the work: each range of the inputs gets a warp tile of its
own, which reads straight from memory. With many, a block copies each step into shared memory once,
for warp tiles that take different outputs and rows, and each goes through every range.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tvm import tirx

from mlcspec.artifact.layout import TILE
from mlcspec.compiler.gpu import simt
from mlcspec.compiler.gpu.activations import ACT_ROWS, ACT_WORDS, SQUARES, Quantizer
from mlcspec.compiler.gpu.product import Product
from mlcspec.compiler.gpu.simt import QUAD, Array, Block, divide, unrolled
from mlcspec.compiler.gpu.tiling import Tiling
from mlcspec.compiler.gpu.warp_tiles import FloatTensorCore, Inputs, Weights
from mlcspec.compiler.tir import Expr, bits_as, let, when

PREFETCHED_STEPS = 8
HELD_WORDS = 34  # registers for the loads that a thread has under way together


class MainLoop(ABC):
    """Leaves each thread its `sums` and, if there is a norm, its share of the rows' `squares`."""

    def __init__(self, product: Product, tiling: Tiling, block: Block, x: Array, end: Expr) -> None:
        self.product, self.tiling, self.block, self.x = product, tiling, block, x
        self.first_row = let(block.index * tiling.rows)
        self.rows = let(tirx.min(end - self.first_row, tiling.rows))
        index, lane = divide(block.thread, tiling.warp_tile.threads)
        rest, self.side = divide(index, tiling.across)
        self.split, down = divide(rest, tiling.down)
        self.tile_row = let(down * tiling.height)
        rows = let(self.rows - self.tile_row)
        self.warp_tile = tiling.warp_tile(product, tiling.height, rows, lane)
        self.sums, self.squares = self._new_sums()

    @abstractmethod
    def run(self, tiles: Array, out_tile: Expr, wanted: Expr, spare_words: int) -> Array:
        """Multiply the output tiles from `out_tile` on. Returns shared memory that is now free."""

    def _new_sums(self) -> tuple[Array, Array]:
        tile = self.warp_tile
        return tile.new_sums(), simt.zeros(-(-tile.height // tile.threads))

    def _inputs(self, step: Expr) -> Inputs:
        first = self.first_row + self.tile_row
        if self.product.inputs.quantized:
            return lambda i, at, n: self.x.run((first >> 3) + i, step, at, words=n)
        last, width = self.first_row + self.rows - 1, self.product.in_tiles * TILE
        start = step * (width // self.product.steps)
        return lambda r, at, n: self.x.run(tirx.min(first + r, last), start + at, words=n)

    def _load(self, weights: Weights, inputs: Inputs) -> Callable[[Array, Array], None]:
        warp_tile, held = self.warp_tile, []
        add_products = warp_tile.load(weights, inputs)
        for first in range(0, warp_tile.height if self.product.norm else 0, warp_tile.threads):
            act_tile, r = divide((first + warp_tile.lane) & (warp_tile.height - 1), ACT_ROWS)
            held += inputs(act_tile, SQUARES + r, 1)

        def add(sums: Array, squares: Array) -> None:
            add_products(sums)
            for i, word in enumerate(held):
                squares[i] = squares[i] + bits_as(word, "float32")

        return add


class Narrow(MainLoop):
    def run(self, tiles: Array, out_tile: Expr, wanted: Expr, spare_words: int) -> Array:
        product, out_tile = self.product, let(out_tile + self.side)
        first = let(self.split * product.depth)
        count = let(tirx.Select(wanted, tirx.min(product.steps - first, product.depth), 0))

        def prefetch(start: Expr, most: int) -> None:
            with when(tirx.all(self.warp_tile.lane < 1, start < count)):
                words = tirx.min(count - start, most) * product.stored_step_words
                place = product.place(first + start, 0)
                product.dialect.prefetch(tiles, out_tile, *place, words=words)

        def load(step: Expr) -> Callable[[Array, Array], None]:
            def weights(at: Expr, words: int) -> list[Expr]:
                return tiles.run(out_tile, *product.place(step, at), words=words)

            return self._load(weights, self._inputs(step))

        batch = product.batch(HELD_WORDS // self.warp_tile.held_words)
        prefetch(0, PREFETCHED_STEPS)
        product.dialect.await_earlier_kernels()
        with simt.loop(tirx.truncdiv(count, batch)) as turn:
            if product.depth > PREFETCHED_STEPS:
                prefetch(turn * batch + PREFETCHED_STEPS, batch)
            adds = [load(let(first + turn * batch + i)) for i in range(batch)]
            self.warp_tile.finish_loads()
            for add in adds:
                add(self.sums, self.squares)
        return simt.shared(spare_words, dtype="int32")


class Wide(MainLoop):
    """A stage in shared memory is [output tile, step, word], then [activation tile, step, word].

    Floats are staged only for tensor cores, as [row, step, word], with a step of padding.
    """

    def run(self, tiles: Array, out_tile: Expr, wanted: Expr, spare_words: int) -> Array:
        product, tiling, dialect = self.product, self.tiling, self.product.dialect
        if product.inputs.quantized:
            self.run_rows, self.input_words, padding = ACT_ROWS, ACT_WORDS, 0
        else:
            self.run_rows, padding = 1, 8 * (tiling.warp_tile is FloatTensorCore)
            self.input_words = padding
        runs, stages = tiling.rows // self.run_rows, dialect.stages
        step_words = tiling.across * product.step_words + runs * self.input_words
        room = dialect.max_shared_bytes // 4 - Quantizer.SHARED_WORDS * tiling.threads
        self.batch = batch = product.batch((room // stages - runs * padding) // step_words)
        self.weight_words = tiling.across * batch * product.step_words
        self.pitch = batch * self.input_words + padding
        stage_words = self.weight_words + runs * self.pitch
        self.memory = simt.shared(max(stages * stage_words, spare_words), dtype="int32")

        def stage(turn: Expr) -> Expr:
            return let(divide(turn, stages)[1] * stage_words)

        def fetch(turn: Expr) -> None:
            with when(turn * batch < product.steps):
                self._copy(tiles, out_tile, let(turn * batch), stage(turn))

        dialect.await_earlier_kernels()
        if stages > 1:
            fetch(simt.integer(0))
        with simt.loop(product.splits) as split:
            sums, squares = self._new_sums()
            count = tirx.min(product.steps - split * product.depth, product.depth)
            with simt.loop(tirx.truncdiv(count, batch)) as within:
                turn = let(split * (product.depth // batch) + within)
                dialect.await_copies()
                simt.barrier()  # all have finished with the stage that is filled next
                fetch(turn + (stages - 1))
                if stages == 1:
                    simt.barrier()
                with unrolled(batch) as i:
                    self._load_staged(stage(turn), turn * batch, i)(sums, squares)
            for totals, terms in ((self.sums, sums), (self.squares, squares)):
                with unrolled(math.prod(terms.shape)) as i:
                    totals.flat[i] = totals.flat[i] + terms.flat[i]
        simt.barrier()
        return self.memory

    def _copy(self, tiles: Array, out_tile: Expr, step: Expr, stage: Expr) -> None:
        copy, step_words = self.product.dialect.copy, self.product.step_words
        with self._each_quad(self.tiling.across, self.batch * step_words) as (side, word):
            i, within = divide(word, step_words)
            at = stage + (side * self.batch + i) * step_words + self._scattered(within)
            source = tirx.min(out_tile + side, tiles.shape[0] - 1)
            copy(self.memory, at, tiles, source, *self.product.place(step + i, within))
        if self.input_words:
            runs, words = self.tiling.rows // self.run_rows, self.batch * self.input_words
            with self._each_quad(runs, words) as (run, word):
                row = self.first_row + tirx.min(run * self.run_rows, self.rows - 1)
                source = divide(row, self.run_rows)[0] * math.prod(self.x.shape[1:])
                at = stage + self.weight_words + run * self.pitch + word
                copy(self.memory, at, self.x.flat, source + step * self.input_words + word)

    @contextmanager
    def _each_quad(self, runs: int, words: int) -> Iterator[tuple[Expr, Expr]]:
        """(run, first word). A thread keeps to one run, so its addresses differ by constants."""
        sharing = self.block.threads // runs
        run, member = divide(self.block.thread, sharing)
        with Block(self.block.index, member, sharing).spread(words // QUAD) as quad:
            yield run, let(quad * QUAD)

    def _scattered(self, word: Expr) -> Expr:
        """A warp reads the same quad of four lines at once, so they go to different banks."""
        weights = self.product.weights
        moved = word ^ ((word >> (3 if weights.bits == 8 else 2)) & 24)
        is_low = simt.integer(word) < 4 * TILE
        return tirx.Select(is_low, moved, word) if weights.high_bits else moved

    def _load_staged(self, stage: Expr, step: Expr, i: Expr) -> Callable[[Array, Array], None]:
        out_tile = let(stage + (self.side * self.batch + i) * self.product.step_words)
        first = let(stage + self.weight_words + i * self.input_words)

        def weights(at: Expr, words: int) -> list[Expr]:
            return self.memory.run(out_tile + self._scattered(at), words=words)

        def inputs(run: Expr, at: Expr, words: int) -> list[Expr]:
            start = (divide(self.tile_row, self.run_rows)[0] + run) * self.pitch
            return self.memory.run(first + start + at, words=words)

        return self._load(weights, inputs if self.input_words else self._inputs(step + i))
