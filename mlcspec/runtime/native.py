"""TVM's runtime library, reached through tvm_ffi. Importing `tvm` would load the compiler too."""

import ctypes
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tvm_ffi


def package_folder(name: str) -> Path:
    found = find_spec(name)
    assert found and found.origin, f"{name} is not installed"
    return Path(found.origin).parent


@cache
def load_runtime() -> None:
    ctypes.CDLL(str(package_folder("tvm") / "lib" / "libtvm_runtime.so"), ctypes.RTLD_GLOBAL)


@cache
def function(name: str) -> Any:
    load_runtime()
    return tvm_ffi.get_global_func(name)
