"""Prompts to time: the built-in ones, or a user's file."""

import json
from dataclasses import dataclass
from pathlib import Path

from mlcspec.errors import MlcspecError

BUILT_IN = Path(__file__).with_name("prompts.jsonl")


@dataclass(frozen=True)
class Question:
    category: str
    messages: list[dict[str, str]]


def read_questions(path: Path) -> list[Question]:
    """One a line: text, or JSON with `prompt`, `messages` or `turns`, and maybe `category`."""
    try:
        lines = path.expanduser().read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise MlcspecError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    is_json = (
        path.suffix.lower() in (".json", ".jsonl", ".ndjson") or "".join(lines).lstrip()[:1] == "{"
    )
    questions = []
    for number, line in enumerate(map(str.strip, lines), 1):
        if line and (question := _parse(line, is_json)):
            questions.append(question)
        elif line:
            raise MlcspecError(
                f"Line {number} of {path} is not a prompt. Write one JSON object on each line, "
                'such as {"prompt": "Why is the sky blue?", "category": "chat"}.'
            )
    if not questions:
        raise MlcspecError(f"{path} holds no prompts. Write one on each line.")
    return questions


def _parse(line: str, is_json: bool) -> Question | None:
    try:
        entry = json.loads(line) if is_json else line
    except (ValueError, RecursionError):
        return None
    category = str((isinstance(entry, dict) and entry.get("category")) or "other")
    category = category.encode(errors="replace").decode()  # JSON can spell half a character
    match entry:
        case str(text) | {"prompt": str(text)} | {"turns": [str(text), *_]}:
            return Question(category, [{"role": "user", "content": text}])
        case {"messages": [dict(), *_] as messages}:
            return Question(category, list(messages))
    return None
