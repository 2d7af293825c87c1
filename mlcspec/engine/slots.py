"""KV slots: one for each token, numbered alike in the target and its draft. Also the prefix cache.

The cache is a trie whose nodes are slots, with a root for each namespace. A slot's contents depend
only on the tokens up to it, bit for bit, so any request with that prefix may share it.
"""

import heapq
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np

from mlcspec.runtime.caches.base import HybridCache
from mlcspec.runtime.rows import Namespace, TokenSequence, cache_keys

Edge = tuple[int | Namespace, int]  # the slot before, or the root; and a token's cache key


class Slots:
    def __init__(
        self, capacity: int, cache_prefixes: bool, ample: int = 0, hybrid: HybridCache | None = None
    ) -> None:
        """Past `ample` slots, or twice the most ever in use, old prefixes give way to new ones.

        `hybrid` is what else the model keeps of the texts in them.
        """
        self.hybrid = hybrid or HybridCache()
        self.capacity, self.caches_prefixes = capacity, cache_prefixes
        # 1 where the draft's KV is there too, or more if it is of a later lap: see excerpts.py.
        self.draft_has_kv = np.zeros(capacity, np.int32)
        self._holders: dict[int, int] = {}
        self._untouched = 0  # memory is taken when first written, so the lowest slots go first
        self._ample = ample or capacity
        self._freed: list[int] = []
        self._trie: dict[Edge, int] = {}
        self._edges: dict[int, Edge] = {}
        # Cached and held by nobody, oldest first. A slot always stands before its parent.
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def in_use(self) -> int:
        return len(self._holders)

    @property
    def cached(self) -> int:
        return len(self._idle)

    @property
    def available(self) -> int:
        return self.capacity - self.in_use

    def take(self) -> int:
        assert self.available
        self._ample = min(max(self._ample, 2 * (self.in_use + 1)), self.capacity)
        if self._freed:
            slot = heapq.heappop(self._freed)
        elif self._untouched < self._ample:
            slot, self._untouched = self._untouched, self._untouched + 1
        else:
            slot = self._evict()
        self._holders[slot] = 1
        self.draft_has_kv[slot] = False
        return slot

    def release(self, slots: Sequence[int]) -> None:
        for slot in reversed(slots):
            self._holders[slot] -= 1
            if not self._holders[slot]:
                del self._holders[slot]
                if slot in self._edges:
                    self._idle[slot] = None
                else:
                    heapq.heappush(self._freed, slot)

    def match(self, tokens: Iterable[int], namespace: Namespace) -> "array[int]":
        """The slots of the longest cached prefix."""
        slots = array("i")
        for token in tokens:
            if (slot := self._trie.get((slots[-1] if slots else namespace, token))) is None:
                break
            slots.append(slot)
        return slots

    def count_idle(self, slots: Iterable[int]) -> int:
        return sum(slot in self._idle for slot in slots)

    def hold(self, slots: Iterable[int]) -> None:
        for slot in slots:
            self._idle.pop(slot, None)
            self._holders[slot] = self._holders.get(slot, 0) + 1

    def publish(self, sequence: TokenSequence, start: int = 0) -> None:
        """Cache its filled slots, of which the first `start` are cached already.

        Where a twin is cached, it takes the slot's place.
        """
        slots, stop = sequence.slots, sequence.computed if self.caches_prefixes else 0
        parent = slots[start - 1] if start else sequence.namespace
        for position, token in enumerate(cache_keys(sequence, start, stop), start):
            own = slots[position]
            cached = self._trie.setdefault((parent, token), own)
            self._edges[cached] = (parent, token)
            if cached != own:
                self.hybrid.merge(own, cached)
                self.hold([cached])
                self.release([own])
            parent = slots[position] = cached

    def forget_prefixes(self) -> None:
        self.hybrid.forget()
        while self._idle:
            heapq.heappush(self._freed, self._evict())

    def _evict(self) -> int:
        slot, _ = self._idle.popitem(last=False)
        del self._trie[self._edges.pop(slot)]
        return slot
