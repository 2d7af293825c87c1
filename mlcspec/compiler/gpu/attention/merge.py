"""Folds a query's partial results, and finishes it: the sink, the division and the gate."""

from tvm import tirx

from mlcspec.artifact.layout import padded
from mlcspec.artifact.library import ROW_FIELDS
from mlcspec.compiler.formulas import LOG2_E, sigmoid
from mlcspec.compiler.gpu import simt
from mlcspec.compiler.gpu.activations import ActivationFormat, Destination, Quantizer
from mlcspec.compiler.gpu.attention.plan import SlotList, window_end
from mlcspec.compiler.gpu.attention.split_kv import (
    PEAK,
    TOTAL,
    Fold,
    HeadQuad,
    KvBlocks,
    SplitKv,
    each_head_quad,
)
from mlcspec.compiler.gpu.dialect import LOWEST, exp, real
from mlcspec.compiler.gpu.hadamard import Hadamard
from mlcspec.compiler.gpu.simt import QUAD, Array, extent, scalar, tensor, unrolled
from mlcspec.compiler.ops import AttentionShape
from mlcspec.compiler.tir import Expr, let, when

BATCH = 8  # partial results whose loads are under way together


def merge(plan: SplitKv, form: ActivationFormat) -> None:
    """(partials, rows, [sinks], [qkv], out, [destination], fast). Padded heads take none."""
    shape, count, dim = plan.shape, extent("count"), plan.shape.cache_dim
    partials = tensor("partials", plan.partials_shape(extent("results")))
    rows = tensor("rows", (count, ROW_FIELDS), "int32")
    sinks = tensor("sinks", (padded(shape.heads),)) if shape.sinks else None
    qkv = tensor("qkv", (count, shape.qkv_width)) if shape.gated else None
    out = tensor("mixed", (count, shape.out_width))
    to = Destination.arguments(form) if form.quantized else None
    positions = plan.chosen(count, scalar("fast"), lambda tiling: tiling.positions)

    def fold(peak: Expr, parts: list[Expr]) -> None:
        folded = Fold(sums[QUAD + PEAK], peak)
        for i, part in enumerate(parts):
            sums[i] = folded(sums[i], part)
        sums[QUAD + PEAK] = folded.peak

    with each_head_quad(count, shape.heads, dim) as own:
        column = let(own.head * shape.head_dim + own.first)
        if quantizer := Quantizer(to, own.block) if to else None:
            quantizer.load(own.exists, column)
        end, is_split = SlotList.of(rows, own.row).end, count <= plan.split_rows
        begin = plan.begin(window_end(plan, rows, own.row, end))
        blocks = KvBlocks.between(plan, positions, begin, end)
        turns = let(tirx.Select(is_split, blocks.count, 1))
        sums, held = simt.zeros(QUAD + 2), simt.private(BATCH, QUAD + 2)
        sums[QUAD + PEAK] = real(LOWEST)
        with simt.loop(simt.pieces(turns, BATCH)) as batch:
            with unrolled(BATCH) as i, when(batch * BATCH + i < turns):
                split = own.row * plan.splits + blocks.split_of(batch * BATCH + i)
                at = (let(tirx.Select(is_split, split, own.row)), own.head)
                loaded = [*partials.run(*at, own.first), *partials.run(*at, dim, words=2)]
                for j, x in enumerate(loaded):
                    held[i, j] = x
            with unrolled(BATCH) as i, when(batch * BATCH + i < turns):
                fold(held[i, QUAD + PEAK], [held[i, j] for j in range(QUAD + 1)])
        if sinks:
            fold(let(sinks[own.head] * real(LOG2_E)), [*[real(0)] * QUAD, real(1)])

        values = [let(sums[i] / sums[QUAD + TOTAL]) for i in range(QUAD)]
        if shape.int8:
            values = Hadamard(own.block, shape.hadamard)(values)
        if qkv:
            first_gate, last = shape.first_gate * shape.head_dim, shape.qkv_width - 1
            gates = (qkv[own.row, tirx.min(first_gate + column + i, last)] for i in range(QUAD))
            values = [let(x * sigmoid(exp, gate)) for x, gate in zip(values, gates, strict=True)]
        with when(own.exists):
            _store(shape, own, out, column, values)
        if quantizer:
            quantizer.store(own.exists, own.row, column, values)


def _store(
    shape: AttentionShape, own: HeadQuad, out: Array, column: Expr, values: list[Expr]
) -> None:
    if shape.head_dim == shape.cache_dim:
        return out.store_run(own.row, column, values=values)
    for i, x in enumerate(values):
        with when(own.first + i < shape.head_dim):
            out[own.row, column + i] = x
        padding = shape.heads * shape.head_dim + own.first + i
        with when(tirx.all(own.head < 1, padding < shape.out_width)):
            out[own.row, padding] = 0.0
