"""From a checkpoint's tensors to their stored words, a piece at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlcspec.artifact.layout import (
    PADDING_ID,
    QUANTIZATIONS,
    TILE,
    Quantization,
    pack,
    pack_codes,
    pack_floats,
    padded,
    stored_shape,
    stored_width,
)
from mlcspec.artifact.quant_config import (
    QuantConfig,
    input_order_of,
    input_scales_of,
)
from mlcspec.errors import MlcspecError
from mlcspec.loaders.arrays import CodedMatrix, Codes, Coding, LazyArray
from mlcspec.loaders.checkpoint import Tensor
from mlcspec.spec.layers import TensorSpec
from mlcspec.stages.quantization.kept import (
    as_stored,
    holds,
    input_order,
    recoded,
    source_rows,
)
from mlcspec.stages.quantization.quantize import Rounded, Rounder

_PIECE_VALUES = 1 << 20

Job = Callable[[], NDArray[Any]]


def encoding_jobs(
    name: str, tensor: Tensor, spec: TensorSpec, config: QuantConfig, rounder: Rounder, label: str
) -> Iterator[tuple[str, int, Job]]:
    """Independent jobs, each with the stored tensor and the byte in it where its result goes.

    `rounder` is for the first segment.
    """
    if spec.role != "matrix":
        encoder = Encoder(tensor, spec, rounder, label)
        yield name, 0, encoder.ids if spec.role == "ids" else encoder.vector
        return
    segments = config.segments(name, spec)
    tensor, spec = as_stored(name, tensor, spec, config)
    for segment in segments:
        kind, is_first = segment.quantization, segment.name == name
        own = rounder if is_first else Rounder.plain(kind, stored_width(spec))
        encoder = Encoder(tensor, spec, own, label)
        yield from ((segment.name, *piece) for piece in encoder.pieces(segment.out_tiles))
        if kind.rotated:
            yield input_scales_of(segment.name), 0, encoder.input_scales
        if kind.permuted:
            yield input_order_of(segment.name), 0, partial(encoder.order, segment.out_tiles[0])


@dataclass(frozen=True)
class Encoder:
    tensor: Tensor
    spec: TensorSpec
    rounder: Rounder
    label: str  # for messages

    @property
    def quantization(self) -> Quantization:
        return self.rounder.quantization

    def pieces(self, out_tiles: range) -> Iterator[tuple[int, Job]]:
        """Of a segment, each with the byte offset of its result."""
        _, scale_groups, words = stored_shape(self.spec, self.quantization)
        halves = 2 if self.spec.gated else 1
        step = TILE * (_PIECE_VALUES // (halves * TILE * stored_width(self.spec)))
        step = max(step, self.rounder.rows_at_once) // TILE * halves
        first = out_tiles.start
        while first < out_tiles.stop:
            spans = source_rows(self.spec, first, min(step, out_tiles.stop - first))
            offset = (first - out_tiles.start) * scale_groups * words * 4
            yield offset, partial(self._interleaved, spans)
            first += sum(padded(stop - start) for start, stop in spans) // TILE

    def order(self, out_tile: int) -> NDArray[np.int32]:
        """The padding stays in its place."""
        order = input_order(self.tensor.rows(*source_rows(self.spec, out_tile, 2)[0])[0])
        assert order is not None
        return np.append(order, range(len(order), padded(len(order)))).astype(np.int32)

    def input_scales(self) -> NDArray[np.float32]:
        """Zero in the padding, where an embedding's row would otherwise get rounding errors."""
        real = _pad(np.ones((1, self.spec.shape[1]), np.float32), self.spec.blocks, rows=1)
        return np.asarray(real[0] * self.rounder.input_scales)

    def ids(self) -> NDArray[np.int32]:
        ids = np.asarray(self.tensor.parts[0], np.int32)
        return np.pad(ids, (0, padded(len(ids)) - len(ids)), constant_values=PADDING_ID)

    def vector(self) -> NDArray[np.float32]:
        values = _pad(self._finite(self.tensor.floats())[None], self.spec.blocks, rows=1)
        if self.spec.gated:  # in the order of its matrix's output tiles
            values = values.reshape(self.spec.blocks // 2, 2, -1, TILE).swapaxes(1, 2)
        return values.ravel()

    def _interleaved(self, spans: list[tuple[int, int]]) -> NDArray[np.int32]:
        return np.stack([self._out_tiles(*span) for span in spans], axis=1)

    def _out_tiles(self, start: int, stop: int) -> NDArray[np.int32]:
        parts, blocks, rows = self.tensor.rows(start, stop), self.spec.blocks, padded(stop - start)
        kind = self.quantization
        has_codes = not kind.float_type and any(holds(kind, part, self.spec) for part in parts)
        if has_codes or kind not in QUANTIZATIONS.values():
            return pack(self._kept(parts, rows), kind)
        matrix = _pad(self._finite(self.tensor.floats(start, stop)), blocks, rows)
        if kind.float_type:
            if kind.float_type == "float16":
                self._check_range(np.abs(matrix).max())
            return pack_floats(matrix, kind)
        return pack_codes(*self._rounded(matrix), kind)

    def _rounded(self, matrix: NDArray[np.float32]) -> Rounded:
        with np.errstate(all="ignore"):
            codes, scales = self.rounder(matrix)
        self._check_range(np.abs(scales).max())
        return codes, scales

    def _kept(self, parts: list[LazyArray], rows: int) -> Codes:
        """One below the other, and rows of zeros after them."""
        fields = {}
        each = [vars(self._codes(part)) for part in parts]
        for name in (name for name, field in each[0].items() if field is not None):
            arrays = [codes[name] for codes in each]
            if missing := rows - sum(map(len, arrays)):
                arrays.append(np.zeros((missing, arrays[0].shape[1]), arrays[0].dtype))
            fields[name] = np.concatenate(arrays) if len(arrays) > 1 else arrays[0]
        for name in fields.keys() & ("scales", "offsets"):
            self._check_range(np.abs(self._finite(fields[name])).max())
            fields[name] = fields[name].astype(np.float16)
        return Codes(**fields)

    def _codes(self, part: LazyArray) -> Codes:
        """A part that has no such codes is rounded, and makes no use of offsets or sub-scales."""
        kind = self.quantization
        if isinstance(part, CodedMatrix) and holds(kind, part, self.spec):
            return recoded(part.read(), part.coding, kind)
        matrix = _pad(self._finite(part.astype(np.float32)), self.spec.blocks, part.shape[0])
        coding = Coding(kind.bits, self.rounder.scale_group(matrix))
        return recoded(Codes(*self._rounded(matrix)), coding, kind)

    def _finite(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        if not np.isfinite(values).all():
            raise MlcspecError(
                f"{self.label} holds NaN or infinite values. Download the model again, or use a "
                "checkpoint from before its training diverged."
            )
        return values

    def _check_range(self, largest: np.floating[Any]) -> None:
        if largest > np.finfo(np.float16).max:
            raise MlcspecError(
                f"{self.label} holds values too large for {self.quantization.name}, which keeps "
                "them or their scales in float16. Use --quantization q0bf16 or q0f32."
            )


def _pad(matrix: NDArray[Any], blocks: int, rows: int) -> NDArray[Any]:
    """Zeros below, and to the right of each block."""
    height, width = len(matrix), matrix.shape[1] // blocks
    if (height, width) == (rows, padded(width)):
        return matrix
    margins = ((0, rows - height), (0, 0), (0, padded(width) - width))
    return np.pad(matrix.reshape(height, blocks, width), margins).reshape(rows, -1)
