"""Logits that stay on the device, and the columns of the output matrix that they are for."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from mlcspec.runtime.device import Tensor
from mlcspec.runtime.library import Library
from mlcspec.runtime.queue import Queue, Value

NO_COLUMN = -1


@dataclass(frozen=True, eq=False)
class Columns:
    """Some tiles of an output matrix, and the token that each of their columns stands for."""

    all_ids: NDArray[np.int32]  # [every output tile, 32]
    stored_ids: Tensor  # the same on the device, flat
    out_tiles: Tensor | NDArray[np.int32]  # an array, unless they are all there

    def only(self, out_tiles: NDArray[np.integer]) -> "Columns":
        return Columns(self.all_ids, self.stored_ids, out_tiles.astype(np.int32))

    @cached_property
    def ids(self) -> NDArray[np.int32]:
        is_whole = not isinstance(self.out_tiles, np.ndarray)
        return (self.all_ids if is_whole else self.all_ids[self.out_tiles]).ravel()

    def of(self, tokens: NDArray[np.int32]) -> NDArray[np.int32]:
        """Each token's column, or NO_COLUMN."""
        return self._by_token.take(tokens, mode="clip")

    @cached_property
    def _by_token(self) -> NDArray[np.int32]:
        columns = np.flatnonzero(self.ids >= 0)
        by_token = np.full(max(self.ids.max(), 0) + 2, NO_COLUMN, np.int32)
        by_token[self.ids[columns]] = columns
        return by_token


@dataclass(slots=True)
class DeviceLogits:
    queue: Queue
    library: Library
    tensor: Value
    rows: int
    columns: Columns

    def row(self, index: int) -> NDArray[np.float32]:
        return self.queue.download(self.tensor, index)[: len(self.library.token_map)]
