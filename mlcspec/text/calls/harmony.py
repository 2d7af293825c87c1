"""gpt-oss's calls: a message whose header names the tool, and whose body is the arguments."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mlcspec.text import harmony
from mlcspec.text.calls.base import CallFormat, make_call
from mlcspec.text.calls.values import Cursor, dumps
from mlcspec.text.grammars.lark import Lark, text
from mlcspec.text.grammars.schema import Schema, json_value
from mlcspec.text.harmony import CHANNEL, CONSTRAIN, FUNCTIONS, MESSAGE, NEXT_MESSAGE, Header
from mlcspec.text.tools import Call, Tool


class HarmonyCalls(CallFormat):
    """A body starts after the role. No mark opens it, and the turn ends with it."""

    opener = ""

    def read(self, body: Cursor, tools: Mapping[str, Tool]) -> Iterator[Call]:
        recipient = Header.read(body.expect(rf"(.*?){re.escape(MESSAGE)}")[1]).recipient
        arguments = None if body.take(r"\s*\Z") else body.value()
        body.expect(r"\s*\Z")
        yield make_call(recipient.removeprefix(FUNCTIONS), arguments)

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        return NEXT_MESSAGE.join(
            f"{CHANNEL}commentary to={FUNCTIONS}{name} {CONSTRAIN}json{MESSAGE}{dumps(arguments)}"
            for name, arguments in calls
        )

    def preamble(self, text: str, call_start: str) -> str:
        return harmony.opening("commentary") + text + NEXT_MESSAGE

    def call_rule(self, lark: Lark, name: str, schema: Schema, strict: bool) -> str:
        """The model puts the recipient after the channel, and its template puts it before."""
        to, channel = f" to={FUNCTIONS}{name}", lark.mark(CHANNEL)
        header = f'({channel} {text("commentary" + to)} | {text(to)} {channel} "commentary")'
        arguments = lark.rule(json_value(schema, lenient=not strict))
        return f"{header} {content_type_rule(lark)} {lark.mark(MESSAGE)} {arguments}"


def content_type_rule(lark: Lark) -> str:
    return f'(" "? {lark.mark(CONSTRAIN)} "json" | " json")?'
