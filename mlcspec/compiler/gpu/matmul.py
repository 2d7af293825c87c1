"""Matrix products, straight from the stored tiles, and what is done with their outputs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from mlcspec.artifact.layout import QUADS, TILE
from mlcspec.compiler.formulas import Gated
from mlcspec.compiler.gpu import simt
from mlcspec.compiler.gpu.activations import ActivationFormat, Destination, Quantizer
from mlcspec.compiler.gpu.dialect import exp, inverse_root_mean
from mlcspec.compiler.gpu.experts import EXPERT, PLACES, groups_argument
from mlcspec.compiler.gpu.main_loop import MainLoop, Narrow, Wide
from mlcspec.compiler.gpu.product import Product
from mlcspec.compiler.gpu.simt import QUAD, Array, Block, divide, extent, scalar, tensor, unrolled
from mlcspec.compiler.gpu.tiling import Tiling, tilings
from mlcspec.compiler.tir import Expr, bits_as, let, when


@dataclass(frozen=True)
class Epilogue:
    """A thread's quad of one row. Eight neighbours have the same row and output tile."""

    exists: Expr
    row: Expr
    side: Expr  # its output tile, among the block's
    column: Expr  # in the output tile
    total: Callable[[Expr], list[Expr]]  # of the quad in the block's output tile of that number


