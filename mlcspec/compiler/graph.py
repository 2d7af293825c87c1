"""A model's Relax functions, for any device. artifact/library.py lists their signatures."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tvm import relax

from mlcspec.artifact.layout import TILE, padded
from mlcspec.artifact.library import (
    MAX_RANKED,
    ROW_FIELDS,
    Part,
    cache_shapes,
    rotary_tables,
    tables_of,
)
from mlcspec.artifact.precision import Precision, input_scales_of
from mlcspec.compiler import formulas
from mlcspec.compiler.ops import Attention, Matrix, Norm, Ops, RowInputs, Tables, Value
from mlcspec.compiler.tir import Expr, i64, size
from mlcspec.loaders.spec import ModelSpec


class Graph:
    def __init__(self, spec: ModelSpec, precision: Precision, ops: Ops) -> None:
        self.spec, self.precision, self.ops = spec, precision, ops
        self.fast_paths = ops.fast_paths(precision)
        self.width = padded(spec.hidden_size)
        self.tables = rotary_tables(spec)
        self.rotary_pairs = sum(table.pairs for table in self.tables)
        # The residual is carried in units of the branches' scale, so that matmuls can add to it
        # as they are. A norm does not notice, once its epsilon is in the same units.
        self.unit = spec.decoder.branch_scale if spec.decoder else 1.0
        self.shapes = precision.shapes(spec)
        self.shapes.pop("token_map", None)  # the host reads it
        self.parts = tuple(part for name in self.shapes for part in self._split(name))

        outputs = [name for name in self.shapes if name.endswith("output")]
        self.outputs = ["embedding"] if not spec.is_head and not outputs else outputs
        self.max_panels = self.shapes[self.outputs[0]][0] if self.outputs else 1
        self.max_rows = ops.max_rows
        if ops.max_buffer_bytes:  # a batch's logits are one buffer
            self.max_rows = min(ops.max_rows, ops.max_buffer_bytes // (4 * TILE * self.max_panels))

    def module(self) -> Any:
        if "embedding" in self.shapes:
            self._embed()
        if not self.spec.is_head:
            self._target_forward()
        elif self.spec.kind == "medusa":
            self._medusa_forward()
        else:
            self._eagle_read()
            self._eagle_forward()
            if self.spec.norms_to_score and not self.outputs:
                self._eagle_finish()
        for name in self.outputs:
            head = name.split(".")[1:2]
            self._project("_".join(["project", *head]), name)
        if self.outputs:
            self._rank()
        return self.ops.builder.get()

    def _embed(self) -> None:
        tokens = _indices("tokens", size("rows"))
        with self._function("embed", tokens):
            self._return(self.ops.embed(tokens, self._matrix("embedding")))

    def _target_forward(self) -> None:
        ops, rows, layers = self.ops, size("rows"), len(self.spec.layers)
        x, batch = floats("x", rows, self.width), self._batch(rows)
        taps = _indices("taps", size("taps"))
        features = floats("features", size("slots"), size("feature_width"))
        with self._function("forward", x, *vars(batch).values(), taps, features, cached=True):
            x = self._entered(x)
            for layer in range(layers):
                ops.tap(x, self.unit, layer, batch.rows, taps, features)
                x = self._block(layer, batch, x)
            x = ops.norm(x, self._norm("final_norm"))
            ops.tap(x, 1.0, layers, batch.rows, taps, features)
            self._return(x)

    def _eagle_read(self) -> None:
        assert self.spec.eagle
        eagle, fused = self.spec.eagle, self.spec.kind == "eagle3"
        count = eagle.feature_count if fused else 1
        features = floats("features", size("slots"), count * padded(eagle.target_hidden_size))
        slots = _indices("slots", size("rows"))
        with self._function("read", features, slots):
            state = self.ops.take(features, slots)
            if fused:
                true_size = count * eagle.target_hidden_size
                norm = self._norm("fc_norm", true_size) if eagle.norm_before_fc else None
                state = self.ops.linear(state, self._matrix("fc"), norm=norm)
            self._return(state)

    def _eagle_forward(self) -> None:
        assert self.spec.eagle
        ops, eagle, rows = self.ops, self.spec.eagle, size("rows")
        x, batch = floats("x", rows, self.width), self._batch(rows)
        states, picks = floats("states", size("sources"), self.width), _indices("picks", rows)
        with self._function("forward", x, states, picks, *vars(batch).values(), cached=True):
            state = ops.take(states, picks)
            if self.spec.kind == "eagle":
                x = ops.linear(ops.join(x, state), self._matrix("fc"), bias=self._vector("fc_bias"))
                x = self._block(0, batch, x)
            else:
                normed = ops.norm(state, self._norm("hidden_norm"))
                joined = ops.join(ops.norm(x, self._norm("layers.0.attention_norm")), normed)
                x = self._block(0, batch, normed if eagle.norm_before_residual else state, joined)
            for layer in range(1, len(self.spec.layers)):
                x = self._block(layer, batch, x)
            self._return(ops.norm(x, self._norm("final_norm")) if eagle.feed_back_normed else x)

    def _eagle_finish(self) -> None:
        hidden = floats("hidden", size("rows"), self.width)
        with self._function("finish", hidden):
            self._return(self.ops.norm(hidden, self._norm("final_norm")))

    def _medusa_forward(self) -> None:
        assert self.spec.medusa
        features = floats("features", size("slots"), self.width)
        slots = _indices("slots", size("rows"))
        with self._function("forward", features, slots):
            states = [self.ops.take(features, slots)] * self.spec.medusa.heads
            for head, state in enumerate(states):
                for layer in range(self.spec.medusa.layers):
                    name = f"heads.{head}.{layer}"
                    y = self.ops.linear(
                        state, self._matrix(name), bias=self._vector(f"{name}_bias")
                    )
                    states[head] = state = self.ops.pointwise(formulas.add_silu, state, y)
            self._return(relax.Tuple(states))

    def _project(self, function: str, matrix: str) -> None:
        hidden = floats("hidden", size("sources"), self.width)
        picks, panels = _indices("picks", size("rows")), _indices("panels", size("panels"))
        with self._function(function, hidden, picks, panels):
            norm = self._norm("final_norm") if self.spec.norms_to_score else None
            x = self.ops.take(hidden, picks)
            logits = self.ops.linear(x, self._matrix(matrix), norm=norm, panels=panels)
            logits = self._scaled(logits, self.spec.logit_scale)
            if self.spec.logit_cap:
                logits = self.ops.pointwise(formulas.SoftCap(self.spec.logit_cap), logits)
            self._return(logits)

    def _rank(self) -> None:
        rows, columns, count = size("rows"), size("columns"), size("ranked")
        logits, ids = floats("logits", rows, columns), _indices("ids", columns)
        noise, shape = _indices("noise", rows, 3), relax.Var("count", relax.ShapeType([count]))
        with self._function("rank", logits, ids, noise, shape, weighted=False):
            self._return(self.ops.rank(logits, ids, noise, count))

    def _block(
        self, index: int, batch: RowInputs, x: Value, attended: Value | None = None
    ) -> Value:
        """One layer. Attention reads `attended` in place of the normed x, if given."""
        ops, layer, at = self.ops, self.spec.layers[index], f"layers.{index}."
        normed = attended is None and at + "attention_norm" in self.shapes
        qkv = ops.linear(
            x if attended is None else attended,
            self._matrix(at + "qkv"),
            norm=self._norm(at + "attention_norm") if normed else None,
            bias=self._vector(at + "qkv_bias"),
        )
        out, bias = self._matrix(at + "attention_out"), self._vector(at + "attention_out_bias")
        mixed = self._attention(index, batch, qkv, out)

        # A matmul adds the residual itself, unless a norm stands between them.
        def added(y: Value, norm: str) -> Value:
            if not layer.out_norms:
                return y
            y = ops.norm(y, self._norm(at + norm, of_branch=True))
            return ops.pointwise(formulas.add, x, y)

        gate_up, down = self._matrix(at + "gate_up"), self._matrix(at + "down")
        norm, after, reader = self._norm(at + "mlp_norm"), f"layers.{index + 1}.", None
        if layer.out_norms:
            y = ops.linear(mixed, out, bias=bias)
        else:
            y = ops.linear(mixed, out, bias=bias, residual=x, reader=(norm, gate_up))
            if after + "attention_norm" in self.shapes:
                reader = self._norm(after + "attention_norm"), self._matrix(after + "qkv")
        x = added(y, "attention_out_norm")
        residual = None if layer.out_norms else x
        y = ops.mlp(x, norm, gate_up, layer.feed.activation, down, residual, reader)
        return added(y, "down_norm")

    def _attention(self, index: int, batch: RowInputs, qkv: Value, read_by: Matrix) -> Value:
        assert self.spec.decoder
        mixer, at = self.spec.layers[index].mixer, f"layers.{index}."
        shape = Attention(
            mixer.heads,
            mixer.kv_heads,
            mixer.head_dim,
            scale=mixer.score_scale or mixer.head_dim**-0.5,
            cap=mixer.score_cap,
            window=mixer.window,
            norm_eps=self.spec.decoder.norm_eps if mixer.qk_norm else None,
        )
        tables = Tables(self.rotary_pairs, *(self.tables[table] for table in tables_of(mixer)))
        cache = self.ops.builder.emit(self._caches[index])
        q_norm, k_norm = self._vector(at + "q_norm"), self._vector(at + "k_norm")
        return self.ops.attention(qkv, shape, q_norm, k_norm, batch, tables, cache, read_by)

    def _entered(self, embeddings: Value) -> Value:
        return self._scaled(embeddings, self.spec.embedding_scale / self.unit)

    def _scaled(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.ops.pointwise(formulas.Scale(factor), x)

    def _batch(self, rows: Expr) -> RowInputs:
        rotations = floats("rotations", rows, 2 * self.rotary_pairs)
        return RowInputs(
            _indices("rows", rows, ROW_FIELDS), _indices("table", size("seen")), rotations
        )

    @contextmanager
    def _function(
        self, name: str, *inputs: Value, cached: bool = False, weighted: bool = True
    ) -> Iterator[None]:
        state = []
        if cached:
            caches = [_tensor(shape, "int32") for shape in cache_shapes(self.spec, size("cached"))]
            self._caches = relax.Var("caches", relax.TupleType(caches))
            state.append(self._caches)
        if weighted:
            self._weights = relax.Var("weights", relax.TupleType([*map(self._type, self.parts)]))
            state.append(self._weights)
            if self.fast_paths:
                self.ops.fast = size("fast")
                state.append(self.ops.fast)
        self._variables: dict[Part, Value] = {}  # one each, so that a norm equals itself
        # With bounds, each call takes the same few buffers from the pool whatever its size.
        bounds = {"rows": self.max_rows, "panels": self.max_panels, "ranked": MAX_RANKED}
        attributes = {
            "num_input": len(inputs),  # the VM does not check the arguments after these
            "tir_var_upper_bound": bounds | {"columns": TILE * self.max_panels},
            "relax.memory_plan_dynamic_func_output": True,
        }
        with self.ops.builder.function(name, [*inputs, *state], attributes, pure=False):
            yield

    def _return(self, value: Value) -> None:
        self.ops.builder.emit_func_output(value)

    def _split(self, name: str) -> list[Part]:
        length, *tile_shape = self.shapes[name]
        step = length
        if tile_shape and self.ops.max_buffer_bytes:  # gate and up panels stay in pairs
            step = self.ops.max_buffer_bytes // (4 * tile_shape[0] * tile_shape[1]) // 2 * 2
        return [Part(name, start, min(start + step, length)) for start in range(0, length, step)]

    def _type(self, part: Part) -> Any:
        tile_shape = self.shapes[part.tensor][1:]
        return _tensor((part.stop - part.start, *tile_shape), "int32" if tile_shape else "float32")

    def _parts(self, name: str) -> tuple[tuple[Part, Value], ...]:
        found = {part: index for index, part in enumerate(self.parts) if part.tensor == name}
        for part, index in found.items():
            if part not in self._variables:
                self._variables[part] = self.ops.builder.emit(self._weights[index])
        return tuple((part, self._variables[part]) for part in found)

    def _matrix(self, name: str) -> Matrix:
        (panels, bands, words), kind = self.shapes[name], self.precision.of(name)
        groups = bands * (words // kind.tile_words)
        return Matrix(panels, groups, kind, self._parts(name), self._vector(input_scales_of(name)))

    def _vector(self, name: str) -> Value | None:
        return self._parts(name)[0][1] if name in self.shapes else None

    def _norm(self, name: str, true_size: int | None = None, *, of_branch: bool = False) -> Norm:
        assert self.spec.decoder and name in self.shapes
        eps = self.spec.decoder.norm_eps / (1 if of_branch else self.unit**2)
        return Norm(self._vector(name), true_size or self.spec.hidden_size, eps)


def _tensor(shape: Sequence[Expr], dtype: str) -> Any:
    return relax.TensorType([i64(extent) for extent in shape], dtype)


def floats(name: str, *shape: Expr) -> Value:
    return relax.Var(name, _tensor(shape, "float32"))


def _indices(name: str, *shape: Expr) -> Value:
    return relax.Var(name, _tensor(shape, "int32"))
