"""What a request must pass before it costs anything: the key, the body limit and the queue."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from mlcspec.errors import RequestError
from mlcspec.server.errors import error_response


@dataclass
class RequireKey:
    app: ASGIApp
    key: str

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        matches = secrets.compare_digest(key.strip().encode("latin-1"), self.key.encode())
        if scope["path"] == "/health" or (scheme.lower() == "bearer" and matches):
            await self.app(scope, receive, send)
            return
        message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
        refusal = HTTPException(401, message, {"WWW-Authenticate": "Bearer"})
        await error_response(refusal)(scope, receive, send)


async def read_body(request: Request, limit: int) -> bytearray:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            message = f"The request is over {limit} bytes. Shorten it, or raise --max-body-bytes."
            raise HTTPException(413, message)
    return body


@dataclass
class Queue:
    """Counts the answers that are waiting, running or still being read. For one event loop."""

    capacity: int
    size: int = 0

    @contextmanager
    def admit(self, answers: int) -> Iterator[None]:
        if answers > self.capacity:
            raise RequestError(
                f"The request asks for {answers} answers, and the queue holds {self.capacity}. "
                "Split it, or raise --max-queue-size."
            )
        if self.size + answers > self.capacity:
            message = (
                f"The queue holds {self.capacity} answers and has {self.size}. Try again soon."
            )
            raise HTTPException(429, message, {"Retry-After": "1"})
        self.size += answers
        try:
            yield
        finally:
            self.size -= answers