@contextmanager
def _outputs(gemm: MainLoop, tiles: Array, out_tile: Expr, wanted: Expr) -> Iterator[Epilogue]:
    """Multiply, then deal out the results. Warp tiles meet in shared memory, by slices."""
    product, tiling, block, warp_tile = gemm.product, gemm.tiling, gemm.block, gemm.warp_tile
    slice_rows, per_split = warp_tile.slice_rows(), tiling.down * tiling.across
    first_square, held_squares = 2 * QUAD * block.threads, gemm.squares.shape[0]
    memory = gemm.run(tiles, out_tile, wanted, first_square + held_squares * block.threads)
    met = Array(memory.buffer, (tiling.splits * per_split, slice_rows, TILE))
    own, _ = divide(block.thread, warp_tile.threads)

    def square(of_tile: Expr, row: Expr) -> Expr:
        return first_square + of_tile * (held_squares * warp_tile.threads) + row

    for i in range(held_squares if product.norm else 0):
        row = i * warp_tile.threads + warp_tile.lane
        memory[square(own, row)] = bits_as(gemm.squares[i], "int32")

    def total(down: Expr, turn: Expr, r: Expr, quad: Expr, side: Expr) -> list[Expr]:
        sums, first = simt.zeros(QUAD + 1), let(down * tiling.across + side)
        with unrolled(tiling.splits) as split:
            words = met.run(split * per_split + first, r, quad * QUAD)
            if product.norm:
                words.append(memory[square(split * per_split + first, turn * slice_rows + r)])
            for i, word in enumerate(words):
                sums[i] = sums[i] + bits_as(word, "float32")
        if not product.norm:
            return [let(sums[i]) for i in range(QUAD)]
        scale = inverse_root_mean(sums[QUAD], *product.norm)
        return [let(sums[i] * scale) for i in range(QUAD)]

    own_quad, pair = warp_tile.place()
    items = per_split // product.pairing * slice_rows * QUADS
    with simt.loop(simt.pieces(tirx.min(gemm.rows, tiling.height), slice_rows)) as turn:
        with unrolled(gemm.sums.shape[0]) as held, when(tirx.EQ(held >> 1, turn)):
            words = [bits_as(gemm.sums[held, i], "int32") for i in range(QUAD)]
            met.store_run(own, 2 * pair + (held & 1), own_quad * QUAD, values=words)
        simt.barrier()
        with simt.loop(-(-items // block.threads)) as share:
            item = let(share * block.threads + block.thread)
            rest, quad = divide(item, QUADS)
            rest, unit = divide(rest, tiling.across // product.pairing)
            down, r = divide(rest, slice_rows)
            row, side = let(down * tiling.height + turn * slice_rows + r), unit * product.pairing
            inside = tirx.all(item < items, row < gemm.rows, out_tile + side < tiles.shape[0])
            exists = let(tirx.all(wanted, inside))
            totals = partial(total, down, turn, r, quad)
            yield Epilogue(exists, let(gemm.first_row + row), let(side), quad * QUAD, totals)
            simt.barrier()


def _prefetch(gemm: MainLoop, vectors: Sequence[Array | None], tile: Expr, count: int) -> None:
    """The epilogue's own weights, for which a short kernel would otherwise wait at its end."""
    for vector in filter(None, vectors if not gemm.tiling.is_wide else ()):
        with when(gemm.block.thread < 1):
            gemm.product.dialect.prefetch(vector, tile * TILE, words=count * TILE)


Work = Callable[[MainLoop, Expr, Expr, Expr], None]


def _for_each_block(
    product: Product, x: Array, part: tuple[Array, Expr], out_tiles: Array | None, work: Work
) -> None:
    """Takes the last arguments, ([groups], rows, fast), and launches the tiling that suits them.

    work(main loop, first output tile in the part, its place in y, whether the part has it).
    Blocks that read one output tile are neighbours.
    """
    (tiles, first_out_tile), dialect = part, product.dialect
    groups = groups_argument() if product.expert_out_tiles else None
    rows, fast = scalar("rows"), scalar("fast")

    def start(tiling: Tiling, block: Block, index: Expr) -> None:
        end, out_tile, place, here = rows, index, index + first_out_tile, True
        if groups or out_tiles:
            dialect.await_earlier_kernels()
            if groups:
                end = let(block.index * tiling.rows + groups[block.index, PLACES])
                out_tile = groups[block.index, EXPERT] * product.expert_out_tiles + index
            out_tile = let((out_tiles[index] if out_tiles else out_tile) - first_out_tile)
            # Other launches have the rest.
            place, inside = index, tirx.all(out_tile >= 0, out_tile < tiles.shape[0])
            here = let(tirx.all(inside, groups[block.index, PLACES] > 0) if groups else inside)
        gemm = (Wide if tiling.is_wide else Narrow)(product, tiling, block, x, end)
        work(gemm, out_tile, place, here)

    uses: dict[Tiling, list[Expr]] = {}
    for is_fast, chosen in ((False, fast < 1), (True, fast > 0)):
        by_rows = tilings(product, is_fast, bool(out_tiles))
        for (fewest, tiling), stop in zip(by_rows.items(), [*by_rows, 1 << 30][1:], strict=True):
            uses.setdefault(tiling, []).append(tirx.all(chosen, rows >= fewest, rows < stop))
    for tiling, cases in uses.items():
        with when(tirx.any(*cases)):
            width = product.expert_out_tiles or (out_tiles or tiles).shape[0]
            lines, blocks = simt.pieces(width, tiling.across), simt.pieces(rows, tiling.rows)
            with simt.grid_line(lines) as line, simt.launch(blocks, tiling.threads) as block:
                dialect.limit_registers(tiling.threads, tiling.registers(product))
                start(tiling, block, let(line * tiling.across))


def matmul(
    product: Product, biased: bool, with_residual: bool, listed: bool, form: ActivationFormat | None
) -> None:
    """(x, tiles, first output tile, [bias], [residual], [output tiles], y, [destination], ...)"""
    shape = (extent("count"), extent("columns"))
    x = product.inputs.argument("x")
    tiles, first_out_tile = product.tiles_argument()
    bias = tensor("bias", shape[1:]) if biased else None
    residual = tensor("residual", shape) if with_residual else None
    out_tiles = tensor("out_tiles", (extent("listed"),), "int32") if listed else None
    y = tensor("y", shape)
    to = Destination.arguments(form, normed=True) if form else None

    def work(gemm: MainLoop, out_tile: Expr, place: Expr, here: Expr) -> None:
        quantizer = Quantizer(to, gemm.block) if to else None
        _prefetch(gemm, [bias, *(to.factors if to else ())], place, gemm.tiling.across)
        with _outputs(gemm, tiles, out_tile, here) as output:
            at = (output.row, let((place + output.side) * TILE + output.column))
            values = simt.zeros(QUAD)
            if quantizer:
                quantizer.load(output.exists, at[1])
            with when(output.exists):
                terms = [bias.run(at[1])] if bias else []
                terms += [residual.run(*at)] if residual else []
                for i, value in enumerate(output.total(output.side)):
                    values[i] = sum((term[i] for term in terms), value)
                y.store_run(*at, values=[values[i] for i in range(QUAD)])
            if quantizer:
                quantizer.store(output.exists, *at, values)

    _for_each_block(product, x, (tiles, first_out_tile), out_tiles, work)


def gated_matmul(product: Product, activation: str, biased: bool, form: ActivationFormat) -> None:
    """(x, tiles, first output tile, [bias], *destination, ...). Two tiles make one input tile."""
    x = product.inputs.argument("x")
    tiles, first_out_tile = product.tiles_argument()
    bias = tensor("bias", (extent("columns"),)) if biased else None
    to = Destination.arguments(form)

    def work(gemm: MainLoop, out_tile: Expr, place: Expr, here: Expr) -> None:
        quantizer = Quantizer(to, gemm.block)
        _prefetch(gemm, to.factors, place >> 1, gemm.tiling.across // 2)
        with _outputs(gemm, tiles, out_tile, here) as output:
            column = let(((place + output.side) >> 1) * TILE + output.column)
            values = simt.zeros(QUAD)
            quantizer.load(output.exists, column)
            with when(output.exists):
                gates, ups = output.total(output.side), output.total(output.side + 1)
                if bias:
                    at = let((first_out_tile + out_tile + output.side) * TILE + output.column)
                    gates = [let(a + b) for a, b in zip(gates, bias.run(at), strict=True)]
                    ups = [let(a + b) for a, b in zip(ups, bias.run(at + TILE), strict=True)]
                for i in range(QUAD):
                    values[i] = Gated(activation)(exp, gates[i], ups[i])
            quantizer.store(output.exists, output.row, column, values)

    _for_each_block(product, x, (tiles, first_out_tile), None, work)
