"""The C++ compiler."""

import os
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from mlcspec.errors import MlcspecError

_FLAGS = ("-std=c++17", "-fPIC", "-fvisibility=hidden")


def cxx_command(usual: str = "c++") -> list[str]:
    named = os.environ.get("CXX", "")
    try:
        return shlex.split(named) or [usual]
    except ValueError as error:
        raise MlcspecError(
            f"Building needs the C++ compiler, but CXX={named} is not a command ({error}). "
            "Correct it, or unset it."
        ) from None


def build_shared(
    what: str, arguments: Sequence[str], output: Path | str, usual: str = "c++"
) -> None:
    """`what` is for messages. `usual` is the compiler, unless CXX names another."""
    _run(what, ["-shared", *arguments], output, usual)


def build_object(what: str, arguments: Sequence[str], usual: str = "c++") -> bytes:
    with TemporaryDirectory() as folder:
        _run(what, ["-c", *arguments], output := Path(folder, "built.o"), usual)
        return output.read_bytes()


def _run(what: str, arguments: Sequence[str], output: Path | str, usual: str) -> None:
    command = cxx_command(usual)
    try:
        run = subprocess.run([*command, *_FLAGS, *arguments, "-o", output], capture_output=True)
    except OSError:  # not there, or not a program
        package = "g++" if usual == "c++" else "g++-" + usual.removesuffix("-g++").replace("_", "-")
        raise MlcspecError(
            f"Building {what} needs the C++ compiler `{command[0]}`. Install it "
            f"(on Debian: `apt install {package}`), or name another in CXX."
        ) from None
    if run.returncode:
        log = run.stderr.decode(errors="replace").strip()
        raise MlcspecError(f"`{command[0]}` could not build {what} as C++17: {log}")
