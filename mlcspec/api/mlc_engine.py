"""MLC-LLM's MLCEngine and AsyncMLCEngine: the server's completions, without the server."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self
from weakref import WeakValueDictionary

from mlcspec.api.completion import Completion
from mlcspec.api.engine_config import EngineConfig, engine_arguments
from mlcspec.api.replies import Reply
from mlcspec.api.requests import ChatBody, TextBody
from mlcspec.api.usage import engine_metrics
from mlcspec.engine.engine import Engine
from mlcspec.errors import MlcspecError

_BodyType = type[ChatBody] | type[TextBody]


class _Base:
    _create: Callable[..., Any]

    def __init__(
        self,
        model: str | Path,
        device: str = "auto",
        *,
        model_lib: str | Path | None = None,
        mode: str | None = None,
        engine_config: EngineConfig | None = None,
        enable_tracing: bool = False,
    ) -> None:
        if enable_tracing:
            logging.getLogger("mlcspec").info("enable_tracing has no effect here: see metrics().")
        given = {"model": model, "device": device, "model_lib": model_lib, "mode": mode}
        self._engine = Engine(**engine_arguments(engine_config or EngineConfig(), **given))
        self._completions: WeakValueDictionary[str, Completion] = WeakValueDictionary()
        self.completions = SimpleNamespace(create=partial(self._create, TextBody))
        self.chat = SimpleNamespace(
            completions=SimpleNamespace(create=partial(self._create, ChatBody))
        )

    def reset(self) -> None:
        """Empty the prefix cache."""
        self._engine.core.reset()

    def terminate(self) -> None:
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.terminate()

    def _prepare(
        self,
        kind: _BodyType,
        request_id: str | None = None,
        extra_body: dict[str, Any] | None = None,
        **fields: Any,
    ) -> Completion:
        body = kind.parse(fields | (extra_body or {}))
        completion = Completion(self._engine, body, request_id)
        self._completions[completion.id] = completion
        return completion

    def _abort(self, request_id: str) -> None:
        if completion := self._completions.get(request_id):
            completion.abort()


class MLCEngine(_Base):
    """`chat.completions.create` and `completions.create` take the server's fields by name."""

    def _create(self, kind: _BodyType, **fields: Any) -> Any:
        completion = self._prepare(kind, **fields)
        replies = completion.replies()
        return replies if completion.body.stream else _only(list(replies))

    def abort(self, request_id: str) -> None:
        self._abort(request_id)

    def metrics(self) -> dict[str, Any]:
        return engine_metrics(self._engine.core.stats)


class AsyncMLCEngine(_Base):
    """As MLCEngine, but `create`, `abort` and `metrics` are awaited."""

    async def _create(self, kind: _BodyType, **fields: Any) -> Any:
        completion = await asyncio.to_thread(self._prepare, kind, **fields)
        replies = completion.async_replies()
        return replies if completion.body.stream else _only([reply async for reply in replies])

    async def abort(self, request_id: str) -> None:
        self._abort(request_id)

    async def metrics(self) -> dict[str, Any]:
        return engine_metrics(self._engine.core.stats)


def _only(replies: list[Reply]) -> Reply:
    if not replies:
        raise MlcspecError("The request was aborted before it finished.")
    return replies[0]
