"""A matrix product, and the order of its sums.

The inputs are taken in steps, and the steps are cut into `splits` ranges. An output is the sum, in
order, of each range's own sum, in order. The cuts follow from the matrix's shape alone, so every
kernel that keeps to them gives the same bits, but that tensor cores round floats in their own way.
"""

import math
from dataclasses import dataclass

from tvm import tirx

from mlcspec.artifact.layout import Quantization
from mlcspec.compiler.gpu.activations import ActivationFormat
from mlcspec.compiler.gpu.dialect import Dialect
from mlcspec.compiler.gpu.simt import QUAD, Array, divide, extent, integer, scalar, tensor
from mlcspec.compiler.tir import Expr, let

FEW_OUT_TILES = 256  # about a block for each multiprocessor, so each must keep more loads in flight
FLOAT_STEP_WORDS = 128


@dataclass(frozen=True)
class Product:
    dialect: Dialect
    weights: Quantization
    out_tiles: int
    in_tiles: int
    gated: bool = False  # its output tiles work in pairs
    norm: tuple[int, float] | None = None  # (size, eps) of an RMS norm whose division is left to it
    expert_out_tiles: int = 0  # of each in a stack. The rows then come in the groups of experts.py

    @property
    def inputs(self) -> ActivationFormat:
        return ActivationFormat.read_by(self.dialect, self.weights, self.in_tiles)

    @property
    def suits_tensor_cores(self) -> bool:
        return self.dialect.has_tensor_cores and self.weights.bits < 32

    @property
    def pairing(self) -> int:
        return 2 if self.gated else 1

    @property
    def step_words(self) -> int:
        """Of one output tile. A step of quantized weights is a tile, then its group's scales."""
        return FLOAT_STEP_WORDS if self.weights.float_type else self.weights.scale_group_words()

    @property
    def stored_step_words(self) -> int:
        """The same, with only its share of the scales, in whole quads."""
        return math.prod(self.weights.out_tile_shape(self.in_tiles)) // self.steps // QUAD * QUAD

    @property
    def steps(self) -> int:
        return self.in_tiles * self.weights.scale_group_words() // self.step_words

    @property
    def granule(self) -> int:
        """Every range is a multiple of this many steps."""
        return math.gcd(self.steps, 4)

    @property
    def depth(self) -> int:
        """Steps in each range but the last."""
        warp_tiles = self.dialect.max_threads // (32 if self.suits_tensor_cores else 8)
        most = warp_tiles // self.pairing // (1 if self.out_tiles <= FEW_OUT_TILES else 2)
        return -(-self.steps // (most * self.granule)) * self.granule

    @property
    def splits(self) -> int:
        return -(-self.steps // self.depth)

    def batch(self, most: int) -> int:
        """Steps to take together, so that they end where a range does."""
        return math.gcd(self.granule, 1 << (max(most, 1).bit_length() - 1))

    def tiles_argument(self) -> tuple[Array, Expr]:
        """A part of the matrix, and the first output tile in it."""
        shape = (extent("held"), *self.weights.out_tile_shape(self.in_tiles))
        return tensor("tiles", shape, "int32"), scalar("first_out_tile")

    def place(self, step: Expr, word: Expr) -> tuple[Expr, Expr]:
        """(scale group, word) of a step's word in its output tile. It may run past the group."""
        tiles, codes = self.weights.scale_group(self.in_tiles), self.weights.tile_words
        if tiles == 1:
            return 0, step * self.step_words + word
        scale_group, tile = divide(step, tiles)
        skipped = tirx.Select(integer(word) < codes, tile, tiles - 1)
        return scale_group, let(skipped) * codes + word
