"""Gemma 4's notation: JSON with bare keys, and a token for the quote."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mlcspec.text.calls.base import CallFormat, Cursor, dumps, make_call
from mlcspec.text.lark import Lark, text
from mlcspec.text.schema import Schema
from mlcspec.text.tools import Call, Tool

_QUOTE = '<|"|>'
_STRING = rf"\s*{re.escape(_QUOTE)}(.*?){re.escape(_QUOTE)}"
_SCALAR = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?|true|false|null/"


class GemmaCalls(CallFormat):
    opener, closer, inner_marks = "<|tool_call>", "<tool_call|>", (_QUOTE,)
    sign = re.compile(re.escape(opener))
    lead = re.compile(r"[^\s{]*(?:\{|\Z)")

    def read(self, body: Cursor, tools: Mapping[str, Tool]) -> Iterator[Call]:
        name = body.expect(r"call:([^\s{]+)(?=\{)")[1]
        yield make_call(name, _read(body))

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        return "".join(f"{self.opener}call:{name}{_write(v)}{self.closer}" for name, v in calls)

    def call_rule(self, lark: Lark, name: str, schema: Schema, strict: bool) -> str:
        """Only the name and the notation are enforced."""
        if strict:
            raise ValueError("this model's calls are not JSON. Leave strict out")
        value, string = lark.next_name, f"{lark.mark(_QUOTE)} /(?s:.+)/? {lark.mark(_QUOTE)}"
        member = f"/[\\w$.-]+:/ {value}"
        members, items = f'"{{" ({member} ("," {member})*)? "}}"', f'{value} ("," {value})*'
        lark.rule(f'{string} | {_SCALAR} | {members} | "[" ({items})? "]"')
        return f"{text(f'call:{name}')} {members}"


def _read(body: Cursor) -> Any:
    if string := body.take(_STRING):
        return string[1]
    if body.take(r"\s*\["):
        return [_read(body) for _ in _items(body, "]")]
    if body.take(r"\s*\{"):
        return {_read_key(body): _read(body) for _ in _items(body, "}")}
    return body.json()


def _read_key(body: Cursor) -> str:
    key = (body.take(_STRING) or body.expect(r"\s*([^:{}]+)"))[1]
    body.expect(":")
    return key


def _items(body: Cursor, closer: str) -> Iterator[None]:
    """Stops before each item of a list or an object."""
    end = rf"\s*\{closer}"
    if body.take(end):
        return
    yield
    while not body.take(end):
        body.expect(r"\s*,")
        yield


def _write(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_write(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_write, value))}]"
    return f"{_QUOTE}{value}{_QUOTE}" if isinstance(value, str) else dumps(value)
