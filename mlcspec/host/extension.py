"""Small C++ additions to TVM, built once into the cache."""

import ctypes
import hashlib
import logging
import platform
from collections.abc import Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from mlcspec.errors import MlcspecError
from mlcspec.host.cxx import build_shared
from mlcspec.host.files import cache_dir, locked, replacing


def package_folder(name: str) -> Path:
    found = find_spec(name)
    assert found and found.origin, f"{name} is not installed"
    return Path(found.origin).parent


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
    includes = (f"-isystem{folder}" for folder in folders)
    with replacing(library) as partial:
        # Nothing is linked: symbols resolve against the libraries that the process has opened.
        build_shared(source.name, ["-O1", "-s", *includes, str(source)], partial)
