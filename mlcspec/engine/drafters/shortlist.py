"""The tokens that a draft considers. Its output matrix can cost more than all its layers."""

from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from mlcspec.artifact.layout import TILE
from mlcspec.artifact.library import GRAPHS
from mlcspec.engine.request import Request
from mlcspec.runtime.logits import Columns
from mlcspec.runtime.model import Model

COMMON_TOKENS = 16384  # tokenizers number their tokens roughly by frequency
_ROUNDED_TILES = 64  # where each count of output tiles takes graphs of its own


def of_one_caller(requests: Iterable[Request]) -> bool:
    """A batch shares its columns, so otherwise one caller's text would shape another's drafts."""
    return len({request.namespace.salt for request in requests}) <= 1


class Shortlist:
    """Every token; or, if `cut`, the common ones and the output tiles of those in the text."""

    def __init__(
        self,
        output: Model,
        has_token: NDArray[np.bool_],
        cut: bool,
        ids: NDArray[np.int32] | None = None,
    ) -> None:
        """`ids` name the output's columns, where its own numbering is not the target's."""
        self.output = output
        self._ids = output.column_ids(has_token) if ids is None else ids
        self._all = output.columns(self._ids)
        self._cut = cut and self._ids.size > 2 * COMMON_TOKENS
        self._out_tile_of = np.zeros(max(len(has_token), self._ids.max() + 1), np.intp)
        columns = np.flatnonzero(self._ids.ravel() >= 0)
        self._out_tile_of[self._ids.ravel()[columns]] = columns // TILE
        self._seen: WeakKeyDictionary[Request, tuple[NDArray[np.bool_], int]] = WeakKeyDictionary()
        self._common = np.arange(len(self._ids)) < COMMON_TOKENS // TILE
        self._latest = b"", self._all  # most rounds want the same again

    def columns(self, requests: Sequence[Request]) -> Columns:
        if not (self._cut and of_one_caller(requests)):
            return self._all
        wanted = self._common.copy()
        for request in requests:
            out_tiles, counted = self._seen.get(request) or (np.zeros_like(wanted), 0)
            out_tiles[self._out_tile_of[request.tokens[counted:]]] = True
            self._seen[request] = out_tiles, len(request.tokens)
            wanted |= out_tiles
        if (key := wanted.tobytes()) != self._latest[0]:
            if GRAPHS in self.output.library.fast_paths:
                wanted[np.flatnonzero(~wanted)[: -wanted.sum() % _ROUNDED_TILES]] = True
            self._latest = key, self.out_tiles(np.flatnonzero(wanted))
        return self._latest[1]

    def out_tiles(self, chosen: NDArray[np.intp]) -> Columns:
        return self._all.only(chosen)
