"""The completion routes: a request lives exactly as long as its connection."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from mlcspec.api.completion import Completion
from mlcspec.api.replies import Reply
from mlcspec.api.requests import ChatBody, TextBody
from mlcspec.engine.engine import Engine
from mlcspec.errors import EngineStoppedError, RequestError
from mlcspec.server.errors import error_response
from mlcspec.server.guards import Queue, read_body
from mlcspec.server.metrics import Metrics


@dataclass
class CompletionRoute:
    kind: type[ChatBody] | type[TextBody]
    engine: Engine
    queue: Queue
    metrics: Metrics
    max_body_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            data = await read_body(Request(scope, receive), self.max_body_bytes)
            async with asyncio.TaskGroup() as tasks:
                answer = tasks.create_task(self._answer(data, scope, receive, send))
                # With the body read, the one message left is the end of the exchange.
                await receive()
                answer.cancel()

    async def _answer(self, data: bytearray, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await asyncio.to_thread(self._parse, data)
            with self.queue.admit(len(body.prompts()) * body.n):
                completion = await asyncio.to_thread(Completion, self.engine, body)
                if not self.engine.core.alive:  # say so while a status can still be sent
                    raise EngineStoppedError("The engine has stopped. Restart the server.")
                async with aclosing(completion.async_replies()) as replies:
                    if body.stream:
                        response: Response = _EventStream(replies)
                    else:
                        text = await asyncio.to_thread((await anext(replies)).model_dump_json)
                        response = Response(text, media_type="application/json")
                    await response(scope, receive, send)
                self.metrics.observe(completion.usages.values())
        except Exception as error:
            await error_response(error)(scope, receive, send)

    def _parse(self, data: bytearray) -> ChatBody | TextBody:
        try:
            fields = json.loads(data)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"The request is not valid JSON: {error}.") from None
        return self.kind.parse(fields)


class _EventStream(StreamingResponse):
    def __init__(self, replies: AsyncIterator[Reply]) -> None:
        unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(_events(replies), headers=unbuffered, media_type="text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)  # the route watches for a disconnect, streamed or not


async def _events(replies: AsyncIterator[Reply]) -> AsyncIterator[bytes]:
    try:
        async for reply in replies:
            yield b"data: %b\n\n" % reply.model_dump_json().encode()
    except Exception as error:  # the status has been sent, so the error is an event
        yield b"data: %b\n\n" % bytes(error_response(error).body)
    yield b"data: [DONE]\n\n"
