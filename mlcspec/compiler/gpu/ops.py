"""The graph's operations as GPU kernels."""

from collections.abc import Callable
from typing import Any

from mlcspec.artifact.layout import TILE, Quantization
from mlcspec.artifact.library import TENSOR_CORES, WIDE
from mlcspec.artifact.precision import Precision
from mlcspec.compiler.gpu import attention, matmul, rank, records, rowwise
from mlcspec.compiler.gpu.dialect import Dialect
from mlcspec.compiler.gpu.product import Product
from mlcspec.compiler.gpu.records import Records
from mlcspec.compiler.ops import Attention, Matrix, Norm, Ops, RowInputs, Tables, Value, shape_of
from mlcspec.compiler.tir import Expr


class GpuOps(Ops):
    rowwise = rowwise

    def __init__(self, dialect: Dialect) -> None:
        super().__init__()
        self.dialect, self.max_buffer_bytes = dialect, dialect.max_buffer_bytes
        self.max_rows = dialect.max_rows
        # Records that an activation's own kernel wrote, by the gain that it applied.
        self._recorded: dict[tuple[Value, Value | None], Value] = {}

    def fast_paths(self, precision: Precision) -> tuple[str, ...]:
        needs_them = any(map(self.dialect.has_tensor_cores_for, precision.quantizations))
        return (TENSOR_CORES if needs_them else WIDE,)

    def _product(self, matrix: Matrix, norm: Norm | None = None, gated: bool = False) -> Product:
        division = (norm.size, norm.eps) if norm and not matrix.quantization.float_type else None
        shape = (matrix.panels, matrix.groups)
        return Product(self.dialect, matrix.quantization, *shape, gated, division)

    def _launch_parts(
        self,
        body: Callable[..., None],
        settings: tuple[Any, ...],
        x: Value,
        matrix: Matrix,
        *rest: Value,
    ) -> None:
        for part, tiles in matrix.parts:
            self.launch(body, settings, x, tiles, part.start, *rest)

    def _records(self, x: Value, form: Records, norm: Norm | None) -> Value:
        if not form.quantized:
            return self.norm(x, norm) if norm else x
        gain = norm.weight if norm else None
        if (x, gain) not in self._recorded:
            self.launch(records.record, (form, bool(norm)), x, gain, self._new_records(x, gain))
        return self._recorded[x, gain]

    def _new_records(self, x: Value, gain: Value | None = None) -> Value:
        rows, width = shape_of(x)
        form = Records(self.dialect, True, width // TILE)
        self._recorded[x, gain] = self.new(form.shape(rows), form.dtype)
        return self._recorded[x, gain]

    def _matmul(
        self,
        product: Product,
        inputs: Value,
        rows: Expr,
        matrix: Matrix,
        extras: tuple[Value | None, Value | None, Value | None],  # bias, residual, panels
        next_norm: Norm | None,
    ) -> Value:
        panels = matrix.panels if extras[-1] is None else shape_of(extras[-1])[0]
        y, recorded = self.new((rows, panels * TILE)), []
        if next_norm and product.inputs.quantized:
            recorded = [next_norm.weight, self._new_records(y, next_norm.weight)]
        settings = (product, *(extra is not None for extra in extras), bool(recorded))
        arguments = (*extras, y, *recorded, rows, self.fast)
        self._launch_parts(matmul.matmul, settings, inputs, matrix, *arguments)
        return y

    def embed(self, tokens: Value, matrix: Matrix) -> Value:
        y = self.new((shape_of(tokens)[0], matrix.groups * TILE))
        self._launch_parts(rowwise.embed, (self._product(matrix),), tokens, matrix, y)
        return y

    def linear(
        self,
        x: Value,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        bias: Value | None = None,
        residual: Value | None = None,
        panels: Value | None = None,
        next_norm: Norm | None = None,
    ) -> Value:
        product, extras = self._product(matrix, norm), (bias, residual, panels)
        inputs = self._records(x, product.inputs, norm)
        return self._matmul(product, inputs, shape_of(x)[0], matrix, extras, next_norm)

    def mlp(
        self,
        x: Value,
        norm: Norm,
        gate_up: Matrix,
        activation: str,
        down: Matrix,
        residual: Value | None,
        next_norm: Norm | None = None,
    ) -> Value:
        first, second = self._product(gate_up, norm, gated=True), self._product(down)
        inputs, rows = self._records(x, first.inputs, norm), shape_of(x)[0]
        gated = self.new(second.inputs.shape(rows), second.inputs.dtype)
        settings = (first, activation, down.quantization)
        self._launch_parts(matmul.gated_matmul, settings, inputs, gate_up, gated, rows, self.fast)
        return self._matmul(second, gated, rows, down, (None, residual, None), next_norm)

    def attention(
        self,
        qkv: Value,
        shape: Attention,
        q_norm: Value | None,
        k_norm: Value | None,
        batch: RowInputs,
        tables: Tables,
        cache: Value,
        read_by: Quantization,
    ) -> Value:
        rows, plan = shape_of(qkv)[0], attention.Plan(self.dialect, shape, self.max_rows)
        inputs = [qkv, q_norm, k_norm, batch.rows, batch.rotations, cache]
        queries = self._emit(
            attention.rotate_and_cache, (plan, tables), inputs, plan.queries_shape(rows)
        )
        inputs = [queries, batch.rows, batch.table, cache]
        partials = self._emit(attention.attend, (plan,), inputs, plan.partials_shape(rows))
        form = Records.read_by(self.dialect, read_by, shape.out_width // TILE)
        out = self.new((rows, shape.out_width))
        recorded = self._new_records(out) if form.quantized else None
        self.launch(attention.merge, (plan, form), partials, batch.rows, out, recorded)
        return out

    def rank(self, logits: Value, ids: Value, noise: Value, count: Expr) -> Value:
        rows, columns = shape_of(logits)
        chunks = (columns + (rank.CHUNK - 1)) // rank.CHUNK
        best = [self.new((rows, chunks, count), dtype) for dtype in ("float32", "int32")]
        denominators = self.new((rows, chunks, 2))
        self.launch(rank.rank_chunks, (), logits, ids, noise, *best, denominators)
        return self._emit(
            rank.rank_winners, (), [*best, denominators, ids], (rows, count, 2), "int32"
        )
