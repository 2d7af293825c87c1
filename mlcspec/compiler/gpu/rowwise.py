"""Light kernels, in which a row needs nothing of the other rows."""

from collections.abc import Callable

from tvm import tirx

from mlcspec.artifact.layout import TILE, padded
from mlcspec.artifact.library import ROW_FIELDS, SLOT
from mlcspec.compiler.factors import fp4_codes, group_factors, run_factors
from mlcspec.compiler.formulas import scaled
from mlcspec.compiler.gpu import simt
from mlcspec.compiler.gpu.dialect import LOWEST, exp, fma, inverse_root_mean, real, signed_byte
from mlcspec.compiler.gpu.hadamard import hadamard_sign
from mlcspec.compiler.gpu.product import Product
from mlcspec.compiler.gpu.simt import QUAD, divide, each, extent, loop, scalar, tensor
from mlcspec.compiler.ops import ConvolutionShape
from mlcspec.compiler.tir import Expr, bits_as, cast, let, when


def embed(product: Product) -> None:
    """(tokens, tiles, first output tile, [input scales], y): a token's weights are one output."""
    rows, width, kind = extent("rows"), product.in_tiles * TILE, product.weights
    tokens = tensor("tokens", (rows,), "int32")
    tiles, first_out_tile = product.tiles_argument()
    input_scales = tensor("input_scales", (width,)) if kind.rotated else None
    y = tensor("y", (rows, width))

    def word(at: Expr) -> Expr:
        place = (in_tile, at) if kind.float_type else product.place(in_tile, at)
        return let(tiles[out_tile, *place])

    def half(start: Expr, dtype: str) -> Expr:
        low, high = product.dialect.widen(word(start + (output >> 1)), dtype)
        return tirx.Select((output & 1) > 0, high, low)

    def field(first_line: int, bits: int, j: Expr) -> Expr:
        line, at = divide((j >> 2) * bits, 8)
        return (word((first_line + line) * TILE + output) >> ((j & 3) * 8 + at)) & (2**bits - 1)

    def level(j: Expr) -> Expr:
        code = field(0, kind.bits - kind.high_bits, j)
        code = code | (field(4, kind.high_bits, j) << 4) if kind.high_bits else code
        code = fp4_codes(code)[0] & 0xFF if kind.fp4 else code
        return cast(code - kind.code_origin, "float32")

    def byte(start: Expr) -> Expr:
        return signed_byte(word(start + (output >> 2)), output & 3)

    def weight(j: Expr) -> Expr:
        of_group = group_factors(kind, lambda start: half(start, "float16"), kind.tile_words)
        scale, *offset = (
            tirx.Select(j < TILE // 2, by_run[0], by_run[-1])
            for by_run in run_factors(kind, of_group, byte)
            if by_run
        )
        return fma(level(j), scale, *offset) if offset else level(j) * scale

    with each(rows * width) as item:
        row, column = divide(item, width)
        token = let(tokens[row] - first_out_tile * TILE)
        with when(tirx.all(token >= 0, token < tiles.shape[0] * TILE)):
            (out_tile, output), (in_tile, j) = divide(token, TILE), divide(column, TILE)
            if kind.bits == 32:
                y[row, column] = bits_as(word(j * TILE + output), "float32")
            elif kind.float_type:
                y[row, column] = half(j * (TILE // 2), kind.float_type)
            elif input_scales:
                total = simt.zeros(1)
                with loop(TILE) as other:
                    total[0] = fma(level(other), hadamard_sign(j, other), total[0])
                y[row, column] = total[0] * half(kind.tile_words, "float16") * input_scales[column]
            else:
                y[row, column] = weight(j)


def take(width: int) -> None:
    rows = extent("rows")
    source, picks = tensor("source", (extent("sources"), width)), tensor("picks", (rows,), "int32")
    y = tensor("y", (rows, width))
    with each(rows * width) as item:
        row, column = divide(item, width)
        y[row, column] = source[picks[row], column]


def join(width: int, count: int) -> None:
    rows = extent("rows")
    parts = [tensor(f"x{index}", (rows, width)) for index in range(count)]
    y = tensor("y", (rows, count * width))
    with each(rows * width) as item:
        row, column = divide(item, width)
        for index, part in enumerate(parts):
            y[row, index * width + column] = part[row, column]


def columns(whole: int, width: int) -> None:
    rows = extent("rows")
    x, y, first = tensor("x", (rows, whole)), tensor("y", (rows, width)), scalar("first")
    with each(rows * width) as item:
        row, column = divide(item, width)
        y[row, column] = x[row, first + column]


def permute(width: int) -> None:
    rows = extent("rows")
    x, order = tensor("x", (rows, width)), tensor("order", (width,), "int32")
    y = tensor("y", (rows, width))
    with each(rows * width) as item:
        row, column = divide(item, width)
        y[row, column] = x[row, order[column]]


def tap(width: int, scale: float) -> None:
    count, tap_count = extent("count"), extent("tap_count")
    x, rows = tensor("x", (count, width)), tensor("rows", (count, ROW_FIELDS), "int32")
    taps = tensor("taps", (tap_count,), "int32")
    features = tensor("features", (extent("slots"), extent("feature_width")))
    layer = scalar("layer")
    with when(tap_count > 0), each(count * width) as item:
        row, column = divide(item, width)
        with loop(tap_count) as block, when(tirx.EQ(taps[block], layer)):
            features[rows[row, SLOT], block * width + column] = scaled(x[row, column], scale)


def convolve(shape: ConvolutionShape, is_second: bool) -> None:
    rows, width = extent("rows"), padded(shape.hidden)
    x, terms = tensor("x", (rows, width)), tensor("terms", (rows, shape.terms_width))
    base, places = tensor("base", (2 * shape.taps * width,)), tensor("places", (rows,), "int32")
    residual = tensor("residual", (rows, width)) if is_second else None
    y = tensor("y", (rows, width))
    with each(rows * width) as item:
        (row, column), total = divide(item, width), simt.private(1)
        group = let(tirx.min(divide(column, shape.group)[0], shape.groups - 1))  # padding is zeros
        total[0] = residual[row, column] if residual else 0.0
        with loop(tirx.min(places[row] + 1, shape.taps)) as back:
            tap = let(back + is_second * shape.taps)
            weight = base[tap * width + column] + terms[row, tap * shape.groups + group]
            total[0] = fma(weight, x[row - back, column], total[0])
        y[row, column] = total[0]


def keep_best() -> None:
    rows, width = extent("rows"), extent("width")
    logits, drawn = tensor("logits", (rows, width)), tensor("drawn", (extent("words"),), "int32")
    places, y = tensor("places", (rows,), "int32"), tensor("y", (rows, width))
    with each(rows * width) as item:
        row, column = divide(item, width)
        score, least = let(logits[row, column]), let(bits_as(drawn[places[row]], "float32"))
        y[row, column] = tirx.Select(score >= least, score, real(LOWEST))


def pointwise(formula: Callable[..., Expr], axes: tuple[int, ...]) -> None:
    rows, width = extent("rows"), extent("width")
    inputs = [tensor(f"x{i}", (rows, width)[-count:]) for i, count in enumerate(axes)]
    y = tensor("y", (rows, width))
    with each(rows * width) as item:
        elements = (x[0, item] if len(x.shape) == 2 else x[divide(item, width)[1]] for x in inputs)
        y[0, item] = formula(exp, *map(let, elements))


def norm(width: int, count: int, eps: float) -> None:
    """(x, gain, y). A block takes a row."""
    rows, quads = extent("rows"), width // QUAD
    x, gain, y = tensor("x", (rows, width)), tensor("gain", (width,)), tensor("y", (rows, width))
    with simt.launch(rows, min(quads, 256)) as block:
        row, squares = block.index, simt.zeros(1)
        with block.spread(quads) as quad:
            for value in x.run(row, quad * QUAD):
                squares[0] = fma(value, value, squares[0])
        scale = inverse_root_mean(simt.summing(block)(squares[0])[0], count, eps)
        with block.spread(quads) as quad:
            pairs = zip(x.run(row, quad * QUAD), gain.run(quad * QUAD), strict=True)
            y.store_run(row, quad * QUAD, values=[value * scale * by for value, by in pairs])


def layer_norm(width: int, count: int, eps: float) -> None:
    """(x, gain, bias, y). A block takes a row."""
    rows, quads = extent("rows"), width // QUAD
    x, gain, bias = tensor("x", (rows, width)), tensor("gain", (width,)), tensor("bias", (width,))
    y = tensor("y", (rows, width))

    def centred(quad: Expr) -> list[Expr]:
        values = enumerate(x.run(row, quad * QUAD))
        return [let(tirx.Select(quad * QUAD + i < count, x - mean, real(0))) for i, x in values]

    with simt.launch(rows, min(quads, 256)) as block:
        row, sums = block.index, simt.zeros(2)
        with block.spread(quads) as quad:
            for value in x.run(row, quad * QUAD):
                sums[0] = sums[0] + value
        mean = let(simt.summing(block)(sums[0])[0] / real(count))
        with block.spread(quads) as quad:
            for value in centred(quad):
                sums[1] = fma(value, value, sums[1])
        scale = inverse_root_mean(simt.summing(block)(sums[1])[0], count, eps)
        with block.spread(quads) as quad:
            terms = zip(centred(quad), gain.run(quad * QUAD), bias.run(quad * QUAD), strict=True)
            y.store_run(row, quad * QUAD, values=[fma(x * scale, by, add) for x, by, add in terms])
