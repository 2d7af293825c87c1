"""gpt-oss's experts: blocks of 32 4-bit floats, each with a power of two as its scale."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from mlcspec.loaders.arrays import MXFP4, CodedMatrix, Codes, Coding, LazyArray, Rows, mxfp4_codes
from mlcspec.loaders.fields import ConfigFields
from mlcspec.loaders.quantized.scheme import Scheme, StoredMatrix

_BLOCK_BYTES = MXFP4.group // 2


@dataclass(frozen=True, eq=False)
class Mxfp4Matrix(CodedMatrix):
    blocks: NDArray[np.uint8]  # [rows, blocks, bytes], with the first of two codes low
    exponents: NDArray[np.uint8]  # [rows, blocks]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.blocks), self.blocks.shape[1] * MXFP4.group

    @property
    def coding(self) -> Coding:
        return MXFP4

    def __getitem__(self, rows: Rows, /) -> "Mxfp4Matrix":
        return replace(self, blocks=self.blocks[rows], exponents=self.exponents[rows])

    def read(self) -> Codes:
        codes = np.stack([self.blocks & 15, self.blocks >> 4], axis=-1)
        return mxfp4_codes(codes.reshape(self.shape), self.exponents)


class Mxfp4(Scheme):
    has_integer_codes = True

    def __init__(self, settings: ConfigFields) -> None:
        """It has no settings: the tensors show which matrices are quantized."""

    def matrix(self, stored: StoredMatrix) -> LazyArray | None:
        if not stored.has("weight_blocks"):
            return None
        blocks = stored.take("weight_blocks", "uint8", shape=(0, 0, 0, _BLOCK_BYTES))
        exponents = stored.take("weight_scales", "uint8", shape=blocks.shape[:3])
        width = blocks.shape[2]
        return Mxfp4Matrix(blocks.reshape(-1, width, _BLOCK_BYTES), exponents.reshape(-1, width))
