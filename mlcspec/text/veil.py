"""Hide markers in a caller's text from the search for added tokens, so that they stay text."""

import re
from collections.abc import Collection, Mapping
from typing import Any

# Noncharacters. The normalizer, which runs after that search, removes them, so the text is then
# tokenized like any other.
VEIL = "\ufdd0\ufdef"
_ESCAPED = ascii(VEIL)[1:-1]  # as repr and JSON spell it
_BRACKETS = "<["


class Veil:
    """Goes after a marker's first character.

    If that is a bracket, it goes after every such bracket, since a template may complete a marker
    by joining texts or cutting something out of one. Only text in `spared` is left whole.
    """

    def __init__(self, markers: Collection[str], spared: Collection[str] = ()) -> None:
        self._patterns = []
        markers = [*markers, _ESCAPED]
        for first in {text[0] for text in markers}:
            if first in _BRACKETS:
                rests = (text[1:] for text in spared if text[0] == first)
                follows = f"(?!{_any_of([rest for rest in rests if rest])})"
            else:
                follows = f"(?={_any_of([text[1:] for text in markers if text[0] == first])})"
            replacement = first.replace("\\", "\\\\") + VEIL
            self._patterns.append((re.compile(re.escape(first) + follows), replacement))

    def __call__(self, value: Any) -> Any:
        """A copy of JSON-like data, with all its text veiled."""
        if isinstance(value, str):
            for pattern, replacement in self._patterns:
                value = pattern.sub(replacement, value)
            return value
        if isinstance(value, Mapping):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list | tuple) else value


def unescaped(rendered: str) -> str:
    """Puts back the veils that a template printed as escapes."""
    return rendered.replace(_ESCAPED, VEIL)


def _any_of(texts: list[str]) -> str:
    return "|".join(map(re.escape, texts)) or "(?!)"
