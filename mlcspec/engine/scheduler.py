"""Which requests run in a round, and how many of their tokens. It touches no tensors.

The oldest request never gives way and fits in the pool by itself, so the engine cannot stall.
"""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from mlcspec.engine.request import Request
from mlcspec.engine.slots import Slots
from mlcspec.engine.waiting import Waiting
from mlcspec.runtime.rows import cache_keys

_WORTH_A_WAIT = 8  # rows of a prompt, which cost about as much as waiting a round for them


@dataclass(eq=False)
class Scheduler:
    slots: Slots
    max_running: int
    prefill_chunk: int
    max_rows: int
    short_rope_context: int | None = None
    max_image_rows: int = 0  # of a pass that has rows which see one another, and so no draft's

    def __post_init__(self) -> None:
        assert 1 <= self.max_running <= self.max_rows and self.prefill_chunk >= 1
        self.waiting, self.preemptions = Waiting(), 0
        self.running: list[Request] = []  # oldest first

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running)

    def outgrows_short_rope(self, request: Request, more_tokens: int = 0) -> bool:
        """If so, all its KV must be computed again, with longrope's long factors."""
        is_long = len(request.tokens) + more_tokens > (self.short_rope_context or math.inf)
        return is_long and not request.namespace.long_rope

    def allot(self) -> None:
        """Settle who is running, and give each a slot for every token."""
        if self.short_rope_context:
            for request in [*filter(self.outgrows_short_rope, self.running)]:
                self._preempt(request)
        for request in self.running:  # preempting shortens the list, from its far end
            self._give_slot(request)
        while (newcomer := self._next_in_turn()) and self._admit(newcomer):
            pass

    def plan(self, resting: Collection[Request] = ()) -> dict[Request, int]:
        """Token counts: one for every decoding request, then prefill."""
        plan = {request: 1 for request in self.running if request.decoding}
        if len(plan) == len(self.running):
            return plan
        prefilling = [r for r in self.running if r not in plan and r not in resting]
        for request in prefilling:
            if count := _rows_together(request):
                fits = len(plan) + count <= self.max_image_rows
                return (plan if fits else {}) | {request: count}
        return plan | _share_rows(prefilling, min(self.prefill_chunk, self.max_rows - len(plan)))

    def remove(self, request: Request) -> None:
        if request in self.running:
            self.running.remove(request)
            self.waiting.end_turn(request.group)
            self.slots.publish(request)
            self.slots.release(request.slots)
            del request.slots[:]
            request.computed = request.drafted = 0
        else:
            self.waiting.discard(request)

    def _give_slot(self, request: Request) -> None:
        while request.slots and len(request.slots) < len(request.tokens):
            if self.slots.available:
                request.slots.append(self.slots.take())
            else:
                self._preempt(self.running[-1])

    def _preempt(self, request: Request) -> None:
        self.remove(request)
        self.waiting.put_first(request)
        request.was_preempted = True
        self.preemptions += 1

    def _next_in_turn(self) -> Request | None:
        """From the group with the fewest places. If none is free, the largest gives one up."""
        if not self.waiting:
            return None
        places = Counter(request.group for request in self.running)
        largest, most = max(places.items(), key=lambda item: item[1], default=(None, 0))
        is_full = len(self.running) == self.max_running
        for request in sorted(self.waiting.firsts(), key=lambda request: places[request.group]):
            if is_full and places[request.group] + 1 >= most:
                break
            if self.outgrows_short_rope(request):
                request.namespace = request.namespace._replace(long_rope=True)
            if not self._is_being_prefilled(request):
                if is_full:
                    self._preempt(next(r for r in reversed(self.running) if r.group is largest))
                return request
        return None

    def _is_being_prefilled(self, request: Request) -> bool:
        """Whether a running request is about to put more of this one's prompt in the cache."""
        for other in self.running if self.slots.caches_prefixes else ():
            end = min(other.computed + _WORTH_A_WAIT, request.first_scored)
            ahead = other.namespace == request.namespace and other.computed < end
            ahead = ahead and not other.decoding
            if ahead and cache_keys(other, 0, end) == cache_keys(request, 0, end):
                return True
        return False

    def _admit(self, request: Request) -> bool:
        slots = self.slots
        known = slots.match(cache_keys(request, 0, request.first_scored), request.namespace)
        cached = known[: slots.hybrid.resumable(request, known)]
        missing = len(request.tokens) - len(cached)
        # Leave the others a slot each, or the newcomer would be preempted at once.
        if missing + slots.count_idle(cached) + len(self.running) > slots.available:
            return False
        slots.hold(cached)
        request.computed = len(cached)
        request.slots.extend([*cached, *(slots.take() for _ in range(missing))])
        slots.hybrid.resume(request, len(cached), matched=len(known))
        if not request.was_preempted:
            request.usage.cached_tokens = len(cached)
        self.waiting.discard(request)
        self.waiting.end_turn(request.group)
        self.running.append(request)
        return True


def _rows_together(request: Request) -> int:
    """Its next rows, if they are of a picture whose rows see one another."""
    spans = (span for span in request.images if span.both_ways)
    return sum(s.stop - request.computed for s in spans if s.start <= request.computed < s.stop)


def _rows_apart(request: Request) -> int:
    """Its next rows, as far as such a picture."""
    starts = (s.start for s in request.images if s.both_ways and s.start > request.computed)
    return next(starts, len(request.tokens)) - request.computed


def _share_rows(prefilling: list[Request], room: int) -> dict[Request, int]:
    """Half go to the oldest, and the rest to the shortest: a long prompt holds up no short one."""
    pending = {request: _rows_apart(request) for request in prefilling}
    turns = [(request, (room + 1) // 2) for request in prefilling[:1]]
    turns += [(request, room) for request in sorted(prefilling, key=pending.__getitem__)]
    shares: Counter[Request] = Counter()
    for request, most in turns:
        if count := min(most, room, pending[request] - shares[request]):
            shares[request] += count
            room -= count
    return dict(shares)
