"""Files that processes share: none is taken for whole too early, or removed while it is in use.

Every lock here is an flock, which ends with its process, however that ends.
"""

import ctypes
import fcntl
import glob
import hashlib
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from platformdirs import user_cache_path

from mlcspec.errors import MlcspecError
from mlcspec.log import logger


def cache_dir() -> Path:
    home = os.environ.get("MLCSPEC_HOME")
    try:
        return Path(home).expanduser() if home else user_cache_path("mlcspec")
    except RuntimeError:
        place = Path(home or "~/.cache")
        raise MlcspecError(
            f"The cache cannot be in {place}, because {place.parts[0]} is nobody's home folder: "
            "set MLCSPEC_HOME to a folder that you can write."
        ) from None


@cache
def source_digest(*parts: str) -> str:
    """Of some of mlcspec's packages or files, to key what the cache holds of their work."""
    places = (Path(__file__).parents[1] / part for part in parts)
    files = (path for place in places for path in (place, *sorted(place.rglob("*"))))
    sources = (path.read_bytes() for path in files if path.suffix in (".py", ".cc", ".h"))
    return hashlib.sha256(b"".join(sources)).hexdigest()


def read_utf8(path: Path) -> str:
    """A user's text file, without any byte order mark."""
    try:
        with suppress(UnicodeDecodeError):
            text = Path(os.path.expanduser(path)).read_text("utf-8-sig")
            if "\0" not in text:  # UTF-16 can pass for UTF-8
                return text
    except OSError as error:
        raise MlcspecError(f"Cannot read {path}: {error.strerror}. Name a text file.") from None
    raise MlcspecError(f"{path} is not UTF-8 text. Save it as UTF-8.")


def short_digest(key: object) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:16]


class Hold:
    """Keeps a file or a folder from `remove`, for as long as this object lives."""

    def __init__(self, path: Path) -> None:
        self.path = path
        weakref.finalize(self, os.close, _lock(path, os.O_RDONLY, fcntl.LOCK_SH))


def is_held(path: Path) -> bool:
    """Whether a process is making or using it."""
    try:
        os.close(_lock(path, os.O_RDONLY, fcntl.LOCK_EX | fcntl.LOCK_NB))
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def remove(path: Path) -> bool:
    """False if a process holds it, or it cannot be removed."""
    try:
        is_folder = path.is_dir()
        # NFS locks a file for one process only if it is open for writing.
        lock = _lock(path, os.O_RDONLY if is_folder else os.O_RDWR, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            shutil.rmtree(path) if is_folder else path.unlink()
        finally:
            os.close(lock)
    except OSError:
        return False
    return True


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path with the same name, which replaces `path` if the block succeeds."""
    with explaining_failure(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        prefix = f".{path.name}.partial-"
        # A process that was killed could not remove its own work, which may be gigabytes.
        for abandoned in path.parent.glob(f"{glob.escape(prefix)}*"):
            remove(abandoned)
        work = _new_folder(path.parent, prefix)
        try:
            temporary = work.path / path.name
            yield temporary
            flush(temporary)
            temporary.replace(path)
        finally:
            shutil.rmtree(work.path, ignore_errors=True)


@contextmanager
def in_memory(data: bytes) -> Iterator[Path]:
    """A file that is in no folder. Some builds of Python lack os.memfd_create."""
    with open(ctypes.CDLL(None).memfd_create(b"mlcspec", 0), "wb") as file:
        file.write(data)
        file.flush()
        yield Path(f"/proc/self/fd/{file.fileno()}")


def reserve(file: BinaryIO, size: int) -> None:
    """So that a full disk shows now, and not after minutes of writing."""
    os.posix_fallocate(file.fileno(), 0, size)


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Admit one builder of `path` at a time."""
    marker, flags = path.with_name(f".{path.name}.lock"), os.O_RDWR | os.O_CREAT
    with explaining_failure(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock = _lock(marker, flags, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            logger.info(f"Waiting for another build of {path}.")
            lock = _lock(marker, flags, fcntl.LOCK_EX)
    try:
        yield
    finally:
        with suppress(OSError):
            marker.unlink()
        os.close(lock)


@contextmanager
def making(folder: Path) -> Iterator[Hold]:
    """The folder exists, and is held, for the length of the block."""
    with explaining_failure(folder):
        folder.mkdir(parents=True, exist_ok=True)
        hold = Hold(folder)
    yield hold


@contextmanager
def explaining_failure(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MlcspecError(
            f"Cannot write {path}: {error.strerror or error}. "
            "Put that right or choose another place, and run the command again."
        ) from error


def _lock(path: Path, flags: int, kind: int) -> int:
    """A descriptor of what is at `path` once the lock is granted: it may be replaced meanwhile."""
    while True:
        descriptor = os.open(path, flags, 0o666)
        try:
            fcntl.flock(descriptor, kind)
        except OSError:
            if kind != fcntl.LOCK_SH:  # where there are no locks, `remove` gets none either
                os.close(descriptor)
                raise
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), path.stat()):
                return descriptor
        os.close(descriptor)


def _new_folder(parent: Path, prefix: str) -> Hold:
    while True:
        folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        with suppress(FileNotFoundError):  # until it is held, it passes for abandoned
            return Hold(folder)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
