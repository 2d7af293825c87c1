"""A batch: the flat list of rows that every forward pass takes."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from mlcspec.artifact.library import ROW_FIELDS, SHARED
from mlcspec.runtime.image_rows import ImageRows
from mlcspec.vision.tokens import ImageSpan


class Namespace(NamedTuple):
    """Sequences share what is cached only within one of these."""

    salt: str = ""  # keeps callers apart
    long_rope: bool = False  # it has outgrown longrope's short factors, which changes all its KV


class TokenSequence(Protocol):
    """`slots[i]` is the slot of `tokens[i]`. With no slots, it has ended or been set aside."""

    @property
    def tokens(self) -> list[int]: ...

    @property
    def slots(self) -> "array[int]": ...

    @property
    def computed(self) -> int:
        """The first slots, which are filled."""

    @property
    def namespace(self) -> Namespace: ...

    @property
    def cache_breakpoint(self) -> int:
        """The length of a prefix that a later prompt is likely to go on from."""

    @property
    def images(self) -> tuple[ImageSpan, ...]: ...


def cache_keys(sequence: TokenSequence, start: int, stop: int) -> list[int]:
    """What caches know these tokens by. A picture's tokens do not tell it from another."""
    keys = sequence.tokens[start:stop]
    for span in sequence.images:
        if (first := max(start, span.start)) < (end := min(stop, span.stop)):
            keys[first - start : end - start] = span.keys[first - span.start : end - span.start]
    return keys


class Ragged:
    """An input whose length varies from pass to pass, and is read only through indices.

    It may grow until it is uploaded.
    """

    __slots__ = ("items",)
    dtype = np.dtype(np.int32)

    def __init__(self, items: "NDArray[np.int32] | array[int]") -> None:
        self.items = items

    @property
    def shape(self) -> tuple[int, ...]:
        """With room to spare, up to a power of 4, so that many passes can share a graph."""
        length = 4 ** max(4, ((len(self.items) - 1).bit_length() + 1) // 2)
        return (length,) if isinstance(self.items, array) else (length, *self.items.shape[1:])

    def tobytes(self) -> bytes:
        return self.items.tobytes()

    def __array__(self, dtype: object = None, copy: object = None) -> NDArray[np.int32]:
        return np.asarray(self.items, np.int32)


class Rows:
    """A row has a token, a position, a slot for its own key and value, and the slots that it sees.

    All rows write their slots before any attends, so the rows of a pass may see one another.
    """

    def __init__(self, earlier: "Rows | None" = None) -> None:
        """It shares the table of an `earlier` pass, if the sequences' slots have not changed."""
        self.tokens: list[int] = []  # ~place stands for the token that is being drawn there
        self.positions: list[int] = []
        self.images: ImageRows | None = None
        self._fields = array("i")
        # By the place of their slots.
        self.sequences: dict[int, TokenSequence | None] = earlier.sequences if earlier else {}
        self._places: dict[TokenSequence, int] = earlier._places if earlier else {}
        self._table: array[int] = earlier._table if earlier else array("i")
        self.table: Ragged = earlier.table if earlier else Ragged(self._table)

    def __len__(self) -> int:
        return len(self.tokens)

    def share(self, slots: Sequence[int], sequence: TokenSequence | None = None) -> int:
        """Store a sequence's slots once, for all of its rows. Returns their place."""
        self.sequences[len(self._table)] = sequence
        self._table.extend(slots)
        return len(self._table) - len(slots)

    def place_of(self, sequence: TokenSequence) -> int:
        """That of its slots, which are shared on the first call."""
        if sequence not in self._places:
            self._places[sequence] = self.share(sequence.slots, sequence)
        return self._places[sequence]

    def add(
        self,
        token: int,
        shared: int,
        count: int,
        branch: Sequence[int] = (),
        *,
        position: int | None = None,
        slot: int | None = None,
    ) -> int:
        """A row that sees `count` slots from the place `shared` on, then `branch`. Its index.

        It is causal unless `position` and `slot` say otherwise: the last that it sees is itself.
        """
        if slot is None:
            slot = branch[-1] if branch else self._table[shared + count - 1]
        self._fields.extend((slot, shared, count, len(self._table), len(branch)))
        self._table.extend(branch)
        self.positions.append(count + len(branch) - 1 if position is None else position)
        self.tokens.append(token)
        return len(self.tokens) - 1

    def long_rope(self) -> list[bool]:
        """By row."""
        sequences = (self.sequences[place] for place in self._fields[SHARED::ROW_FIELDS])
        return [sequence is not None and sequence.namespace.long_rope for sequence in sequences]

    def fields(self) -> NDArray[np.int32]:
        return np.ndarray((len(self.tokens), ROW_FIELDS), np.int32, self._fields)

    def arrays(self) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]:
        """(fields, table, positions), as they are now"""
        return self.fields(), np.array(self._table, np.int32), np.array(self.positions, np.int32)
