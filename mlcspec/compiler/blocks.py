"""A decoder's layers, in the operations of ops.py, for one function's batch."""

from collections.abc import Callable
from dataclasses import asdict, replace

from tvm import relax

from mlcspec.artifact import library
from mlcspec.artifact.recurrence import STEP_FIELDS
from mlcspec.compiler import formulas
from mlcspec.compiler.ops import (
    AttentionArgs,
    AttentionShape,
    ConvolutionShape,
    DeltaNetShape,
    DeltaWeights,
    Mixture,
    Norm,
    Ops,
    Reader,
    RowInputs,
    Tables,
    Value,
    Walks,
)
from mlcspec.compiler.parameters import Parameters, floats, indices, tensor_type
from mlcspec.compiler.tir import Expr, size
from mlcspec.spec import layers


class DecoderLayers:
    """`batch` and `caches` are the function's arguments, as artifact/library.py describes them."""

    def __init__(self, ops: Ops, weights: Parameters, rows: Expr) -> None:
        assert weights.spec.decoder
        self._ops, self._weights, self._spec = ops, weights, (spec := weights.spec)
        self._eps, self._tables = weights.spec.decoder.norm_eps, library.rotary_tables(spec)
        self._pairs = sum(table.pairs for table in self._tables)

        self.rows, seen = indices("rows", rows, library.ROW_FIELDS), size("seen")
        rotations = floats("rotations", rows, 2 * self._pairs)
        self._full = self._windowed = RowInputs(self.rows, indices("table", seen), rotations)
        self.batch = [*vars(self._full).values()]
        if spec.has_two_views:
            pooled = indices("window_rows", rows, library.ROW_FIELDS), indices("window_table", seen)
            self._windowed = replace(self._full, rows=pooled[0], table=pooled[1])
            self.batch += pooled
        if spec.has_convolutions:
            self._places = indices("places", rows)
            self.batch.append(self._places)
        if spec.is_recurrent:
            walks, steps = size("walks"), size("steps")
            self._walks = Walks(indices("walks", walks, 2), indices("steps", steps, STEP_FIELDS))
            self.batch += vars(self._walks).values()
        if spec.token_width:
            self._token_inputs = floats("token_inputs", rows, spec.token_width)
            self.batch.append(self._token_inputs)

        kv = library.cache_shapes(spec, size("cached"), size("window_slots"), ops.kv_cache_dtype)
        self._first_state = len(kv)
        states = library.state_shapes(spec, size("states"), size("replayed"))
        types = [tensor_type(s, "int32") for s in kv] + [tensor_type(s, "float32") for s in states]
        self.caches = relax.Var("caches", relax.TupleType(types))

    def layer(
        self, index: int, x: Value, attended: Value | None = None, *, embedded: Value | None = None
    ) -> Value:
        """Its mixer reads `attended` in place of the normed x, if given.

        `embedded` is the first layer's x, which a layer with an embedding of its own needs.
        """
        ops, weights, at = self._ops, self._weights, f"layers.{index}."
        layer = self._spec.layers[index]
        if layer.convolution:
            return self._layer_with_convolutions(index, layer.convolution, x)
        mixed = self.mix(index, x, attended)
        out, bias = weights.matrix(at + "attention_out"), weights.vector(at + "attention_out_bias")

        # A matmul adds the residual itself, unless a norm stands between them.
        if layer.out_norms:
            x = self._added(x, ops.linear(mixed, out, bias=bias), at + "attention_out_norm")
            x = self._added(x, self._feed(index, x, residual=None), at + "down_norm")
        elif layer.norms_last:
            x = ops.linear(mixed, out, bias=bias, residual=x)
            x = ops.norm(x, weights.norm(at + "attention_out_norm"))
            x = ops.norm(self._feed(index, x, residual=x), weights.norm(at + "down_norm"))
        else:
            reader = self._reader(at + "mlp_norm", at + "gate_up")
            x = ops.linear(mixed, out, bias=bias, residual=x, reader=reader)
            x = self._feed(index, x, residual=x)
        if layer.token_size:
            x = self._added(x, self._token_branch(index, x, embedded), at + "token_out_norm")
        if layer.scaled:
            x = ops.pointwise(formulas.multiply, x, weights.vector(at + "scale"))
        return x

    def mix(self, index: int, x: Value, attended: Value | None = None) -> Value:
        """A layer as far as its mixer, which fills its cache."""
        ops, weights, at = self._ops, self._weights, f"layers.{index}."
        x, norm = self._read(x, at + "attention_norm") if attended is None else (attended, None)
        bias = weights.vector(at + "qkv_bias")
        qkv = ops.linear(x, weights.matrix(at + "qkv"), norm=norm, bias=bias)
        if isinstance(mixer := self._spec.layers[index].mixer, layers.Attention):
            return self._attention(index, mixer, qkv)
        gates = ops.linear(x, weights.matrix(at + "state_gates"), norm=norm)
        return self._delta_net(index, mixer, qkv, gates)

    def _layer_with_convolutions(self, index: int, settings: layers.Convolution, x: Value) -> Value:
        ops, weights, at = self._ops, self._weights, f"layers.{index}."
        shape = ConvolutionShape(**asdict(settings), hidden=self._spec.hidden_size)

        def add(x: Value, name: str, branch: Callable[[Value], Value]) -> Value:
            normed = ops.norm(x, weights.norm(f"{at}{name}_norm"))
            terms = ops.linear(normed, weights.matrix(f"{at}{name}_conv"))
            given = shape, terms, weights.vector(f"{at}{name}_conv_base"), self._places
            return ops.convolve(branch(ops.convolve(normed, *given)), *given, residual=x)

        def attend(read: Value) -> Value:
            out, bias = (
                weights.matrix(at + "attention_out"),
                weights.vector(at + "attention_out_bias"),
            )
            return ops.linear(self.mix(index, x, read), out, bias=bias)

        def feed(read: Value) -> Value:
            gate_up, down = weights.matrix(at + "gate_up"), weights.matrix(at + "down")
            return ops.mlp(
                read, None, gate_up, self._spec.layers[index].feed.activation, down, None
            )

        return add(add(x, "attention", attend), "mlp", feed)

    def _attention(self, index: int, mixer: layers.Attention, qkv: Value) -> Value:
        weights, at = self._weights, f"layers.{index}."
        shape = AttentionShape(
            mixer.heads,
            mixer.kv_heads,
            mixer.head_dim,
            scale=mixer.score_scale or mixer.head_dim**-0.5,
            cap=mixer.score_cap,
            window=mixer.window,
            norm_eps=self._eps if mixer.qk_norm else None,
            gated=mixer.gated,
            value_norm=mixer.value_norm,
            projected=mixer.projected,
            sinks=mixer.sinks,
            cache_dtype=self._ops.kv_cache_dtype,
        )
        tables = Tables(self._pairs, *(self._tables[table] for table in library.tables_of(mixer)))
        cached = [*library.cached_layers(self._spec)]
        place = cached.index(library.cache_owners(self._spec)[index])
        cache, scales = self._cache(place), self._cache(len(cached) + place) if shape.int8 else None
        q_norm, k_norm = weights.vector(at + "q_norm"), weights.vector(at + "k_norm")
        batch = self._windowed if mixer.window else self._full
        sinks = weights.vector(at + "sinks")
        args = AttentionArgs(qkv, shape, q_norm, k_norm, batch, tables, cache, sinks, scales)
        return self._ops.attention(args, weights.matrix(at + "attention_out"))

    def _delta_net(self, index: int, mixer: layers.DeltaNet, qkv: Value, gates: Value) -> Value:
        names = ("convolution", "decay", "decay_bias", "state_norm")
        weights = DeltaWeights(*(self._weights.vector(f"layers.{index}.{name}") for name in names))
        earlier = sum(isinstance(each.mixer, layers.DeltaNet) for each in self._spec.layers[:index])
        first = self._first_state + 2 * earlier
        # The kernels scale q and take the norm's mean by the padded sizes, which the norm undoes.
        stored = mixer.stored
        eps = self._eps * (mixer.key_dim * mixer.value_dim / (stored.key_dim * stored.value_dim))
        shape, held = DeltaNetShape(**asdict(stored), norm_eps=eps), (first, first + 1)
        return self._ops.delta_net(qkv, gates, shape, weights, self._walks, *map(self._cache, held))

    def _feed(self, index: int, x: Value, residual: Value | None) -> Value:
        ops, weights, at = self._ops, self._weights, f"layers.{index}."
        layer = self._spec.layers[index]
        if isinstance(feed := layer.feed, layers.Experts):
            return self._experts(at, feed, x, residual, own_norms=False)
        after, reader = f"layers.{index + 1}.", None
        if residual is not None:
            reader = self._reader(after + "attention_norm", after + "qkv")
        (read, norm), down = self._read(x, at + "mlp_norm"), weights.matrix(at + "down")
        if feed.gated:
            gate_up = weights.matrix(at + "gate_up")
            y = ops.mlp(read, norm, gate_up, feed.activation, down, residual, reader)
        else:
            up_bias, down_bias = weights.vector(at + "up_bias"), weights.vector(at + "down_bias")
            y = ops.linear(read, weights.matrix(at + "up"), norm=norm, bias=up_bias)
            y = ops.pointwise(formulas.ACTIVATIONS[feed.activation], y)
            y = ops.linear(y, down, bias=down_bias, residual=residual, reader=reader)
        if not layer.experts:
            return y
        y = ops.norm(y, weights.norm(at + "mlp_out_norm", unit=1))
        theirs = self._experts(at, layer.experts, x, None, own_norms=True)
        return self._added(y, theirs, at + "experts_out_norm")

    def _experts(
        self, at: str, feed: layers.Experts, x: Value, residual: Value | None, own_norms: bool
    ) -> Value:
        ops, weights = self._ops, self._weights
        before_router, before = ("router_norm", "experts_norm") if own_norms else ["mlp_norm"] * 2
        router, bias = weights.matrix(at + "router"), weights.vector(at + "router_bias")
        scores = ops.linear(x, router, norm=weights.norm(at + before_router), bias=bias)
        mixture = Mixture(feed.count, feed.chosen, feed.shared, feed.normalized, feed.activation)
        norm = weights.norm(at + before)
        gate_up, down = weights.matrix(at + "experts_gate_up"), weights.matrix(at + "experts_down")
        biases = tuple(weights.vector(f"{at}experts_{name}_bias") for name in ("gate_up", "down"))
        scales = weights.vector(at + "experts_scales")
        extras: dict[str, Value] = {"scales": scales, "biases": biases, "residual": residual}
        return ops.experts(x, norm, scores, mixture, gate_up, down, **extras)

    def _token_branch(self, index: int, x: Value, embedded: Value) -> Value:
        """The token's own embedding and one made of `embedded`, gated by the residual."""
        ops, weights, at = self._ops, self._weights, f"layers.{index}."
        layer, width = self._spec.layers[index], self._spec.token_width // len(self._spec.layers)
        unit = self._spec.hidden_size**-0.5
        norm = weights.norm(at + "token_in_norm", layer.token_size, unit=unit)
        made = ops.norm(ops.linear(embedded, weights.matrix(at + "token_in")), norm)
        own = ops.columns(self._token_inputs, index * width, width)
        gate = ops.linear(x, weights.matrix(at + "token_gate"))
        both = ops.pointwise(formulas.add, made, own)
        gated = ops.pointwise(formulas.Gated(layer.feed.activation), gate, both)
        return ops.linear(gated, weights.matrix(at + "token_out"))

    def _added(self, x: Value, branch: Value, norm: str) -> Value:
        normed = self._ops.norm(branch, self._weights.norm(norm, unit=1))
        return self._ops.pointwise(formulas.add, x, normed)

    def _read(self, x: Value, name: str) -> tuple[Value, Norm | None]:
        """What a branch reads, and the norm that its matmul is still to apply."""
        norm = self._weights.norm(name) if name in self._weights else None
        return (self._ops.norm(x, norm), None) if norm and norm.bias is not None else (x, norm)

    def _reader(self, norm: str, matrix: str) -> Reader | None:
        weights = self._weights
        fuses = norm in weights and matrix in weights and f"{norm}_bias" not in weights
        return (weights.norm(norm), weights.matrix(matrix)) if fuses else None

    def _cache(self, index: int) -> Value:
        return self._ops.builder.emit(self.caches[index])
