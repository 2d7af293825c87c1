"""A tool's parameters written out, for a template that reads only types, properties and items."""

import json
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from mlcspec.text.grammars.schema import Schema

# A few references that each use the next twice would make gigabytes.
_MOST_GROWTH = 32  # times the schema's own length
_MOST_DEPTH = 12  # references inside references
_DEFINITIONS = ("$defs", "definitions")


def written_out(parameters: Schema, most_characters: int) -> dict[str, Any]:
    """At most `most_characters` are added. Past that, or in a cycle, a reference gives its type."""
    fields = _fields(_Writer(parameters, most_characters).expanded(parameters, ("#",)))
    # A call's arguments are one object, whichever option they fit.
    if properties := _merged([*_options(fields), fields]).get("properties"):
        fields["properties"] = properties
    return fields | {"type": "object"} if "properties" in fields else fields


def with_defaults_as_text(parameters: Schema) -> dict[str, Any]:
    """Those of the parameters that list their values."""

    def changed(schema: Any) -> Any:
        fields = _fields(schema)
        if not fields.get("enum") or isinstance(fields.get("default", ""), str):
            return schema
        return fields | {"default": json.dumps(fields["default"], default=str)}

    properties = {
        name: changed(each) for name, each in _fields(parameters.get("properties")).items()
    }
    return {**parameters, "properties": properties} if properties else {**parameters}


class _Writer:
    def __init__(self, root: Schema, most_characters: int) -> None:
        self._root = root
        self._room = min(most_characters, _MOST_GROWTH * _length(root))
        self._lengths: dict[int, int] = {}  # by the id of a reference's target

    def expanded(self, schema: Any, open_paths: tuple[str, ...]) -> Any:
        if isinstance(schema, list):
            return [self.expanded(each, open_paths) for each in schema]
        if not isinstance(schema, Mapping):
            return schema
        fields = {key: value for key, value in schema.items() if key not in _DEFINITIONS}
        for key in fields.keys() & {"items", "prefixItems", "anyOf", "oneOf", "allOf"}:
            fields[key] = self.expanded(fields[key], open_paths)
        if isinstance(properties := fields.get("properties"), Mapping):
            fields["properties"] = {
                name: _as_one_type(self.expanded(each, open_paths))
                for name, each in properties.items()
            }
        bases = fields.pop("allOf") if isinstance(fields.get("allOf"), list) else []
        if isinstance(path := fields.get("$ref"), str) and (target := self._target(path)):
            del fields["$ref"]
            bases.insert(0, self._followed(path, target, open_paths))
        return _merged([*bases, fields]) if bases else fields

    def _followed(self, path: str, target: Schema, open_paths: tuple[str, ...]) -> Any:
        if id(target) not in self._lengths:
            self._lengths[id(target)] = _length(target)
        length = self._lengths[id(target)]
        if path in open_paths or len(open_paths) > _MOST_DEPTH or length > self._room:
            kind = target.get("type")
            return {"type": kind[:8]} if isinstance(kind, str) else {}
        self._room -= length
        return self.expanded(target, (*open_paths, path))

    def _target(self, path: str) -> Schema | None:
        """What a JSON pointer within the schema names."""
        start, *names = unquote(path).split("/")
        target: Any = self._root if start == "#" else None
        for name in (name.replace("~1", "/").replace("~0", "~") for name in names):
            if isinstance(target, list) and name.isdecimal() and len(name) < 9:
                target = target[int(name)] if int(name) < len(target) else None
            else:
                target = target.get(name) if isinstance(target, Mapping) else None
        return target if isinstance(target, Mapping) else None


def _as_one_type(schema: Any) -> Any:
    """`X or null` becomes a nullable X. Any other union is told in the description."""
    if not isinstance(schema, Mapping):
        return schema
    options, kinds = _options(schema), schema.get("type")
    if isinstance(kinds, list) and schema.keys() & {"properties", "items", "enum"}:
        options = options or [{"type": kind} for kind in kinds]
    if not options:
        return schema
    rest = {key: value for key, value in schema.items() if key not in ("anyOf", "oneOf")}
    others = [option for option in options if option.get("type") != "null"]
    if len(others) == 1:
        kind = {"type": others[0]["type"]} if "type" in others[0] else {}
        return _merged([others[0], rest, kind, {"nullable": len(options) > 1}])
    # Without quotes: JSON inside JSON would double its backslashes at every level.
    told = json.dumps(options, ensure_ascii=False, default=str).replace("\\", "").replace('"', "")
    return rest | {"description": f"{rest.get('description', '')} One of: {told}".lstrip()}


def _merged(schemas: list[Any]) -> dict[str, Any]:
    """The later ones overrule, except that properties and their `required` add up."""
    merged: dict[str, Any] = {}
    properties: dict[str, Any] = {}
    required: list[Any] = []
    for fields in map(_fields, schemas):
        merged |= fields
        properties |= _fields(fields.get("properties"))
        required += fields["required"] if isinstance(fields.get("required"), list) else []
    added = {"properties": properties, "required": [*dict.fromkeys(map(str, required))]}
    return merged | {key: value for key, value in added.items() if value}


def _options(schema: Schema) -> list[dict[str, Any]]:
    options = schema.get("anyOf") or schema.get("oneOf")
    return [*map(_fields, options)] if isinstance(options, list) else []


def _fields(schema: Any) -> dict[str, Any]:
    return dict(schema) if isinstance(schema, Mapping) else {}


def _length(schema: Schema) -> int:
    return len(json.dumps(schema, default=str))
