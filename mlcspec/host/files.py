"""Writing files so that nothing half-written is ever taken for whole."""

import fcntl
import glob
import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import psutil

from mlcspec.errors import MlcspecError


def cache_dir() -> Path:
    if home := os.environ.get("MLCSPEC_HOME"):
        return Path(home).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "mlcspec"


@cache
def source_digest(package: str) -> str:
    """Of one of mlcspec's packages, to key what the cache holds of its work."""
    files = sorted((Path(__file__).parents[1] / package).rglob("*"))
    sources = (path.read_bytes() for path in files if path.suffix in (".py", ".cc", ".h"))
    return hashlib.sha256(b"".join(sources)).hexdigest()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path with the same name, which replaces `path` if the block succeeds."""
    with _explaining_failure(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        prefix = f".{path.name}.partial-"
        _remove_abandoned(path.parent, prefix)
        with tempfile.TemporaryDirectory(prefix=f"{prefix}{os.getpid()}-", dir=path.parent) as work:
            temporary = Path(work, path.name)
            yield temporary
            _flush(temporary)
            temporary.replace(path)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Admit one builder of `path` at a time. The lock ends with its process, however that ends."""
    with ExitStack() as stack:
        with _explaining_failure(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context(path.with_name(f".{path.name}.lock").open("w"))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                logging.getLogger("mlcspec").info(f"Waiting for another build of {path}.")
                fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@contextmanager
def _explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MlcspecError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Put that right or choose another place, and run the command again."
        ) from error


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """A process that was killed could not remove its own work, which may be gigabytes."""
    for work in folder.glob(f"{glob.escape(prefix)}*"):
        writer = work.name.removeprefix(prefix).partition("-")[0]
        if writer.isdecimal() and not psutil.pid_exists(int(writer)):
            shutil.rmtree(work, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
