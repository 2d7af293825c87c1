"""Matrix products, of activations and stored tiles."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from tvm import tirx

from mlcspec.artifact.layout import TILE
from mlcspec.compiler.cpu import vector as v
from mlcspec.compiler.cpu.activations import rotate
from mlcspec.compiler.cpu.main_loop import ROW_CHUNK, MainLoop, Product, float_weights
from mlcspec.compiler.cpu.vector import load, loop, splat, store
from mlcspec.compiler.factors import group_factors, run_factors
from mlcspec.compiler.formulas import Gated
from mlcspec.compiler.tir import Expr, argument, cast, let, size


def matmul(product: Product, biased: bool, with_residual: bool, listed: bool) -> None:
    """(x, tiles, [bias], [residual], [output tiles], y)"""
    rows = size("rows")
    out_tiles = size("out_tiles") if listed else product.out_tiles
    width = (out_tiles if listed else product.all_out_tiles) * TILE
    x, tiles = product.arguments(rows)
    bias = argument("bias", (width,)) if biased else None
    residual = argument("residual", (rows, width)) if with_residual else None
    wanted = argument("wanted", (out_tiles,), "int32") if listed else None
    y = argument("y", (rows, size("columns") if listed else width))
    v.announce_weights(tiles)
    with loop(tirx.ceildiv(rows, ROW_CHUNK)) as chunk, v.parallel(out_tiles) as task:
        first = chunk * ROW_CHUNK
        count = tirx.min(rows - first, ROW_CHUNK)
        out_tile = let(load(wanted, [task])) if listed else task
        sums = MainLoop(product, x, tiles, lambda r: first + r, count, out_tile).sums
        column = let((product.first_out_tile + task) * TILE)
        with loop(count) as row:
            total = load(sums, [row * TILE], TILE)
            if biased:
                total = total + load(bias, [column], TILE)
            if with_residual:
                total = total + load(residual, [first + row, column], TILE)
            store(y, [first + row, column], total)


def gated_matmul(product: Product, activation: str) -> None:
    """(x, tiles, y)"""
    rows, pairs = size("rows"), product.out_tiles // 2
    x, tiles = product.arguments(rows)
    y = argument("y", (rows, product.all_out_tiles // 2 * TILE))
    v.announce_weights(tiles)
    with loop(tirx.ceildiv(rows, ROW_CHUNK)) as chunk, v.parallel(pairs) as pair:
        first = chunk * ROW_CHUNK
        count = tirx.min(rows - first, ROW_CHUNK)
        gemm = partial(MainLoop, product, x, tiles, lambda r: first + r, count)
        with gated_outputs(gemm, pair, count, activation) as (row, outputs):
            store(y, [first + row, (product.first_out_tile // 2 + pair) * TILE], outputs)


@contextmanager
def gated_outputs(
    gemm: Callable[[Expr], MainLoop], pair: Expr, count: Expr, activation: str
) -> Iterator[tuple[Expr, Expr]]:
    """Each of the rows, with what a gate tile and an up tile make of it."""
    both = v.scratch(2 * ROW_CHUNK * TILE)
    with loop(2) as side:
        sums = gemm(2 * pair + side).sums
        with loop(count) as row:
            store(both, [(2 * row + side) * TILE], load(sums, [row * TILE], TILE))
    with loop(count) as row:
        gate, up = (let(load(both, [(2 * row + i) * TILE], TILE)) for i in (0, 1))
        yield row, Gated(activation)(v.exp, gate, up)


def embed(product: Product) -> None:
    """(tokens, tiles, [input scales], y): a token's weights are one channel of an output tile."""
    rows, width, kind = size("rows"), product.in_tiles * TILE, product.weights
    tokens, tiles = argument("tokens", (rows,), "int32"), product.tiles_argument()
    input_scales = argument("input_scales", (width,)) if kind.rotated else None
    y, group_tiles = argument("y", (rows, width)), product.group_tiles
    with v.each_row(rows) as row, loop(product.in_tiles) as in_tile:
        token = let(load(tokens, [row]))
        out_tile, channel = let(token // TILE), let(token % TILE)
        across = v.scratch(TILE)
        if kind.float_type:
            with loop(TILE) as j:
                store(across, [0], float_weights(tiles, kind, (out_tile, in_tile, j, 0), TILE))
                store(y, [row, in_tile * TILE + j], load(across, [channel]))
            return
        at = [out_tile, let(in_tile // group_tiles)]
        start = let(in_tile % group_tiles * kind.tile_words)
        lines = [load(tiles, [*at, start + j * TILE + channel]) for j in range(kind.bits)]
        quads = [v.as_parts("uint8", 4, quad) for quad in product.isa.unpack(lines, kind)]
        codes = cast(v.pick(quads, range(TILE)), "int32") - splat(kind.code_origin, TILE)

        def half(word: Expr) -> Expr:
            store(across, [0], v.load_halves(tiles, [*at, word], TILE))
            return let(load(across, [channel]))

        def byte(word: Expr) -> Expr:
            store(across, [0], v.load_bytes(tiles, [*at, word], TILE))
            return let(load(across, [channel]))

        def by_input(factors: list[Expr]) -> Expr:
            return v.pick([splat(factor, TILE // kind.runs) for factor in factors], range(TILE))

        of_group = group_factors(kind, half, group_tiles * kind.tile_words)
        scales, offsets = run_factors(kind, of_group, lambda word: byte(start + word))
        values = cast(codes, "float32") * by_input(scales)
        if offsets:
            values = values + by_input(offsets)
        if kind.rotated:
            values = rotate(values) * load(input_scales, [in_tile * TILE], TILE)
        store(y, [row, in_tile * TILE], values)
