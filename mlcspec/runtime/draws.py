"""Sampling on the device. artifact/sampling.py says what a draw does.

All draws write to one buffer, where a draft's next step finds its tokens, and which the host reads
in one copy.
"""

import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import tvm_ffi
from numpy.typing import NDArray

from mlcspec.artifact.library import MAX_RANKED
from mlcspec.artifact.sampling import DRAW_FIELDS, LOGIT, LOGPROB, MAX_SCORED, NO_SPAN, TOKEN_FIELDS
from mlcspec.runtime.device import Tensor, view
from mlcspec.runtime.logits import NO_COLUMN, Columns, DeviceLogits
from mlcspec.runtime.queue import Queue, Value
from mlcspec.runtime.rows import Ragged

Words = NDArray[np.int32]
Candidates = tuple[list[int], list[float]]  # tokens, and their log-probabilities
_DRAW, _NOISE = struct.Struct("4if2Ii2f6i"), struct.Struct("f2I")
_NO_LISTS = (0, 0) * 3


@dataclass(slots=True)
class Draw:
    """The default takes the highest logit."""

    count: int = 1
    temperature: float = 0.0
    key: tuple[int, int] = (0, 0)
    top_k: int = 0
    top_p: float = 1.0
    span: float = NO_SPAN
    mask: Words | None = None
    edits: Words | None = None  # [n, EDIT_FIELDS], with tokens in place of columns
    own_edits: Words | None = None
    asked: int = 0


class Drawn:
    """What the draws gave, by their places."""

    def __init__(self, words: Words) -> None:
        self._integers, self._reals = words.data, words.view(np.float32).data

    def token(self, place: int) -> int:
        return self._integers[place]

    def logit(self, place: int) -> float:
        return self._reals[place + LOGIT]

    def candidates(self, place: int, count: int) -> Candidates:
        end = place + count * TOKEN_FIELDS
        tokens = self._integers[place:end:TOKEN_FIELDS].tolist()
        return tokens, [*self._reals[place + LOGPROB : end : TOKEN_FIELDS]]

    def asked(self, place: int, count: int) -> float:
        return self._reals[place + count * TOKEN_FIELDS]


class Draws:
    def __init__(self, queue: Queue, max_rows: int) -> None:
        self._queue = queue
        self.capacity = 2 * max(max_rows, 256)  # draws between two reads
        self._words = 1 << (self.capacity * (MAX_RANKED * TOKEN_FIELDS + 1)).bit_length()
        self.tensor = queue.device.allocate((self._words,), "int32")
        self._starts: dict[int, Tensor] = {}  # by length
        self.clear()

    def __del__(self) -> None:
        self._queue.device.abandon_if_lost(self)

    def clear(self) -> None:
        self._end = 0
        self._waiting: list[tuple[Draw, int, int]] = []  # with their rows and places
        self._lists = array("i", [0])
        self._ragged = Ragged(self._lists)
        self._listed: dict[tuple[int, Columns | None], tuple[Words, tuple[int, int]]] = {}
        self._ranked: list[tuple[Value, int, int, int]] = []

    def add(self, draw: Draw, row: int) -> int:
        """From that row of the next `run`'s logits. Returns its place."""
        place = self._end
        self._end += draw.count * TOKEN_FIELDS + 1
        self._waiting.append((draw, row, place))
        return place

    def run(self, logits: DeviceLogits) -> None:
        waiting, self._waiting = self._waiting, []
        assert self._end <= self._words
        if not logits.library.samples:
            return self._rank(logits, waiting)
        columns = logits.columns
        for first in range(0, len(waiting), MAX_SCORED):
            packed = [self._packed(*each, columns) for each in waiting[first : first + MAX_SCORED]]
            draws = np.ndarray((len(packed), DRAW_FIELDS), np.int32, b"".join(packed))
            inputs = logits.tensor, columns.out_tiles, columns.stored_ids, draws, self._ragged
            self._queue.call(logits.library, "sample", *inputs, self.tensor)

    def read(self) -> Drawn:
        """Waits for all draws since the last call."""
        length, ranked = 1 << self._end.bit_length(), self._ranked
        self.clear()
        if not ranked:
            if length not in self._starts:
                self._starts[length] = view(self.tensor, (min(length, self._words),), "int32")
            return Drawn(self._queue.download(self._starts[length]))
        words, arrived = np.zeros(length, np.int32), dict[int, Words]()
        for result, row, place, count in ranked:
            if id(result) not in arrived:
                arrived[id(result)] = self._queue.download(result)
            own = words[place : place + count * TOKEN_FIELDS].reshape(count, TOKEN_FIELDS)
            own[:, :2] = arrived[id(result)][row, :count]
        return Drawn(words)

    def best(self, logits: DeviceLogits, draws: Sequence[Draw]) -> list[Candidates]:
        """One draw from each row, at once."""
        places = [self.add(draw, row) for row, draw in enumerate(draws)]
        self.run(logits)
        drawn = self.read()
        return [drawn.candidates(at, draw.count) for at, draw in zip(places, draws, strict=True)]

    def _packed(self, draw: Draw, row: int, place: int, columns: Columns) -> bytes:
        lists: tuple[int, ...] = _NO_LISTS
        if draw.mask is not None or draw.edits is not None:
            given = (draw.mask, None), (draw.edits, columns), (draw.own_edits, columns)
            lists = sum((self._list(*each) for each in given), ())
        noise, cuts = (draw.temperature, *draw.key), (draw.top_k, draw.top_p, draw.span)
        return _DRAW.pack(row, place, draw.count, draw.asked, *noise, *cuts, *lists)

    def _list(self, given: Words | None, columns: Columns | None) -> tuple[int, int]:
        """Its start and length among the lists, where it is put once. Edits get their columns."""
        if given is None:
            return 0, 0
        if (key := (id(given), columns)) not in self._listed:
            items = given
            if columns:
                items = given.copy()
                items[:, 0] = found = columns.of(given[:, 0])
                items = items.compress(found != NO_COLUMN, axis=0)
            self._listed[key] = given, (len(self._lists), len(items))
            self._lists.frombytes(items.tobytes())
        return self._listed[key][1]

    def _rank(self, logits: DeviceLogits, waiting: list[tuple[Draw, int, int]]) -> None:
        """With a library of format 1 or 2, which knows only of temperatures."""
        if not waiting:
            return
        noise = np.zeros((logits.rows, _NOISE.size // 4), np.int32)
        for draw, row, _ in waiting:
            _NOISE.pack_into(noise.data, row * _NOISE.size, draw.temperature, *draw.key)
        most = _shape(max(draw.count for draw, *_ in waiting))
        best = self._queue.call(
            logits.library, "rank", logits.tensor, logits.columns.ids, noise, most
        )
        self._ranked += [(best, row, place, draw.count) for draw, row, place in waiting]


@cache
def _shape(count: int) -> Any:
    """The same object each time, since a graph knows its constants by identity."""
    return tvm_ffi.Shape((count,))
