"""An encoder on a device: whole texts go through its layers, and each becomes one vector."""

from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from mlcspec.artifact.layout import padded
from mlcspec.artifact.library import ROW_FIELDS, SHARED, SHARED_COUNT, SLOT, rotary_tables
from mlcspec.runtime.caches.base import CacheSizes
from mlcspec.runtime.caches.storage import Caches
from mlcspec.runtime.device import Tensor
from mlcspec.runtime.library import Library
from mlcspec.runtime.pooling import Floats, pool
from mlcspec.runtime.rope import Rotations

Result = TypeVar("Result")
Steps = Generator[None, None, Result]  # it pauses after each call of the library
Ints = NDArray[np.int32]


class Text(NamedTuple):
    tokens: Sequence[int] | Ints
    second_segment: int | None = None  # where the second text of a pair starts
    prompt_tokens: int = 0  # the first ones, which some models leave out of the pooling


def finished(steps: Steps[Result]) -> Result:
    try:
        while True:
            next(steps)
    except StopIteration as stop:
        result: Result = stop.value
        return result


def with_padding(rows: Floats) -> Floats:
    margin = padded(rows.shape[1]) - rows.shape[1]
    return np.pad(rows, ((0, 0), (0, margin))) if margin else rows


@dataclass(frozen=True)
class Layout:
    """Texts end to end, with a row and a slot for each token. Each array is by row.

    The table lists the slots, and then lists them again in reverse.
    """

    starts: Ints  # of its text
    lengths: Ints
    positions: Ints
    table: Ints

    @staticmethod
    def of(lengths: Sequence[int], first_slot: int) -> "Layout":
        rows, each = np.arange(sum(lengths), dtype=np.int32), np.array(lengths, np.int32)
        starts = (each.cumsum(dtype=np.int32) - each).repeat(each)
        table = np.concatenate([rows, rows[::-1]]) + first_slot
        return Layout(starts, each.repeat(each), rows - starts, table)

    def causal(self) -> Ints:
        return self._fields(self.starts, self.positions + 1)

    def alone(self) -> Ints:
        """Each row sees only itself."""
        return self._fields(self.starts + self.positions, 1)

    def both_ways(self, window: int) -> Ints:
        """A kernel's window is the last slots that a row lists, so the list stops half a window on.

        Where the text ends before that, the row lists it from the end, backwards. Unlike a place of
        its own for each row, that lets neighbours share their loads.
        """
        if not window:
            return self._fields(self.starts, self.lengths)
        forwards = np.minimum(self.positions + window // 2 + 1, self.lengths)
        backwards = self.lengths - (self.positions - window // 2)
        turns = (backwards < window) & (backwards < self.lengths)
        ends = len(self.table) - (self.starts + self.lengths)
        places = np.where(turns, ends, self.starts)
        return self._fields(places, np.where(turns, backwards, forwards))

    def _fields(self, places: Ints, counts: Ints | int) -> Ints:
        fields = np.zeros((len(places), ROW_FIELDS), np.int32)
        fields[:, SLOT] = self.table[: len(places)]
        fields[:, SHARED], fields[:, SHARED_COUNT] = places, counts
        return fields


class EncoderModel:
    def __init__(self, library: Library, slots: int) -> None:
        assert library.spec.encoder
        self.library, self.device, self.spec = library, library.device, library.spec
        self.encoder = library.spec.encoder
        self._caches = Caches(library, slots, (), CacheSizes())
        self._rotations = Rotations(rotary_tables(self.spec))

    def encode(self, texts: Sequence[Text], first_slot: int = 0) -> Steps[Floats]:
        """A vector for each text, not yet normalized. They take a slot for each token."""
        encoder, hidden = self.encoder, self.spec.hidden_size
        layout = Layout.of([len(text.tokens) for text in texts], first_slot)
        states = yield from self.run_layers(self.embed(texts, layout), layout)
        rows = np.concatenate([self.device.download(piece)[:, :hidden] for piece in states])
        vectors = []
        for text, own in zip(texts, np.split(rows, np.unique(layout.starts)[1:]), strict=True):
            skipped = 0 if encoder.pools_prompt else min(text.prompt_tokens, len(own) - 1)
            vectors.append(np.concatenate([pool(mode, own, skipped) for mode in encoder.pooling]))
        return self.head(np.stack(vectors)) if encoder.head else np.stack(vectors)

    def embed(self, texts: Sequence[Text], layout: Layout) -> list[Tensor]:
        """The first layer's input, in pieces of as many rows as a pass takes."""
        encoder, positions = self.encoder, layout.positions
        inputs = [tokens := np.concatenate([text.tokens for text in texts], dtype=np.int32)]
        if encoder.positions and encoder.pad_id is not None:
            counted = (tokens != encoder.pad_id).astype(np.int32)
            before = counted.cumsum() - counted
            inputs.append(encoder.pad_id + counted * (1 + before - before[layout.starts]))
        elif encoder.positions:
            inputs.append(positions)
        if encoder.segments:
            seconds = np.array([text.second_segment or len(text.tokens) for text in texts])
            is_second = positions >= seconds.repeat([len(text.tokens) for text in texts])
            inputs.append(is_second * np.int32(encoder.segments > 1))
        return [
            self.library.call("embed", *(self.device.indices(ids[piece]) for ids in inputs))
            for piece in self.pieces(len(tokens))
        ]

    def run_layers(
        self,
        states: list[Tensor],
        layout: Layout,
        layers: int | None = None,
        rotations: Floats | None = None,
    ) -> Steps[list[Tensor]]:
        """Through all of them, or the first few. The states need not come from tokens."""
        pieces, causal = [*self.pieces(len(layout.positions))], self.encoder.causal

        def by_piece(array: NDArray[np.generic]) -> list[Tensor]:
            return [self.device.upload(array[piece]) for piece in pieces]

        def call(function: str, index: int, rows: list[Tensor]) -> Tensor:
            batch = rows[index], table, turns[index]
            return self.library.call(function, states[index], *batch, self._caches.tensors)

        table = self.device.upload(layout.table)
        if rotations is None:
            by_position = self._rotations.at(np.arange(layout.lengths.max(), dtype=np.int32))
            rotations = by_position[layout.positions]
        turns = by_piece(rotations)
        windows = [mixer.window for mixer in self.spec.attentions[:layers]]
        seen = {w: by_piece(layout.causal() if causal else layout.both_ways(w)) for w in {*windows}}
        alone = [] if causal or len(pieces) == 1 else by_piece(layout.alone())
        for layer, window in enumerate(windows):
            for index in range(1, len(alone)):  # the first piece writes its own before it attends
                call(f"keys_{layer}", index, alone)
                yield
            for index in range(len(pieces)):
                states[index] = call(f"layer_{layer}", index, seen[window])
                yield
        return states

    def head(self, pooled: Floats) -> Floats:
        x = with_padding(pooled)
        pieces = (self.device.upload(x[piece]) for piece in self.pieces(len(x)))
        results = [self.device.download(self.library.call("head", piece)) for piece in pieces]
        return np.concatenate(results)[:, : self.encoder.head[-1].size]

    def pieces(self, rows: int) -> Iterator[slice]:
        step = self.library.max_rows
        return (slice(first, first + step) for first in range(0, rows, step))
