"""A request as a draft that cannot see reads it: with the rows of its pictures left out."""

from array import array
from collections.abc import Iterator
from typing import Protocol

from mlcspec.runtime.rows import Namespace, TokenSequence
from mlcspec.vision.tokens import ImageSpan


class Drafted(TokenSequence, Protocol):
    drafted: int  # the first slots, which are known to have the draft's KV too


class WithoutImages:
    """It follows its request. `drafted` is the request's, which counts as its one draft does."""

    images: tuple[ImageSpan, ...] = ()

    def __init__(self, whole: Drafted) -> None:
        self._whole, self._left_out = whole, sum(span.stop - span.start for span in whole.images)
        self._tokens = [token for text in self._texts() for token in whole.tokens[text]]
        self.cache_breakpoint = self._kept(whole.cache_breakpoint)

    @property
    def tokens(self) -> list[int]:
        self._tokens += self._whole.tokens[len(self._tokens) + self._left_out :]
        return self._tokens

    @property
    def slots(self) -> "array[int]":
        slots = array("i")
        for text in self._texts():
            slots += self._whole.slots[text]
        return slots

    @property
    def computed(self) -> int:
        return self._kept(self._whole.computed)

    @property
    def namespace(self) -> Namespace:
        return self._whole.namespace

    @property
    def drafted(self) -> int:
        return self._whole.drafted

    @drafted.setter
    def drafted(self, count: int) -> None:
        self._whole.drafted = count

    def _texts(self) -> Iterator[slice]:
        spans = self._whole.images
        return map(slice, [0, *(s.stop for s in spans)], [*(s.start for s in spans), None])

    def _kept(self, length: int) -> int:
        return sum(len(range(length)[text]) for text in self._texts())
