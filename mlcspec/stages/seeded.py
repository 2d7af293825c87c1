"""Random 4-bit weights for any spec, to check or time a device with no model at hand."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlcspec.artifact.layout import QUANTIZATIONS, TILE
from mlcspec.artifact.precision import Precision
from mlcspec.loaders.spec import ModelSpec

Q4 = QUANTIZATIONS["q4"]


def random_weights(spec: ModelSpec) -> dict[str, NDArray[Any]]:
    """Tensors of one shape have the same values, but each gets its own buffer on a device."""
    generator = np.random.default_rng(0)

    @cache
    def tensor(shape: tuple[int, ...]) -> NDArray[Any]:
        if len(shape) == 1:
            return np.ones(shape, np.float32)
        tiles = generator.integers(0, 2**32, shape, np.uint32).view(np.int32)
        scales = tiles[..., -TILE // 2 :].view(np.float16)
        width = shape[1] * (shape[2] // Q4.tile_words) * TILE
        size = (width * TILE) ** -0.5 / np.arange(16).std()  # keeps activations near 1
        scales[:] = generator.choice(np.array([-size, size], np.float16), scales.shape)
        return tiles

    return {name: tensor(shape) for name, shape in Precision(Q4).shapes(spec).items()}
