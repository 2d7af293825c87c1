"""Which warp tiles make up a block, for each count of rows. The count never changes a result."""

from dataclasses import dataclass

from mlcspec.compiler.gpu.activations import ACT_ROWS
from mlcspec.compiler.gpu.product import Product
from mlcspec.compiler.gpu.warp_tiles import Dots, Floats, FloatTensorCore, TensorCore, WarpTile


@dataclass(frozen=True)
class Tiling:
    """A block's warp tiles: [splits, down the rows, across the output tiles]"""

    warp_tile: type[WarpTile]
    height: int  # a warp tile's rows
    across: int
    splits: int = 1
    down: int = 1

    @property
    def is_wide(self) -> bool:
        return self.down > 1

    def registers(self, product: Product) -> int:
        """Decoding needs many loads under way, and so many threads, more than it needs these."""
        if issubclass(self.warp_tile, TensorCore) and self.height <= 8:
            return 80 if product.weights.high_bits or product.weights.has_offsets else 64
        return 256

    @property
    def rows(self) -> int:
        return self.down * self.height

    @property
    def threads(self) -> int:
        return self.splits * self.down * self.across * self.warp_tile.threads


def tilings(product: Product, fast: bool, listed: bool) -> dict[int, Tiling]:
    """By the fewest rows for which each is used.

    Listed output tiles are not neighbours, so a block takes one. So it does of an expert's.
    """
    weights, dialect = product.weights, product.dialect
    if fast and product.suits_tensor_cores:
        core = FloatTensorCore if weights.float_type else TensorCore
        narrow = _narrow(product, core, (8, 16, 32))
        # Two runs with offsets leave no registers for the sums of 64 rows.
        height = 64 if weights.runs * weights.factors < 4 else 32
        wide = {129: Tiling(core, height, across=4, down=2)}
    else:
        kind = Floats if weights.float_type else Dots
        narrow = _narrow(product, kind, dialect.row_tiles)
        # CUDA's plain kernels are all that sm_75 has.
        has_wide = bool(weights.float_type) if dialect.has_tensor_cores else fast
        wide = {33: Tiling(kind, 8, across=4, down=8)} if has_wide else {}
    return narrow if listed or product.expert_out_tiles else narrow | wide


def _narrow(product: Product, kind: type[WarpTile], heights: tuple[int, ...]) -> dict[int, Tiling]:
    heights = (ACT_ROWS,) if product.expert_out_tiles else heights
    return {
        smaller + 1: Tiling(kind, height, product.pairing, product.splits)
        for smaller, height in zip((0, *heights), heights, strict=False)
    }
