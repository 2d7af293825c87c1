"""What a device contributes to a build."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from mlcspec.compiler.ops import Ops
from mlcspec.host.cxx import build_object, build_shared

_FLAGS = ("-O2", "-pthread")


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
    build_shared("the library", [*_FLAGS, *inputs], output, compiler)


@cache
def object_code(source: Path, compiler: str) -> bytes:
    """It takes a third of a small library's time, and a model, its draft and its tower share it."""
    return build_object("the library", [*_FLAGS, str(source)], compiler)
