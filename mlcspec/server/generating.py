"""The route of every API that generates text: one whole reply, or a stream of events."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import StreamingResponse

from mlcspec.api.body import Body
from mlcspec.api.format import Frame, WireFormat, as_event, as_json
from mlcspec.api.job import Job, Step
from mlcspec.engine.types import Usage
from mlcspec.errors import RequestError
from mlcspec.server.callers import salt_for, salted
from mlcspec.server.errors import fault_of
from mlcspec.server.exchange import Exchange, ModelRoute
from mlcspec.server.metrics import Metrics
from mlcspec.server.request_log import Record

HEARTBEAT_S = 5.0

_Inbox = asyncio.Queue[Step | Exception]


@dataclass
class ApiRoute(ModelRoute[Body]):
    api: type[WireFormat[Any]]
    metrics: Metrics

    def places(self, body: Body) -> int:
        return body.answers

    async def answer(self, exchange: Exchange[Body]) -> None:
        model, body, scope = exchange.client.model, exchange.received.body, exchange.scope
        try:
            caller = salt_for(scope, self.api_keys)
            job = await exchange.received.work(lambda body: body.job(model), caller)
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
