"""The one logger. The command line shows what it is given; a program may configure it."""

import json
import logging
import re
import sys
import time
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

logger = logging.getLogger("mlcspec")

_BARE = re.compile(r"[\w./:@,+-]+", re.ASCII)


def log_event(message: str, fields: dict[str, Any], level: int = logging.INFO) -> None:
    """In text, the fields follow as key=value. In JSON, they are keys of their own."""
    fields = {key: value for key, value in fields.items() if value is not None}
    pairs = (
        f"{key}={value if _BARE.fullmatch(str(value)) else json.dumps(value)}"
        for key, value in fields.items()
    )
    logger.log(level, " ".join([message, *pairs]), extra={"event": {"message": message, **fields}})


class Notes(logging.Handler):
    """Writes to stderr, as sentences or as one JSON object on each line."""

    def __init__(self, as_json: bool = False) -> None:
        super().__init__()
        self.as_json = as_json

    def emit(self, record: logging.LogRecord) -> None:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        text, event = self.format(record), getattr(record, "event", None)
        if self.as_json:
            head = {"time": when, "level": record.levelname.lower(), "message": text}
            text = json.dumps(head | (event or {}))
        elif event:
            text = f"{when} {text}"
        elif record.levelno > logging.INFO:
            text = f"{record.levelname.capitalize()}: {text}"
        # Looked up each time: a progress bar swaps sys.stderr so as to stay below the text.
        sys.stderr.write(text + "\n")


def configure(level: str, log_format: str) -> None:
    """For a process that runs a server. Under JSON, other libraries' warnings become JSON too."""
    logger.setLevel(level.upper())
    notes = Notes(as_json=log_format == "json")
    logger.handlers = [*(each for each in logger.handlers if not isinstance(each, Notes)), notes]
    if notes.as_json:
        logging.captureWarnings(True)
        logging.lastResort = Notes(as_json=True)
        logging.lastResort.setLevel(logging.WARNING)


@dataclass
class Progress:
    """How far a model has come. It names no model and no path, so anyone may see it."""

    step: str = "starting"
    done: int | None = None
    total: int | None = None
    started_at: float = field(default_factory=time.monotonic)

    def summary(self) -> dict[str, Any]:
        elapsed_s = round(time.monotonic() - self.started_at, 1)
        return {"step": self.step, "done": self.done, "total": self.total, "elapsed_s": elapsed_s}


watched_progress: ContextVar[Progress | None] = ContextVar("watched_progress", default=None)


def report_progress(step: str, done: int | None = None, total: int | None = None) -> None:
    """To whoever watches this thread's work, if anyone does."""
    if progress := watched_progress.get():
        progress.step, progress.done, progress.total = step, done, total
