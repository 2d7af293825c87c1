"""What the commands say on stderr: notes, errors and the command to run next."""

import io
import logging
import os
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mlcspec.errors import USERS_ERRORS, MlcspecError, sentence
from mlcspec.log import Notes, logger


class _Lossy(io.FileIO):
    """A note that cannot be written is lost, and changes nothing else."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)


def _make_streams_forgiving() -> None:
    """For every writer: progress bars and other libraries' logs as well as our notes."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may lack a name's characters
        sys.stdout.reconfigure(errors="replace")
    if (stream := sys.stderr) is sys.__stderr__:  # both are None if it was closed
        raw = _Lossy(stream.fileno(), "w", closefd=False) if stream else _Lossy(os.devnull, "w")
        encoding = stream.encoding if stream else "utf-8"
        sys.stderr = io.TextIOWrapper(
            io.BufferedWriter(raw), encoding, "backslashreplace", line_buffering=True
        )


@contextmanager
def plain_messages() -> Iterator[None]:
    """Print the library's notes, and end on a user's mistake with its message alone."""
    _make_streams_forgiving()
    handlers, last_resort = logger.handlers, logging.lastResort
    logger.handlers = [*handlers, Notes()]
    logger.setLevel(logging.INFO)
    # Unwind as Ctrl-C does, so that a stage removes what it has half written.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except USERS_ERRORS as error:
        logger.error(sentence(error))
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, previous)
        logger.handlers, logging.lastResort = handlers, last_resort


def expanded(path: Path) -> Path:
    """A shell leaves `~` alone inside quotes and after `--flag=`."""
    try:
        return path.expanduser()
    except RuntimeError:
        raise MlcspecError(
            f"{path} starts with {path.parts[0]}, which is nobody's home folder. "
            "For your own, write ~/."
        ) from None


def suggest(*arguments: object, lead: str = "Next") -> None:
    print(f"{lead}:\n  {shlex.join(['mlcspec', *map(str, arguments)])}", file=sys.stderr)
