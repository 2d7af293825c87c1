"""How tensors are stored: one layout, read in place by every device.

A matrix [outputs, inputs] is cut into tiles of 32 outputs (a panel) by 32 inputs (a group), and
stored as int32 words [panels, groups, words], in the order in which a matmul reads it.

- Float tile: [input, output] in the stored type.
- Quantized tile: `bits` rows of 32 words, a word for each output, then 32 float16 scales. At 8
  bits, row j holds inputs 4j to 4j+3 as bytes. At 4 bits its low nibbles hold inputs 8j to 8j+3
  and its high nibbles the next four. A weight is (code - 2**(bits-1)) * scale.

A gated matrix alternates gate and up panels. Vectors are float32. Every axis is padded to a
multiple of 32 with zeros; ids are int32, padded with PADDING_ID.
"""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from mlcspec.errors import MlcspecError
from mlcspec.loaders.spec import TensorSpec

TILE = 32
PADDING_ID = -2


@dataclass(frozen=True)
class Quantization:
    name: str
    bits: int
    float_type: str | None = None  # None: integer codes with a scale for each group

    @property
    def tile_words(self) -> int:
        return TILE * self.bits + (0 if self.float_type else TILE // 2)

    @property
    def zero_code(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def float_dtype(self) -> np.dtype[Any]:
        return np.dtype(ml_dtypes.bfloat16 if self.float_type == "bfloat16" else self.float_type)


_Q4 = Quantization("q4f16_1", 4)
QUANTIZATIONS = {
    "q0f32": Quantization("q0f32", 32, "float32"),
    "q0f16": Quantization("q0f16", 16, "float16"),
    "q0bf16": Quantization("q0bf16", 16, "bfloat16"),
    "q8f16_1": Quantization("q8f16_1", 8),
    "q4f16_1": _Q4,
    "q4f16_0": _Q4,
    "q4f32_1": _Q4,
}


def find_quantization(name: str) -> Quantization:
    if name in QUANTIZATIONS:
        return QUANTIZATIONS[name]
    nearest = {"q3": "q4f16_1", "q4": "q4f16_1", "q8": "q8f16_1", "e4": "q8f16_1", "e5": "q8f16_1"}
    hint = f"; the nearest is {nearest[name[:2]]}" if name[:2] in nearest else ""
    raise MlcspecError(
        f"The quantization {name} is not supported{hint}. Choose from {', '.join(QUANTIZATIONS)}."
    )


def padded(size: int) -> int:
    return -(-size // TILE) * TILE


def stored_shape(tensor: TensorSpec, quantization: Quantization) -> tuple[int, ...]:
    width = tensor.blocks * padded(tensor.shape[-1] // tensor.blocks)
    if tensor.role != "matrix":
        return (width,)
    rows = 2 * padded(tensor.shape[0] // 2) if tensor.gated else padded(tensor.shape[0])
    return rows // TILE, width // TILE, quantization.tile_words


def pack_floats(matrix: NDArray[Any], quantization: Quantization) -> NDArray[np.int32]:
    """A padded float matrix [N, K] -> tiles."""
    panels, groups = (size // TILE for size in matrix.shape)
    tiles = matrix.reshape(panels, TILE, groups, TILE).transpose(0, 2, 3, 1)
    stored = np.ascontiguousarray(tiles, quantization.float_dtype)
    return stored.reshape(panels, groups, -1).view(np.int32)


def pack_codes(
    codes: NDArray[np.uint8], scales: NDArray[np.float16], quantization: Quantization
) -> NDArray[np.int32]:
    """Padded codes [N, K] and scales [N, K/32] -> tiles."""
    panels, groups = (size // TILE for size in codes.shape)
    words = np.ascontiguousarray(codes).view(np.int32)
    if quantization.bits == 4:
        words = words[:, 0::2] | (words[:, 1::2] << 4)
    words = words.reshape(panels, TILE, groups, -1).transpose(0, 2, 3, 1)
    tile_scales = np.ascontiguousarray(scales.reshape(panels, TILE, groups).transpose(0, 2, 1))
    return np.concatenate([words.reshape(panels, groups, -1), tile_scales.view(np.int32)], axis=-1)


def unpack(tiles: NDArray[np.int32], quantization: Quantization) -> NDArray[np.float32]:
    """Tiles -> the padded matrix [N, K]."""
    panels, groups, _ = tiles.shape
    values: NDArray[Any]  # [panels, groups, outputs, inputs]
    if quantization.float_type:
        values = tiles.view(quantization.float_dtype).reshape(panels, groups, TILE, TILE).mT
    else:
        words, scales = np.split(tiles, [TILE * quantization.bits], axis=-1)
        codes = words.view(np.uint8).reshape(panels, groups, -1, TILE, 4)
        if quantization.bits == 4:
            codes = np.concatenate([codes & 15, codes >> 4], axis=-1)
        values = codes.swapaxes(2, 3).reshape(panels, groups, TILE, TILE).astype(np.float32)
        values -= quantization.zero_code
        values *= scales.view(np.float16)[..., None]
    return values.swapaxes(1, 2).reshape(panels * TILE, -1).astype(np.float32)
