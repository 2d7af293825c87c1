"""Writes each row's keys and values to the cache, and puts its queries in the form that meets them.

An int8 cache's keys, values and queries are rotated by Hadamard's matrix, which changes no score,
and then rounded with one scale for each head.
"""

from dataclasses import dataclass
from functools import reduce

from tvm import tirx

from mlcspec.artifact.layout import TILE
from mlcspec.artifact.library import ROW_FIELDS, SLOT
from mlcspec.compiler.cpu import vector as v
from mlcspec.compiler.cpu.activations import rotate
from mlcspec.compiler.cpu.isa import Isa
from mlcspec.compiler.cpu.rowwise import inverse_root_mean
from mlcspec.compiler.cpu.terms import FLOATS, Terms
from mlcspec.compiler.cpu.vector import LANES, load, loop, splat, store
from mlcspec.compiler.formulas import HALF_MAX, LOG2_E
from mlcspec.compiler.ops import AttentionShape, Tables
from mlcspec.compiler.tir import Buffer, Expr, argument, bits_as, cast, let, like, size

_CODES = Terms("int8", 4, FLOATS.step)


@dataclass(frozen=True)
class AttentionPlan:
    shape: AttentionShape
    isa: Isa

    @property
    def terms(self) -> Terms:
        return self.isa.terms if self.shape.int8 else FLOATS

    @property
    def group(self) -> int:
        """Query heads for each KV head."""
        return self.shape.heads // self.shape.kv_heads

    @property
    def query_words(self) -> int:
        """With an int8 cache, the query's scale follows them."""
        return self.shape.cache_dim // self.terms.depth

    def queries_shape(self, rows: Expr) -> tuple[Expr, ...]:
        """All the queries that read one KV head lie together."""
        return self.shape.kv_heads, rows, self.group, self.query_words + self.shape.int8

    def cache_arguments(self) -> tuple[Buffer, Buffer | None]:
        """The cache, and its scales if it has any."""
        by_slot = 2 * self.shape.kv_heads, size("slots")
        cache = argument("cache", (*by_slot, self.shape.cache_words), "int32")
        return cache, argument("scales", (*by_slot, 1), "int32") if self.shape.int8 else None


def rotate_head(shape: AttentionShape, head: Buffer) -> None:
    """In place. Twice is times `shape.hadamard`."""
    with loop(shape.cache_dim // TILE) as tile:
        store(head, [tile * TILE], rotate(load(head, [tile * TILE], TILE)))
    for step in (step for step in (TILE, 2 * TILE) if step < shape.hadamard):
        for low in (d for d in range(0, shape.cache_dim, TILE) if not d & step):
            a, b = (let(load(head, [d], TILE)) for d in (low, low + step))
            store(head, [low], a + b)
            store(head, [low + step], a - b)


def rotate_and_cache(plan: AttentionPlan, tables: Tables) -> None:
    """(qkv, [q norm], [k norm], rows, rotations, cache, [scales], queries)"""
    shape, count = plan.shape, size("rows")
    dim, half, parts = shape.head_dim, shape.head_dim // 2, range(0, shape.cache_dim, LANES)
    qkv = argument("qkv", (count, shape.qkv_width))
    norms = {name: argument(name, (shape.cache_dim,)) for name in shape.norms}
    rows = argument("rows", (count, ROW_FIELDS), "int32")
    rotations = argument("rotations", (count, 2 * tables.pairs))
    cache, scales = plan.cache_arguments()
    queries = argument("queries", plan.queries_shape(count), "int32")

    def read(index: Expr, normed: bool, weight: Buffer | None = None) -> None:
        """Head `index` of qkv, into `head`."""
        store(head, [0], splat(0.0, shape.cache_dim))
        store(head, [0], load(qkv, [row, index * dim], dim))
        if normed:
            assert shape.norm_eps is not None
            squares = splat(0.0)
            for d in range(0, dim, LANES):
                squares = v.fma(load(head, [d], LANES), load(head, [d], LANES), squares)
            scale = splat(inverse_root_mean(squares, dim, shape.norm_eps), dim)
            scaled = load(head, [0], dim) * scale
            store(head, [0], scaled if weight is None else scaled * load(weight, [0], dim))

    def read_with_position(index: Expr, norm: str, table: int) -> None:
        read(index, norm in norms, norms.get(norm))
        low, high = (let(load(head, [d], half)) for d in (0, half))
        cos, sin = (let(load(rotations, [row, table + d], half)) for d in (0, tables.pairs))
        store(head, [0], v.fma(low, cos, -(high * sin)))
        store(head, [half], v.fma(high, cos, low * sin))

    def round_head(to: Buffer, place: list[Expr], terms: Terms, bias: int = 0) -> Expr:
        """Returns the codes' scale."""
        rotate_head(shape, head)
        peak = v.lane_max(
            reduce(tirx.Max, (v.unary("fabs", load(head, [d], LANES)) for d in parts))
        )
        inverse = splat(let(like(peak, 127) / tirx.max(peak, like(peak, 1e-30))))
        for d in parts:
            codes = v.unary("roundeven", load(head, [d], LANES) * inverse)
            store(to, [*place, d // terms.depth], terms.rounded_words(codes, bias))
        return peak * like(peak, 1 / 127)

    def write_query(place: list[Expr]) -> None:
        factor = shape.scale * LOG2_E
        if shape.int8:
            scale = round_head(queries, place, plan.terms, plan.terms.query_bias)
            scale = scale * like(scale, factor / shape.hadamard)
            store(queries, [*place, plan.query_words], bits_as(scale, "int32"))
        else:
            scaled = load(head, [0], shape.cache_dim) * splat(factor, shape.cache_dim)
            store(queries, [*place, 0], bits_as(scaled, "int32"))

    def cache_head(index: Expr) -> None:
        place = [index, let(load(rows, [row, SLOT]))]
        for d in parts:
            finite = tirx.Min(tirx.Max(load(head, [d], LANES), splat(-HALF_MAX)), splat(HALF_MAX))
            if shape.int8:
                store(head, [d], finite)
            else:
                pairs = tirx.reinterpret(f"int32x{LANES // 2}", cast(finite, "float16"))
                store(cache, [*place, d // 2], pairs)
        if shape.int8:
            store(scales, [*place, 0], bits_as(round_head(cache, place, _CODES), "int32"))

    with v.each_row(count * shape.kv_heads, 2 * shape.kv_heads) as item:
        row, kv_head = v.opaque(item // shape.kv_heads), v.opaque(item % shape.kv_heads)
        head = v.scratch(shape.cache_dim)
        with loop(plan.group) as member:
            read_with_position(kv_head * plan.group + member, "q_norm", tables.query)
            write_query([kv_head, row, member])
        if shape.projected != "q":
            read_with_position(shape.heads + kv_head, "k_norm", tables.key)
            cache_head(kv_head)
            read(shape.first_value + kv_head, shape.value_norm)
            cache_head(shape.kv_heads + kv_head)
