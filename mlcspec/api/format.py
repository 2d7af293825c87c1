"""What the server needs of an API: its request's body, and how it writes steps and errors."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import BaseModel

from mlcspec.api.body import Body
from mlcspec.api.job import Job, ServedModel, Step
from mlcspec.errors import ContextLengthError, ModelLoadError, RequestError, UnknownModelError

Json = dict[str, Any]
Frame = BaseModel | Json  # a whole reply, or one event of a stream
BodyType = TypeVar("BodyType", bound=Body)

_OPENAI_ERRORS = {  # status: (type, code)
    401: ("authentication_error", "invalid_api_key"),
    403: ("permission_error", None),
    413: ("invalid_request_error", "request_too_large"),
    429: ("rate_limit_error", "queue_full"),
    500: ("server_error", None),
    503: ("server_error", "engine_stopped"),
}
_CODES: dict[type[Exception], str] = {
    ContextLengthError: "context_length_exceeded",
    UnknownModelError: "model_not_found",
    ModelLoadError: "model_unavailable",
}


@dataclass(frozen=True)
class Fault:
    status: int
    message: str
    cause: Exception


@dataclass
class WireFormat(ABC, Generic[BodyType]):
    """Writes the reply to one request: `whole`, or `opening` and then `frames` for each step.

    Errors and events are written as OpenAI writes them, unless an API overrides that.
    """

    body_type: ClassVar[type[Body]]
    id_prefix: ClassVar[str]
    last_event: ClassVar[bytes] = b""

    model: ServedModel
    body: BodyType
    job: Job
    request_id: str | None = None
    user_agent: str = ""

    def __post_init__(self) -> None:
        self.id, self.created = self.request_id or new_id(self.id_prefix), int(time.time())

    @abstractmethod
    def whole(self, answers: Sequence[Step]) -> Frame:
        """From one step for each answer, in any order."""

    def opening(self) -> Iterable[Frame]:
        """What a stream says at once, before the prompt has been read."""
        return [self.heartbeat()]

    @abstractmethod
    def frames(self, step: Step) -> Iterable[Frame]: ...

    @abstractmethod
    def heartbeat(self) -> Frame:
        """An event that adds nothing. Clients' timers ignore comments, so it is a real one."""

    def failure(self, fault: Fault) -> Frame:
        """The event that ends a stream whose status has been sent."""
        return self.error(fault)

    @classmethod
    def refusal(cls, model: ServedModel, body: BodyType, fault: Fault) -> Sequence[Frame]:
        """A whole stream, for a request that is refused by events rather than by its status."""
        return ()

    @staticmethod
    def error(fault: Fault) -> Json:
        kind, code = _OPENAI_ERRORS.get(fault.status, ("invalid_request_error", None))
        code = _CODES.get(type(fault.cause), code)
        param = fault.cause.param if isinstance(fault.cause, RequestError) else None
        return {"error": {"message": fault.message, "type": kind, "param": param, "code": code}}


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def as_json(frame: Frame) -> bytes:
    """JSON has no infinity and no NaN, which a reply may echo. They become null."""
    if isinstance(frame, BaseModel):
        return frame.model_dump_json().encode()
    try:
        return json.dumps(frame, allow_nan=False).encode()
    except ValueError:
        return as_json(json.loads(json.dumps(frame), parse_constant=lambda name: None))


def as_event(frame: Frame) -> bytes:
    """A server-sent event, named by the frame's `type` if it has one."""
    name = f"event: {frame['type']}\n" if isinstance(frame, dict) and "type" in frame else ""
    return b"%bdata: %b\n\n" % (name.encode(), as_json(frame))
