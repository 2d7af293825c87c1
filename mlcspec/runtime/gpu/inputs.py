"""A program's inputs on a GPU: parts of one buffer, which one copy fills."""

import math
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Any, Protocol, TypeVar

from numpy.typing import NDArray

from mlcspec.runtime.device import Tensor
from mlcspec.runtime.rows import Ragged

MOST_SHAPES = 256  # of programs, for which anything is kept
_LEAST_WORDS = 1 << 18

Input = NDArray[Any] | Ragged
Item = TypeVar("Item")


class Memory(Protocol):
    """A GPU's."""

    @property
    def alignment(self) -> int: ...

    def allocate(self, shape: tuple[int, ...], dtype: str) -> Tensor: ...

    def part(self, buffer: Tensor, shape: tuple[int, ...], dtype: str, offset: int) -> Tensor: ...

    def write(self, buffer: Tensor, data: bytearray) -> None: ...


class Layout:
    """Of inputs of certain shapes. The longest is last, where the room to spare is not copied."""

    def __init__(self, memory: Memory, inputs: Sequence[Input], buffer: Tensor | None) -> None:
        """It takes a new buffer if that one is too small."""
        step = memory.alignment
        rooms = [step * math.ceil(4 * max(math.prod(x.shape), 1) / step) for x in inputs]
        self._memory, self._order = memory, sorted(enumerate(rooms), key=lambda item: item[1])
        if buffer is None or 4 * buffer.shape[0] < sum(rooms):
            words = max(_LEAST_WORDS, 1 << (sum(rooms) // 4).bit_length())
            buffer = memory.allocate((words,), "int32")
        self.buffer, self.tensors, offset = buffer, list[Tensor]([None] * len(inputs)), 0
        for index, room in self._order:
            given = inputs[index]
            self.tensors[index] = memory.part(buffer, given.shape, given.dtype.name, offset)
            offset += room

    def upload(self, inputs: Sequence[Input]) -> None:
        pieces: list[bytes] = []
        for index, room in self._order:
            pieces += (data := inputs[index].tobytes()), bytes(room - len(data))
        self._memory.write(self.buffer, bytearray().join(pieces[:-1]))


class Layouts:
    """They share a buffer, since a device runs copies and kernels in order."""

    def __init__(self, memory: Memory) -> None:
        self._memory, self._buffer = memory, None
        self._known: OrderedDict[Hashable, Layout] = OrderedDict()

    def of(self, inputs: Sequence[Input]) -> Layout:
        key = tuple((x.shape, x.dtype) for x in inputs)
        if not (layout := self._known.get(key)):
            layout = remember(self._known, key, Layout(self._memory, inputs, self._buffer))
            self._buffer = layout.buffer
        return layout


def remember(items: OrderedDict[Hashable, Item], key: Hashable, item: Item) -> Item:
    """In place of the first, if there are too many."""
    if len(items) >= MOST_SHAPES:
        items.popitem(last=False)
    items[key] = item
    return item
