"""What a notation for calls provides."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mlcspec.text.calls.values import Cursor, dumps, whole_value
from mlcspec.text.grammars.lark import Lark, text
from mlcspec.text.grammars.schema import Schema
from mlcspec.text.tools import Call, Tool

_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


class CallFormat(ABC):
    """A block is the opener, a body of one or more calls, and the closer if there is one."""

    opener: str
    closer = ""
    inner_marks: tuple[str, ...] = ()
    tags: tuple[str, ...] = ()  # what else only a call holds, in ordinary text
    calls_are_objects = False  # in JSON, with the tool as their "name"
    separator = ""  # between blocks
    sign: re.Pattern[str]  # shows the format in a template's text, less its whitespace
    lead: re.Pattern[str]  # matches at the start of a body, however little of it has come
    opener_is_optional = False  # the model is meant to start a reply with a bare body
    bare_anywhere = False  # a bare body is too unlike prose to count only at the start

    @property
    def marks(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opener, self.closer, *self.inner_marks)))

    def bare_starts(self, names: Sequence[str]) -> list[str]:
        """How a body that calls one of these tools begins, if it counts without an opener."""
        return []

    @abstractmethod
    def read(self, body: Cursor, tools: Mapping[str, Tool]) -> Iterator[Call]:
        """Raises ValueError where the body is malformed or ends early."""

    @abstractmethod
    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Names and arguments, as the model would have written them."""

    @abstractmethod
    def call_rule(self, lark: Lark, name: str, schema: Schema, strict: bool) -> str:
        """One call. Unless `strict`, what cannot be enforced may be left out."""

    def preamble(self, text: str, call_start: str) -> str:
        """What puts text before a call, which a template begins with `call_start`.

        After text, a call is one only with its opener, which Llama's template leaves out.
        """
        return text if self.opener in call_start else text + self.opener

    def blocks_rule(self, lark: Lark, call: str, parallel: bool) -> str:
        """All that follows the first opener."""
        rest = lark.rule(f"{call} {lark.mark(self.closer)}" if self.closer else call)
        gap = f"{text(self.separator)}?" if self.separator else ""
        return f"{rest} ({gap} {lark.mark(self.opener)} {rest})*" if parallel else rest


def make_call(name: Any, arguments: Any) -> Call:
    if isinstance(arguments, str):  # as in the API, from which some training data came
        arguments = whole_value(arguments or "{}")
    if not (isinstance(name, str) and name and isinstance(arguments, dict | None)):
        raise ValueError("a call has a name and an object")
    # An escape can spell half of a surrogate pair, which no reply could carry.
    return Call(*(_HALF_CHARACTER.sub("\ufffd", each) for each in (name, dumps(arguments or {}))))
