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
        out_tiles = columns // TILE
        # A common token counts as the first, which is always there.
        self._out_tile_of[self._ids.ravel()[columns]] = out_tiles * (columns >= COMMON_TOKENS)
        self._seen: WeakKeyDictionary[Request, tuple[set[int], int]] = WeakKeyDictionary()
        self._latest: tuple[set[int], Columns] | None = None

    def columns(self, requests: Sequence[Request]) -> Columns:
        if not (self._cut and of_one_caller(requests)):
            return self._all
        rare: set[int] = set()
        for request in requests:
            out_tiles, counted = self._seen.get(request) or (set(), 0)
            out_tiles.update(self._out_tile_of[request.tokens[counted:]].tolist())
            self._seen[request] = out_tiles, len(request.tokens)
            rare |= out_tiles
        if not self._latest or self._latest[0] != rare:
            self._latest = rare, self.out_tiles(self._with_common(rare))
        return self._latest[1]

    def out_tiles(self, chosen: NDArray[np.intp]) -> Columns:
        return self._all.only(chosen)

    def _with_common(self, rare: set[int]) -> NDArray[np.intp]:
        wanted = np.arange(len(self._ids)) < COMMON_TOKENS // TILE
        wanted[[*rare]] = True
        if GRAPHS in self.output.library.fast_paths:
            wanted[np.flatnonzero(~wanted)[: -wanted.sum() % _ROUNDED_TILES]] = True
        return np.flatnonzero(wanted)
