"""The operations that model graphs are written in. Each device turns them into its own kernels.

Every one is row-invariant: a row's bits do not depend on the other rows, or on their number.
Activations are float32 [rows, width], with the width padded to a multiple of 32 by zeros.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, Literal, NamedTuple, TypeAlias

from tvm import relax, tirx

from mlcspec.artifact.layout import Quantization, padded
from mlcspec.artifact.library import KvDtype, TensorSlice, cache_words
from mlcspec.artifact.recurrence import recurrent_shapes
from mlcspec.compiler.tir import Expr, build_kernel, i64
from mlcspec.spec import layers

Value: TypeAlias = Any  # a Relax variable


@dataclass(frozen=True)
class Matrix:
    """A segment of a stored matrix, and through `below` the later ones."""

    out_tiles: int
    in_tiles: int
    quantization: Quantization
    parts: tuple[
        tuple[TensorSlice, Value], ...
    ]  # each an even number of output tiles, but for the last
    input_scales: Value | None = None  # if it is rotated
    input_order: Value | None = None  # if it is permuted
    below: "Matrix | None" = None

    def segments(self, first: int = 0) -> Iterator[tuple[int, "Matrix"]]:
        """Each on its own, after its first output tile."""
        yield first, replace(self, below=None)
        if self.below:
            yield from self.below.segments(first + self.out_tiles)

    @property
    def all_out_tiles(self) -> int:
        return self.out_tiles + (self.below.all_out_tiles if self.below else 0)


@dataclass(frozen=True)
class Norm:
    """RMS norm. The mean is over `size` values, since the rest are padding.

    With a bias it is a LayerNorm, which no other operation can take as its `norm`.
    """

    weight: Value
    size: int
    eps: float
    bias: Value | None = None


Reader: TypeAlias = tuple[Norm, Matrix]  # a later product, and the norm before it


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    cap: float | None
    window: int  # 0: unlimited
    norm_eps: float | None  # of the q and k norms, if there are any
    gated: bool = False  # the output is multiplied by the sigmoid of qkv's last columns
    value_norm: bool = False  # by head, with no weight
    # With "qk", the values are the keys as projected. With "q", the cache is only read.
    projected: Literal["qkv", "qk", "q"] = "qkv"
    sinks: bool = False  # each head's softmax has one more logit, which has no value
    cache_dtype: KvDtype = "float16"

    @property
    def first_value(self) -> int:
        """Among the heads of qkv."""
        return self.heads + self.kv_heads * (self.projected == "qkv")

    @property
    def first_gate(self) -> int:
        return self.heads + self.kv_heads * (len(self.projected) - 1)

    @property
    def qkv_width(self) -> int:
        return padded((self.first_gate + self.heads * self.gated) * self.head_dim)

    @property
    def norms(self) -> tuple[str, ...]:
        """The weights that it takes."""
        return () if self.norm_eps is None else ("q_norm", "k_norm")[: len(self.projected)]

    @property
    def out_width(self) -> int:
        return padded(self.heads * self.head_dim)

    @property
    def cache_dim(self) -> int:
        return padded(self.head_dim)

    @property
    def int8(self) -> bool:
        return self.cache_dtype == "int8"

    @property
    def cache_words(self) -> int:
        return cache_words(self.head_dim, self.cache_dtype)

    @property
    def hadamard(self) -> int:
        """An int8 cache's heads are rotated in runs of so many values, which spreads outliers."""
        return math.gcd(self.cache_dim, 128)

    def queries_shape(self, rows: Expr) -> tuple[Expr, ...]:
        return rows, self.heads, self.cache_dim


@dataclass(frozen=True)
class Tables:
    """The pairs of all rotary tables together, and the first of those that turn q and k."""

    pairs: int
    query: int = 0
    key: int = 0


@dataclass(frozen=True)
class RowInputs:
    """See artifact/library.py."""

    rows: Value
    table: Value
    rotations: Value


class AttentionArgs(NamedTuple):
    qkv: Value
    shape: AttentionShape
    q_norm: Value | None
    k_norm: Value | None
    batch: RowInputs
    tables: Tables
    cache: Value
    sinks: Value | None = None  # float32 [padded(heads)], neither scaled nor capped
    scales: Value | None = None  # of an int8 cache


