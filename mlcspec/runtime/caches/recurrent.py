"""Recurrent layers' states: which sequence each stands for, and the steps that a pass takes.

A running sequence owns one state, which only committed tokens change. A draft token leaves its
inputs in the replay buffer instead, and if it is accepted the next pass replays them first. So
nothing is ever undone, and a state has the same bits however it was reached. Snapshots are states
that no sequence owns, found by their tokens.
"""

import heapq
from array import array
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from mlcspec.artifact.library import SHARED
from mlcspec.artifact.recurrence import EMPTY, NONE, STEP_FIELDS, STORE
from mlcspec.runtime.caches.base import CacheSizes, HybridCache, Inputs
from mlcspec.runtime.rows import Namespace, Ragged, Rows, TokenSequence, cache_keys

_TOKEN_BYTES = 8  # as wide as the key of a picture's row
_FIRST_DOUBLING = 8  # 256 tokens
_OPENING = 16  # tokens with which a template may open an answer, and which it later rewrites


_Key = tuple[Namespace, bytes]  # of a snapshot: the tokens that it has taken in


def _taken(sequence: TokenSequence, length: int) -> "array[int]":
    return array("q", cache_keys(sequence, 0, length))


def _key(sequence: TokenSequence, length: int) -> _Key:
    return sequence.namespace, _taken(sequence, length).tobytes()


@dataclass
class _Running:
    state: int
    namespace: Namespace = field(default_factory=Namespace)
    tokens: "array[int]" = field(default_factory=lambda: array("q"))  # that it has taken in
    drafts: dict[int, int] = field(default_factory=dict)  # their replay entries, by slot
    stops: set[int] = field(default_factory=set)  # lengths at which to take a snapshot
    breakpoint: _Key | None = None  # the snapshot that it keeps for its conversation's next turn

    @property
    def key(self) -> _Key:
        return self.namespace, self.tokens.tobytes()


class _Walk:
    def __init__(self, running: _Running) -> None:
        self.running = running
        self.steps: list[list[int]] = []
        self.rewind()

    def rewind(self) -> None:
        """The next step starts from the text's own state."""
        self._load = self.running.state if self.running.tokens else EMPTY

    def step(self, row: int = NONE, entry: int = NONE) -> None:
        self.steps.append([self._load, row, entry, NONE])
        self._load = NONE

    def store(self, state: int) -> None:
        if self.steps[-1][STORE] != NONE:
            self.step()
        self.steps[-1][STORE] = state


def state_count(sizes: CacheSizes) -> int:
    return sizes.sequences + 1 + sizes.snapshots


