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
    """Each dict is by row."""

    vision: Vision
    keys: dict[int, int] = field(default_factory=dict)  # what caches know it by
    embeddings: dict[int, Floats] = field(default_factory=dict)
    ahead: dict[int, int] = field(default_factory=dict)  # the rows of its view that follow it
    cells: dict[int, tuple[int, int]] = field(default_factory=dict)  # line and column, for M-RoPE

    def embedded(self, x: Floats, scale: float) -> Floats:
        """`x` has the tokens' embeddings, which the library will multiply by `scale`."""
        given = np.stack([*self.embeddings.values()])
        x[[*self.embeddings], : given.shape[1]] = given / np.float32(scale)
        return x

    def turned(
        self, rotations: Floats, positions: list[int], at: Callable[[list[int]], Floats]
    ) -> Floats:
        """M-RoPE deals frequencies in turn to time, height and width, until each has its share."""
        if (section := self.vision.mrope_section) and (rows := [*self.cells]):
            frequency = np.tile(np.arange(rotations.shape[1] // 2), 2)
            for axis, offsets in enumerate(np.transpose([*self.cells.values()]), 1):
                own = np.flatnonzero((frequency % 3 == axis) & (frequency < 3 * section[axis]))
                waves = at((np.take(positions, rows) + offsets).tolist())
                rotations[np.ix_(np.array(rows), own)] = waves[:, own]
        return rotations

    def both_ways(self, fields: NDArray[np.int32]) -> NDArray[np.int32]:
        fields, rows, ahead = fields.copy(), [*self.ahead], [*self.ahead.values()]
        fields[rows, SHARED_COUNT] += ahead
        fields[rows, BRANCH] = np.negative(ahead)
        return fields