@dataclass(frozen=True, kw_only=True)
class DeltaNetShape(layers.DeltaNet):
    norm_eps: float

    @property
    def head_channels(self) -> int:
        """Of the convolution, that one value head reads."""
        return 2 * self.key_dim + self.value_dim

    @property
    def state_shape(self) -> tuple[int, int]:
        return self.value_heads, recurrent_shapes(self.key_dim, self.value_dim, self.taps)[0]

    @property
    def replay_shape(self) -> tuple[int, int]:
        return self.value_heads, recurrent_shapes(self.key_dim, self.value_dim, self.taps)[1]

    def column(self, key_head: Expr, value_head: Expr, channel: Expr) -> Expr:
        """Where a head's channel is in qkv."""
        keys = self.key_heads * self.key_dim
        q_or_k = key_head * self.key_dim + tirx.Select(
            channel < self.key_dim, channel, channel + (keys - self.key_dim)
        )
        v = value_head * self.value_dim + channel + 2 * (keys - self.key_dim)
        return tirx.Select(channel < 2 * self.key_dim, q_or_k, v)


@dataclass(frozen=True)
class DeltaWeights:
    conv: Value  # [taps * channels]. The last tap meets the row itself
    decay: Value  # by value head: a state shrinks by exp(decay * softplus(a + dt_bias))
    dt_bias: Value
    norm: Value  # [value_dim]


@dataclass(frozen=True, kw_only=True)
class ConvolutionShape(layers.Convolution):
    """`base` is [2 * taps, padded hidden], and a row of `terms` is [2 * taps, groups]."""

    hidden: int

    @property
    def groups(self) -> int:
        return self.hidden // self.group

    @property
    def terms_width(self) -> int:
        return padded(2 * self.taps * self.groups)


@dataclass(frozen=True)
class Walks:
    """See artifact/recurrence.py."""

    walks: Value
    steps: Value


@dataclass(frozen=True)
class Mixture:
    """Gated MLPs of one width, whose matrices are stacked along their outputs.

    A row takes the `chosen` with the best scores, the lowest first among equals, weighted by their
    softmax. The `shared` follow those in the stack, and every row takes them, weighted by the
    sigmoid of one more score.
    """

    experts: int
    chosen: int
    shared: int = 0
    normalized: bool = True  # whether the softmax is over the chosen alone
    activation: str = "silu"

    @property
    def stacked(self) -> int:
        return self.experts + self.shared

    @property
    def taken(self) -> int:
        return self.chosen + self.shared

    @property
    def score_width(self) -> int:
        return padded(self.experts + bool(self.shared))


class SampleArgs(NamedTuple):
    logits: Value
    out_tiles: Value
    ids: Value
    draws: Value