class RecurrentStates(HybridCache):
    """Rows of no text, as in a timing, go on from the last such rows, or start at position 0."""

    def __init__(self, sizes: CacheSizes, copy: Callable[[int, int], None]) -> None:
        """`copy` copies one state to another, in every layer."""
        self._copy, self._takes_snapshots = copy, sizes.snapshots > 0
        self._running: dict[TokenSequence | None, _Running] = {None: _Running(0)}
        self._snapshots: OrderedDict[_Key, int] = OrderedDict()  # the least recently used first
        self._writers: dict[int, _Walk] = {}  # of snapshots, in the pass being planned
        # Memory is taken when first written, so the lowest go first.
        self._free_states = list(range(1, state_count(sizes)))
        self._free_entries = list(range(sizes.draft_tokens))

    def resumable(self, sequence: TokenSequence, filled: Sequence[int]) -> int:
        self._retire_ended()
        own = self._running.get(sequence)
        if own and len(own.tokens) <= len(filled):
            return len(own.tokens)
        namespace, known = _key(sequence, len(filled))
        saved = (tokens for space, tokens in self._snapshots if space == namespace)
        return max(map(len, filter(known.startswith, saved)), default=0) // _TOKEN_BYTES

    def resume(self, sequence: TokenSequence, position: int, matched: int = 0) -> None:
        if own := self._running.get(sequence):
            self._drop_drafts(own)
            if len(own.tokens) == position:
                return
            heapq.heappush(self._free_states, own.state)
        end, kept = len(sequence.tokens), sequence.cache_breakpoint
        # Early snapshots serve other conversations too, so they outlast this one's past steps.
        for length in (*reversed(_doublings(position)), kept, position):
            self._touch(_key(sequence, length))
        snapshot = self._snapshots.get(_key(sequence, position))
        assert snapshot or not position
        tokens = _taken(sequence, position)
        self._running[sequence] = running = _Running(self._take_state(), sequence.namespace, tokens)
        if snapshot and snapshot != running.state:
            self._copy(snapshot, running.state)
        if self._takes_snapshots:
            running.stops = {matched, kept, end - _OPENING, end - 1, *_doublings(end)}
            running.stops |= {span.stop for span in sequence.images[-1:]}  # for another question
            running.breakpoint = _key(sequence, kept)

    def settle(self) -> None:
        for sequence, running in self._running.items():
            kept = sequence.slots[len(running.tokens) : sequence.computed] if sequence else ()
            self._drop_drafts(running, kept)

    @property
    def max_draft_tokens(self) -> int:
        return len(self._free_entries)

    def forget(self) -> None:
        self._retire_ended()
        while self._snapshots:
            heapq.heappush(self._free_states, self._snapshots.popitem()[1])

    def inputs(self, rows: Rows) -> Inputs:
        fields, table, _ = rows.arrays()
        committed: dict[int, list[tuple[int, int]]] = {}  # by place: (position, row)
        branches: dict[int, list[tuple[list[int], int]]] = {}  # by place: (branch, row)
        for row, (_, place, count, branch, length) in enumerate(fields.tolist()):
            if length:
                slots = table[branch : branch + length].tolist()
                branches.setdefault(place, []).append((slots, row))
            else:
                committed.setdefault(place, []).append((count - 1, row))

        walks, steps, replayed = [], list[list[int]](), []
        keys = dict(enumerate(rows.tokens)) | (rows.images.keys if rows.images else {})
        self._writers.clear()
        for place in dict.fromkeys(fields[:, SHARED].tolist()):
            running = self._running[sequence := rows.sequences[place]]
            start = committed[place][0][0] if place in committed else None
            if start == 0:
                del running.tokens[:]
            walk = _Walk(running)
            if start is not None:
                assert len(running.tokens) <= start or not sequence
                skipped = table[place + len(running.tokens) : place + start].tolist()
                accepted = [running.drafts.pop(slot) for slot in skipped] if sequence else []
                replayed += accepted
                self._drop_drafts(running)
                if sequence:  # a draft's rows may not have known their tokens
                    running.tokens.extend(cache_keys(sequence, len(running.tokens), start))
                self._commit(walk, accepted, {row: keys[row] for _, row in committed[place]})
            self._draft(walk, branches.get(place, []))
            walks.append((len(steps), len(walk.steps)))
            steps += walk.steps
        for entry in replayed:  # only now, or another walk might write it meanwhile
            heapq.heappush(self._free_entries, entry)
        return np.array(walks, np.int32), Ragged(np.array(steps, np.int32).reshape(-1, STEP_FIELDS))

    def _commit(self, walk: _Walk, accepted: list[int], tokens: dict[int, int]) -> None:
        """`accepted` are entries to replay first. `tokens` are by row."""
        running = walk.running
        for entry in accepted:
            walk.step(entry=entry)
        for row, token in tokens.items():
            walk.step(row)
            running.tokens.append(token)
            if len(running.tokens) in running.stops:
                self._snapshot(walk)
        walk.store(running.state)

    def _draft(self, walk: _Walk, branches: list[tuple[list[int], int]]) -> None:
        """Depth first. Where the tree forks, the walk starts again and replays the way there."""
        drafts, here = walk.running.drafts, list[int]()
        for branch, row in sorted(branches):
            *ancestors, slot = branch
            if ancestors != here:
                walk.rewind()
                for ancestor in ancestors:
                    walk.step(entry=drafts[ancestor])
            entry = drafts[slot] if slot in drafts else heapq.heappop(self._free_entries)
            drafts[slot], here = entry, branch
            walk.step(row, entry)

    def _snapshot(self, walk: _Walk) -> None:
        key, wanted = walk.running.key, {running.breakpoint for running in self._running.values()}
        if key in self._snapshots:
            return
        # Two walks must not write one state, and a breakpoint gives way only to another.
        spare = (
            old
            for old, state in self._snapshots.items()
            if self._writers.get(state, walk) is walk and (old not in wanted or key in wanted)
        )
        if not self._free_states and (oldest := next(spare, None)):
            self._free_states.append(self._snapshots.pop(oldest))
        if self._free_states:
            self._snapshots[key] = state = heapq.heappop(self._free_states)
            self._writers[state] = walk
            walk.store(state)

    def _touch(self, key: _Key | None) -> None:
        if key and key in self._snapshots:
            self._snapshots.move_to_end(key)

    def _take_state(self) -> int:
        if self._free_states:
            return heapq.heappop(self._free_states)
        return self._snapshots.popitem(last=False)[1]

    def _drop_drafts(self, running: _Running, but_for: Sequence[int] = ()) -> None:
        for slot in running.drafts.keys() - set(but_for):
            heapq.heappush(self._free_entries, running.drafts.pop(slot))

    def _retire_ended(self) -> None:
        """What a text leaves becomes a snapshot: for its next turn, or for when it runs again."""
        for sequence in [sequence for sequence in self._running if sequence and not sequence.slots]:
            self._drop_drafts(running := self._running.pop(sequence))
            if self._takes_snapshots and running.tokens and running.key not in self._snapshots:
                self._snapshots[running.key] = running.state
            else:
                heapq.heappush(self._free_states, running.state)
            self._touch(running.breakpoint)


def _doublings(end: int) -> list[int]:
    """One in each doubling, so that a long prompt does not push every other snapshot out."""
    return [2**power for power in range(_FIRST_DOUBLING, (end - 1).bit_length())]
