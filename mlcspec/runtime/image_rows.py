"""What sets a pass's rows of pictures apart: their embeddings, their angles and what they see."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from mlcspec.artifact.library import BRANCH, SHARED_COUNT
from mlcspec.runtime.pooling import Floats
from mlcspec.spec.vision import Vision


@dataclass
class ImageRows:
    """Each list has an item for each such row."""

    vision: Vision
    rows: list[int] = field(default_factory=list)
    keys: dict[int, int] = field(default_factory=dict)  # what caches know them by
    embeddings: list[Floats] = field(default_factory=list)
    cells: list[tuple[int, int]] = field(default_factory=list)  # line and column, in its view
    ahead: list[int] = field(default_factory=list)  # the rows of its view that follow it

    def embedded(self, x: Floats, scale: float) -> Floats:
        """`x` has the tokens' embeddings, which the library will multiply by `scale`."""
        given = np.stack(self.embeddings)
        x[self.rows, : given.shape[1]] = given / np.float32(scale)
        return x

    def turned(
        self, rotations: Floats, positions: list[int], at: Callable[[list[int]], Floats]
    ) -> Floats:
        """M-RoPE deals frequencies in turn to time, height and width, until each has its share."""
        if section := self.vision.mrope_section:
            frequency = np.tile(np.arange(rotations.shape[1] // 2), 2)
            for axis, offsets in enumerate(np.transpose(self.cells), 1):
                own = np.flatnonzero((frequency % 3 == axis) & (frequency < 3 * section[axis]))
                waves = at((np.take(positions, self.rows) + offsets).tolist())
                rotations[np.ix_(np.array(self.rows), own)] = waves[:, own]
        return rotations

    def both_ways(self, fields: NDArray[np.int32]) -> NDArray[np.int32]:
        fields = fields.copy()
        fields[self.rows, SHARED_COUNT] += self.ahead
        fields[self.rows, BRANCH] = np.negative(self.ahead)
        return fields
