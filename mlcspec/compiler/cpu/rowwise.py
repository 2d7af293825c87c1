"""Light kernels that treat each row on its own."""

import math
from collections.abc import Callable

from tvm import tirx
from tvm.tirx.script import builder as T

from mlcspec.artifact.layout import TILE, padded
from mlcspec.artifact.library import ROW_FIELDS, SLOT
from mlcspec.compiler.cpu import vector as v
from mlcspec.compiler.cpu.vector import load, loop, splat, store
from mlcspec.compiler.formulas import scaled
from mlcspec.compiler.ops import ConvolutionShape
from mlcspec.compiler.tir import Buffer, Expr, argument, bits_as, i64, let, like, size, when

_COPIED_ROWS = 16  # in a task


def inverse_root_mean(squares: Expr, count: int, eps: float) -> Expr:
    total = v.lane_sum(squares)
    return let(like(total, 1) / tirx.sqrt(v.fma(total, like(total, 1 / count), like(total, eps))))


def inverse_rms(x: Buffer, row: Expr, tiles: int, count: int, eps: float) -> Expr:
    squares = v.scratch(TILE)
    store(squares, [0], splat(0.0, TILE))
    with loop(tiles) as tile:
        values = let(load(x, [row, tile * TILE], TILE))
        store(squares, [0], v.fma(values, values, load(squares, [0], TILE)))
    return inverse_root_mean(load(squares, [0], TILE), count, eps)


def norm(width: int, count: int, eps: float) -> None:
    rows = size("rows")
    x, weight = argument("x", (rows, width)), argument("weight", (width,))
    y = argument("y", (rows, width))
    with v.each_row(rows) as row:
        scale = splat(inverse_rms(x, row, width // TILE, count, eps), TILE)
        with loop(width // TILE) as tile:
            at = [row, tile * TILE]
            store(y, at, load(x, at, TILE) * scale * load(weight, at[1:], TILE))


def layer_norm(width: int, count: int, eps: float) -> None:
    rows = size("rows")
    x, weight = argument("x", (rows, width)), argument("weight", (width,))
    bias, y = argument("bias", (width,)), argument("y", (rows, width))
    with v.each_row(rows) as row:
        sums = v.scratch(TILE)
        store(sums, [0], splat(0.0, TILE))
        with loop(width // TILE) as tile:
            store(sums, [0], load(sums, [0], TILE) + load(x, [row, tile * TILE], TILE))
        mean = splat(let(scaled(v.lane_sum(load(sums, [0], TILE)), 1 / count)), TILE)
        with loop(width // TILE) as tile:
            at = [row, tile * TILE]
            store(y, at, load(x, at, TILE) - mean)
        if count < width:
            store(y, [row, count], splat(0.0, width - count))
        scale = splat(inverse_rms(y, row, width // TILE, count, eps), TILE)
        with loop(width // TILE) as tile:
            at = [row, tile * TILE]
            gain, shift = (load(vector, at[1:], TILE) for vector in (weight, bias))
            store(y, at, v.fma(load(y, at, TILE) * scale, gain, shift))


def _copy(source: Buffer, row: Expr, to: Buffer, at: list[Expr], scale: float = 1.0) -> None:
    with loop(int(source.shape[1]) // TILE) as tile:
        values = load(source, [row, tile * TILE], TILE)
        store(to, [at[0], at[1] + tile * TILE], scaled(values, scale))


def take(width: int) -> None:
    rows = size("rows")
    source = argument("source", (size("sources"), width))
    picks, y = argument("picks", (rows,), "int32"), argument("y", (rows, width))
    with v.each_row(rows, _COPIED_ROWS) as row:
        _copy(source, load(picks, [row]), y, [row, 0])


def join(width: int, count: int) -> None:
    rows = size("rows")
    parts = [argument(f"x{index}", (rows, width)) for index in range(count)]
    y = argument("y", (rows, count * width))
    with v.each_row(rows, _COPIED_ROWS) as row:
        for index, part in enumerate(parts):
            _copy(part, row, y, [row, index * width])


def columns(whole: int, width: int) -> None:
    rows = size("rows")
    x, y = argument("x", (rows, whole)), argument("y", (rows, width))
    first = T.arg("first", size("first"))
    with v.each_row(rows, _COPIED_ROWS) as row, loop(width // TILE) as tile:
        store(y, [row, tile * TILE], load(x, [row, first + tile * TILE], TILE))


def permute(width: int) -> None:
    rows = size("rows")
    x, order = argument("x", (rows, width)), argument("order", (width,), "int32")
    y = argument("y", (rows, width))
    with v.each_row(rows) as row, loop(width) as column:
        store(y, [row, column], load(x, [row, load(order, [column])]))


def tap(width: int, scale: float) -> None:
    count, tap_count = size("rows"), size("taps")
    x, rows = argument("x", (count, width)), argument("rows", (count, ROW_FIELDS), "int32")
    taps = argument("taps", (tap_count,), "int32")
    features = argument("features", (size("slots"), size("feature_width")))
    layer = T.arg("layer", size("layer"))
    with (
        loop(tap_count) as block,
        when(i64(load(taps, [block])) == layer),
        v.each_row(count, _COPIED_ROWS) as row,
    ):
        _copy(x, row, features, [load(rows, [row, SLOT]), block * width], scale)


def convolve(shape: ConvolutionShape, is_second: bool) -> None:
    rows, width, lanes = size("rows"), padded(shape.hidden), math.gcd(shape.group, TILE)
    x, terms = argument("x", (rows, width)), argument("terms", (rows, shape.terms_width))
    base, places = argument("base", (2 * shape.taps * width,)), argument("places", (rows,), "int32")
    residual = argument("residual", (rows, width)) if is_second else None
    y = argument("y", (rows, width))
    with v.each_row(rows) as row, loop(width // lanes) as run:
        at, total = [row, run * lanes], v.scratch(lanes)
        group = let(tirx.min(at[1] // shape.group, shape.groups - 1))  # the padding is zeros
        store(total, [0], load(residual, at, lanes) if is_second else splat(0.0, lanes))
        with loop(tirx.min(i64(load(places, [row])) + 1, shape.taps)) as back:
            tap = let(back + is_second * shape.taps)
            term = splat(load(terms, [row, tap * shape.groups + group]), lanes)
            weight = load(base, [tap * width + at[1]], lanes) + term
            earlier = load(x, [row - back, at[1]], lanes)
            store(total, [0], v.fma(weight, earlier, load(total, [0], lanes)))
        store(y, at, load(total, [0], lanes))


def keep_best() -> None:
    rows, width = size("rows"), size("columns")
    logits, drawn = argument("logits", (rows, width)), argument("drawn", (size("words"),), "int32")
    places, y = argument("places", (rows,), "int32"), argument("y", (rows, width))
    with v.parallel(rows) as row:
        least = splat(let(bits_as(load(drawn, [load(places, [row])]), "float32")), TILE)
        with loop(width // TILE) as tile:
            at = [row, tile * TILE]
            scores = let(load(logits, at, TILE))
            store(y, at, tirx.Select(scores >= least, scores, splat(v.LOWEST, TILE)))


def pointwise(formula: Callable[..., Expr], axes: tuple[int, ...]) -> None:
    rows, width = size("rows"), size("width")
    inputs = [argument(f"x{i}", (rows, width)[-count:]) for i, count in enumerate(axes)]
    y = argument("y", (rows, width))
    with v.each_row(rows) as row, loop(width // TILE) as tile:
        at = [row, tile * TILE]
        elements = (let(load(x, at[-len(x.shape) :], TILE)) for x in inputs)
        store(y, at, formula(v.exp, *elements))
