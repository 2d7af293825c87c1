"""The graph's operations as GPU kernels."""

from collections.abc import Callable, Sequence
from typing import Any

from mlcspec.artifact.layout import TILE, Quantization
from mlcspec.compiler.gpu import attention, matmul, rank, records, rowwise
from mlcspec.compiler.gpu.dialect import Dialect
from mlcspec.compiler.gpu.records import Records
from mlcspec.compiler.gpu.simt import integer
from mlcspec.compiler.ops import Attention, Batch, Matrix, Norm, Ops, Value, shape_of
from mlcspec.compiler.tir import Expr


class GpuOps(Ops):
    max_rows = 256

    def __init__(self, quantization: Quantization, dialect: Dialect) -> None:
        super().__init__(quantization)
        self.dialect, self.max_buffer_bytes = dialect, dialect.max_buffer_bytes
        self._quantized: dict[Value, Value] = {}  # activations whose kernel wrote records too

    def _emit(
        self,
        body: Callable[..., None],
        settings: tuple[Any, ...],
        inputs: Sequence[Value],
        shape: Sequence[Expr],
        dtype: str = "float32",
    ) -> Value:
        out = self.new(shape, dtype)
        self.launch(body, settings, *inputs, out)
        return out

    def _product(self, matrix: Matrix, abreast: int = 1) -> matmul.Product:
        return matmul.Product(
            self.dialect, self.quantization, matrix.panels, matrix.groups, abreast
        )

    def _launch_parts(
        self,
        body: Callable[..., None],
        settings: tuple[Any, ...],
        x: Value,
        matrix: Matrix,
        *rest: Value,
    ) -> None:
        for part, tiles in matrix.parts:
            self.launch(body, settings, x, tiles, integer(part.start), *rest)

    def _records(self, x: Value, form: Records, norm: Norm | None) -> Value:
        shape = form.shape(shape_of(x)[0])
        if norm:
            settings = (form, norm.size, norm.eps)
            return self._emit(records.norm, settings, [x, norm.weight], shape, form.dtype)
        if not form.quantized:
            return x
        if x in self._quantized:
            return self._quantized[x]
        return self._emit(records.quantize, (form,), [x], shape, form.dtype)

    def _matmul(self, inputs: Value, matrix: Matrix, *extras: Value | None) -> Value:
        panels = matrix.panels if extras[-1] is None else shape_of(extras[-1])[0]
        y = self.new((shape_of(inputs)[0], panels * TILE))
        settings = (self._product(matrix), *(extra is not None for extra in extras))
        self._launch_parts(matmul.matmul, settings, inputs, matrix, *extras, y)
        return y

    def embed(self, tokens: Value, matrix: Matrix) -> Value:
        y = self.new((shape_of(tokens)[0], matrix.groups * TILE))
        self._launch_parts(matmul.embed, (self._product(matrix),), tokens, matrix, y)
        return y

    def take(self, source: Value, picks: Value) -> Value:
        width = shape_of(source)[1]
        return self._emit(rowwise.take, (width,), [source, picks], (shape_of(picks)[0], width))

    def join(self, left: Value, right: Value) -> Value:
        rows, width = shape_of(left)
        return self._emit(rowwise.join, (width,), [left, right], (rows, 2 * width))

    def pointwise(self, formula: Callable[..., Expr], *inputs: Value) -> Value:
        return self._emit(rowwise.pointwise, (formula, len(inputs)), inputs, shape_of(inputs[0]))

    def norm(self, x: Value, norm: Norm) -> Value:
        return self._records(x, Records(self.dialect, False, shape_of(x)[1] // TILE), norm)

    def linear(
        self,
        x: Value,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        bias: Value | None = None,
        residual: Value | None = None,
        panels: Value | None = None,
    ) -> Value:
        inputs = self._records(x, self._product(matrix).inputs, norm)
        return self._matmul(inputs, matrix, bias, residual, panels)

    def mlp(
        self,
        x: Value,
        norm: Norm,
        gate_up: Matrix,
        activation: str,
        down: Matrix,
        residual: Value | None,
    ) -> Value:
        product, form = self._product(gate_up, abreast=2), self._product(down).inputs
        inputs = self._records(x, product.inputs, norm)
        gated = self.new(form.shape(shape_of(x)[0]), form.dtype)
        self._launch_parts(matmul.gated_matmul, (product, activation), inputs, gate_up, gated)
        return self._matmul(gated, down, None, residual, None)

    def attention(
        self,
        qkv: Value,
        shape: Attention,
        q_norm: Value | None,
        k_norm: Value | None,
        batch: Batch,
        cache: Value,
    ) -> Value:
        rows, plan = shape_of(qkv)[0], attention.Plan(self.dialect, shape, self.max_rows)
        inputs = [qkv, q_norm, k_norm, batch.rows, batch.rotations, cache]
        queries = self._emit(attention.rotate_and_cache, (plan,), inputs, plan.queries_shape(rows))
        inputs = [queries, batch.rows, batch.table, cache]
        partials = self._emit(attention.attend, (plan,), inputs, plan.partials_shape(rows))
        form = Records.read_by(self.dialect, self.quantization, shape.out_width // TILE)
        out = self.new((rows, shape.out_width))
        if form.quantized:
            self._quantized[out] = self.new(form.shape(rows), form.dtype)
        self.launch(
            attention.merge, (plan, form), partials, batch.rows, out, self._quantized.get(out)
        )
        return out

    def tap(self, x: Value, layer: int, rows: Value, taps: Value, features: Value) -> None:
        self.launch(rowwise.tap, (shape_of(x)[1],), x, rows, taps, features, integer(layer))

    def rank(self, logits: Value, ids: Value, noise: Value, count: Expr) -> Value:
        rows, columns = shape_of(logits)
        chunks = (columns + (rank.CHUNK - 1)) // rank.CHUNK
        best = [self.new((rows, chunks, count), dtype) for dtype in ("float32", "int32")]
        denominators = self.new((rows, chunks, 2))
        self.launch(rank.rank_chunks, (), logits, ids, noise, *best, denominators)
        return self._emit(
            rank.rank_winners, (), [*best, denominators, ids], (rows, count, 2), "int32"
        )
