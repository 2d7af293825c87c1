"""Small C++ additions to TVM, built once into the cache."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from mlcspec.errors import MlcspecError
from mlcspec.host.files import cache_dir, locked, replacing

# Nothing is linked: symbols resolve against the libraries that the process has already opened.
_FLAGS = ("-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-s")


def package_folder(name: str) -> Path:
    found = find_spec(name)
    assert found and found.origin, f"{name} is not installed"
    return Path(found.origin).parent


def cxx_command() -> list[str]:
    try:
        return shlex.split(os.environ.get("CXX", "")) or ["c++"]
    except ValueError as error:
        raise MlcspecError(f"CXX is not a command ({error}). Correct it, or unset it.") from None


def load_extension(
    source: Path, packages: Sequence[str] = (), headers: Sequence[Path] = ()
) -> None:
    """`packages` are those besides TVM whose `headers` folders the source includes from."""
    versions = [version(name) for name in ("apache-tvm", "apache-tvm-ffi", *packages)]
    texts = [path.read_text("utf-8") for path in (source, *sorted(source.parent.glob("*.h")))]
    key = hashlib.sha256(ascii((texts, versions, platform.machine())).encode()).hexdigest()[:16]
    library = cache_dir() / "extensions" / f"{source.stem}-{key}.so"
    if not library.is_file():
        with locked(library):
            if not library.is_file():
                _build(source, headers, library)
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        raise MlcspecError(f"Cannot load {error}. Delete {library} to have it rebuilt.") from None


def _build(source: Path, headers: Sequence[Path], library: Path) -> None:
    logging.getLogger("mlcspec").info(f"Building {source.name}, once, into {library.parent}.")
    folders = [*headers, *(package_folder(name) / "include" for name in ("tvm", "tvm_ffi"))]
    command = [*cxx_command(), *_FLAGS, *(f"-isystem{folder}" for folder in folders), str(source)]
    with replacing(library) as partial:
        try:
            run = subprocess.run([*command, "-o", str(partial)], capture_output=True)
        except OSError:  # not there, or not a program
            raise MlcspecError(
                f"Building {source.name} needs the C++ compiler `{command[0]}`. Install it "
                "(on Debian: `apt install g++`), or name another in CXX."
            ) from None
        if run.returncode:
            log = run.stderr.decode(errors="replace").strip()
            raise MlcspecError(f"`{command[0]}` could not build {source.name} as C++17: {log}")
