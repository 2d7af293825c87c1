"""How much the server takes in at once: bodies, and answers. For one event loop."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request

from mlcspec.api.fields import RequestObject
from mlcspec.errors import RequestError
from mlcspec.templates.pool import RenderBudget

Parsed = TypeVar("Parsed", bound=RequestObject)
Result = TypeVar("Result")

_SMALL_BYTES = 2**16
_MOST_LARGE_BODIES = 16  # of the largest size
_MOST_VALUES = 2**23  # parsing them stops every thread. An image, however large, is one
_MOST_THREADS = 256  # for each size of body. All but a few are waiting for a template's worker


class _Threads:
    """Only a few compute at once. One that waits for a template lets another have its turn."""

    def __init__(self, at_once: int) -> None:
        self._executor = ThreadPoolExecutor(_MOST_THREADS, "mlcspec-bodies")
        self._turns = threading.Semaphore(at_once)

    async def run(self, action: Callable[[], Result], caller: str = "") -> Result:
        """Cancelling it stops a template that is being rendered, and work that has not begun."""
        budget = RenderBudget(held=self._turns, caller=caller)

        def in_turn() -> Result:
            with self._turns, budget.applied():
                budget.check()
                return action()

        try:
            return await asyncio.wrap_future(self._executor.submit(in_turn))
        finally:
            budget.cancelled.set()


@dataclass(frozen=True)
class Received(Generic[Parsed]):
    body: Parsed
    _threads: _Threads

    async def work(self, action: Callable[[Parsed], Result], caller: str = "") -> Result:
        """For what takes time in proportion to the body's size."""
        return await self._threads.run(lambda: action(self.body), caller)


class Bodies:
    """Large bodies share a budget of bytes and take turns, so small ones never wait for them."""

    def __init__(self, limit: int) -> None:
        self.limit, self._held_bytes = limit, 0
        self._for_small, self._for_large = _Threads(at_once=4), _Threads(at_once=1)

    @asynccontextmanager
    async def read(self, request: Request, kind: type[Parsed]) -> AsyncIterator[Received[Parsed]]:
        data = bytearray()
        try:
            async for chunk in request.stream():
                data += chunk
                self._held_bytes += len(chunk)
                self._check(len(data))
            threads = self._for_large if len(data) > _SMALL_BYTES else self._for_small
            yield Received(await threads.run(lambda: _parse(data, kind)), threads)
        finally:
            self._held_bytes -= len(data)

    def _check(self, size: int) -> None:
        if size > self.limit:
            raise HTTPException(
                413,
                f"The request is over {self.limit} bytes. Shorten it, or raise --max-body-bytes.",
            )
        if size > _SMALL_BYTES and self._held_bytes > _MOST_LARGE_BODIES * self.limit:
            raise _busy("Too many large requests are in progress.")


def _parse(data: bytearray, kind: type[Parsed]) -> Parsed:
    if len(data) > _MOST_VALUES and sum(map(data.count, b",[{")) > _MOST_VALUES:
        raise HTTPException(413, f"The request has over {_MOST_VALUES} values. Shorten it.")
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"The request is not valid JSON: {error}.") from None
    return kind.parse(fields)


@dataclass
class Queue:
    """Counts the answers that are waiting or running."""

    capacity: int
    size: int = 0

    @contextmanager
    def admit(self, answers: int) -> Iterator[Callable[[], None]]:
        """Takes places, and gives a function that frees one. The rest are freed at the end."""
        if answers > self.capacity:
            raise RequestError(
                f"The request asks for {answers} answers, and the queue holds {self.capacity}. "
                "Split it, or raise --max-queue-size."
            )
        if self.size + answers > self.capacity:
            raise _busy(f"The queue holds {self.capacity} answers and has {self.size}.")

        def leave() -> None:
            nonlocal answers
            answers -= 1
            self.size -= 1

        self.size += answers
        try:
            yield leave
        finally:
            self.size -= answers


def _busy(cause: str) -> HTTPException:
    return HTTPException(429, f"{cause} Try again soon.", {"Retry-After": "1"})
