"""TVM's runtime library, reached through tvm_ffi. Importing `tvm` would load the compiler too."""

import ctypes
from functools import cache
from typing import Any

import tvm_ffi

from mlcspec.host.extension import package_folder


@cache
def load_runtime() -> None:
    ctypes.CDLL(str(package_folder("tvm") / "lib" / "libtvm_runtime.so"), ctypes.RTLD_GLOBAL)


@cache
def function(name: str) -> Any:
    load_runtime()
    return tvm_ffi.get_global_func(name)
