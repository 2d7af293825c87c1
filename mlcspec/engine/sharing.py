"""What an engine has of a device that other engines of its process use too: time and memory."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from mlcspec.runtime.device import Device


class Turns:
    """Engines run one round at a time, each on every core, and get equal time while they have work.

    Two at once would fight for the one thread pool. Equal time, rather than a round each, keeps a
    chat's short rounds coming between the long ones of a prompt or a batch of documents.
    """

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock, self._changed = clock, threading.Condition()
        self._due: dict[object, float] = {}  # by engine: the time that it has had
        self._busy: list[object] = []  # those that have work
        self._latest = 0.0  # when the latest round was due
        self._is_taken = False

    @contextmanager
    def round(self, engine: object) -> Iterator[None]:
        """The engine counts as having work from here until it calls `rest`."""
        with self._changed:
            if engine not in self._busy:  # resting earns no time, and forgives no debt
                self._due[engine] = max(self._due.get(engine, 0.0), self._latest)
                self._busy.append(engine)
            self._changed.wait_for(lambda: self._next() is engine)
            self._is_taken, self._latest = True, self._due[engine]
        start = self._clock()
        try:
            yield
        finally:
            with self._changed:
                self._due[engine] += self._clock() - start
                self._is_taken = False
                self._changed.notify_all()

    def rest(self, engine: object) -> None:
        with self._changed:
            self._busy = [other for other in self._busy if other is not engine]
            owing = (e for e, due in self._due.items() if e in self._busy or due > self._latest)
            self._due = {other: self._due[other] for other in owing}
            self._changed.notify_all()

    def _next(self) -> object | None:
        return None if self._is_taken else min(self._busy, key=self._due.__getitem__)


@dataclass
class Share:
    """As it stands, that of an engine that is alone in its process."""

    most_bytes: int | None = None  # for all of the engines together
    engines: int = 1

    def free_bytes(self, device: Device) -> int:
        """What the engines divide among them."""
        free = device.free_bytes()
        return min(free, self.most_bytes or free)

    def reserve(self, device: Device, size: int) -> None:
        """Returns once the engine may take `size` bytes."""

    def reserve_extra(self, device: Device, size: int) -> None:
        """A running engine takes `size` bytes beyond what it reserved, as for a vision tower."""

    def turns(self, device: Device) -> Turns:
        return Turns()
