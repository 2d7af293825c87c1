"""What the commands say on stderr: notes, errors and the command to run next."""

import logging
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from mlcspec.errors import MlcspecError


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = f"{record.levelname.capitalize()}: " if record.levelno > logging.INFO else ""
        # Looked up each time: a progress bar swaps sys.stderr so as to stay below the text.
        print(label + self.format(record), file=sys.stderr)


@contextmanager
def plain_messages() -> Iterator[None]:
    """Print the library's notes, and end on a user's mistake with its message alone."""
    logger, notes = logging.getLogger("mlcspec"), _Notes()
    logger.addHandler(notes)
    logger.setLevel(logging.INFO)
    # Unwind as Ctrl-C does, so that a stage removes what it has half written.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except (MlcspecError, OSError, MemoryError) as error:
        logger.error(_sentence(error))
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, previous)
        logger.removeHandler(notes)


def _sentence(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "Out of memory. Close other programs, or use a smaller model or quantization."
    if isinstance(error, OSError) and error.strerror:
        path = error.filename2 or error.filename
        return f"{error.strerror}: {path}." if path else f"{error.strerror}."
    return str(error)


def suggest(*arguments: object, lead: str = "Next") -> None:
    print(f"{lead}:\n  {shlex.join(['mlcspec', *map(str, arguments)])}", file=sys.stderr)
