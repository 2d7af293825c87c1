"""How every API reads a request: null means absent, and unknown fields are ignored.

Reading stops at the first mistake, so a refusal costs little however large the request is.
"""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import count
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from mlcspec.errors import ContextLengthError, RequestError
from mlcspec.log import logger

MOST_OBJECTS = 2**15  # messages, their parts and calls, and tools
DEEPEST = 128  # of a value that is passed on as it is, such as a schema
NOT_STORED = "Nothing is stored here, so send the whole conversation"

_VERSION = re.compile(r"_\d{8}$")
_MOST_NOTED = 256
_noted: set[str] = set()

Entry = TypeVar("Entry")
Listed = Annotated[list[Entry], Field(fail_fast=True)]


class RequestObject(BaseModel, from_attributes=True):
    """An object in a request. A reply's own objects can be sent back as they are."""

    @classmethod
    def parse(cls, fields: Any) -> Self:
        if not isinstance(fields, dict):
            raise RequestError("The request must be a JSON object.")
        try:
            return cls.model_validate(fields, context=count())
        except ValidationError as error:
            raise _explained(error) from None

    @model_validator(mode="before")
    @classmethod
    def _meant(cls, given: Any, info: ValidationInfo) -> Any:
        objects: Iterator[int] | None = info.context
        if objects and next(objects) > MOST_OBJECTS:
            raise ContextLengthError(
                f"The request has over {MOST_OBJECTS} messages, parts and tools. Shorten it."
            )
        if isinstance(given, BaseModel):
            given = given.model_dump(by_alias=True)
        if not isinstance(given, Mapping):
            return given
        known, meant = _names(cls), {}
        for name, value in given.items():
            if value is not None and name in known:
                meant[name] = value
            elif value is not None:
                _note_ignored("field", name)
        return meant


class ModelRequest(RequestObject):
    """A whole request, to one of a server's models."""

    model: str | None = None


class TypedObject(RequestObject):
    type: str = ""


def by_type(
    kinds: Mapping[str, type[TypedObject]], other: type[TypedObject] | None = None
) -> PlainValidator:
    """Reads an object as the class that its `type` names, whatever version that ends in.

    One of any other type becomes the `fields` of an `other`, or else only its type is kept.
    """

    def read(value: Any, info: ValidationInfo) -> TypedObject:
        if isinstance(value, BaseModel):
            value = value.model_dump(by_alias=True)
        if not isinstance(value, Mapping) or not isinstance(name := value.get("type") or "", str):
            raise ValueError('this must be an object, such as {"type": "text", "text": "Hi"}')
        if kind := kinds.get(_VERSION.sub("", name)):
            return kind.model_validate(value, context=info.context)
        if other:
            return other.model_validate({"type": name, "fields": value}, context=info.context)
        _note_ignored("entry of type", name)
        return TypedObject.model_validate({"type": name}, context=info.context)

    return PlainValidator(read)


def unsupported(*neutral: Any, advice: str = "Leave it out of the request") -> BeforeValidator:
    """For a field that would change the answer, and cannot be done. Empty values ask nothing."""

    def check(value: Any) -> None:
        if value and value not in neutral:
            raise ValueError(f"this is not supported. {advice}")

    return BeforeValidator(check)


def _shallow(value: dict[str, Any]) -> dict[str, Any]:
    level: list[Any] = [value]
    for _ in range(DEEPEST):
        members = (held.values() if isinstance(held, dict) else held for held in level)
        level = [member for group in members for member in group if isinstance(member, dict | list)]
        if not level:
            return value
    raise ValueError(f"this is nested more than {DEEPEST} levels deep. Flatten it")


Unsupported = Annotated[None, unsupported()]
Stored = Annotated[None, unsupported(advice=NOT_STORED)]
JsonObject = Annotated[dict[Any, Any], AfterValidator(_shallow)]


@cache
def _names(kind: type[RequestObject]) -> frozenset[str]:
    names: list[Any] = []
    for name, field in kind.model_fields.items():
        alias = field.validation_alias or name
        names += alias.choices if isinstance(alias, AliasChoices) else [alias]
    return frozenset(names)


def _note_ignored(kind: str, name: object) -> None:
    if len(_noted) < _MOST_NOTED and (subject := f"{kind} {name!a:.60}") not in _noted:
        _noted.add(subject)
        more = " Further names will not be logged." if len(_noted) == _MOST_NOTED else ""
        logger.warning(f"The request {subject} is ignored.{more}")


def _explained(error: ValidationError) -> RequestError:
    fault = error.errors(include_url=False, include_input=False)[0]
    param = str(fault["loc"][0]) if fault["loc"] else None
    if isinstance(cause := fault.get("ctx", {}).get("error"), RequestError):
        return type(cause)(str(cause), param or cause.param)
    path = ".".join(map(str, fault["loc"]))
    return RequestError(f"{path:.200}: {fault['msg'].removeprefix('Value error, ')}.", param)
