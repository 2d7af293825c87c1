"""One line and one count for each request. Nothing that a client wrote reaches either."""

import logging
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from http import HTTPMethod
from typing import Any

from starlette.routing import Match, Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mlcspec.api.completions.usage import completion_usage
from mlcspec.engine.types import Usage
from mlcspec.log import log_event
from mlcspec.server.metrics import Metrics

CLIENT_LEFT = 499  # as nginx has it
_OTHER = "other"
_TIMINGS = {"ttft_s": 3, "prefill_tokens_per_s": 1, "decode_tokens_per_s": 1}  # and their digits


@dataclass
class Record:
    """What a route has learned of its request so far."""

    model: str | None = None
    failure: int | None = None  # the status of an error that came after a stream's own
    figures: dict[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(scope: Scope) -> "Record":
        record: Record = scope["record"]
        return record

    def finish(self, answers: Sequence[Usage], n: int) -> None:
        usage = completion_usage(answers, n)
        self.figures = {
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.prompt_tokens_details.cached_tokens,
            "completion_tokens": usage.completion_tokens,
            "accepted_tokens": usage.extra["accepted_tokens"],
            **{name: round(usage.extra[name], digits) for name, digits in _TIMINGS.items()},
        }


@dataclass
class RequestLog:
    app: ASGIApp
    routes: Sequence[Route]
    polled: Collection[str]  # routes that are logged only at the level debug, unless refused
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        scope["record"], started = Record(), time.perf_counter()
        status, is_complete = CLIENT_LEFT, False

        async def watched(message: Message) -> None:
            nonlocal status, is_complete
            status = message.get("status", status)
            is_complete = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await self.app(scope, receive, watched)
        finally:
            self._note(scope, status if is_complete else CLIENT_LEFT, time.perf_counter() - started)

    def _note(self, scope: Scope, status: int, duration_s: float) -> None:
        record, matching = (
            Record.of(scope),
            (r for r in self.routes if r.matches(scope)[0] != Match.NONE),
        )
        route, status = next((r.path_format for r in matching), _OTHER), record.failure or status
        self.metrics.count_request(record.model or "", route, status, duration_s)
        fields = {
            "method": scope["method"] if scope["method"] in HTTPMethod.__members__ else _OTHER,
            "route": route,
            "status": status,
            "model": record.model,
            **record.figures,
            "duration_s": round(duration_s, 3),
            "client": scope["client"] and scope["client"][0],
        }
        is_routine = route in self.polled and not 400 <= status < 500
        log_event("Request", fields, logging.DEBUG if is_routine else logging.INFO)
