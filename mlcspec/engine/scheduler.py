"""Which requests run in a round, and how many of their tokens. It touches no tensors.

The oldest request is never preempted and fits in the pool by itself, so the engine cannot stall.
"""

from collections import deque

from mlcspec.engine.request import Request
from mlcspec.engine.slots import Slots


class Scheduler:
    def __init__(self, slots: Slots, max_running: int, prefill_chunk: int, max_rows: int) -> None:
        assert 1 <= max_running <= max_rows and prefill_chunk >= 1
        self.slots, self.max_rows = slots, max_rows
        self.max_running, self.prefill_chunk = max_running, prefill_chunk
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # oldest first
        self.preemptions = 0

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running)

    def plan(self) -> dict[Request, int]:
        """Token counts, with their slots taken: one for every decoding request, then prefill."""
        for request in self.running:  # preempting shortens the list, from its far end
            self._give_slot(request)
        plan = {request: 1 for request in self.running if request.decoding}
        room = min(self.prefill_chunk, self.max_rows - len(plan))
        prefilling = deque(request for request in self.running if not request.decoding)
        while room and (reader := prefilling.popleft() if prefilling else self._admit()):
            plan[reader] = min(room, len(reader.tokens) - reader.computed)
            room -= plan[reader]
        return plan

    def remove(self, request: Request) -> None:
        if request in self.running:
            self.running.remove(request)
            self.slots.publish(request.tokens[: request.computed], request.slots)
            self.slots.release(request.slots)
            del request.slots[:]
            request.computed = 0
        elif request in self.waiting:
            self.waiting.remove(request)

    def _give_slot(self, request: Request) -> None:
        while request.slots and len(request.slots) < len(request.tokens):
            if self.slots.available:
                request.slots.append(self.slots.take())
            else:
                newest = self.running[-1]
                self.remove(newest)
                self.waiting.appendleft(newest)
                self.preemptions += 1

    def _admit(self) -> Request | None:
        if not self.waiting or len(self.running) == self.max_running:
            return None
        request, slots = self.waiting[0], self.slots
        cached = slots.match(request.tokens[: request.first_scored])
        missing = len(request.tokens) - len(cached)
        # Leave the others a slot each, or the newcomer would be preempted at once.
        if missing + slots.count_idle(cached) + len(self.running) > slots.available:
            return None
        slots.hold(cached)
        request.computed = len(cached)
        request.slots.extend([*cached, *(slots.take() for _ in range(missing))])
        if not request.usage.prefill_s:
            request.usage.cached_tokens = len(cached)
        self.running.append(self.waiting.popleft())
        return request
