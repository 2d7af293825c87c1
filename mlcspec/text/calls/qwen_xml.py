"""Qwen's notation in tags. Values are bare text, so the tool's schema gives them their types."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from mlcspec.text.calls.base import CallFormat, Cursor, dumps, make_call
from mlcspec.text.lark import ANY_TEXT, Lark, lacking, text
from mlcspec.text.schema import Schema, alternatives, json_value, type_of
from mlcspec.text.tools import Call, Tool

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as the templates print them
_END = "\n</parameter>\n"
_NO_TAGS = lacking("</parameter>", "<parameter=", "\n</function>")
# Keywords that bind, but that bare text cannot be held to.
_COMBINING = {"allOf", "anyOf", "oneOf", "not", "if", "$ref", "enum"}
_BEYOND_OBJECTS = _COMBINING | {
    *("const", "minProperties", "maxProperties", "patternProperties", "propertyNames"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
}
_BEYOND_STRINGS = _COMBINING | {"format"}


class QwenXml(CallFormat):
    opener, closer, separator = "<tool_call>", "</tool_call>", "\n"
    sign = re.compile(r"^(?=.*<tool_call>)(?=.*<function=)(?=.*<parameter=)")
    lead = re.compile(r"\s*(?:<f|<?\Z)")
    bare_anywhere = True

    def bare_starts(self, names: Sequence[str]) -> list[str]:
        return [f"<function={name}>" for name in names]

    def read(self, body: Cursor, tools: Mapping[str, Tool]) -> Iterator[Call]:
        while True:
            name = body.expect(r"\s*<function=([^>\n]+)>")[1]
            schema = tools[name].parameters if name in tools else {}
            yield make_call(name, _read_arguments(body, schema))
            if not body.take(r"\s*(?=<function=)"):
                return

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        blocks = []
        for name, arguments in calls:
            values = {k: v if isinstance(v, str) else dumps(v) for k, v in arguments.items()}
            inner = "".join(f"<parameter={key}>\n{value}{_END}" for key, value in values.items())
            blocks.append(f"{self.opener}\n<function={name}>\n{inner}</function>\n{self.closer}")
        return "\n".join(blocks)

    def call_rule(self, lark: Lark, name: str, schema: Schema, strict: bool) -> str:
        if strict:
            _refuse(_BEYOND_OBJECTS, schema)
        required = dict.fromkeys(schema.get("required", ()), True)
        properties = _properties(schema)
        parameters = []
        for key in properties | required:
            value = _value_rule(lark, properties.get(key, {}), schema, strict)
            start = text(f"<parameter={key}>\n")
            parameters.append(f"({start} {value}){'' if key in required else '?'}")
        if not parameters and schema.get("additionalProperties", True) is True:
            parameters = [f"(/<parameter=[^>\\n]+>\\n/ {_text_rule(lark, {})})*"]
        start, end = text(f"\n<function={name}>\n"), text("</function>\n")
        return f"{start} {' '.join(parameters)} {end}"


def _properties(schema: Schema) -> dict[str, Any]:
    properties = schema.get("properties")
    return dict(properties) if isinstance(properties, Mapping) else {}


def _read_arguments(body: Cursor, schema: Schema) -> dict[str, Any]:
    properties, other = _properties(schema), schema.get("additionalProperties")
    arguments: dict[str, Any] = {}
    while start := body.take(r"\s*<parameter=([^>\n]+)>\n?"):
        key = start[1]
        # Models forget to close a value. It then ends where a parameter that is still due begins.
        due = "|".join(re.escape(name) for name in properties.keys() - {key, *arguments}) or "(?!)"
        closed = r"\n?</parameter>(?=\s*(?:<parameter=|</function>))"
        unclosed = rf"\n(?=<parameter=(?:{due})>|</function>\s*\Z)"
        value = body.expect(f"(.*?)(?:{closed}|{unclosed})")[1]
        kind = properties.get(key, other if isinstance(other, Mapping) else {"type": "string"})
        arguments[key] = _typed(value, {str(one.get("type")) for one in alternatives(kind, schema)})
    body.expect(r"\s*</function>")
    return arguments


def _typed(written: str, types: set[str]) -> Any:
    """Text stays text if it may, unless it spells a value of another type that is allowed."""
    cursor = Cursor(_PYTHON_WORDS.get(written.strip(), written))
    try:
        value = cursor.json()
        cursor.expect(r"\s*\Z")
    except (ValueError, RecursionError):
        return written
    kind = type_of(value)
    allowed = kind in types or (kind == "integer" and "number" in types)
    return value if "string" not in types or (allowed and kind != "string") else written


def _value_rule(lark: Lark, schema: Any, root: Schema, strict: bool) -> str:
    options = alternatives(schema, root)
    rules = [_text_rule(lark, each, strict) for each in options if each.get("type") == "string"]
    if others := [each for each in options if each.get("type") != "string"]:
        value = json_value(_standalone({"anyOf": others}, root), lenient=not strict)
        rules.append(f"{lark.rule(value)} {text(_END)}")
    return lark.either(rules)


def _text_rule(lark: Lark, schema: Schema, strict: bool = False) -> str:
    from llguidance import regex_to_lark

    if strict:
        _refuse(_BEYOND_STRINGS, schema)
    if "const" in schema:
        return text(schema["const"] + _END)
    shortest, longest = int(schema.get("minLength", 0)), int(schema.get("maxLength", 2**31))
    conditions = [f"/(?s:.{{{shortest},{longest if longest < 2**31 else ''}}})/", _NO_TAGS]
    if pattern := schema.get("pattern"):
        conditions.append(_searching(regex_to_lark(pattern, "dw")))
    return lark.terminal(f"({' & '.join(conditions)}) {text(_END)}")


def _searching(pattern: str) -> str:
    """A schema's pattern may match anywhere, unless it is anchored. Lark's must match it all."""
    before = "" if pattern.startswith("^") else ANY_TEXT
    after = "" if re.search(r"(?<!\\)(\\\\)*\$\Z", pattern) else ANY_TEXT
    return f"({before} /{pattern[0 if before else 1 : None if after else -1]}/ {after})"


def _standalone(part: Schema, root: Schema) -> Schema:
    """A part of `root` whose references still lead somewhere."""
    if '"$ref"' not in json.dumps(part):
        return part
    whole = json.dumps({**part, "$defs": {"root": root}})
    moved: Schema = json.loads(whole.replace('"$ref": "#', '"$ref": "#/$defs/root'))
    return moved


def _refuse(keywords: set[str], schema: Schema) -> None:
    if found := sorted(keywords & schema.keys()):
        raise ValueError(f"this model writes arguments as bare text, which {found[0]} cannot bind")
