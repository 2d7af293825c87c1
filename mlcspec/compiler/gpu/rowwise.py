"""Light kernels with a thread for each element."""

from collections.abc import Callable

from tvm import tirx

from mlcspec.artifact.library import ROW_FIELDS, SLOT
from mlcspec.compiler.gpu.dialect import exp
from mlcspec.compiler.gpu.simt import divide, each, extent, loop, scalar, tensor
from mlcspec.compiler.tir import Expr, let, when


def take(width: int) -> None:
    rows = extent("rows")
    source, picks = tensor("source", (extent("sources"), width)), tensor("picks", (rows,), "int32")
    y = tensor("y", (rows, width))
    with each(rows * width) as item:
        row, column = divide(item, width)
        y[row, column] = source[picks[row], column]


def join(width: int) -> None:
    rows = extent("rows")
    left, right = tensor("left", (rows, width)), tensor("right", (rows, width))
    y = tensor("y", (rows, 2 * width))
    with each(rows * width) as item:
        row, column = divide(item, width)
        y[row, column], y[row, width + column] = left[row, column], right[row, column]


def tap(width: int) -> None:
    count, tap_count = extent("count"), extent("tap_count")
    x, rows = tensor("x", (count, width)), tensor("rows", (count, ROW_FIELDS), "int32")
    taps = tensor("taps", (tap_count,), "int32")
    features = tensor("features", (extent("slots"), extent("feature_width")))
    layer = scalar("layer")
    with when(tap_count > 0), each(count * width) as item:
        row, column = divide(item, width)
        with loop(tap_count) as block, when(tirx.EQ(taps[block], layer)):
            features[rows[row, SLOT], block * width + column] = x[row, column]


def pointwise(formula: Callable[..., Expr], arity: int) -> None:
    rows, width = extent("rows"), extent("width")
    inputs = [tensor(f"x{i}", (rows, width)) for i in range(arity)]
    y = tensor("y", (rows, width))
    with each(rows * width) as item:
        y[0, item] = formula(exp, *(let(x[0, item]) for x in inputs))
