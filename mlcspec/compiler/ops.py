"""The operations that model graphs are written in. Each device turns them into its own kernels.

Every one is row-invariant: a row's bits do not depend on the other rows, or on their number.
Activations are float32 [rows, width], with the width padded to a multiple of 32 by zeros.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeAlias

from tvm import relax

from mlcspec.artifact.layout import Quantization, padded
from mlcspec.artifact.library import Part
from mlcspec.artifact.precision import Precision
from mlcspec.compiler.tir import Expr, build_kernel, i64

Value: TypeAlias = Any  # a Relax variable


@dataclass(frozen=True)
class Matrix:
    panels: int
    groups: int
    quantization: Quantization
    parts: tuple[tuple[Part, Value], ...]  # each an even number of panels, but for the last
    input_scales: Value | None = None  # if it is rotated


@dataclass(frozen=True)
class Norm:
    """RMS norm. The mean is over `size` values, since the rest are padding."""

    weight: Value
    size: int
    eps: float


Reader: TypeAlias = tuple[Norm, Matrix]  # a later product, and the norm before it


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    cap: float | None
    window: int  # 0: unlimited
    norm_eps: float | None  # of the q and k norms, if there are any

    @property
    def qkv_width(self) -> int:
        return padded((self.heads + 2 * self.kv_heads) * self.head_dim)

    @property
    def out_width(self) -> int:
        return padded(self.heads * self.head_dim)

    @property
    def cache_dim(self) -> int:
        return padded(self.head_dim)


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


class Ops(ABC):
    max_rows: int
    max_buffer_bytes: int | None = None
    rowwise: ModuleType  # the device's kernels for take, join, pointwise, norm and tap

    def __init__(self) -> None:
        self.builder = relax.BlockBuilder()
        self.fast: Value = i64(1)  # whether the function being built may take the fast kernels
        self._kernels: dict[Hashable, Any] = {}

    def fast_paths(self, precision: Precision) -> tuple[str, ...]:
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

    def join(self, left: Value, right: Value) -> Value:
        """Two activations of one width, side by side."""
        rows, width = shape_of(left)
        return self._emit(self.rowwise.join, (width,), [left, right], (rows, 2 * width))

    def pointwise(self, formula: Callable[..., Expr], *inputs: Value) -> Value:
        """formula(exp, *elements), from formulas.py. The width may vary from call to call."""
        settings = (formula, len(inputs))
        return self._emit(self.rowwise.pointwise, settings, inputs, shape_of(inputs[0]))

    def norm(self, x: Value, norm: Norm) -> Value:
        settings = (shape_of(x)[1], norm.size, norm.eps)
        return self._emit(self.rowwise.norm, settings, [x, norm.weight], shape_of(x))

    @abstractmethod
    def linear(
        self,
        x: Value,
        matrix: Matrix,
        *,
        norm: Norm | None = None,
        bias: Value | None = None,
        residual: Value | None = None,
        panels: Value | None = None,
        reader: Reader | None = None,
    ) -> Value:
        """norm(x) @ matrix.T + bias + residual; only the listed panels' outputs, if given.

        `reader` is a hint: it will read the result.
        """

    @abstractmethod
    def mlp(
        self,
        x: Value,
        norm: Norm,
        gate_up: Matrix,
        activation: str,
        down: Matrix,
        residual: Value | None,
        reader: Reader | None = None,
    ) -> Value:
        """down(activation(gate(norm(x))) * up(norm(x))) + residual"""

    @abstractmethod
    def attention(
        self,
        qkv: Value,
        shape: Attention,
        q_norm: Value | None,
        k_norm: Value | None,
        batch: RowInputs,
        tables: Tables,
        cache: Value,
        read_by: Matrix,
    ) -> Value:
        """Norm and rotate q and k, cache every row's k and v, then attend to the cache alone.

        `read_by` will multiply the result.
        """

    def tap(
        self, x: Value, scale: float, layer: int, rows: Value, taps: Value, features: Value
    ) -> None:
        """For each j with taps[j] == layer, write scale * x to block j of `features`, by slot."""
        self.launch(self.rowwise.tap, (shape_of(x)[1], scale), x, rows, taps, features, layer)

    @abstractmethod
    def rank(self, logits: Value, ids: Value, noise: Value, count: Expr) -> Value:
        """See artifact/library.py."""


def shape_of(value: Value) -> list[Any]:
    """Extents: Python integers where they are constant."""
    return [getattr(extent, "value", extent) for extent in value.ty.shape.values]
