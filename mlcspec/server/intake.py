"""How much the server takes in at once: bodies, and answers. For one event loop."""

import asyncio
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request

from mlcspec.api.fields import Fields
from mlcspec.errors import RequestError

Parsed = TypeVar("Parsed", bound=Fields)

_SMALL_BYTES = 2**16  # a body up to this size never waits for larger ones
_MOST_LARGE_BODIES = 32


@dataclass
class Bodies:
    """JSON takes up to thirty times its size once parsed, so large bodies are parsed in turn."""

    limit: int
    _held_bytes: int = 0
    _turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def read(self, request: Request, kind: type[Parsed]) -> Parsed:
        data = bytearray()
        try:
            async for chunk in request.stream():
                data += chunk
                self._held_bytes += len(chunk)
                self._check(len(data))
            if len(data) <= _SMALL_BYTES:
                return await asyncio.to_thread(_parse, data, kind)
            async with self._turn:
                return await asyncio.to_thread(_parse, data, kind)
        finally:
            self._held_bytes -= len(data)

    def _check(self, size: int) -> None:
        if size > self.limit:
            raise HTTPException(
                413,
                f"The request is over {self.limit} bytes. Shorten it, or raise --max-body-bytes.",
            )
        if size > _SMALL_BYTES and self._held_bytes > _MOST_LARGE_BODIES * self.limit:
            raise _busy("Too many large requests are arriving at once.")


def _parse(data: bytearray, kind: type[Parsed]) -> Parsed:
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
