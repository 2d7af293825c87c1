"""A message in the shape that templates take."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from mlcspec.errors import RequestError
from mlcspec.text.tools import arguments_of
from mlcspec.vision.picture import Picture

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")  # templates differ


def says(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def checked(message: Any, tag: Callable[[Picture], str]) -> Message:
    """A copy with mappings as arguments and no None. Its content becomes (is thought, text)s.

    A picture's text is its `tag`.
    """
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError('A message looks like {"role": "user", "content": "Hi"}.', "messages")
    plain = {key: value for key, value in message.items() if value is not None}
    content, gap = plain.get("content", ""), "\n" * (plain["role"] == "tool")
    plain["content"] = []
    for is_picture, group in groupby(_listed(content), lambda part: isinstance(part, Picture)):
        parts = [*group]
        plain["content"] += [(False, tag(p)) for p in parts] if is_picture else _runs(parts, gap)
    if plain["role"] == "developer":
        plain["role"] = "system"
    if thoughts := [plain[key] for key in REASONING_KEYS if key in plain]:
        plain = {"thinking": thoughts[0], **plain, "reasoning_content": thoughts[0]}
    if calls := plain.pop("tool_calls", None):
        plain["tool_calls"] = [*map(_checked_call, calls if isinstance(calls, list) else [calls])]
    return plain


def joined(run: Sequence[Message], like: Message, gap: str = "\n\n") -> Message:
    """One message with all the text and reasoning of several."""
    keys = (key for key in ("content", *REASONING_KEYS) if any(key in each for each in run))
    return like | {key: gap.join(str(each[key]) for each in run if each.get(key)) for key in keys}


def _listed(content: Any) -> Sequence[Any]:
    if isinstance(content, str):
        return [{"text": content}]
    return content if isinstance(content, list | tuple) else [None]


def _runs(content: Any, gap: str) -> list[tuple[bool, str]]:
    runs = groupby(map(_part, _listed(content)), itemgetter(0))
    return [(is_thought, gap.join(text for _, text in run)) for is_thought, run in runs]


def _part(part: Any) -> tuple[bool, str]:
    fields = part if isinstance(part, Mapping) else {}
    if fields.get("type") == "thinking":  # Mistral's API puts text parts inside
        return True, "".join(text for _, text in _runs(fields.get("thinking"), ""))
    if isinstance(fields.get("text"), str):
        return False, fields["text"]
    raise RequestError(
        "A message's content must be text, or a list of text, image and thinking parts.", "messages"
    )


def _checked_call(call: Any) -> Message:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if isinstance(function, Mapping) and isinstance(name := function.get("name"), str):
        arguments = arguments_of(function.get("arguments"))
        if isinstance(arguments, Mapping):
            known = {} if call.get("id") is None else {"id": call["id"]}
            return known | {"type": "function", "function": {"name": name, "arguments": arguments}}
    raise RequestError(
        'A past call looks like {"id": ID, "function": {"name": NAME, "arguments": JSON}}.',
        "messages",
    )
