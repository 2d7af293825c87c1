"""TVM's runtime library, reached through tvm_ffi. Importing `tvm` would load the compiler too."""

import ctypes
from functools import cache
from typing import Any

import tvm_ffi

from mlcspec.host.libraries import open_packaged


@cache
def load_runtime() -> None:
    open_packaged("tvm", "lib/libtvm_runtime")


@cache
def function(name: str) -> Any:
    load_runtime()
    return tvm_ffi.get_global_func(name)


def release_unused_memory() -> None:
    """After a model has been dropped. TVM's pools and the C library's would keep what it had."""
    function("vm.builtin.memory_manager.clear")()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        trim(0)
