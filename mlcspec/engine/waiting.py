"""Requests that wait for a place. The answers to one call are a group, and groups take turns."""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from itertools import chain

from mlcspec.engine.request import Request


class Waiting:
    def __init__(self) -> None:
        self._groups: OrderedDict[object, deque[Request]] = OrderedDict()  # by turn; none is empty
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Request]:
        return chain.from_iterable(self._groups.values())

    def firsts(self) -> list[Request]:
        """Each group's next request, by turn."""
        return [group[0] for group in self._groups.values()]

    def append(self, request: Request) -> None:
        self._groups.setdefault(request.group, deque()).append(request)
        self._count += 1

    def extend(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self.append(request)

    def put_first(self, request: Request) -> None:
        self._groups.setdefault(request.group, deque()).appendleft(request)
        self._groups.move_to_end(request.group, last=False)
        self._count += 1

    def discard(self, request: Request) -> None:
        if request in (group := self._groups.get(request.group, deque())):
            group.remove(request)
            self._count -= 1
            if not group:
                del self._groups[request.group]

    def end_turn(self, group: object) -> None:
        if group in self._groups:
            self._groups.move_to_end(group)
