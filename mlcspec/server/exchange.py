"""One request to a model. It lives exactly as long as its connection."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mlcspec.api.fields import ModelRequest
from mlcspec.api.format import Json, as_json
from mlcspec.api.job import ServedModel
from mlcspec.api.pooling.body import PoolingBody
from mlcspec.server.callers import salt_for
from mlcspec.server.engine_client import EngineClient, ModelClient
from mlcspec.server.errors import error_response
from mlcspec.server.intake import Bodies, Queue, Received
from mlcspec.server.request_log import Record

Parsed = TypeVar("Parsed", bound=ModelRequest)


@dataclass
class Exchange(Generic[Parsed]):
    received: Received[Parsed]
    client: ModelClient
    lease: ExitStack  # closing it lets the model be unloaded
    leave: Callable[[], None]  # frees one of the request's places in the queue
    scope: Scope
    receive: Receive
    send: Send

    @property
    def record(self) -> Record:
        return Record.of(self.scope)

    async def reply(self, content: bytes, media_type: str = "application/json") -> None:
        await Response(content, media_type=media_type)(self.scope, self.receive, self.send)


async def _while_connected(answering: Coroutine[Any, Any, None], receive: Receive) -> None:
    async with asyncio.TaskGroup() as tasks:
        answer = tasks.create_task(answering)
        await receive()  # with the body read, the one message left is the end of the exchange
        answer.cancel()


@dataclass
class ModelRoute(ABC, Generic[Parsed]):
    """Reads a request, finds the model that it names, and keeps that loaded while it is needed."""

    body_type: type[Parsed]
    engine: EngineClient
    bodies: Bodies
    queue: Queue
    api_keys: Sequence[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer() -> None:
            try:
                Record.of(scope).model = name = self.engine.catalog.find(body.model).name
                with self.queue.admit(self.places(body)) as leave, ExitStack() as lease:
                    client = await self.engine.open(name, lease)
                    await self.answer(
                        Exchange(received, client, lease, leave, scope, receive, send)
                    )
            except Exception as error:
                await error_response(error, scope["path"])(scope, receive, send)

        async with self.bodies.read(Request(scope, receive), self.body_type) as received:
            body = received.body
            await _while_connected(answer(), receive)

    def places(self, body: Parsed) -> int:
        """In the queue."""
        return 1

    @abstractmethod
    async def answer(self, exchange: Exchange[Parsed]) -> None: ...


@dataclass
class TokenizerRoute(ModelRoute[Parsed]):
    """For what the model's tokenizer can answer by itself."""

    reply: Callable[[Parsed, ServedModel], Json]

    def places(self, body: Parsed) -> int:
        return 0

    async def answer(self, exchange: Exchange[Parsed]) -> None:
        model, work = exchange.client.model, exchange.received.work
        exchange.lease.close()
        caller = salt_for(exchange.scope, self.api_keys)
        await exchange.reply(await work(lambda body: as_json(self.reply(body, model)), caller))


class PoolingRoute(ModelRoute[PoolingBody]):
    """Embeds or reranks."""

    async def answer(self, exchange: Exchange[PoolingBody]) -> None:
        model, work = exchange.client.model, exchange.received.work
        job = await work(lambda body: body.job(model))
        exchange.record.figures = figures = {"prompt_tokens": job.prompt_tokens}
        started = time.perf_counter()
        results = await exchange.client.pool(job)
        exchange.lease.close()
        speed = job.prompt_tokens / (time.perf_counter() - started)
        figures |= {"inputs": len(job.texts), "prefill_tokens_per_s": round(speed)}
        await exchange.reply(await work(lambda body: body.encoded(body.reply(model, job, results))))
