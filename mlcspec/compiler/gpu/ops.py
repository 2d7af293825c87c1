"""The graph's operations as GPU kernels."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from mlcspec.artifact.layout import TILE
from mlcspec.artifact.library import TENSOR_CORES, WIDE
from mlcspec.compiler.gpu import experts, matmul, recurrence, rowwise, sampling
from mlcspec.compiler.gpu.activations import ACT_ROWS, ActivationFormat, quantize
from mlcspec.compiler.gpu.attention.attend import attend
from mlcspec.compiler.gpu.attention.merge import merge
from mlcspec.compiler.gpu.attention.plan import ITEM_WORDS, LEAF_WORDS, plan_work
from mlcspec.compiler.gpu.attention.split_kv import SplitKv
from mlcspec.compiler.gpu.attention.write import rotate_and_cache
from mlcspec.compiler.gpu.dialect import Dialect
from mlcspec.compiler.gpu.product import Product
from mlcspec.compiler.ops import (
    AttentionArgs,
    Matrix,
    Mixture,
    Norm,
    Ops,
    Reader,
    RowInputs,
    SampleArgs,
    Value,
    shape_of,
)
from mlcspec.compiler.tir import Expr


class _Operand(NamedTuple):
    """A segment's share of a product."""

    product: Product
    x: Value  # as it reads them
    segment: Matrix
    first_out_tile: int


Operands = list[_Operand]


