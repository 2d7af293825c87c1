"""What a device contributes to a build."""

import os
import shlex
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlcspec.compiler.ops import Ops
from mlcspec.errors import MlcspecError


@dataclass(frozen=True)
class Backend:
    ops: Ops
    target: Any  # tvm.target.Target
    machine: str
    arch: tuple[str, ...] = ()
    cpu_features: tuple[str, ...] = ()
    native_sources: tuple[Path, ...] = ()  # C++ files that are linked into the library
    tir_pipeline: str = "default"
    finish: Callable[[Any], None] = lambda executable: None  # runs before it is exported
    launch_paths: tuple[str, ...] = ()  # fast paths that need no kernels of their own


def link(output: str, inputs: Sequence[str], compiler: str = "c++") -> None:
    command = os.environ.get("CXX", "").strip() or compiler
    package = "g++" if compiler == "c++" else "g++-" + compiler.removesuffix("-g++")
    flags = ["-std=c++17", "-O2", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden"]
    try:
        words = [*shlex.split(command), *flags, *inputs, "-o", output]
        run = subprocess.run(words, capture_output=True)
    except (OSError, ValueError):  # not there, not a program, or badly quoted
        raise MlcspecError(
            f"Compiling needs the C++ compiler `{command}`. Install it "
            f"(on Debian: `apt install {package.replace('_', '-')}`), or name another in CXX."
        ) from None
    if run.returncode:
        log = run.stderr.decode(errors="replace").strip()
        raise MlcspecError(f"`{command}` could not link the library: {log}")
