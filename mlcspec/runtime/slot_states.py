"""All that a model keeps by slot, copied to the host and back."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlcspec.runtime.device import Tensor, view
from mlcspec.runtime.gpu.base import Gpu
from mlcspec.runtime.model import Model

States = NDArray[np.int32]  # [slots, words]: each layer's keys and values, then any tapped states
_WIDEST_GAP = 256  # copying this many slots in vain costs less than another copy's wait


class SlotStates:
    def __init__(self, model: Model) -> None:
        self._device, caches = model.device, model.caches
        self._tensors = [*caches.tensors, *([caches.features] if caches.taps else [])]
        self.words = sum(heads * width for heads, _, width in map(_shape, self._tensors))

    def read(self, slots: Sequence[int]) -> States:
        states = np.empty((len(slots), self.words), np.int32)
        for stored, places, copies, rows in self._pieces(slots, states, write_back=False):
            copies[rows] = stored[:, places].swapaxes(0, 1)
        return states

    def write(self, slots: Sequence[int], states: States) -> None:
        for stored, places, copies, rows in self._pieces(slots, states, write_back=True):
            stored[:, places] = copies[rows].swapaxes(0, 1)

    def _pieces(
        self, slots: Sequence[int], states: States, write_back: bool
    ) -> Iterator[tuple[NDArray[Any], NDArray[Any], NDArray[Any], Any]]:
        """(stored [heads, n, width], places, copies [slots, heads, width], the places' rows)"""
        places, column, device = np.asarray(slots), 0, self._device
        for tensor in self._tensors:
            heads, capacity, width = shape = _shape(tensor)
            copies = states[:, column : column + heads * width].reshape(-1, heads, width)
            column += heads * width
            if not isinstance(device, Gpu):
                yield np.from_dlpack(tensor).view(np.int32).reshape(shape), places, copies, ...
                continue
            for rows in _clusters(places):
                first, last = int(places[rows[0]]), int(places[rows[-1]])
                span = last - first + 1, width
                offsets = (4 * width * (head * capacity + first) for head in range(heads))
                views = [view(tensor, span, "int32", offset) for offset in offsets]
                stored = np.stack([device.download(each) for each in views])
                yield stored, places[rows] - first, copies, rows
                for each, changed in zip(views, stored, strict=True) if write_back else ():
                    device.fill(each, changed)


def _shape(tensor: Tensor) -> tuple[int, int, int]:
    """Tapped states count as one head."""
    heads, slots, width = (1, *tensor.shape)[-3:]
    return heads, slots, width


def _clusters(slots: NDArray[Any]) -> list[NDArray[np.intp]]:
    """Indices of slots that lie near each other, each list in the slots' order."""
    order = np.argsort(slots)
    return np.split(order, np.flatnonzero(np.diff(slots[order]) > _WIDEST_GAP) + 1)