class GpuOps(Ops):
    rowwise, recurrence, sampling = rowwise, recurrence, sampling

    def __init__(self, dialect: Dialect) -> None:
        super().__init__()
        self.dialect, self.max_buffer_bytes = dialect, dialect.max_buffer_bytes
        self.max_rows = dialect.max_rows
        # Activations that their own kernel has quantized, by the factors that it applied.
        self._quantized: dict[tuple[Value | None, ...], Value] = {}
        self._plans: dict[tuple[SplitKv, Value], tuple[Value, Value]] = {}

    def fast_paths(self) -> tuple[str, ...]:
        return (TENSOR_CORES if self.dialect.has_tensor_cores else WIDE,)

    def _product(self, matrix: Matrix, norm: Norm | None = None, gated: bool = False) -> Product:
        division = (norm.size, norm.eps) if norm and not matrix.quantization.float_type else None
        shape = (matrix.out_tiles, matrix.in_tiles)
        return Product(self.dialect, matrix.quantization, *shape, gated, division)

    def _form(self, matrix: Matrix) -> ActivationFormat:
        return ActivationFormat.read_by(self.dialect, matrix.quantization, matrix.in_tiles)

    def _floats(self, matrix: Matrix) -> ActivationFormat:
        return ActivationFormat(self.dialect, False, matrix.in_tiles)

    def _activations(self, x: Value, norm: Norm | None, matrix: Matrix) -> Value:
        if not (form := self._form(matrix)).quantized:
            return self.norm(x, norm) if norm else x
        key = (x, norm.weight if norm else None, matrix.input_scales)
        if key not in self._quantized:
            self.launch(quantize, (form, bool(norm)), x, *self._destination(x, norm, matrix))
        return self._quantized[key]

    def _destination(self, x: Value, norm: Norm | None, reader: Matrix) -> list[Value | None]:
        """The arguments with which x's own kernel can quantize it. Float weights need none."""
        if not (form := self._form(reader)).quantized:
            return []
        factors = (norm.weight if norm else None, reader.input_scales)
        self._quantized[x, *factors] = self.new(form.shape(shape_of(x)[0]), form.dtype)
        return [*factors, self._quantized[x, *factors]]

    def _offer(
        self, x: Value, norm: Norm | None, reader: Matrix
    ) -> tuple[ActivationFormat, list[Value | None]]:
        """The form in which x's own kernel writes it for a later product, and `_destination`."""
        if reader.input_order is not None:
            return self._floats(reader), []
        return self._form(reader), self._destination(x, norm, reader)

    def _operands(
        self, x: Value, norm: Norm | None, matrix: Matrix, gated: bool = False
    ) -> Operands:
        operands = []
        for first, segment in matrix.segments():
            ordered, left = self._in_order(x, norm, segment)
            inputs = self._activations(ordered, left, segment)
            operands.append(_Operand(self._product(segment, left, gated), inputs, segment, first))
        return operands

    def _multiply(
        self, body: Callable[..., None], settings: tuple[Any, ...], operands: Operands, *rest: Value
    ) -> None:
        for product, x, segment, first in operands:
            for part, tiles in segment.parts:
                self.launch(body, (product, *settings), x, tiles, first + part.start, *rest)

    def _matmul(
        self,
        operands: Operands,
        rows: Expr,
        extras: tuple[Value | None, Value | None, Value | None],  # bias, residual, output tiles
        reader: Reader | None,
        groups: Value | None = None,
    ) -> Value:
        product, _, segment, first = operands[-1]
        out_tiles = first + segment.out_tiles if extras[-1] is None else shape_of(extras[-1])[0]
        y = self.new((rows, (product.expert_out_tiles or out_tiles) * TILE))
        form, destination = self._offer(y, *reader) if reader else (None, [])
        settings = (*(extra is not None for extra in extras), form if destination else None)
        arguments = (*extras, y, *destination, groups, rows, self.fast)
        self._multiply(matmul.matmul, settings, operands, *arguments)
        return y

    def embed(self, tokens: Value, matrix: Matrix) -> Value:
        y = self.new((shape_of(tokens)[0], matrix.in_tiles * TILE))
        operands = [_Operand(self._product(matrix), tokens, matrix, 0)]
        self._multiply(rowwise.embed, (), operands, matrix.input_scales, y)
        return y

    def linear(
        self,
        x: Value,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        bias: Value | None = None,
        residual: Value | None = None,
        out_tiles: Value | None = None,
        reader: Reader | None = None,
    ) -> Value:
        extras = (bias, residual, out_tiles)
        return self._matmul(self._operands(x, norm, matrix), shape_of(x)[0], extras, reader)

    def mlp(
        self,
        x: Value,
        norm: Norm | None,
        gate_up: Matrix,
        activation: str,
        down: Matrix,
        residual: Value | None,
        reader: Reader | None = None,
    ) -> Value:
        rows, first = shape_of(x)[0], self._operands(x, norm, gate_up, gated=True)
        second = self._gated(first, rows, activation, down)
        return self._matmul(second, rows, (None, residual, None), reader)

    def _gated(
        self,
        operands: Operands,
        rows: Expr,
        activation: str,
        down: Matrix,
        groups: Value | None = None,
        bias: Value | None = None,
    ) -> Operands:
        """Those of `down`. If its segments read different activations, they are made of floats."""
        segments = [*down.segments()]
        readings = {(self._form(s), s.input_scales, s.input_order) for _, s in segments}
        is_direct = len(readings) == 1 and down.input_order is None
        form = self._form(down) if is_direct else self._floats(down)
        gated = self.new(form.shape(rows), form.dtype)
        arguments = (down.input_scales if is_direct else None, gated, groups, rows, self.fast)
        self._multiply(
            matmul.gated_matmul, (activation, bias is not None, form), operands, bias, *arguments
        )
        if not is_direct:
            return self._operands(gated, None, down)
        return [_Operand(self._product(s), gated, s, first) for first, s in segments]

    def experts(
        self,
        x: Value,
        norm: Norm,
        scores: Value,
        mixture: Mixture,
        gate_up: Matrix,
        down: Matrix,
        *,
        scales: Value | None = None,
        biases: tuple[Value | None, Value | None] = (None, None),
        residual: Value | None = None,
    ) -> Value:
        def of_stack(operands: Operands, matrix: Matrix) -> Operands:
            each = matrix.all_out_tiles // mixture.stacked
            sizes: dict[str, Any] = {"out_tiles": each * mixture.taken, "expert_out_tiles": each}
            return [one._replace(product=replace(one.product, **sizes)) for one in operands]

        rows, width = shape_of(x)
        most, by_row = experts.most_groups(mixture, rows), (rows, mixture.taken)
        weights, chosen, places = (self.new(by_row, t) for t in ("float32", "int32", "int32"))
        sources, groups = self.new((most * ACT_ROWS,), "int32"), self.new((most, 2), "int32")
        self.launch(experts.choose, (mixture, scales is not None), scores, scales, weights, chosen)
        self.launch(experts.arrange, (mixture,), chosen, places, sources, groups)

        first = of_stack(self._operands(self.take(x, sources), norm, gate_up, gated=True), gate_up)
        count = most * ACT_ROWS
        gated = self._gated(first, count, mixture.activation, down, groups, biases[0])
        outputs = self._matmul(of_stack(gated, down), count, (None,) * 3, None, groups)
        settings = (mixture, width, biases[1] is not None, residual is not None)
        inputs = [outputs, weights, places, chosen, biases[1], residual]
        return self._emit(experts.mix, settings, inputs, shape_of(x))

    def attention(self, args: AttentionArgs, read_by: Matrix) -> Value:
        qkv, shape, batch = args.qkv, args.shape, args.batch
        rows, plan, kv = shape_of(qkv)[0], SplitKv(self.dialect, shape), (args.cache, args.scales)
        work = self._planned(plan, batch)
        inputs = [qkv, args.q_norm, args.k_norm, batch.rows, batch.rotations, *kv]
        by_head = shape.queries_shape(rows)
        queries = self._emit(rotate_and_cache, (plan, args.tables), inputs, by_head)
        partials = self.new(plan.partials_shape(plan.results(rows)))
        self.launch(attend, (plan,), queries, batch.table, *work, *kv, partials, self.fast)

        out, is_padded = self.new((rows, shape.out_width)), shape.head_dim < shape.cache_dim
        form, to = (self._floats(read_by), []) if is_padded else self._offer(out, None, read_by)
        inputs = [partials, batch.rows, args.sinks, qkv if shape.gated else None]
        self.launch(merge, (plan, form), *inputs, out, *to, self.fast)
        return out

    def _planned(self, plan: SplitKv, batch: RowInputs) -> tuple[Value, Value]:
        """Attention's (items, leaves), which a pass's like layers share."""
        if (key := (plan, batch.rows)) not in self._plans:
            rows = shape_of(batch.rows)[0]
            items = self.new((plan.results(rows), ITEM_WORDS), "int32")
            self._plans[key] = work = items, self.new((rows, LEAF_WORDS), "int32")
            self.launch(plan_work, (plan,), batch.rows, batch.table, *work, self.fast)
        return self._plans[key]

    def sample(self, args: SampleArgs, lists: Value, drawn: Value) -> None:
        count, columns = shape_of(args.draws)[0], shape_of(args.logits)[1]
        chunks = (columns + (sampling.CHUNK - 1)) // sampling.CHUNK
        sizes = sampling.CHUNK, sampling.CHUNK, sampling.GROUPS * sampling.SUMMARY
        scored = [self.new((count, chunks, size)) for size in sizes]
        settings = (self.dialect,)
        self.launch(sampling.score_chunks, settings, *args, *scored, lists)
        self.launch(sampling.draw_tokens, settings, *args, *scored, drawn)
