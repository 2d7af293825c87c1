"""The quantization of each of a model's matrices."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from mlcspec.artifact.layout import (
    FORMATS,
    NATIVE,
    Quantization,
    find_quantization,
    segment_step,
    stored_out_tiles,
    stored_shape,
    stored_width,
)
from mlcspec.errors import MlcspecError
from mlcspec.loaders.checkpoint import listed
from mlcspec.spec.layers import TensorSpec
from mlcspec.spec.model import TOKEN_ROWS, TOKEN_TABLE, ModelSpec

DEFAULT_QUANTIZATION = "q4"
# An encoder's. At 8 bits a vector keeps its direction, but close scores would change places.
ENCODER_QUANTIZATIONS = {"embed": "q8", "rerank": "q0f16"}
# Whatever the rest is quantized to. The first two are tiny, and a choice or an exponential hangs on
# them. Of the third a token reads only its own output tile.
_FIXED = {"router": "q0f16", "state_gates": "q0f16", TOKEN_TABLE: "q8f16_1"}
_FIXED["dense"] = "q0f32"  # an encoder's head, which takes one row for a whole text
_LOOKED_UP = ("embedding", TOKEN_TABLE)  # by row
_SCORING = ("output", "clusters")  # read by a list of output tiles
_INPUT_ORDER = "_input_order"


def input_scales_of(matrix: str) -> str:
    """The name of the vector that a rotated matrix's inputs are multiplied by."""
    return f"{matrix}_input_scales"


def input_order_of(matrix: str) -> str:
    """The name of the integers that say which input each column of a permuted matrix meets."""
    return matrix + _INPUT_ORDER


def is_input_order(tensor: str) -> bool:
    return tensor.endswith(_INPUT_ORDER)


def segment_name(matrix: str, first_out_tile: int) -> str:
    return f"{matrix}@{first_out_tile}" if first_out_tile else matrix


@dataclass(frozen=True)
class Segment:
    """The neighbouring output tiles of a matrix that have one format, and are one stored tensor.

    Most matrices are a single segment. One that joins several of a checkpoint's may have more.
    """

    name: str
    out_tiles: range
    quantization: Quantization


@dataclass(frozen=True)
class QuantConfig:
    """Stored as `quantization` and `exceptions`. Version 1 had only the first."""

    default: Quantization
    overrides: tuple[tuple[str, Quantization], ...] = ()  # by segment; sorted, and none needless

    @staticmethod
    def find(
        name: "QuantConfig | str", overrides: Mapping[str, str] | None = None
    ) -> "QuantConfig":
        """From a quantization's name, and those of the matrices that have another."""
        if isinstance(name, QuantConfig):
            return name
        default, named = find_quantization(name), sorted((overrides or {}).items())
        found = ((matrix, FORMATS.get(kind) or find_quantization(kind)) for matrix, kind in named)
        return QuantConfig(default, tuple((n, k) for n, k in found if k != default or "@" in n))

    def __str__(self) -> str:
        others = listed(f"{matrix} at {kind.name}" for matrix, kind in self.overrides)
        return f"{self.default.name} with {others}" if others else self.default.name

    @property
    def override_names(self) -> dict[str, str]:
        return {matrix: kind.name for matrix, kind in self.overrides}

    @property
    def quantizations(self) -> set[Quantization]:
        return {self.default, *(kind for _, kind in self.overrides)} - {NATIVE}

    def of(self, tensor: str) -> Quantization:
        """Of a segment. A matrix's name is that of its first."""
        fixed = None if self.default.float_type else _FIXED.get(tensor.rpartition(".")[2])
        return self._by_name.get(tensor, find_quantization(fixed) if fixed else self.default)

    @property
    def has_token_rows(self) -> bool:
        """Whether a token's part of the token table is one row, as in a checkpoint.

        It is otherwise cut into the rows of one output tile, which would split groups of codes.
        """
        return self.default == NATIVE

    def as_stored(self, name: str, tensor: TensorSpec) -> TensorSpec:
        if name == TOKEN_TABLE and self.has_token_rows:
            rows, columns = tensor.shape
            return replace(tensor, shape=(rows // TOKEN_ROWS, columns * TOKEN_ROWS))
        return tensor

    def segments(self, name: str, tensor: TensorSpec) -> list[Segment]:
        count = stored_out_tiles(self.as_stored(name, tensor))
        edges = [0, *sorted(self._cuts.get(name, ())), count]
        named = ((segment_name(name, first), first, stop) for first, stop in pairwise(edges))
        return [Segment(own, range(first, stop), self.of(own)) for own, first, stop in named]

    def shapes(self, spec: ModelSpec) -> dict[str, tuple[int, ...]]:
        """Of every stored tensor, in the order in which a forward pass reads them."""
        shapes: dict[str, tuple[int, ...]] = {}
        for name, tensor in spec.tensors().items():
            if tensor.role != "matrix":
                shapes[name] = (stored_width(tensor),)
                continue
            for segment in self.segments(name, tensor):
                if (kind := segment.quantization).permuted:
                    shapes[input_order_of(segment.name)] = (stored_width(tensor),)
                if kind.rotated:
                    shapes[input_scales_of(segment.name)] = (stored_width(tensor),)
                _, *out_tile = stored_shape(self.as_stored(name, tensor), kind)
                shapes[segment.name] = (len(segment.out_tiles), *out_tile)
        return shapes

    def check(self, spec: ModelSpec) -> None:
        matrices = spec.matrices()
        names = set(matrices)
        for name in self._cuts.keys() & names:
            if not name.endswith(_LOOKED_UP + _SCORING):
                cuts = range(0, stored_out_tiles(matrices[name]), segment_step(matrices[name]))
                names |= {segment_name(name, cut) for cut in self._cuts[name] if cut in cuts}
        if unknown := self._by_name.keys() - names:
            raise MlcspecError(
                f"A quantization is given for {min(unknown)}, but the model has no such matrix. "
                "docs/formats.md lists their names."
            )
        for name in matrices:
            if self.default == NATIVE and name not in self._by_name:
                raise MlcspecError(
                    f"{NATIVE.name} takes each matrix's format from the checkpoint, and none is "
                    f"known for {name}. Give the original model, not a converted one."
                )
            if (name.endswith(_LOOKED_UP) and self.of(name).permuted) or (
                name == TOKEN_TABLE and self.of(name).rotated
            ):
                raise MlcspecError(f"{name} is read by row, and cannot be {self.of(name).name}.")

    @cached_property
    def _by_name(self) -> dict[str, Quantization]:
        return dict(self.overrides)

    @cached_property
    def _cuts(self) -> dict[str, list[int]]:
        """By matrix, the first output tile of each segment but its first."""
        cuts: dict[str, list[int]] = {}
        for matrix, _, first in (name.partition("@") for name in self._by_name):
            if first.isdecimal():
                cuts.setdefault(matrix, []).append(int(first))
        return cuts
