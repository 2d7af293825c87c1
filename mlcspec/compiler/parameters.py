"""A model's stored tensors, as the arguments of its functions."""

from collections.abc import Sequence
from typing import Any

from tvm import relax

from mlcspec.artifact.layout import TILE, stored_width
from mlcspec.artifact.library import TensorSlice
from mlcspec.artifact.quant_config import (
    QuantConfig,
    input_order_of,
    input_scales_of,
    is_input_order,
)
from mlcspec.compiler.ops import Matrix, Norm, Ops, Value
from mlcspec.compiler.tir import Expr, i64
from mlcspec.spec.model import MTP, TOKEN_TABLE, ModelSpec

_READ_BY_HOST = ("token_map", TOKEN_TABLE, "patch_positions", "merged_shift", "merged_scale")


class Parameters:
    def __init__(
        self, stored: ModelSpec, quant_config: QuantConfig, ops: Ops, own_draft: bool
    ) -> None:
        """Those of the model that is stored, or else of its own draft."""
        self.spec = spec = stored.own_draft() if own_draft else stored
        self.prefix = MTP * own_draft
        self._quant_config, self._ops, self._matrices = quant_config, ops, stored.matrices()
        self.shapes = {
            name.removeprefix(self.prefix): shape
            for name, shape in quant_config.shapes(stored).items()
            if name.startswith(MTP) == own_draft and name not in _READ_BY_HOST
        }
        self.parts = tuple(part for name in self.shapes for part in self._split(name))
        # The residual is carried in units of the branches' scale, so that matmuls can add to it
        # as they are. A norm does not notice, once its epsilon is in the same units.
        self.unit = spec.decoder.branch_scale if spec.decoder else 1.0

    def __contains__(self, name: str) -> bool:
        return name in self.shapes

    def declare(self) -> Value:
        """The argument of a new function."""
        self._argument = relax.Var("weights", relax.TupleType([*map(self._type, self.parts)]))
        self._variables: dict[TensorSlice, Value] = {}  # one each, so that a norm equals itself
        return self._argument

    def matrix(self, name: str) -> Matrix:
        tensor, matrix = self._matrices[self.prefix + name], None
        for segment in reversed(self._quant_config.segments(self.prefix + name, tensor)):
            own = segment.name.removeprefix(self.prefix)
            matrix = Matrix(
                len(segment.out_tiles),
                stored_width(tensor) // TILE,
                segment.quantization,
                self._values(own),
                self.vector(input_scales_of(own)),
                self.vector(input_order_of(own)),
                below=matrix,
            )
        assert matrix
        return matrix

    def vector(self, name: str) -> Value | None:
        return self._values(name)[0][1] if name in self else None

    def norm(self, name: str, true_size: int | None = None, *, unit: float | None = None) -> Norm:
        """Of the residual, unless its input has another `unit`."""
        assert self.spec.decoder and name in self
        eps = self.spec.decoder.norm_eps / (unit or self.unit) ** 2
        size = true_size or self.spec.hidden_size
        return Norm(self.vector(name), size, eps, self.vector(f"{name}_bias"))

    def _split(self, name: str) -> list[TensorSlice]:
        length, *tile_shape = self.shapes[name]
        step = length
        if tile_shape and self._ops.max_buffer_bytes:  # gate and up tiles stay in pairs
            step = self._ops.max_buffer_bytes // (4 * tile_shape[0] * tile_shape[1]) // 2 * 2
        starts = range(0, length, step)
        return [
            TensorSlice(self.prefix + name, start, min(start + step, length)) for start in starts
        ]

    def _type(self, part: TensorSlice) -> Any:
        tile_shape = self.shapes[part.tensor.removeprefix(self.prefix)][1:]
        shape = (part.stop - part.start, *tile_shape)
        return tensor_type(
            shape, "int32" if tile_shape or is_input_order(part.tensor) else "float32"
        )

    def _values(self, name: str) -> tuple[tuple[TensorSlice, Value], ...]:
        found = {part: i for i, part in enumerate(self.parts) if part.tensor == self.prefix + name}
        for part, index in found.items():
            if part not in self._variables:
                self._variables[part] = self._ops.builder.emit(self._argument[index])
        return tuple((part, self._variables[part]) for part in found)


def tensor_type(shape: Sequence[Expr], dtype: str) -> Any:
    return relax.TensorType([i64(extent) for extent in shape], dtype)


def floats(name: str, *shape: Expr) -> Value:
    return relax.Var(name, tensor_type(shape, "float32"))


def indices(name: str, *shape: Expr) -> Value:
    return relax.Var(name, tensor_type(shape, "int32"))
