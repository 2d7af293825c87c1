"""One request to any of the APIs. It lives exactly as long as its connection."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterable, Sequence
from contextlib import ExitStack, aclosing
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from mlcspec.api.body import Body
from mlcspec.api.fields import ModelRequest
from mlcspec.api.format import Frame, Json, WireFormat, as_event, as_json
from mlcspec.api.job import Job, ServedModel, Step
from mlcspec.engine.types import Usage
from mlcspec.errors import RequestError
from mlcspec.server.callers import salted
from mlcspec.server.engine_client import EngineClient, ModelClient
from mlcspec.server.errors import error_response, fault_of
from mlcspec.server.intake import Bodies, Queue, Received
from mlcspec.server.metrics import Metrics
from mlcspec.server.request_log import Record

HEARTBEAT_S = 5.0

Parsed = TypeVar("Parsed", bound=ModelRequest)
_Inbox = asyncio.Queue[Step | Exception]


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
        model = exchange.client.model
        exchange.lease.close()
        await exchange.reply(await exchange.received.work(lambda b: as_json(self.reply(b, model))))


@dataclass
class ApiRoute(ModelRoute[Body]):
    api: type[WireFormat[Any]]
    metrics: Metrics
    api_keys: Sequence[str]

    def places(self, body: Body) -> int:
        return body.answers

    async def answer(self, exchange: Exchange[Body]) -> None:
        model, body, scope = exchange.client.model, exchange.received.body, exchange.scope
        try:
            job = await exchange.received.work(lambda body: body.job(model))
            job = salted(job, scope, self.api_keys)
            user_agent = Headers(scope=scope).get("user-agent", "")
            form = self.api(model, body, job, user_agent=user_agent)
            steps = await exchange.client.run(job)
        except RequestError as error:
            if not (events := self.api.refusal(model, body, fault := fault_of(error))):
                raise
            exchange.record.failure = fault.status
            return await exchange.reply(_joined(events), "text/event-stream")
        inbox: _Inbox = asyncio.Queue()
        collecting = asyncio.create_task(self._collect(exchange, job, steps, inbox))
        try:
            if job.stream:  # not its __call__, which would watch for a disconnect too
                await _streamed(form, inbox, exchange.record).stream_response(exchange.send)
            else:
                await exchange.reply(await _whole(form, inbox))
        finally:
            collecting.cancel()

    async def _collect(
        self, exchange: Exchange[Body], job: Job, steps: AsyncGenerator[Step, None], inbox: _Inbox
    ) -> None:
        """At the engine's pace, so that a slow reader holds neither the queue nor the model."""
        record, usages = exchange.record, dict[int, Usage]()
        record.figures = {"prompt_tokens": sum(map(len, job.prompts)), "completion_tokens": 0}
        try:
            async with aclosing(steps):
                async for step in steps:
                    record.figures["completion_tokens"] += len(step.output.token_ids)
                    if step.ending:
                        exchange.leave()
                        usages[step.index] = step.ending.usage
                        self.metrics.observe(exchange.client.model.name, step.ending.usage)
                    if len(usages) == job.answers:
                        record.finish([usages[index] for index in sorted(usages)], job.n)
                    inbox.put_nowait(step)
        except Exception as error:
            inbox.put_nowait(error)
        exchange.lease.close()


async def _next(inbox: _Inbox) -> Step:
    if isinstance(step := await inbox.get(), Exception):
        raise step
    return step


async def _whole(form: WireFormat[Any], inbox: _Inbox) -> bytes:
    answers = [await _next(inbox) for _ in range(form.body.answers)]
    return await asyncio.to_thread(lambda: as_json(form.whole(answers)))


def _streamed(form: WireFormat[Any], inbox: _Inbox, record: Record) -> StreamingResponse:
    unbuffered = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(_events(form, inbox, record), 200, unbuffered, "text/event-stream")


async def _events(form: WireFormat[Any], inbox: _Inbox, record: Record) -> AsyncIterator[bytes]:
    loop, unfinished = asyncio.get_running_loop(), form.body.answers
    try:
        yield _joined(form.opening())
        due = loop.time() + HEARTBEAT_S
        while unfinished:
            try:
                async with asyncio.timeout_at(due):
                    step = await _next(inbox)
            except TimeoutError:
                events = as_event(form.heartbeat())
            else:
                unfinished -= step.ending is not None
                frames = form.frames(step)
                if step.output.prompt_logprobs:  # may spell out thousands
                    events = await asyncio.to_thread(_joined, frames)
                else:
                    events = _joined(frames)
            if events:  # a call is held back until it is whole, so steps alone may say nothing
                yield events
                due = loop.time() + HEARTBEAT_S
            await asyncio.sleep(0)  # a backlog would otherwise keep the loop to itself
    except Exception as error:  # the status has been sent, so the error is an event
        fault = fault_of(error)
        record.failure = fault.status
        yield as_event(form.failure(fault))
    yield form.last_event


def _joined(frames: Iterable[Frame]) -> bytes:
    return b"".join(map(as_event, frames))
