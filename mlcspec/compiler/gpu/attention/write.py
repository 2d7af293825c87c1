"""The norms and RoPE of q and k, and writing the cache."""

import math
from collections.abc import Callable
from functools import reduce
from operator import add

from tvm import tirx

from mlcspec.artifact.library import ROW_FIELDS, SLOT
from mlcspec.compiler.formulas import HALF_MAX, LOG2_E
from mlcspec.compiler.gpu import simt
from mlcspec.compiler.gpu.activations import quantized_quad
from mlcspec.compiler.gpu.attention.split_kv import HeadQuad, SplitKv, each_head_quad
from mlcspec.compiler.gpu.dialect import fma, inverse_root_mean, magnitude, real
from mlcspec.compiler.gpu.hadamard import Hadamard
from mlcspec.compiler.gpu.simt import QUAD, extent, tensor
from mlcspec.compiler.ops import Tables
from mlcspec.compiler.tir import Expr, bits_as, let, when


def rotate_and_cache(plan: SplitKv, tables: Tables) -> None:
    """(qkv, [q norm], [k norm], rows, rotations, cache, [scales], queries)"""
    shape, count = plan.shape, extent("count")
    dim, half, first_value = shape.head_dim, shape.head_dim // 2, shape.heads + shape.kv_heads
    heads = shape.heads if shape.projected == "q" else first_value + shape.kv_heads
    qkv = tensor("qkv", (count, shape.qkv_width))
    norms = [tensor(name, (shape.cache_dim,)) for name in shape.norms]
    rows = tensor("rows", (count, ROW_FIELDS), "int32")
    rotations = tensor("rotations", (count, 2 * tables.pairs))
    cache, scales = plan.cache_arguments()
    queries = tensor("queries", shape.queries_shape(count))
    words = math.gcd(QUAD, half, tables.pairs, tables.query, tables.key)

    def quad(read: Callable[[Expr], list[Expr]]) -> list[Expr]:
        """read(d) gives a run of values. The padding is zeros."""
        starts = (let(own.first + i) for i in range(0, QUAD, words))
        runs = ((d, read(let(tirx.min(d, dim - words)))) for d in starts)
        return [let(tirx.Select(d < dim, x, real(0))) for d, run in runs for x in run]

    def projected(d: Expr) -> list[Expr]:
        return qkv.run(own.row, start + d, words=words)

    def normed(d: Expr) -> list[Expr]:
        if not norms:
            return projected(d)
        gains = zip(norms[0].run(d, words=words), norms[-1].run(d, words=words), strict=True)
        pairs = zip(projected(d), gains, strict=True)
        return [x * scale * tirx.Select(is_query, *gain) for x, gain in pairs]

    def rotated(d: Expr) -> list[Expr]:
        pair, sign = let(tirx.Select(d < half, d, d - half)), tirx.Select(d < half, -1.0, 1.0)
        cos, sin = (rotations.run(own.row, pair + table + at, words=words) for at in cos_and_sin)
        terms = zip(normed(d), cos, normed(let(2 * pair + half - d)), sin, strict=True)
        return [fma(x, c, other * sign * s) for x, c, other, s in terms]

    with each_head_quad(count, heads, shape.cache_dim) as own:
        head, shift, cos_and_sin = own.head, shape.first_value - first_value, (0, tables.pairs)
        start = let((head + tirx.Select(head < first_value, 0, shift) if shift else head) * dim)
        is_query, slot, table = head < shape.heads, let(rows[own.row, SLOT]), tables.key
        if tables.query != tables.key:
            table = let(tirx.Select(is_query, tables.query, tables.key))
        values = quad(projected)
        if shape.norm_eps is not None:
            squares = reduce(lambda total, x: fma(x, x, total), values, real(0))
            scale = inverse_root_mean(_over_head(plan, own, add, squares), dim, shape.norm_eps)
            values = [x * scale for x in values] if shape.value_norm else values
        pairs = zip(quad(rotated), values, strict=True)
        values = [let(tirx.Select(head < first_value, *pair)) for pair in pairs]
        if scales:
            finite = [tirx.min(tirx.max(x, real(-HALF_MAX)), real(HALF_MAX)) for x in values]
            values = Hadamard(own.block, shape.hadamard)(finite)
            peak = _over_head(plan, own, tirx.max, reduce(tirx.max, map(magnitude, values)))

        with when(tirx.all(own.exists, is_query)):
            factor = real(shape.scale * LOG2_E)
            queries.store_run(own.row, head, own.first, values=[x * factor for x in values])
        with when(tirx.all(own.exists, head >= shape.heads)):
            at = (head - shape.heads, slot)
            if scales:
                cache[*at, own.first >> 2], step = quantized_quad(plan.dialect, values, peak)
                with when(own.first < 1):
                    scales[*at, 0] = bits_as(step, "int32")
            else:
                a, b, c, d = map(plan.dialect.narrow, values)
                cache.store_run(*at, own.first >> 1, values=[a | (b << 16), c | (d << 16)])


def _over_head(
    plan: SplitKv, own: HeadQuad, combine: Callable[[Expr, Expr], Expr], value: Expr
) -> Expr:
    """Combines a value from each of the head's threads, in order."""
    of_threads, first = simt.shared(own.block.threads), let(own.block.thread - (own.first >> 2))
    of_threads[own.block.thread] = value
    simt.barrier()
    starts = range(0, plan.shape.cache_dim // QUAD, QUAD)
    return let(reduce(combine, (let(reduce(combine, of_threads.run(first + i))) for i in starts)))