class Ops(ABC):
    max_rows: int
    max_buffer_bytes: int | None = None
    rowwise: ModuleType  # the device's kernels for take, join, columns and the like
    recurrence: ModuleType  # and for delta_net
    sampling: ModuleType

    def __init__(self) -> None:
        self.builder = relax.BlockBuilder()
        self.fast: Value = i64(1)  # whether the function being built may take the fast kernels
        self.kv_cache_dtype: KvDtype = "float16"  # of the library being built
        self._kernels: dict[Hashable, Any] = {}

    def fast_paths(self) -> tuple[str, ...]:
        """For the manifest: what `fast` turns on, if anything."""
        return ()

    def new(self, shape: Sequence[Expr], dtype: str = "float32") -> Value:
        extents = relax.ShapeExpr([i64(extent) for extent in shape])
        return self.builder.emit(relax.op.builtin.alloc_tensor(extents, dtype, 0))

    def launch(self, body: Callable[..., None], settings: tuple[Any, ...], *args: Any) -> None:
        """Call the kernel `body(*settings)`, built once, on the arguments that are not None."""
        if (body, settings) not in self._kernels:
            name = f"{body.__name__}_{len(self._kernels)}"
            kernel = build_kernel(name, body, *settings)
            self._kernels[body, settings] = self.builder.add_func(kernel, name)
        given = [i64(arg) if isinstance(arg, int) else arg for arg in args if arg is not None]
        self.builder.emit(relax.Call(self._kernels[body, settings], given))

    def _emit(
        self,
        body: Callable[..., None],
        settings: tuple[Any, ...],
        inputs: Sequence[Value | None],
        shape: Sequence[Expr],
        dtype: str = "float32",
    ) -> Value:
        """Launch a kernel whose last argument is its new result."""
        out = self.new(shape, dtype)
        self.launch(body, settings, *inputs, out)
        return out

    @abstractmethod
    def embed(self, tokens: Value, matrix: Matrix) -> Value:
        """The dequantized rows of `matrix`."""

    def take(self, source: Value, picks: Value) -> Value:
        """source[picks]"""
        width = shape_of(source)[1]
        return self._emit(self.rowwise.take, (width,), [source, picks], (shape_of(picks)[0], width))

    def join(self, *parts: Value) -> Value:
        """Activations of one width, side by side."""
        (rows, width), count = shape_of(parts[0]), len(parts)
        return self._emit(self.rowwise.join, (width, count), parts, (rows, count * width))

    def columns(self, x: Value, first: int, width: int) -> Value:
        """x[:, first : first + width]. Both are multiples of 32."""
        rows, whole = shape_of(x)
        y = self.new((rows, width))
        self.launch(self.rowwise.columns, (whole, width), x, y, first)
        return y

    def _in_order(self, x: Value, norm: Norm | None, matrix: Matrix) -> tuple[Value, Norm | None]:
        """The inputs of a segment's columns, and the norm that is still to be applied."""
        if matrix.input_order is None:
            return x, norm
        inputs = [self.norm(x, norm) if norm else x, matrix.input_order]
        return self._emit(self.rowwise.permute, (shape_of(x)[1],), inputs, shape_of(x)), None

    def pointwise(self, formula: Callable[..., Expr], *inputs: Value) -> Value:
        """formula(exp, *elements), from formulas.py. The width may vary from call to call.

        Any input but the first may be a vector, which serves every row.
        """
        settings = (formula, tuple(len(shape_of(x)) for x in inputs))
        return self._emit(self.rowwise.pointwise, settings, inputs, shape_of(inputs[0]))

    def convolve(
        self,
        x: Value,
        shape: ConvolutionShape,
        terms: Value,
        base: Value,
        places: Value,
        residual: Value | None = None,
    ) -> Value:
        """Over each block of rows, with zeros before it. `places` has each row's in its block.

        With a residual it is a branch's second convolution, and is added to that.
        """
        inputs = [x, terms, base, places, residual]
        return self._emit(self.rowwise.convolve, (shape, residual is not None), inputs, shape_of(x))

    def keep_best(self, logits: Value, drawn: Value, least: Value) -> Value:
        """Rule out each row's logits that are below the one whose bits are drawn[least[row]]."""
        return self._emit(self.rowwise.keep_best, (), [logits, drawn, least], shape_of(logits))

    def norm(self, x: Value, norm: Norm) -> Value:
        settings = (shape_of(x)[1], norm.size, norm.eps)
        kernel = self.rowwise.norm if norm.bias is None else self.rowwise.layer_norm
        return self._emit(kernel, settings, [x, norm.weight, norm.bias], shape_of(x))

    @abstractmethod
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
        """norm(x) @ matrix.T + bias + residual; only the listed output tiles, if given.

        `reader` is a hint: it will read the result.
        """

    @abstractmethod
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
        """down(activation(gate(norm(x))) * up(norm(x))) + residual"""

    @abstractmethod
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
        """The weighted sum, best first, of what each row's experts make of norm(x), + residual.

        `scales` has a further factor for each expert that is not shared. `biases` are those of
        gate_up and down, in the order of their output tiles.
        """

    def delta_net(
        self,
        qkvz: Value,
        gates: Value,
        shape: DeltaNetShape,
        weights: DeltaWeights,
        walks: Walks,
        states: Value,
        replay: Value,
    ) -> Value:
        """norm(recurrence(convolution(qkv))) * silu(z). `gates` has every head's a, then its b."""
        inputs = [qkvz, gates, *vars(weights).values(), *vars(walks).values(), states, replay]
        out_shape = (shape_of(qkvz)[0], shape.value_width)
        return self._emit(self.recurrence.delta_net, (shape,), inputs, out_shape)

    @abstractmethod
    def attention(self, args: AttentionArgs, read_by: Matrix) -> Value:
        """Norm and rotate q and k, cache every row's k and v, then attend to the cache alone.

        `read_by` will multiply the result.
        """

    def tap(
        self, x: Value, scale: float, layer: int, rows: Value, taps: Value, features: Value
    ) -> None:
        """For each j with taps[j] == layer, write scale * x to block j of `features`, by slot."""
        self.launch(self.rowwise.tap, (shape_of(x)[1], scale), x, rows, taps, features, layer)

    @abstractmethod
    def sample(self, args: SampleArgs, lists: Value, drawn: Value) -> None:
        """See artifact/sampling.py."""

    def follow(self, drawn: Value, places: Value, vocabulary: int) -> Value:
        """The tokens drawn[places], held within the vocabulary."""
        inputs = [drawn, places]
        return self._emit(self.sampling.follow, (vocabulary,), inputs, shape_of(places), "int32")


def shape_of(value: Value) -> list[Any]:
    """Extents: Python integers where they are constant."""
    return [getattr(extent, "value", extent) for extent in value.ty.shape.values]
