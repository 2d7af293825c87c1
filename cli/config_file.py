"""A TOML file of settings, each of which can say on what line it stands."""

import re
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlcspec.errors import MlcspecError
from mlcspec.host.files import read_utf8

MOST_BYTES = 2**18
Keys = tuple[str | int, ...]  # from the top of the file down to a value

_POSITION = re.compile(r" \(at (?:line (\d+), column \d+|end of document)\)$")
_KEY = re.compile(r"\s*\[*\s*([\w.-]+)\s*[=:\]]")


@dataclass(frozen=True)
class ConfigFile:
    path: Path
    lines: list[str]
    table: dict[str, Any]

    @staticmethod
    def read(path: Path) -> "ConfigFile":
        if path.is_file() and path.stat().st_size > MOST_BYTES:
            raise MlcspecError(f"{path} is over {MOST_BYTES} bytes, so it is no config file.")
        text = read_utf8(path)
        lines = text.split("\n")
        try:
            return ConfigFile(path, lines, tomllib.loads(text))
        except tomllib.TOMLDecodeError as error:
            raise _not_toml(path, lines, str(error)) from None
        except (RecursionError, ValueError):
            raise MlcspecError(f"{path} has a value that is too long or nested too deep.") from None

    def place(self, keys: Keys) -> str:
        name = ".".join(key for key in keys if isinstance(key, str))
        return f"{self.path}, line {self._line(keys)}, key {name}"

    def _line(self, keys: Keys) -> int:
        """tomllib keeps no positions. A value starts on the last line before which it is absent."""
        name = next((key for key in reversed(keys) if isinstance(key, str)), None)
        if name is None:
            return 1
        for index, before in _beginnings(self.lines, name):
            if not _holds(before, keys):
                return index + 1
        return self._line(keys[:-1])  # it is inside a value that began on an earlier line


def _beginnings(lines: list[str], word: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Last first: each line that has `word` and starts an entry, and all that stands before it."""
    for index in reversed(range(len(lines))):
        if word in lines[index] and not lines[index].lstrip().startswith("#"):
            with suppress(tomllib.TOMLDecodeError):
                yield index, tomllib.loads("\n".join(lines[:index]))


def _holds(value: Any, keys: Keys) -> bool:
    try:
        for key in keys:
            value = value[key]
    except (LookupError, TypeError):
        return False
    return True


def _not_toml(path: Path, lines: list[str], message: str) -> MlcspecError:
    """Shows the line's key but not its value, which may be an API key."""
    position = _POSITION.search(message)
    reached = int(position[1]) if position and position[1] else len(lines)
    index = next(index for index, _ in _beginnings(lines[:reached], "") if lines[index].strip())
    key = f", key {found[1]}" if (found := _KEY.match(lines[index])) else ""
    return MlcspecError(
        f"{path}, line {index + 1}{key}: this is not valid TOML. {_POSITION.sub('', message)}. "
        'Write each key once, as key = "text", key = 1 or key = true.'
    )
