"""The file of `--data`: JSON Lines of messages, ShareGPT conversations, or plain prompts."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlcspec.errors import MlcspecError

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant"}
_ROLES |= {"bing": "assistant", "model": "assistant", "developer": "system"}
_KNOWN_ROLES = ("system", "user", "assistant", "tool", "function", "ipython")
_JSON_START = re.compile(r'\s*(\{|\[\s*[\[{"\]])')
_SPACE = re.compile(r"\s*")
_FORMS = 'Give {"messages": [...]}, {"conversations": [...]} or {"prompt": "..."}.'


@dataclass(frozen=True)
class Prompt:
    place: str  # for messages
    messages: list[dict[str, Any]]  # they end where the target is to answer

    @property
    def is_plain(self) -> bool:
        return len(self.messages) == 1 and isinstance(self.messages[0]["content"], str)


def read_prompts(path: Path) -> list[Prompt]:
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise MlcspecError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    suffix = path.suffix.lower()
    is_json = suffix in (".json", ".jsonl", ".ndjson") or (
        suffix != ".txt" and _JSON_START.match(text)
    )
    entries = _json_entries(text, path) if is_json else _lines(text, path)
    prompts = [Prompt(place, turns) for place, entry in entries if (turns := _turns(entry, place))]
    if not prompts:
        raise MlcspecError(f"{path} holds no prompts. Add some, or leave --data out.")
    return prompts


def _lines(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(text.split("\n"), 1):
        yield f"{path}, line {number}", line.strip()


def _json_entries(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Values one after another, on a line each or indented; an array of entries counts as those."""
    decoder, end, line, counted = json.JSONDecoder(), 0, 1, 0
    while (space := _SPACE.match(text, end)) and (start := space.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise MlcspecError(
                f"{path}, line {line}, is not valid JSON ({error}). Correct it; or, for a plain "
                "prompt on each line, name the file .txt."
            ) from None
        if isinstance(value, list) and not any(map(_is_message, value)):
            yield from ((f"{path}, entry {number}", each) for number, each in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def _turns(entry: Any, place: str) -> list[dict[str, Any]]:
    """The messages before the last answer, which the target will write for itself."""
    if isinstance(entry, dict):
        keys = ("messages", "conversations", "conversation", "prompt")
        entry = next((entry[key] for key in keys if entry.get(key) is not None), None)
    if isinstance(entry, str):
        return [{"role": "user", "content": entry}] if entry.strip() else []
    if not isinstance(entry, list) or not all(map(_is_message, entry)):
        raise MlcspecError(f"{place} is not a prompt or a conversation. {_FORMS}")
    messages = []
    for each in entry:
        speaker = each.get("role", each.get("from")).strip().lower()
        if (role := _ROLES.get(speaker, speaker)) not in _KNOWN_ROLES:
            raise MlcspecError(
                f"{place} has the unknown role {speaker!r}. Use system, user, assistant or tool."
            )
        messages.append({**each, "role": role, "content": each.get("content", each.get("value"))})
    while messages and messages[-1]["role"] in ("assistant", "system"):
        messages.pop()
    return messages


def _is_message(value: Any) -> bool:
    return (
        isinstance(value, dict)
        and isinstance(value.get("role", value.get("from")), str)
        and not value.keys().isdisjoint(("content", "value", "tool_calls"))
    )
